"""Turns each node into kernels."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from upfold.algorithms.resize_taps import Taps, padding_taps, resize_taps
from upfold.backends.axes import INTERLEAVED, PLANAR, Order, X
from upfold.backends.gpu.codegen.builder import Kernel, Shapes
from upfold.backends.gpu.kernels import indexing, movement, pooling
from upfold.backends.gpu.kernels.resample import resample
from upfold.backends.gpu.kernels.tensors import Finish, Setting, Tensor
from upfold.backends.gpu.lowering.problem import Method, Problem
from upfold.backends.sensitivity import sensitivity
from upfold.backends.shapes import reshape_order
from upfold.ir.expr.core import Operand, nodes
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.indexing import ArgMax, Take
from upfold.ir.ops.movement import Copy, DepthToSpace, Pad
from upfold.ir.ops.pooling import Pool, Reduce
from upfold.ir.ops.resize import Resize
from upfold.support.types import Layout

# The operators whose kernels can take an epilogue.
HOSTS = (Convolution, Resize, Pool, Reduce, Pad, DepthToSpace)
# Tensor cores err by about a quarter of the promise where they round weights to float16, and by a tenth where
# they split float32. An activation may magnify that so much.
_MOST_SENSITIVITY = {"float16": 2, "float32": 4}


class Lowering:
    """With `exact`, the operands of products are never rounded."""

    def __init__(
        self, graph: Graph, layout: Layout, exact: bool, choose: Callable[[Problem], Method]
    ) -> None:
        convolutions = sum(isinstance(node.op, Convolution) for node in graph.nodes)
        # Converting a lone layer's input and output would take longer than the layer.
        self._order = PLANAR if convolutions == 1 and layout == "channels_first" else INTERLEAVED
        self._exact, self._choose = exact, choose
        self._methods: dict[Problem, Method] = {}

    def required_order(self, node: Node) -> Order | None:
        return self._order if isinstance(node.op, Convolution) else reshape_order(node.op)

    def kernels(self, setting: Setting, node: Node) -> list[Kernel]:
        """For large inputs, and perhaps another for small ones."""
        problem = self.problem(setting, node)
        if problem is None:
            return [_kernel(setting, node)]
        if problem not in self._methods:
            self._methods[problem] = self._choose(problem)
        return self._methods[problem].kernels(setting, node)

    def problem(self, setting: Setting, node: Node) -> Problem | None:
        op, dtype, expr = node.op, setting.layouts.dtypes[node.inputs[0]], node.epilogue
        if not isinstance(op, Convolution):
            return None
        rounds = setting.target.dialect.has_tensor_cores and not op.integer and op.finite and not self._exact
        if rounds and expr and not any(isinstance(part, Operand) and part.index for part in nodes(expr)):
            rounds = sensitivity(expr, op) <= _MOST_SENSITIVITY[dtype]
        return Problem(op, dtype, self._order == PLANAR, rounds, setting.target, setting.wide)


def variant(node: Node, shapes: Shapes) -> Hashable:
    """What the node's kernel takes from the shapes, beside their ranks and channel counts."""
    if isinstance(node.op, Resize):
        return tuple([axis for axis, _ in node.op.changed_axes(shapes[node.inputs[0]])])
    if isinstance(node.op, Elementwise):
        return tuple([shapes[name] == shapes[node.output] for name in node.inputs])
    return None


def _kernel(setting: Setting, node: Node) -> Kernel:
    k, op, name = setting.builder(), node.op, node.inputs[0]
    if isinstance(op, Elementwise):
        node = replace(node, epilogue=op.expr)
    source = Tensor(k, setting, name, broadcasts=isinstance(op, Elementwise))
    finish = Finish(k, setting, node)
    match op:
        case Copy() if source.order != finish.output.order and source.channels > 1:
            movement.relayout(source, finish.output)
            return k.finish("from planes" if source.order == PLANAR else "to planes")
        case Copy() | Elementwise():
            movement.copy(source, finish)
            return k.finish("copy" if isinstance(op, Copy) else "elementwise")
        case Resize():
            axes = [axis for axis, _ in op.changed_axes(setting.shapes[name])]
            taps = {source.axes[axis]: partial(_resize_taps, op, name, axis) for axis in axes}
            resample(source, finish, taps, op.mode == "linear")
            return k.finish(f"{op.mode} resize of axes {axes}")
        case Pad(mode="constant"):
            movement.pad(op, source, finish)
            return k.finish("pad")
        case Pad():
            axes = [axis for axis, pads in enumerate(op.pads) if any(pads)]
            taps = {source.axes[axis]: partial(_padding_taps, op, name, axis) for axis in axes}
            resample(source, finish, taps, linear=False)
            return k.finish(f"{op.mode} padding of axes {axes}")
        case DepthToSpace():
            movement.depth_to_space(op, source, finish)
            return k.finish("depth to space")
        case Pool():
            pooling.pool(op, source, finish)
            return k.finish(f"{op.statistic} pooling")
        case Reduce():
            axes = [source.axes[axis] for axis in sorted(op.axes)]
            if axes == [X]:
                pooling.reduce_rows(op.statistic, source, finish)
            else:
                pooling.reduce_in_order(op.statistic, axes, source, finish)
            return k.finish(f"{op.statistic} over axes {list(op.axes)}")
        case ArgMax():
            indexing.find_largest(source.axes[op.axis], source, finish)
            return k.finish("arg max")
        case Take():
            indexing.look_up(source, Tensor(k, setting, node.inputs[1]), finish)
            return k.finish("look up")
    raise NotImplementedError(op)


def _resize_taps(op: Resize, name: str, axis: int, shapes: Shapes) -> Taps:
    return resize_taps(op.placed(shapes), shapes[name], axis)


def _padding_taps(op: Pad, name: str, axis: int, shapes: Shapes) -> Taps:
    return padding_taps(op, shapes[name], axis)
