"""Random single operators on large inputs of odd shapes, to find where ONNX Runtime is faster."""

import random
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from benchmarks.problems import Array, ModelProblem
from benchmarks.report import print_caveats, print_setting
from benchmarks.results import Run
from benchmarks.tables import cell, microseconds, print_table, shape_text

_SIZES = (1, 1, 2, 3, 4, 7, 8, 12, 16, 19, 32, 48, 64, 77, 128, 197, 256, 300, 512, 1000, 4096, 10000)
_ELEMENTS = 200_000, 3_000_000


class Node(NamedTuple):
    """Inputs that are tuples are the shapes of random floats, which the model takes. Others are constants."""

    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any] = {}  # noqa: RUF012


class _Draw(random.Random):
    def shape(self, *ranks: int, least_side: int = 1) -> tuple[int, ...]:
        rank = self.choice(ranks or (2, 3, 4))
        while True:
            shape = tuple(self.choices(_SIZES, k=rank))
            if (
                _ELEMENTS[0] <= prod(shape) <= _ELEMENTS[1]
                and min(shape[2:], default=least_side) >= least_side
            ):
                return shape

    def pictures(self) -> tuple[int, ...]:
        while (shape := self.shape(3, 4, 4, 4, 5, least_side=7))[0] > 16:
            pass
        return shape

    def axis(self, shape: tuple[int, ...]) -> int:
        return self.choice([len(shape) - 1, self.randrange(len(shape))])

    def stretching(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.choice([1, size]) for size in shape)

    def floats(self, *shape: int) -> Array:
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape, np.float32)

    def positions(self, size: int, *shape: int) -> Array:
        return np.random.default_rng(self.getrandbits(32)).integers(size, size=shape)


def _elementwise(d: _Draw) -> Node:
    shape = d.shape()
    if d.random() < 0.5:
        return Node(d.choice(["Add", "Mul", "Div", "Max", "PRelu"]), [shape, d.stretching(shape)])
    return Node(
        d.choice(["Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Sin", "Softplus", "Gelu", "Elu"]), [shape]
    )


def _reduction(d: _Draw) -> Node:
    shape = d.shape()
    axes = np.array(sorted(d.sample(range(len(shape)), d.randint(1, len(shape)))))
    return Node(f"Reduce{d.choice(['Sum', 'Mean', 'Max', 'Min', 'L2', 'LogSumExp'])}", [shape, axes])


def _along_axis(d: _Draw) -> Node:
    axis = d.axis(shape := d.shape())
    match kind := d.choice(
        ["Softmax", "Softmax", "LogSoftmax", "LpNormalization", "ArgMax", "CumSum", "TopK"]
    ):
        case "CumSum":
            return Node(kind, [shape, np.array(axis)])
        case "TopK":
            return Node(kind, [shape, np.array([min(shape[axis], d.choice([1, 5, 100]))])], {"axis": axis})
    return Node(kind, [shape], {"axis": axis})


def _norm(d: _Draw) -> Node:
    if d.random() < 0.5:
        axis = max(d.axis(shape := d.shape()), 1)
        return Node("LayerNormalization", [shape, *[d.floats(*shape[axis:])] * 2], {"axis": axis})
    shape = d.pictures()
    return Node("InstanceNormalization", [shape, *[d.floats(shape[1])] * 2])


