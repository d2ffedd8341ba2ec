"""Turns each node into kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Literal

from upfold.backends.axes import NCHW, NHWC, Order
from upfold.backends.gpu.codegen.formula import instruction_count
from upfold.backends.gpu.executable import Step
from upfold.backends.gpu.kernels import (
    attention,
    dot,
    indexing,
    look_up,
    movement,
    pool,
    recurrence,
    reduce,
    resample,
    rows,
    sample,
    scan,
    search,
    sort,
    suppress,
)
from upfold.backends.gpu.kernels.cluster_recurrence import MOST_UNITS, cluster_recurrence
from upfold.backends.gpu.kernels.matrix import LONGEST_ROUNDED_SUM, Floats
from upfold.backends.gpu.kernels.tensors import Computed, Finish, Setting, Tensor
from upfold.backends.gpu.kernels.windows import Geometry
from upfold.backends.gpu.lowering.convolution import candidates
from upfold.backends.gpu.lowering.problem import Method, Problem
from upfold.backends.gpu.precision import half_type, keeps_float32
from upfold.backends.gpu.prologues import WithPrologue
from upfold.backends.gpu.target import Target
from upfold.backends.placement import Copy, tensors_of
from upfold.backends.rows import Rowwise
from upfold.backends.sensitivity import sensitivity
from upfold.ir.dims import Dims, is_symbolic, less
from upfold.ir.graph import Epilogue, Graph, Node
from upfold.ir.ops.attention import Attention
from upfold.ir.ops.base import with_item
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.indexing import CheckIndex, Gather, Scatter
from upfold.ir.ops.look_up import LookUp
from upfold.ir.ops.map import Map
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.recurrence import Recurrence
from upfold.ir.ops.reduce import Reduce
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.sample import Sample
from upfold.ir.ops.scan import Iota, Scan
from upfold.ir.ops.search import Search
from upfold.ir.ops.sort import ArgSort
from upfold.ir.ops.suppress import Suppress
from upfold.ir.ops.view import Transpose
from upfold.ir.values import Value
from upfold.support.types import Numerics, compute_type

# Each takes the operator, its `Finish` and its inputs. It emits the kernel, and returns what `explain` says.
_KERNELS: dict[type, Callable[..., str]] = {
    ArgSort: sort.arg_sort,
    CheckIndex: indexing.check_index,
    Copy: movement.copy,
    DepthToSpace: movement.depth_to_space,
    Dot: dot.dot,
    Gather: indexing.gather,
    Iota: scan.iota,
    LookUp: look_up.look_up,
    Map: movement.elementwise,
    Pad: movement.pad,
    Pool: pool.pool,
    Recurrence: recurrence.recurrence,
    Reduce: reduce.reduce,
    Resize: resample.resize,
    Rowwise: rows.rowwise,
    Sample: sample.sample,
    Scan: scan.scan,
    Scatter: indexing.scatter,
    Search: search.search,
    Suppress: suppress.suppress,
}
# The operators whose kernels can take an epilogue.
HOSTS = (Conv, DepthToSpace, Dot, Pad, Pool, Reduce, Resize)
# Tensor cores err by about a third of the promise where they round operands to 11 bits, and by a tenth where
# they split float32. An activation may magnify that so much.
_MOST_SENSITIVITY = {"cut": 2, "split": 4}
# With fewer compute units, even a small input has enough large tiles for all.
_MANY_UNITS = 16
# The pixels and the width of the outputs for which kernels are chosen, where they must serve all sizes.
_LARGE, _SMALL = (1 << 22, 64), (1 << 11, 32)
_COLOURS = (1, 2, 3, 4)  # with more channels, a strided read wastes most of each sector
_MOST_CHOICES = 512  # that are remembered: more than a network has different layers


class Lowering:
    """For a graph that `prepare` has made."""

    def __init__(self, graph: Graph, numerics: Numerics, choose: Callable[[Problem], Method]) -> None:
        kinds = [type(node.op) for node in graph.nodes]
        # Converting a lone layer's input and output would take longer than the layer.
        self._order = NCHW if kinds.count(Conv) == 1 and Transpose not in kinds else NHWC
        self._numerics, remember = numerics, lru_cache(_MOST_CHOICES)
        self._choose, self._default = remember(choose), remember(lambda problem: candidates(problem)[0])
        # By their last inputs, since an epilogue brings labels of its own.
        products = (node for node in graph.nodes if isinstance(node.op, Conv | Dot | Recurrence))
        self._in_float32 = {node.inputs[-1] for node in products if keeps_float32(node, numerics)}

    def is_narrow(self, target: Target) -> bool:
        return target.dialect.has_tensor_cores and bool(half_type(self._numerics))

    def required_order(self, inner: set[Value], node: Node) -> Order | Literal["strided"] | None:
        match node.op:
            case Conv():
                return self._order
            # The result is wanted in NCHW, and is usually larger than what it is made from.
            case Resize() if node.output not in inner:
                return NCHW
            case DepthToSpace() if node.output not in inner and node.output.shape[1] in _COLOURS:
                return "strided"
            case Attention() | Dot() | Iota() | Suppress():
                return "strided"
            case Gather() | Scatter() if not node.inputs[1].is_known:
                return "strided"
        return None

    def step(self, setting: Setting, node: Node, number: int) -> Step:
        op, y = node.op, node.output
        facts = (y.shape, setting.layouts.order(y) == NHWC, node.labels)
        if isinstance(op, Conv):
            conv = Filter(op, *node.inputs[1:])
            problem, *smaller = self._problems(setting, node, conv)
            methods = [self._choose(problem), *map(self._default, smaller)]
            kernels = (method.kernel(setting, node, conv) for method in {m.name: m for m in methods}.values())
            return Step(tuple(kernels), *facts, (problem.signature, methods[0].name))
        if isinstance(op, Map):
            node = replace(node, inputs=node.inputs[:1], epilogue=Epilogue(op.expr, node.inputs[1:]))
        k = setting.builder()
        inputs: list[Tensor | int]
        if isinstance(op, WithPrologue):
            inputs, op = [Computed(k, setting, op.expr, node.inputs, node.inputs[op.whole])], op.host
        else:
            inputs = [
                Tensor(k, setting, x, broadcasts=_broadcast(node, i)) for i, x in enumerate(node.inputs)
            ]
        if isinstance(op, CheckIndex):
            inputs += [len(setting.layouts.inputs + setting.layouts.outputs), number]
        finish = Finish(k, setting, node)
        if special := self._special(setting, node):
            return Step((k.finish(special[0](op, finish, special[1], *inputs)),), *facts)
        return Step((k.finish(_KERNELS[type(op)](op, finish, *inputs)),), *facts)

    def _special(self, setting: Setting, node: Node) -> tuple[Callable[..., str], str] | None:
        """A kernel that not every device has, and the type that it multiplies."""
        target, half = setting.target, half_type(self._numerics)
        match node.op:
            case Attention():
                return attention.attention, half or "float16"
            case Dot() if self._may_round(target, node) and compute_type(node.inputs[0].dtype) == "float32":
                half = "float16" if {x.dtype for x in node.inputs} == {"float16"} else half
                if half and setting.specializer.assume(less(node.inputs[0].shape[-1], LONGEST_ROUNDED_SUM)):
                    return dot.dot_on_tensor_cores, half
            case Recurrence() if target.dialect.has_clusters and node.inputs[-1].array.shape[1] <= MOST_UNITS:
                return cluster_recurrence, half if half and self._may_round(target, node) else "float32"
        return None

    def _may_round(self, target: Target, node: Node) -> bool:
        """Whether its products may have all that the precision allows."""
        is_exact = self._numerics.method == "direct" or node.inputs[-1] in self._in_float32
        return target.dialect.has_tensor_cores and not is_exact

    def _problems(self, setting: Setting, node: Node, conv: Filter) -> list[Problem]:
        """At the present size; or else for large inputs, and perhaps for small ones too."""
        dtype, target, shape = node.inputs[0].dtype, setting.target, node.output.shape
        if target.builds_on_demand or not is_symbolic(shape):
            batch, _, *spatial = (max(size, 1) for size in setting.specializer.sizes.shape(shape))
            sizes = [(batch * prod(spatial), spatial[-1])]
        else:
            sizes = [_LARGE, _SMALL][: 1 + (target.compute_units >= _MANY_UNITS)]
        settled = (Geometry.of(conv, dtype), dtype, self._order == NCHW, self._floats(target, node, conv))
        epilogue = instruction_count(node.epilogue.expr, setting.is_narrow) if node.epilogue else 0
        return [Problem(*settled, target, setting.wide, epilogue, *size) for size in sizes]

    def _floats(self, target: Target, node: Node, conv: Filter) -> Floats:
        numerics, dtype = self._numerics, node.inputs[0].dtype
        if (
            not target.dialect.has_tensor_cores
            or conv.integer
            or not conv.finite
            or numerics.method == "direct"
        ):
            return "whole"
        precision = numerics.precision if self._may_round(target, node) else "float32"
        if precision in ("float16", "bfloat16"):
            return "cut"
        magnified = (
            sensitivity(node.epilogue.expr, conv) if node.epilogue and not node.epilogue.operands else 1
        )
        if magnified <= _MOST_SENSITIVITY["cut"] and (dtype != "float32" or precision == "tfloat32"):
            return "cut"
        return "split" if dtype == "float32" and magnified <= _MOST_SENSITIVITY["split"] else "whole"


def _broadcast(node: Node, index: int) -> Dims:
    """The shape at whose positions a kernel reads an input, if that may be larger than its own."""
    own, shape = node.inputs[index].shape, node.output.shape
    match node.op:
        case Map() | Dot() | Gather() | Sample():
            return shape
        case Search():
            return (*shape[:-1], own[-1])
        case Scatter():
            return node.inputs[2].shape
        case Attention(axis) if index < 3:
            return (*with_item(shape, axis, own[axis])[:-1], own[-1])
        case Attention(axis):
            return (*shape[:-1], node.inputs[1].shape[axis])
        case Rowwise(axis):
            return with_item(shape, axis, own[axis])
    return ()


def inner_tensors(graph: Graph) -> set[Value]:
    """All but those that reach the outputs only through operators that keep any order."""
    inner: set[Value] = set()
    for node in reversed(graph.nodes):
        if not isinstance(node.op, DepthToSpace | Map | Resize) or node.output in inner:
            inner.update(tensors_of(node))
    return inner
