"""Small graphs, built directly."""

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.window import Window
from upfold.ir.passes import optimize
from upfold.runtime.devices import make_program
from upfold.support.types import Numerics


def built(function, *shapes, dtype="float32"):
    """The graph of `function(builder, *inputs)`. A size that is a string or None is free."""
    b = Builder()
    results = function(b, *(b.input(name, dtype, shape) for name, shape in zip("xyzw", shapes, strict=False)))
    return b.graph(results if isinstance(results, list) else [results])


def program(graph, precision="float32"):
    return make_program(optimize(graph), Numerics(precision=precision), "cpu")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def conv(b, x, outputs, kernel=1, **window):
    windows = (Window(kernel, **window),) * (x.rank - 2)
    weight = normal(outputs, x.shape[1], *[kernel] * len(windows)) / np.float32(np.sqrt(x.shape[1]) * kernel)
    return b.conv(x, Filter.of(Conv(windows), weight, normal(outputs)))
