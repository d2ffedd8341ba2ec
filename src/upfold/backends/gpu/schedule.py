"""A graph's kernels, for inputs of any batch and spatial size."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod

import numpy as np

from upfold.backends.axes import C, as_box
from upfold.backends.gpu.codegen.builder import Kernel, Shapes, Sized
from upfold.backends.gpu.kernels.tensors import Setting
from upfold.backends.gpu.lowering.nodes import HOSTS, Lowering, variant
from upfold.backends.gpu.target import Target
from upfold.backends.layouts import lay_out
from upfold.backends.report import StepReport
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.pooling import Pool
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.support.types import Layout

# Kernels work out offsets for outputs a little past the edge too: up to this many strides.
_OVERHANG = 16
_LEAST_BUSY = 0.6


@dataclass(frozen=True)
class Step:
    node: Node
    kernels: list[Kernel]

    def at(self, shapes: Shapes, target: Target) -> tuple[Kernel, Sized]:
        """The kernel with the largest tiles that still has work for most compute units."""
        for kernel in self.kernels:
            sized = kernel.at(shapes)
            if sized.work_items >= kernel.threads * target.compute_units * _LEAST_BUSY:
                break
        return kernel, sized


class Schedule:
    def __init__(
        self, graph: Graph, shapes: Shapes, layout: Layout, lowering: Lowering, target: Target
    ) -> None:
        self.target = target
        self.layouts = layouts = lay_out(
            attach_epilogues(graph, shapes, HOSTS), shapes, layout, lowering.required_order
        )
        self.setting = setting = Setting(target, layouts, layouts.with_twins(shapes), _is_wide(graph, shapes))
        nodes = [node for node in layouts.nodes if as_box(setting.shapes[node.output])[C]]
        self.steps = [Step(node, lowering.kernels(setting, node)) for node in nodes]
        self.constants = {name: layouts.constant_in_order(name) for name in layouts.constants}
        sizes = {name: self.size(name, setting.shapes) for name in layouts.orders}
        self.buffers = layouts.shared_buffers(((node.output, *node.inputs) for node in nodes), sizes)

    def size(self, name: str, shapes: Shapes) -> int:
        """In bytes."""
        return prod(shapes[name]) * np.dtype(self.layouts.dtypes[name]).itemsize

    def reports(self, shapes: Shapes, where: str) -> list[StepReport]:
        shapes = self.layouts.with_twins(shapes)
        return [
            StepReport(
                step.node.labels,
                (step.at(shapes, self.target)[0].description,),
                shapes[step.node.output],
                where,
            )
            for step in self.steps
        ]


def schedule_key(graph: Graph, shapes: Shapes) -> Hashable:
    """One schedule serves all shapes that have the same."""
    channels = tuple([(len(shape), as_box(shape)[C]) for shape in shapes.values()])
    return channels, tuple([variant(node, shapes) for node in graph.nodes]), _is_wide(graph, shapes)


def _is_wide(graph: Graph, shapes: Shapes) -> bool:
    """Whether some offset may not fit 32 bits."""
    # An empty tensor's strides are numbers of a kernel too.
    largest = max(prod(filter(None, shape)) for shape in shapes.values())
    for node in graph.nodes:
        if isinstance(node.op, Convolution | Pool):
            for batch, channels, *sizes in (shapes[node.inputs[0]], shapes[node.output]):
                padded = (
                    size + sum(map(abs, w.pads(size))) + 2 * w.span + _OVERHANG * w.stride * w.dilation
                    for size, w in zip(sizes, node.op.windows, strict=True)
                )
                largest = max(largest, (batch + 1) * channels * prod(padded) // 2)
            largest = max(largest, 16 * node.op.weight.size if isinstance(node.op, Convolution) else 0)
    return largest >= 2**30
