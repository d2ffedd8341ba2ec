"""Seeded random graphs over the primitives, with inputs at several sizes."""

import operator
import random
from functools import partial
from math import prod

import numpy as np
from graphs import conv, normal

from upfold.algorithms.resize_filters import ResizeFilter
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, norms, products, ranking, recurrent, sampling, shaping, statistics
from upfold.ir.dims import Dim, Sizes, product
from upfold.ir.expr import functions
from upfold.ir.expr.core import where
from upfold.ir.ops.base import with_item
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.frames import Frames
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.ops.scan import Scan
from upfold.ir.ops.window import Window
from upfold.ir.values import constant
from upfold.support.errors import Error

SIZES = (1, 2, 3, 4, 6, 8, 12, 17, 20, 36, 70)
CUBIC = ResizeFilter(-0.5, True)
MOST_ELEMENTS = 60_000
ON_ANY_TYPE = (
    *("transpose", "transpose", "reshape", "reshape", "shuffle", "slice", "frames", "depth_to_space"),
    *("broadcast", "concat", "pad", "activate", "reduce", "index"),
)
ON_FLOATS = (
    *ON_ANY_TYPE,
    *("combine", "normalize", "linear", "multiply", "attend", "convolve", "pool", "resize", "tokens") * 2,
    *("enlarge_and_join", "sample", "recur", "recur"),
)
INPUT_TYPES = (*["float32"] * 14, "float16", "float16", "bool", "uint8", "int16", "int32", "int64")
OPERAND_TYPES = ("float32", "float32", "float16", "bool", "uint8", "int8", "int32", "int64", "float64")