def _pool(d: _Draw) -> Node:
    shape, kernel = d.pictures(), d.choice([2, 3, 3, 5, 7])
    if d.random() < 0.3:
        return Node(d.choice(["GlobalAveragePool", "GlobalMaxPool"]), [shape])
    window = {"kernel_shape": kernel, "strides": d.choice([1, 2, kernel])}
    attributes = {name: [value] * (len(shape) - 2) for name, value in window.items()}
    attributes["pads"] = [d.choice([0, kernel // 2])] * (2 * len(shape) - 4)
    return Node(d.choice(["MaxPool", "AveragePool"]), [shape], attributes)


def _product(d: _Draw) -> Node:
    while True:
        batch, rows, depth, columns = d.choice([1, 1, 6, 64, 2000]), *d.choices(_SIZES, k=3)
        elements = batch * (rows * depth + depth * columns + rows * columns)
        if _ELEMENTS[0] <= elements <= 3 * _ELEMENTS[1] and batch * rows * depth * columns < 1e9:
            break
    if batch == 1 and d.random() < 0.5:
        flips = {"transA": d.randint(0, 1), "transB": d.randint(0, 1)}
        first, second = (
            (rows, depth)[:: 1 - 2 * flips["transA"]],
            (depth, columns)[:: 1 - 2 * flips["transB"]],
        )
        return Node("Gemm", [first, d.choice([second, d.floats(*second)])], flips)
    return Node(
        "MatMul", [(batch, rows, depth), d.choice([(batch, depth, columns), d.floats(depth, columns)])]
    )


def _convolution(d: _Draw) -> Node:
    while True:
        shape, outputs, kernel = d.pictures(), d.choice(_SIZES), d.choice([1, 1, 2, 3, 3, 5, 7])
        axes, stride, groups = len(shape) - 2, d.choice([1, 1, 2, kernel]), d.choice([1, 1, 1, shape[1]])
        outputs, kind = outputs if groups == 1 else groups, d.choice(["Conv", "Conv", "ConvTranspose"])
        channels = (outputs, shape[1] // groups) if kind == "Conv" else (shape[1], outputs // groups)
        results = prod(shape) / shape[1] * outputs * stride ** (axes if kind == "ConvTranspose" else -axes)
        if prod(shape) * outputs / groups * kernel**axes < 1e9 and results < 3 * _ELEMENTS[1]:
            attributes = {"strides": [stride] * axes, "group": groups, "pads": [(kernel - 1) // 2] * 2 * axes}
            return Node(kind, [shape, d.floats(*channels, *[kernel] * axes)], attributes)


def _movement(d: _Draw) -> Node:
    axis = d.axis(shape := d.shape(2, 3, 4, 5))
    match kind := d.choice(["Transpose", "Transpose", "Concat", "Slice", "Pad", "Expand", "Tile"]):
        case "Transpose":
            return Node(kind, [shape], {"perm": d.sample(range(len(shape)), len(shape))})
        case "Concat":
            return Node(kind, [shape, shape], {"axis": axis})
        case "Slice":
            step = d.choice([1, 2, -1])
            bounds = (shape[axis] // 3, 1 << 40) if step > 0 else (-1, -(1 << 40))
            return Node(kind, [shape, *np.array([*bounds, axis, step])[:, None]])
        case "Pad":
            pads = [min(size - 1, 2) * (i >= len(shape) - 2) for i, size in enumerate(shape)] * 2
            return Node(kind, [shape, np.array(pads)], {"mode": d.choice(["constant", "reflect", "edge"])})
        case "Expand":
            return Node(kind, [d.stretching(shape), np.array(shape)])
    return Node(kind, [shape, 1 + np.eye(len(shape), dtype=np.int64)[axis]])


def _indexing(d: _Draw) -> Node:
    axis = d.axis(shape := d.shape())
    match kind := d.choice(["Gather", "GatherElements", "ScatterElements"]):
        case "Gather":
            return Node(kind, [shape, d.positions(shape[axis], shape[axis])], {"axis": axis})
        case "GatherElements":
            return Node(kind, [shape, d.positions(shape[axis], *shape)], {"axis": axis})
    return Node(kind, [shape, d.positions(shape[axis], *shape), shape], {"axis": axis, "reduction": "add"})


def _resampling(d: _Draw) -> Node:
    while len(shape := d.pictures()) != 4:
        pass
    mode = d.choice(["nearest", "linear", "cubic"])
    if d.random() < 0.3:
        return Node("GridSample", [shape, (shape[0], *shape[2:], 2)], {"mode": mode})
    scales = np.float32([1, 1, *[d.choice([0.5, 1.5, 2])] * 2])
    return Node("Resize", [shape, np.float32([]), scales], {"mode": mode})


def _recurrence(d: _Draw) -> Node:
    (kind, gates), ways = d.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)]), d.randint(1, 2)
    batch, features, units = d.choice([1, 1, 3, 16]), *d.choices([19, 48, 128, 300], k=2)
    weights = (d.floats(ways, gates * units, depth) / (2 * depth**0.5) for depth in (features, units))
    attributes = {"hidden_size": units, "direction": ["forward", "bidirectional"][ways - 1]}
    return Node(kind, [(d.choice([50, 300]), batch, features), *weights], attributes)


_KINDS: tuple[Callable[[_Draw], Node], ...] = (
    *(_elementwise, _reduction, _along_axis, _norm, _pool, _product),
    *(_convolution, _movement, _indexing, _resampling, _recurrence),
)


def random_operators(count: int, seed: int, folder: Path) -> Iterator[tuple[str, ModelProblem]]:
    for index in range(count):
        d = _Draw(f"{seed} {index}")
        op_type, given, attributes = _KINDS[index % len(_KINDS)](d)
        names = [f"x{i}" for i in range(len(given))]
        inputs = {name: d.floats(*x) for name, x in zip(names, given, strict=True) if isinstance(x, tuple)}
        outputs = ["y", "positions"][: 1 + (op_type == "TopK")]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, outputs, **attributes)],
            op_type,
            [helper.make_tensor_value_info(name, 1, x.shape) for name, x in inputs.items()],
            [ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(x, n) for n, x in zip(names, given, strict=True) if n not in inputs],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        (path := folder / "operator.onnx").write_bytes(model.SerializeToString())
        settings = (f"{name}={value}" for name, value in attributes.items())
        yield (
            " ".join([f"{index}", op_type, *map(_described, given), *settings]),
            ModelProblem(path, inputs, ("y",)),
        )


def _described(given: Any) -> str:
    if isinstance(given, tuple):
        return shape_text(given)
    is_setting = given.size <= 10 and (given.dtype == np.int64 or given.shape == (4,))
    return str(given.tolist()) if is_setting else f"const {shape_text(given.shape)}"


def print_worst(run: Run, count: int) -> None:
    print_setting(run)
    timed = sorted(
        ((ratio, result) for result in run.results if (ratio := result.ratio())), key=lambda it: it[0]
    )
    rows = [
        [
            result.name,
            *(microseconds(it and it.seconds) for it in (result.fastest_peer(), result.upfold())),
            cell(ratio),
        ]
        for ratio, result in timed[:count]
    ]
    print_table(["Operator", "ONNX Runtime, µs", "upfold, µs", "Ratio"], rows)
    if ratios := [ratio for ratio, _ in timed]:
        slow = sum(ratio < 0.9 for ratio in ratios)
        print(f"Geometric mean {geometric_mean(ratios):.2f}; {slow} of {len(ratios)} under 0.9.")
    print_caveats(run)
