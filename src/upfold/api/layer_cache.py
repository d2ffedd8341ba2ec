"""The prepared layers that the functions reuse from call to call."""

import pickle
from collections.abc import Callable, Hashable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from upfold.api.layer_base import Layer
from upfold.runtime.arrays import as_weights
from upfold.support.recent import Recent

# Enough for every layer of a mid-sized network. An entry holds its weight about three times over:
# as given, as the layer's own copy, and packed.
MAX_LAYERS = 128
MAX_WEIGHT_BYTES = 64 << 20

# This many values of a weight go into its key, to keep apart layers that have the same shape.
SAMPLES = 16


class LayerCache:
    """Keeps the layers used last."""

    def __init__(self, max_layers: int = MAX_LAYERS, max_weight_bytes: int = MAX_WEIGHT_BYTES) -> None:
        self._max_weight_bytes = max_weight_bytes
        self._entries: Recent[tuple[Layer, bytes]] = Recent(max_layers, max_weight_bytes)

    def layer(self, kind: Callable[..., Layer], options: Mapping[str, object]) -> Layer:
        """The same as `kind(**options)`."""
        key = (kind, _frozen(options))
        return (self._entries.get(key) or self._entries.put(key, (kind(**options), b"")))[0]

    def layer_with_weights(
        self,
        kind: Callable[..., Layer],
        weight: ArrayLike,
        bias: ArrayLike | None,
        options: Mapping[str, object],
    ) -> Layer:
        """The same as `kind(weight, bias, **options)`, with the weights as they are now."""
        quantized = options.get("weight_quant") is not None
        weight, bias = as_weights(weight, bias, quantized)
        sample = weight.ravel()[:: weight.size // SAMPLES | 1].tobytes()
        whole_bias = None if bias is None else (bias.shape, bias.dtype, bias.tobytes())
        key = (kind, _frozen(options), weight.shape, weight.dtype, sample, whole_bias)
        entry = self._entries.get(key)
        # `startswith` is a memcmp on the array's own memory; the key makes it a test of equality.
        if entry and entry[1].startswith(weight):  # type: ignore[arg-type]
            return entry[0]
        # The layer is built from the bytes that are kept, in case another thread is changing the arrays.
        kept, kept_bias = weight.tobytes(), None if whole_bias is None else np.ndarray(*whole_bias)
        layer = kind(np.ndarray(weight.shape, weight.dtype, kept), kept_bias, **options)
        if len(kept) <= self._max_weight_bytes:
            self._entries.put(key, (layer, kept), len(kept))
        return layer


def _frozen(options: Mapping[str, object]) -> Hashable:
    """A key that is exact: it takes lists and arrays, and tells 2 from 2.0."""
    try:
        return pickle.dumps(tuple(options.values()))
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()  # matches nothing, so that the layer gets to say which option is wrong
