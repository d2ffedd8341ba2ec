"""The graph under construction, and what is known about each of the file's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast
from weakref import proxy

import numpy as np

from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.fold_costs import broadcast_elements
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.ir.draft import Draft
from upfold.ir.encoding import Encoding, Quantized
from upfold.ir.expr.core import Apply, Expr, Operand, Scalar, nodes
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.graph import Graph, check_fits_memory
from upfold.ir.known_sizes import Sizes, output_sizes
from upfold.ir.names import FreshNames
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.movement import Copy, UnitAxes
from upfold.ir.quantized import only_picks, requantize
from upfold.runtime.signature import TensorInfo
from upfold.support.limits import MOST_CONNECTIONS, Budget, check_limit
from upfold.support.types import MAX_RANK, Array, DType, Op, Shape

FLOATS: tuple[DType, ...] = ("float32", "float16")
_SIGNED = Encoding("int8", 1.0, 0)
_UNSIGNED = _SIGNED.unsigned()
SIGNED_OFFSET = _UNSIGNED.zero
_MOST_SETTINGS = 1 << 20
_TYPE_NAMES = {np.dtype(name): name for name in TENSOR_TYPES.values()}  # NumPy's own `name` is slow


class Blocked(Exception):
    """A tensor is needed that comes from a node which was already refused."""


class Deferred(Exception):
    """A constant is needed whose value depends on free input sizes."""


class Packed(NamedTuple):
    """A constant as the file stores it. `scale` and `zero` broadcast against `values`."""

    values: Array
    scale: Array
    zero: Array


class Builder(Draft):
    """Converters read their attributes before their inputs, so that `Blocked` hides no refusal.

    `constants` may be of any type here. The file's int8 tensors are held as uint8, `SIGNED_OFFSET` higher.
    """

    def __init__(self, opset: int, names: FreshNames) -> None:
        super().__init__(names)
        self.opset, self.budget = opset, Budget()
        self.regions = Regions(proxy(self))  # a cycle would keep the weights alive
        self.static_shapes: dict[str, Shape] = {}  # where the inputs' declared sizes fix them
        self.deferred: set[str] = set()  # what becomes a constant once the inputs' sizes are known
        self.is_outline = False  # whether a node needs one of those
        self.shapes_of: dict[str, str] = {}  # deferred whole shapes, and the tensors that have them
        self._sizes: dict[str, Sizes] = {}
        self._ranks: dict[str, int] = {}  # of run-time tensors
        self._aliases: dict[str, str] = {}
        self._signed: set[str] = set()
        self.packed: dict[str, Packed] = {}  # the constants that came from DequantizeLinear
        self.cast_to_float16: set[str] = set()

    def add_input(self, info: TensorInfo) -> None:
        dtype = _tensor_type(info.dtype)
        self._declare(info.name, len(info.shape))
        if dtype != "float32":
            self.dtypes[info.name] = dtype
        self._sizes[info.name] = {axis: size for axis, size in enumerate(info.shape) if isinstance(size, int)}
        sizes = tuple(size for size in info.shape if isinstance(size, int))
        if len(sizes) == len(info.shape):
            self.static_shapes[info.name] = sizes
        if dtype == "int8":
            self.labels = (info.name,)
            self.hold(info.name, requantize(self, Quantized(info.name, _SIGNED), _UNSIGNED).name, dtype)

    def type_of(self, name: str) -> DType:
        """The type that the file gives a tensor."""
        if name in self.constants:
            return _tensor_type(self.constants[name].dtype)
        return "int8" if name in self._signed else self.dtypes.get(self.tensor(name), "float32")

    def rank(self, name: str) -> int:
        if name in self.constants:
            return self.constants[name].ndim
        if name not in self._ranks:
            raise Blocked
        return self._ranks[name]

    def known_size(self, name: str, axis: int) -> int | None:
        """Along one axis of the file's tensor, if no input can change it."""
        if name in self.constants:
            return int(self.constants[name].shape[axis])
        name = self.tensor(name)
        return self.static_shapes[name][axis] if name in self.static_shapes else self._sizes[name].get(axis)

    def constant(self, node: SourceNode, index: int, role: str, bulk: bool = False) -> Array:
        """Unless it is `bulk`, it holds settings, which may become lists in Python."""
        name = node.input(index)
        if name in self.deferred:
            raise Deferred
        if name not in self.constants:
            self.rank(name)
            raise Unsupported(f"{role} computed at run time")
        values = self.constants[name]
        if values.dtype.kind in "OSUc":
            raise Malformed(f"{role} cannot have the type {values.dtype}")
        if not bulk and values.size > _MOST_SETTINGS:
            raise Unsupported(f"more than {_MOST_SETTINGS:,} values for {role}")
        return values

    def floats(self, node: SourceNode, index: int, role: str, bulk: bool = False) -> Array:
        return _float32(self.constant(node, index, role, bulk))

    def integers(self, node: SourceNode, index: int, role: str) -> list[int] | None:
        """An optional input's values. Before some opset most of these were attributes called `role`."""
        if role in node.attributes:
            return node.integers(role)
        if not node.has_input(index):
            return None
        values = self.constant(node, index, role)
        if values.dtype.kind not in "iu":
            raise Malformed(f"{role} must be integers, got {values.dtype}")
        return [int(value) for value in values.flat]

    def required_integers(self, node: SourceNode, index: int, role: str) -> list[int]:
        if (values := self.integers(node, index, role)) is None:
            raise Malformed(f"it needs {role}")
        return values

    def check_one_type(self, names: Sequence[str]) -> None:
        if len(types := set(map(self.type_of, names))) > 1:
            raise Malformed(f"its inputs must have one type, got {sorted(types)}")

    def check_size(self, name: str, axis: int, count: int, role: str) -> None:
        """Broadcasting would hide that there is not one of `role` for each position along `axis`."""
        if (size := self.known_size(name, axis)) not in (None, count):
            raise Malformed(f"{count} {role} do not fit axis {axis}, of size {size}")

    def tensor(self, name: str) -> str:
        """The graph's name for the file's tensor, as the input of a node."""
        _check_rank(self.rank(name))
        if name in self.constants:
            if self.type_of(name) == "int8":
                name = self.new_constant(name, self.constants[name].view(np.uint8) ^ SIGNED_OFFSET)
            self.static_shapes[name] = self.constants[name].shape
        return self._aliases.get(name, name)

    def alias(self, output: str, name: str) -> None:
        if name in self.constants:
            self.constants[output] = self.constants[name]
        else:
            self.hold(output, self.tensor(name), self.type_of(name))

    def hold(self, output: str, name: str, dtype: DType) -> None:
        """Lets the graph's tensor `name` stand for the file's `output`, whose type is `dtype`."""
        self._declare(output, self.rank(name))
        self._aliases[output] = name
        if name in self.static_shapes:
            self.static_shapes[output] = self.static_shapes[name]
        if dtype == "int8":
            self._signed.add(output)

    def stand_in(self, node: SourceNode) -> None:
        """Gives `node`'s output its input's rank and type, and unknown sizes, to check later nodes by."""
        x, self.is_outline = node.input(0), True
        name = self.append(Copy(), [self.tensor(x)], self.dtypes.get(self.tensor(x), "float32"))
        self.static_shapes.pop(name, None)
        self._sizes[name] = {}
        self.hold(node.output, name, self.type_of(x))

    def emit(self, node: SourceNode, op: Op, inputs: Sequence[str], output: str | None = None) -> str:
        """Adds a step of its first input's type, which by default gives `node`'s output."""
        output, dtype = output or node.output, self.type_of(inputs[0])
        names = [self.tensor(name) for name in inputs]
        if dtype in FLOATS:
            self.regions.append(op, names, dtype, output)
        elif dtype != "int32" and only_picks(op):
            self.hold(output, self.append(op, names, "uint8"), dtype)
        else:
            raise Unsupported(f"type {dtype}")
        return output

    def emit_elementwise(
        self,
        node: SourceNode,
        inputs: Sequence[str],
        function: Callable[..., Expr],
        output: str | None = None,
    ) -> None:
        """Applies `function` to an expression for each input, with NumPy's broadcasting."""
        output = output or node.output
        rank = max(map(self.rank, inputs))
        types = [self.type_of(name) for name in inputs]
        if others := [dtype for dtype in types if dtype not in FLOATS]:
            raise Unsupported(f"type {others[0]}")
        if all(name in self.constants for name in inputs):
            expr = function(*map(Operand, range(len(inputs))))
            self.evaluate(output, expr, [self.constants[name] for name in inputs], types[0])
            return
        operands: dict[str, Expr] = {}
        arguments: list[Expr] = []
        for name in inputs:
            if name in self.constants and self.constants[name].size == 1:
                arguments.append(Scalar(self.constants[name].item()))
            else:
                arguments.append(operands.setdefault(self._raised(node, name, rank), Operand(len(operands))))
        self.regions.append(Elementwise(function(*arguments)), list(operands), types[0], output)

    def evaluate(self, output: str, expr: Expr, arrays: Sequence[Array], dtype: DType) -> None:
        """Makes `output` a constant."""
        shapes = [array.shape for array in arrays]
        size = broadcast_elements(shapes) * np.dtype(np.float32).itemsize
        # Each primitive's result is held until the last is done.
        self.budget.expect(size * sum(isinstance(part, Apply) for part in nodes(expr)))
        self.budget.compute(size)
        rank = max(map(len, shapes))
        Elementwise(expr).output_shape(*[(1,) * (rank - len(shape)) + shape for shape in shapes])
        with np.errstate(all="ignore"):
            self.constants[output] = evaluate(expr, arrays).astype(dtype, copy=False)

    def append(self, op: Op, inputs: Sequence[str], dtype: DType = "float32", name: str | None = None) -> str:
        name = super().append(op, inputs, dtype, name)
        check_limit("steps", len(self.nodes), MOST_CONNECTIONS)
        self._declare(name, len(op.sources) if isinstance(op, UnitAxes) else self.rank(inputs[0]))
        shapes = [
            self.constants[n].shape if n in self.constants else self.static_shapes.get(n) for n in inputs
        ]
        known = [
            self._sizes.get(n, {}) if s is None else dict(enumerate(s))
            for n, s in zip(inputs, shapes, strict=True)
        ]
        self._sizes[name] = output_sizes(self.nodes[-1], known)
        if None not in shapes:
            self.static_shapes[name] = op.output_shape(*cast(list[Shape], shapes))
            check_fits_memory(self.static_shapes[name])
        return name

    def finish(self, inputs: list[str], outputs: list[str]) -> Graph:
        unclaimed = {node.output for node in self.nodes}
        results = []
        for output in outputs:
            self.labels, name, dtype = (output,), self.tensor(output), self.type_of(output)
            if dtype == "int8":
                name = requantize(self, Quantized(name, _UNSIGNED), _SIGNED).name
            elif name not in unclaimed:
                name = self.append(Copy(), [name], dtype)
            results.append(name)
            unclaimed.discard(name)
        return self.graph(inputs, results)

    def _raised(self, node: SourceNode, name: str, rank: int) -> str:
        """`name` with leading axes of size 1 up to `rank`, and in float32 if it is a constant."""
        missing = rank - self.rank(name)
        if name in self.constants and (missing or self.type_of(name) != "float32"):
            name = self.new_constant(name, _float32(self.constants[name])[(None,) * missing])
        elif missing:
            op = UnitAxes((*[None] * missing, *range(rank - missing)))
            name = self.emit(node, op, [name], self.fresh(name))
        return self.tensor(name)

    def _declare(self, name: str, rank: int) -> None:
        _check_rank(rank)
        self._ranks[name] = rank


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"more than {MAX_RANK} axes")


def _tensor_type(dtype: np.dtype[Any]) -> DType:
    if dtype not in _TYPE_NAMES:
        raise Unsupported(f"type {dtype.name}")
    return _TYPE_NAMES[dtype]


def _float32(values: Array) -> Array:
    if _TYPE_NAMES.get(values.dtype) not in FLOATS:
        raise Unsupported(f"type {values.dtype}")
    return values.astype(np.float32, copy=False)
