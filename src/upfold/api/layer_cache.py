"""The prepared layers that the functions reuse from call to call."""

import pickle
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from upfold.api.layer_base import Layer
from upfold.runtime.arrays import as_weights

# Enough for every layer of a mid-sized network. An entry holds its weight about three times over:
# as given, as the layer's own copy, and packed.
MAX_LAYERS = 128
MAX_WEIGHT_BYTES = 64 << 20

# This many values of a weight go into its key, to keep apart layers that have the same shape.
SAMPLES = 16


@dataclass(slots=True)
class _Entry:
    layer: Layer
    weight: bytes
    last_use: int


class LayerCache:
    """Keeps the layers used last. The table is replaced, never changed, so threads and forks need no lock."""

    def __init__(self, max_layers: int = MAX_LAYERS, max_weight_bytes: int = MAX_WEIGHT_BYTES) -> None:
        self._max_layers = max_layers
        self._max_weight_bytes = max_weight_bytes
        self._entries: dict[Hashable, _Entry] = {}
        self._clock = count()

    def layer(self, kind: Callable[..., Layer], options: Mapping[str, object]) -> Layer:
        """The same as `kind(**options)`."""
        key = (kind, _frozen(options))
        entry = self._entries.get(key)
        if entry is None:
            entry = self._add(key, kind(**options), b"")
        entry.last_use = next(self._clock)
        return entry.layer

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
        if entry is None or not entry.weight.startswith(weight):  # type: ignore[arg-type]
            # The layer is built from the bytes that are kept, in case another thread is changing the arrays.
            kept = weight.tobytes()
            kept_bias = None if whole_bias is None else np.ndarray(*whole_bias)
            entry = self._add(
                key, kind(np.ndarray(weight.shape, weight.dtype, kept), kept_bias, **options), kept
            )
        entry.last_use = next(self._clock)
        return entry.layer

    def _add(self, key: Hashable, layer: Layer, weight: bytes) -> _Entry:
        added = _Entry(layer, weight, next(self._clock))
        newest_first = sorted({**self._entries, key: added}.items(), key=lambda item: -item[1].last_use)
        entries: dict[Hashable, _Entry] = {}
        room = self._max_weight_bytes
        for entry_key, entry in newest_first:
            if len(entry.weight) <= room and len(entries) < self._max_layers:
                entries[entry_key] = entry
                room -= len(entry.weight)
        self._entries = entries
        return added


def _frozen(options: Mapping[str, object]) -> Hashable:
    """A key that is exact: it takes lists and arrays, and tells 2 from 2.0."""
    try:
        return pickle.dumps(tuple(options.values()))
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()  # matches nothing, so that the layer gets to say which option is wrong
