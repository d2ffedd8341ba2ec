"""A small fixed layer for each method and type, where there is no time for random ones.

Channels leave part of a vector over, and sums part of a load.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
from forcing import forcing_method
from problems import BYTES, Problem, with_dtype

FLOATS = ["float32", "float16"]


@dataclass(frozen=True)
class Sample:
    name: str
    method: str | None  # None leaves the choice to the cost model
    problem: Problem

    def __str__(self):
        return f"{self.name} {self.problem.dtype}"

    @contextmanager
    def forced(self):
        with forcing_method(self.method, seed=0) as used:
            yield
        assert used or self.method is None, f"{self} did not take its method"


def with_weights(problem, dtype, byte_weights):
    """8-bit weights take other instructions if they still fit a byte without their zero point."""
    if dtype not in BYTES or problem.weight_shape is None:
        return with_dtype(problem, dtype)
    for typed in (with_dtype(problem, dtype, seed) for seed in count()):
        zero = typed.quantization["weight_quant"].zero_point
        weight = typed.weights[0].astype(int)
        fits = weight.min() - np.max(zero) >= -128 and weight.max() - np.min(zero) <= 127
        if np.ndim(zero) == 0 and fits == byte_weights and not typed.extreme:
            return typed


def _samples(name, problem, dtypes=(*FLOATS, *BYTES), method=..., byte_weights=True):
    method = name if method is ... else method
    return [Sample(name, method, with_weights(problem, dtype, byte_weights)) for dtype in dtypes]


_last = partial(Problem, layout="channels_last")
_DOUBLING = _last("conv_transpose", (1, 8, 7, 9), (8, 4, 4, 4), {"stride": 2, "padding": 1})
_DOUBLING_ROW = _last("conv_transpose", (1, 8, 40), (8, 4, 4), {"stride": 2, "padding": 1})
_POINTWISE = _last("conv", (1, 24, 5, 7), (19, 24, 1, 1), activation="relu6")

SAMPLES = [
    *_samples("direct", _POINTWISE),
    *_samples("odd depth", _last("conv", (1, 3, 9, 9), (19, 3, 3, 3), {"padding": 1}), BYTES, "direct"),
    *_samples("wide weights", _POINTWISE, ["uint8"], "direct", byte_weights=False),
    *_samples("folded", Problem("conv", (1, 16, 5, 7), (3, 16, 1, 1)), ["float32", "int8"], "direct"),
    *_samples(
        "skipping direct", _last("conv", (1, 5, 7, 7), (6, 5, 3, 3), {"padding": 5, "dilation": 5}), FLOATS
    ),
    *_samples("planar", Problem("conv", (1, 3, 6, 19), (6, 3, 3, 3)), FLOATS),
    *_samples("depthwise", _last("depthwise_conv", (1, 7, 2, 9), (7, 1, 3, 3), {"padding": 1})),
    *_samples("winograd", _last("conv", (1, 8, 9, 9), (16, 8, 2, 2))),
    *_samples("cook-toom", _last("conv", (1, 8, 40), (16, 8, 2))),
    *_samples("stacked direct", _DOUBLING),
    *_samples("stacked winograd", _DOUBLING),
    *_samples("stacked cook-toom", _DOUBLING_ROW),
    *_samples(
        "linear",
        Problem("upsample", (1, 3, 11), geometry={"scale": 2, "mode": "linear"}),
        ["float16", "uint8"],
        None,
    ),
    *_samples("nearest", _last("upsample", (1, 3, 4, 5), geometry={"scale": 2}), ["float32", "int8"], None),
]
