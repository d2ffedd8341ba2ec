"""The 8-bit formulas. Sums are int64; all else is float32, rounded after every operation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from upfold.reference.common import Numbers, activate, per_channel
from upfold.support.errors import Error

_CLAMPS = {None: (None, None), "relu": (0, None), "relu6": (0, 6)}


@dataclass(frozen=True)
class Steps:
    """The values of one 8-bit tensor: `q` stands for `(q - zero) * scale`."""

    dtype: np.dtype[Any]
    scale: Numbers
    zero: Numbers

    @staticmethod
    def of(array: ArrayLike, quantization: Any) -> "Steps":
        """Values of the type of `array`. With no quantization, they stand for themselves."""
        if not is_8_bit(array):
            raise Error(f"a quantized array must be uint8 or int8, got {np.asarray(array).dtype}")
        scale, zero = (1, 0) if quantization is None else (quantization.scale, quantization.zero_point)
        return Steps(np.asarray(array).dtype, np.asarray(scale, np.float32), np.asarray(zero, np.int64))

    def store(self, steps: Numbers) -> Numbers:
        limits = np.iinfo(self.dtype)
        stored: Numbers = np.clip(np.rint(steps) + self.zero, limits.min, limits.max).astype(self.dtype)
        return stored

    def activate(self, q: Numbers, activation: Any) -> Numbers:
        """Clamps act on the stored values. Other activations act on what those stand for."""
        bounds = (activation.low, activation.high) if hasattr(activation, "low") else _CLAMPS.get(activation)
        if bounds is not None:
            for bound, hold in zip(bounds, (np.maximum, np.minimum), strict=True):
                if bound is not None:
                    q = hold(q, self.store(np.float32(bound) / self.scale))
            return q
        real = (q - self.zero).astype(np.float32) * self.scale
        # NumPy's own float32 exponential depends on the processor.
        piecewise = activation == "hard_swish" or hasattr(activation, "slope")
        result = activate(real if piecewise else real.astype(np.float64), activation)
        return self.store(result.astype(np.float32) / self.scale)


def is_8_bit(array: ArrayLike) -> bool:
    return np.asarray(array).dtype in (np.uint8, np.int8)


def requantize(sums: Numbers, x: Steps, weight: Steps, y: Steps) -> Numbers:
    return y.store(sums.astype(np.float32) * per_channel(x.scale * weight.scale / y.scale, sums))