class RandomGraph:
    """Each method in `ON_FLOATS` adds nodes that read `x`. An `Error` means that they do not suit it."""

    def __init__(self, seed, moves=None, sizes=SIZES):
        """Given `moves` make a chain on a float32 picture or signal."""
        self.draw = draw = random.Random(seed)
        self.b, shape = Builder(), [MOST_ELEMENTS]
        while prod(shape) > MOST_ELEMENTS / 8:
            shape = draw.choices(sizes, k=draw.choice([3, 4] if moves else [1, 2, 3, 3, 4, 4, 4, 5]))
        share, dtype = draw.choice([0, 0.4, 0.8]), "float32" if moves else draw.choice(INPUT_TYPES)
        dims = [None if draw.random() < share / (1 + (axis == 1)) else n for axis, n in enumerate(shape)]
        x = self.b.input("x", dtype, dims)
        self._free = {dim: n for dim, n in zip(x.shape, shape, strict=True) if isinstance(dim, Dim)}
        self._matched = {}  # for each free size of another input, the size that it broadcasts to
        self._seen, self._sizes = [x], Sizes(self._free)
        few = draw.sample(ON_FLOATS if "float" in dtype else ON_ANY_TYPE, draw.randint(3, 9))
        for move in moves or draw.choices(few, k=draw.randint(2, 10)):
            source = self._seen[-1] if moves or draw.random() < 0.85 else draw.choice(self._seen)
            self._try(getattr(self, move), source)
        others = [] if moves else draw.choices(self._seen, k=draw.choice([0, 0, 0, 1, 2]))
        self.graph = self.b.graph([self._seen[-1], *others])

    def calls(self, count):
        """The inputs for up to so many. Sizes that the graph refuses are left out."""
        graph, choice = self.graph, self.draw.choice
        for _ in range(count if self._free else 1):
            free = {dim: choice([0, 1, 2, n, n, n, n + 1, 2 * n, 3 * n]) for dim, n in self._free.items()}
            try:
                for dim, other in self._matched.items():
                    free[dim] = choice([1, *[max(Sizes(free)[other], 0)] * 2])
                shapes = [Sizes(free).shape(x.shape) for x in graph.inputs]
                sizes = graph.signature.bind(shapes)
            except Error:
                continue
            if all(prod(sizes.shape(node.output.shape)) < 8 * MOST_ELEMENTS for node in graph.nodes):
                yield tuple(_data(shapes[i], x.dtype, i) for i, x in enumerate(graph.inputs))

    def _try(self, move, x):
        try:
            y = move(x)
        except Error:
            return
        if y and y.rank and not y.is_known and self._is_small(y.shape):
            self._seen.append(y)

    def _is_small(self, shape):
        return 0 < prod(self._sizes.shape(shape)) < MOST_ELEMENTS

    def _axis(self, x):
        return self.draw.choice([x.rank - 1, min(1, x.rank - 1), self.draw.randrange(x.rank)])

    def _axes(self, x):
        return sorted({self._axis(x) for _ in range(self.draw.choice([1, 1, 1, 2, 3]))})

    def _broadcasting(self, shape, dtypes=OPERAND_TYPES):
        """A constant, or a new input."""
        dtype, shape = self.draw.choice(dtypes), [self.draw.choice([1, n, n]) for n in shape]
        if all(isinstance(n, int) for n in shape) and self.draw.random() < 0.4:
            return constant(_data(shape, dtype, len(self._seen)))
        shares = self.draw.random() < 0.6
        dims = [n if isinstance(n, int) or (shares and n in self._free) else None for n in shape]
        x = self.b.input(f"x{len(self._seen)}", dtype, dims)
        self._matched |= {own: n for own, n in zip(x.shape, shape, strict=True) if own != n}
        self._sizes = Sizes(self._free | {own: self._sizes[n] for own, n in self._matched.items()})
        return x

    def transpose(self, x):
        return self.b.transpose(x, self.draw.sample(range(x.rank), x.rank))

    def reshape(self, x):
        shape = []
        for size in x.shape:
            factor = self.draw.choice([1, 2, 2, 3, 4])
            for part in (size // factor, factor) if self._sizes[size] % factor == 0 < factor - 1 else (size,):
                shape.append(shape.pop() * part if shape and self.draw.random() < 0.4 else part)
        return self.b.reshape(x, shape)

    def shuffle(self, x):
        return self.b.reshape(self.transpose(self.reshape(self.transpose(x))), x.shape)

    def slice(self, x):
        start, step = self.draw.choice([None, 1, -2]), self.draw.choice([1, 1, 1, 2, -1])
        return shaping.index_range(self.b, x, self._axis(x), start, self.draw.choice([None, -1]), step)

    def frames(self, x):
        if x.rank < 5:
            return self.b.add(Frames(self._axis(x), Window(3, self.draw.choice([1, 2, 3]))), x)

    def depth_to_space(self, x):
        if 2 < x.rank < 6 and isinstance(x.shape[1], int):
            return self.b.add(DepthToSpace(2, self.draw.random() < 0.5), x)

    def broadcast(self, x):
        x = shaping.unsqueeze(self.b, x, [self.draw.randint(0, x.rank)]) if 1 not in x.shape else x
        return self.b.broadcast(x, [self.draw.choice([2, 5]) if n == 1 else n for n in x.shape])

    def concat(self, x):
        axis = self._axis(x)
        alike = [y for y in self._seen if y.rank == x.rank and y.dtype == x.dtype]
        alike = [y for y in alike if with_item(y.shape, axis, 1) == with_item(x.shape, axis, 1)]
        parts = [x, self.activate(x), *self.draw.choices(alike, k=2)]
        self.draw.shuffle(parts)
        self._seen.append(self.b.concat(parts[:2], axis))
        return self.b.concat(parts[: self.draw.randint(2, 4)], axis)

    def pad(self, x):
        axes, pick = self._axes(x), lambda: self.draw.choice([0, 1, 2, 19, -1])
        pads = tuple((pick(), pick()) if axis in axes else (0, 0) for axis in range(x.rank))
        if any(self._sizes[n] + min(a, 0) + min(b, 0) < 1 for n, (a, b) in zip(x.shape, pads, strict=True)):
            return None
        return self.b.add(Pad(pads, self.draw.choice(["constant", "constant", "edge", "reflect"]), 1), x)

    def activate(self, x):
        if "float" not in x.dtype:
            return self.b.map(lambda x: x + 1, x) if x.is_integer else x
        dtype = self.draw.choice([None] * 7 + ["float16", "float32"])
        return self.b.map(
            self.draw.choice([functions.relu, functions.tanh, lambda x: x * 0.5]), x, dtype=dtype
        )

    def combine(self, x):
        alike = [y for y in self._seen if y.shape == x.shape and y is not x]
        if alike and self.draw.random() < 0.6:
            return self.b.map(operator.sub, x, self.draw.choice(alike))
        return self._with_operand(x)

    def _with_operand(self, x):
        other = self._broadcasting(x.shape)
        if other.dtype == "bool":
            return self.b.map(lambda x, kept: where(kept, x, -1.0), x, other)
        other = self.b.cast(other, "float32")
        return self.b.map(operator.add, *self.draw.sample([x, other], 2), dtype=x.dtype)

    def reduce(self, x):
        statistic = self.draw.choice(["max", "min", *["sum", "mean"] * (x.dtype != "bool")])
        y = statistics.reduce(self.b, statistic, x, self._axes(x), keep_axes=self.draw.random() < 0.8)
        centres = y.rank == x.rank and x.dtype != "bool" and self.draw.random() < 0.6
        return self.b.map(operator.sub, x, y) if centres else y

    def normalize(self, x):
        b, axes = self.b, self._axes(x)
        match self.draw.randrange(5):
            case 0:
                return norms.softmax(b, x, axes)
            case 1:
                return norms.log_softmax(b, x, axes)
            case 2:
                return norms.rms_norm(b, x, axes, self._broadcasting(x.shape, ["float32"]), 0.5)
            case 3 if x.rank > 2 and isinstance(x.shape[1], int):
                return norms.group_norm(b, x, 2 - x.shape[1] % 2, 2.0, 0.5, 0.5)
        return norms.layer_norm(b, x, axes, self._broadcasting(x.shape, ["float32"]), 0.5, 0.5)

    def linear(self, x):
        if isinstance(depth := x.shape[-1], int):
            weight = normal(depth, self.draw.choice(SIZES)) / np.float32(depth**0.5)
            return products.matmul(self.b, x, constant(weight))

    def _scores(self, x):
        keys = self.draw.choice([x, self.activate(x), shaping.index_range(self.b, x, x.rank - 2, 0, None, 2)])
        return products.matmul(self.b, x, products.transpose_matrices(self.b, keys)), keys

    def multiply(self, x):
        return self._scores(self.b.map(functions.tanh, x))[0] if x.rank > 1 else None

    def attend(self, x):
        if x.rank < 2 or not self._is_small((*x.shape[:-1], x.shape[-2])):
            return None
        scores, keys = self._scores(self.b.map(functions.tanh, x))
        scores = self._with_operand(scores) if self.draw.random() < 0.5 else scores
        softmax = self.draw.choice([norms.softmax, norms.masked_softmax])
        return products.matmul(self.b, softmax(self.b, scores, [x.rank - 1]), keys)

    def convolve(self, x):
        if 2 < x.rank < 6 and isinstance(x.shape[1], int):
            kernel = self.draw.choice([1, 1, 3])
            window = {"padding": (1, 1), "stride": self.draw.choice([1, 1, 2])} if kernel > 1 else {}
            return conv(self.b, x, self.draw.choice([x.shape[1], 1, 4, 20]), kernel, **window)

    def pool(self, x):
        def window():
            kernel, stride = self.draw.choice([1, 2, 3, 3, 11]), self.draw.choice([1, 1, 2, 3, 9])
            padding = self.draw.choice([(0, 0), (kernel // 2, kernel // 2), (0, kernel - 1), "same"])
            return Window(kernel, stride, padding=padding, ceil_mode=self.draw.random() < 0.2)

        if 2 < x.rank < 6:
            windows = tuple(window() for _ in x.shape[2:])
            return self.b.add(Pool(self.draw.choice(["max", "mean"]), windows, self.draw.random() < 0.3), x)

    def resize(self, x):
        if 2 < x.rank < 6:
            mode, cubic = self.draw.choice([("nearest", None), ("linear", None), ("linear", CUBIC)])
            axes = (ResizeAxis(self.draw.choice([2, 2, 2, 1.5, 0.6])) for _ in x.shape[2:])
            return self.b.add(Resize(mode, (None, None, *axes), filter=cubic), x)

    def enlarge_and_join(self, x):
        if x.rank == 4 and isinstance(x.shape[1], int):
            grow = Resize.like_torch(2, self.draw.choice(["linear", "nearest"]), (2, 2), None, False)
            parts = [self.b.add(grow, conv(self.b, x, channels)) for channels in (64, 3)]
            return self.convolve(self.b.concat([parts[0], self.b.map(functions.relu, parts[1])], 1))

    def sample(self, x):
        if x.rank == 4:
            grid = constant(normal(3, self.draw.choice(SIZES), 2))
            grid = self.b.broadcast(grid, (x.shape[0], *grid.shape))
            return sampling.grid_sample(self.b, x, grid, "linear", "zeros", False)

    def recur(self, x):
        if x.rank == 3 and isinstance(depth := x.shape[2], int):
            cell, gates = self.draw.choice(
                [(recurrent.lstm, 4), (partial(recurrent.gru, linear_before_reset=False), 3)]
            )
            units, backwards = self.draw.choice(SIZES), self.draw.choice([(False,), (False, True)])
            weights = (normal(len(backwards), gates * units, n) / n for n in (depth, units))
            return self.draw.choice(cell(self.b, x, recurrent.Layer(*weights, backwards=backwards)))

    def tokens(self, x):
        if x.rank > 3:
            rows = self.b.to_channels_last(self.b.reshape(x, (*x.shape[:2], product(x.shape[2:]))))
            rows = self.draw.choice([self.linear, self.normalize, self.attend, self.combine])(rows) or rows
            return self.b.to_channels_first(self.b.reshape(rows, (x.shape[0], *x.shape[2:], rows.shape[2])))

    def index(self, x):
        axis = self._axis(x)
        match self.draw.randrange(5):
            case 0:
                return self.b.add(Scan(axis, "add", *self.draw.choices([False, True], k=2)), x)
            case 1:
                return ranking.top_k(self.b, x, axis, (x.shape[axis] + 1) // 2)[0]
            case 2:
                return indexing.take(self.b, x, constant(np.array([0, -1, -1, 0, -1])), axis)
        if x.dtype == "bool":
            return None
        places = self.b.broadcast(self._broadcasting(x.shape, ["bool"]), x.shape)
        places = self.b.map(operator.neg, self.b.cast(places, "int64"))
        if self.draw.random() < 0.5:
            return indexing.take_along(self.b, x, places, axis)
        return indexing.put_along(self.b, x, places, x, axis, self.draw.choice(["replace", "maximum"]))


def _data(shape, dtype, seed):
    x = normal(*shape, seed=seed)
    return x > 0 if dtype == "bool" else (x if "float" in dtype else np.abs(4 * x)).astype(dtype)


def assert_close(graph, results, wanted):
    """A pass may skip the rounding to float16."""
    rounds = any(x.dtype == "float16" for node in graph.nodes for x in node.outputs)
    for got, exact in zip(results, wanted, strict=True):
        assert (got.dtype, got.shape) == (exact.dtype, exact.shape)
        if exact.dtype.kind != "f":
            np.testing.assert_array_equal(got, exact)
            continue
        size = np.abs(exact[np.isfinite(exact)]).max(initial=1)
        np.testing.assert_allclose(got, exact, rtol=0, atol=(2e-2 if rounds else 1e-4) * size)
