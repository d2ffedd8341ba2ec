"""A graph's steps, for inputs of about one size: what runs together, in which boxes, and in which memory."""

from collections.abc import Mapping
from functools import partial
from math import prod

from upfold.backends.axes import Box, C, as_box
from upfold.backends.cpu.boxes import scratch_bytes
from upfold.backends.cpu.chains import Step, form_steps, tensors_read
from upfold.backends.cpu.codegen.jit import load_functions
from upfold.backends.cpu.codegen.records import Packed, aligned_copy
from upfold.backends.cpu.execution.task import scratch_for_views
from upfold.backends.cpu.kernels.storage import item_bytes
from upfold.backends.cpu.lowering.nodes import Lowering
from upfold.backends.cpu.recipes import typed_calls, view_count, write_recipe
from upfold.backends.cpu.stage import SizedTable, Tensor
from upfold.backends.cpu.target import Target
from upfold.backends.layouts import lay_out
from upfold.backends.report import StepReport
from upfold.ir.graph import Graph
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.support.lazy import cached_property
from upfold.support.types import Array, Layout, Shape

_PAGE = 4096
# A box that spans an axis may grow this much with the input, rather than being cut.
_STRETCH = 3
# Up to this, a step's scratch is not worth working out again for each size: untouched pages cost nothing.
_AMPLE_SCRATCH = 32 << 20


class Schedule:
    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        layout: Layout,
        lowering: Lowering,
        target: Target,
        threads: int,
    ) -> None:
        self.graph, self.threads, self._target = graph, threads, target
        self.input_shapes = [shapes[name] for name in graph.inputs]
        required = partial(lowering.required_order, shapes)
        self.layouts = layouts = lay_out(attach_epilogues(graph, shapes), shapes, layout, required)
        shapes = self.layouts.with_twins(shapes)
        tensors = {
            name: Tensor(_extent(shapes[name]), order, layouts.dtypes[name])
            for name, order in layouts.orders.items()
        }
        stages = [
            lowering.stage(node, shapes, layouts) for node in layouts.nodes if as_box(shapes[node.output])[C]
        ]
        self.steps = form_steps(stages, graph.outputs, layouts.inside, tensors, target, threads)
        self.extents = [tensors[step.output].extent for step in self.steps]
        self.most_units = [
            _most_units(step, extent) for step, extent in zip(self.steps, self.extents, strict=True)
        ]
        self._nominal = tensors
        self._scratch_bounds = [self._scratch(index, {}) for index in range(len(self.steps))]
        self.item_bytes = {name: item_bytes(tensor.dtype) for name, tensor in tensors.items()}
        self.buffers = layouts.shared_buffers(
            ((step.output, *tensors_read(step.stage)) for step in self.steps),
            {name: prod(tensor.extent) * self.item_bytes[name] for name, tensor in tensors.items()},
        )
        # The rows of a plan's table of tensors. An array is a constant, stored in the order of its reader.
        self.tensors: list[str | SizedTable | Array] = []
        self._numbers: dict[str | int, int] = {}

    def scratch_bytes(self, shapes: Mapping[str, Shape]) -> int:
        """For each thread. With long dilations, a bound for all sizes can be more than the system grants."""
        bounds = self._scratch_bounds
        if max(bounds, default=0) > _AMPLE_SCRATCH:
            extents = {name: _extent(shape) for name, shape in shapes.items()}
            bounds = [self._scratch(i, extents) if n > _AMPLE_SCRATCH else n for i, n in enumerate(bounds)]
        return max(bounds, default=0)

    def reports(self, shapes: Mapping[str, Shape]) -> list[StepReport]:
        shapes, reports = self.layouts.with_twins(shapes), []
        for step in self.steps:
            stages = step.stage.in_running_order()
            labels = tuple(dict.fromkeys(label for stage in stages for label in stage.labels))
            methods = tuple(stage.description for stage in stages)
            # Without the matrix unit, AMX's kernels are those of the set that it extends.
            is_plain = self._target.isa.name == "amx" and not any("matrix unit" in text for text in methods)
            where = f"cpu {'avx512vnni' if is_plain else self._target.isa.name}"
            reports.append(StepReport(labels, methods, shapes[step.output], where))
        return reports

    @cached_property
    def recipes(self) -> list[Packed]:
        """Packs the weights and compiles the kernels. It also fills `tensors`."""
        stages = [stage for step in self.steps for stage in step.stage.in_running_order()]
        calls = {stage: typed_calls(stage, self._nominal) for stage in stages}
        functions = load_functions(
            self._target.isa, (kernel for some in calls.values() for kernel, _ in some)
        )
        return [write_recipe(step, self._number, self._nominal, calls, functions) for step in self.steps]

    @cached_property
    def constants(self) -> dict[str, Array]:
        layouts, read = self.layouts, {name for step in self.steps for name in tensors_read(step.stage)}
        return {
            name: aligned_copy(layouts.constant_in_order(name), array.dtype)
            for name, array in layouts.constants.items()
            if name in read
        }

    def _scratch(self, index: int, extents: Mapping[str, Box]) -> int:
        """For one step, at the size that `extents` give, or without them at any."""
        step = self.steps[index]
        box = [n * unit for n, unit in zip(self.most_units[index], step.cut.unit, strict=True)]
        for axis in step.cut.vector_axes:
            box[axis] += step.cut.unit[axis]
        box[C] = min(box[C], self.extents[index][C])
        largest = tuple(map(min, box, extents.get(step.output, box)))
        size = sum(scratch_bytes(step.stage, largest, self._nominal, extents))
        return -(-(size + scratch_for_views(view_count(step.stage))) // _PAGE) * _PAGE

    def _number(self, tensor: str | SizedTable | Array) -> int:
        key = tensor if isinstance(tensor, str) else id(tensor)
        if key not in self._numbers:
            # In this order, Ctrl-C in between does no harm.
            self.tensors.append(tensor)
            self._numbers[key] = len(self.tensors) - 1
        return self._numbers[key]


def _extent(shape: Shape) -> Box:
    """An empty tensor needs no work, but its steps must suit the next input too."""
    return tuple(max(n, 1) for n in as_box(shape))


def _most_units(step: Step, extent: Box) -> list[int]:
    """The largest box that the scratch will hold."""
    units = step.cut.units(extent)
    most = [
        -(-n // boxes) if boxes > 1 else n * _STRETCH for n, boxes in zip(units, step.cut.boxes, strict=True)
    ]
    return [1 if size == 1 else n for n, size in zip(most, extent, strict=True)]
