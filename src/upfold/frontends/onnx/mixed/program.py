"""Runs a model's parts in turn, each in upfold or in ONNX Runtime."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upfold.backends import cpu
from upfold.backends.checkpoints import checkpoint
from upfold.frontends.onnx.convert import import_cut
from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.departures import MAY_DEPART, departs_at, departs_at_some_sizes
from upfold.frontends.onnx.file import ModelFile, element_code
from upfold.frontends.onnx.gain import HAND_OVER_SECONDS
from upfold.frontends.onnx.mixed.host import HostError, HostPart, HostSettings, host_parts
from upfold.frontends.onnx.partition import Part, has_convolutions, partition
from upfold.frontends.onnx.randomness import random_nodes
from upfold.frontends.onnx.schema import TypeProto
from upfold.frontends.onnx.signature import describe_value
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.onnx.submodel import infer_types, tensor_type
from upfold.frontends.onnx.survey import Survey, survey, without_doubtful_sizes
from upfold.frontends.refusals import Refusals
from upfold.ir.passes import optimize
from upfold.runtime.devices import make_program
from upfold.runtime.explain import printable
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error, OutOfMemory
from upfold.support.lazy import cached_property
from upfold.support.types import Array, Method, Shape

log = logging.getLogger("upfold.onnxruntime")

NO_CONVOLUTION = "the model has no convolution"
_MOST_SIZES = 64  # as many as a program keeps plans for


class Declined(Error):
    """A planned refusal: ONNX Runtime is to run the whole model, and its answer or error is the model's."""


@dataclass(frozen=True)
class Settings:
    host: HostSettings
    method: Method = "auto"
    device: str = "cpu"
    threads: int | None = None  # upfold's; None follows `set_num_threads`
    repeatable: bool = False  # whether earlier calls must have no say in where a call runs


class Region:
    """A part that upfold runs."""

    def __init__(self, file: ModelFile, part: Part, settings: Settings) -> None:
        imported = import_cut(file, part.cut, part.inputs)
        if imported.graph_for:
            raise Error("a region computes with its inputs' sizes")
        self.inputs, self.outputs = part.cut.inputs, part.cut.outputs
        self._input_infos, self._output_infos = imported.inputs, imported.outputs
        self._graph = optimize(imported.graph)
        nodes = self._graph.nodes if file.like_onnxruntime else ()
        self._doubtful = [node for node in nodes if departs_at_some_sizes(node.op)]
        self._sound_sizes: deque[list[Shape]] = deque(maxlen=_MOST_SIZES)
        self.program = make_program(
            self._graph, "channels_first", settings.method, settings.device, imported.varies, settings.threads
        )

    def arrays(self, values: Mapping[str, Any]) -> tuple[Array, ...]:
        arrays = [_as_planned(info, values[info.name]) for info in self._input_infos]
        return tuple([a if a.flags.carray else np.require(a, requirements=["C", "ALIGNED"]) for a in arrays])

    def run(self, values: Mapping[str, Any]) -> Sequence[Array]:
        arrays = self.arrays(values)
        if self._doubtful and (sizes := [array.shape for array in arrays]) not in tuple(self._sound_sizes):
            self._check_sizes(arrays)
            self._sound_sizes.append(sizes)
        try:
            return self.program.run(arrays)
        except Error as error:
            if not isinstance(error, OutOfMemory | Declined):
                self._check_sizes(arrays)
            raise

    def output_types(self) -> dict[str, TypeProto]:
        return {
            info.name: tensor_type(element_code(info.dtype), (None,) * len(info.shape))
            for info in self._output_infos
        }

    def _check_sizes(self, arrays: tuple[Array, ...]) -> None:
        """ONNX Runtime takes some sizes that the specification does not, such as empty ones."""
        try:
            shapes = self._graph.infer_shapes([array.shape for array in arrays])
        except Error as error:
            raise Declined(f"upfold does not take these sizes: {error}") from None
        for node in self._doubtful:
            if departs_at(node.op, shape := shapes[node.inputs[0]]):
                raise Declined(f"it treats node {node.labels[0]!r} in its own way for shape {shape}")


def _as_planned(info: TensorInfo, value: Any) -> Array:
    if not isinstance(value, np.ndarray) or value.dtype != info.dtype or not info.fits(value.shape):
        raise Declined(f"tensor {info.name!r} is not what ONNX's inference made of it")
    return value


class MixedProgram:
    """It has no `steps` if no part is worth taking. Only `Declined` asks for ONNX Runtime's answer."""

    def __init__(self, file: ModelFile, cut: Cut, settings: Settings) -> None:
        self.file, self.cut, self.settings = file, cut, settings
        self.part_types: dict[str, TypeProto] = {}  # with what the parts know of their ends
        self.steps = self._prepare() if any(node.op_type in MAY_DEPART for node in cut.nodes) else []
        last_use = {name: index for index, (_, step) in enumerate(self.steps) for name in step.inputs}
        returned = set(cut.outputs)
        self._spent = [
            [name for name in step.inputs if last_use[name] == index and name not in returned]
            for index, (_, step) in enumerate(self.steps)
        ]
        self._takes_any_size = bool(self.steps) and (
            settings.device != "cpu"
            or settings.repeatable
            or bool(self.survey.reserved)
            or bool(random_nodes(file, cut))  # the whole model would repeat the parts' noise
        )
        self._too_few_elements, self._last_reason = -1, ""
        if log.isEnabledFor(logging.INFO):
            for part, step in self.steps:
                if isinstance(step, HostPart) and part.own:
                    log.info("ONNX Runtime runs a part, because %s", self.why_handed_over(part.own))

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedProgram, (self.file, self.cut, self.settings)

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        return infer_types(self.file, self.cut)

    @cached_property
    def survey(self) -> Survey:
        return survey(self.file, self.cut, self.types)

    @cached_property
    def whole_part(self) -> HostPart:
        return HostPart.alone(self.file, self.cut, self.types, self.settings.host)

    @cached_property
    def _why_no_steps(self) -> str:
        return self.why_handed_over(self.cut.nodes) if has_convolutions(self.cut) else NO_CONVOLUTION

    def run(self, inputs: Mapping[str, Any], run_options: Any = None) -> dict[str, Any]:
        """Every output by name. `run_options` are ONNX Runtime's."""
        values = dict(inputs)
        for index, _ in enumerate(self.run_steps(values, run_options)):
            for name in self._spent[index]:
                del values[name]
        return {name: values[name] for name in self.cut.outputs}

    def run_steps(
        self, values: dict[str, Any], run_options: Any = None
    ) -> Iterator[tuple[Part, Region | HostPart]]:
        """Each step after it has added its results to `values`, which start as the inputs."""
        if not self.steps:
            raise Declined(self._why_no_steps)
        elements = sum([value.size for value in values.values() if isinstance(value, np.ndarray)])
        if elements > self._too_few_elements:
            saved = 0.0
            for part, step in self.steps:
                checkpoint()
                if isinstance(step, Region):
                    results = step.run(values)
                    size = sum([values[name].size for name in step.inputs])
                    saved += part.saving_per_element * size - HAND_OVER_SECONDS
                else:
                    results = self._run_host(step, values, run_options)
                values.update(zip(step.outputs, results, strict=True))
                yield part, step
            if saved > 0 or self._takes_any_size:
                return
            # This call too, or its last digits would differ from the next one's.
            self._too_few_elements = max(self._too_few_elements, elements)
        raise Declined("the inputs are too small to pay for the hand-overs")

    def whole_instead(self, refusal: Declined) -> HostPart:
        # Work that was asked of another device must not move to the CPU unnoticed.
        if self.settings.device != "cpu":
            raise refusal
        self.note(refusal)
        return self.whole_part

    def note(self, refusal: Declined) -> None:
        """Logs why a call goes to ONNX Runtime, unless the last one went for the same reason."""
        if (reason := str(refusal)) != self._last_reason:
            self._last_reason = reason
            log.info("ONNX Runtime runs the whole model, because %s", printable(reason))

    def why_handed_over(self, nodes: Sequence[SourceNode]) -> str:
        refusals = Refusals()
        for node in nodes:
            if node in self.survey.refused:
                refusals.add_operator(node.op_type, self.survey.refused[node])
        return printable(f"upfold does not run {refusals}") if refusals else "upfold would gain too little"

    def release_memory(self) -> None:
        """That of the regions' intermediate tensors and results, which the next run would use again."""
        for _, step in self.steps:
            if isinstance(step, Region) and isinstance(step.program, cpu.Program):
                step.program.release_memory()

    def _run_host(self, step: HostPart, values: Mapping[str, Any], run_options: Any) -> Sequence[Any]:
        cpu.rest_workers()
        try:
            return step.run(values, run_options)
        except HostError:
            for name in step.inputs:
                if (info := describe_value(name, self.types.get(name))).dtype != object:
                    _as_planned(info, values[name])
            raise

    def _prepare(self) -> list[tuple[Part, Region | HostPart]]:
        if reserved := self.survey.reserved:
            self.types = without_doubtful_sizes(self.cut, self.types, reserved)
            self.survey = survey(self.file, self.cut, self.types)
        parts = partition(self.cut, self.survey, self.settings.host.threads)
        regions = [Region(self.file, part, self.settings) for part in parts if part.is_upfolds]
        if not regions:
            return []
        types = self.part_types = dict(self.types)
        for region in regions:
            for name, made in region.output_types().items():
                if name not in types or not types[name].tensor_type.HasField("shape"):
                    types[name] = made
        cuts = [part.cut for part in parts if not part.is_upfolds]
        ours, theirs = iter(regions), iter(host_parts(self.file, cuts, types, self.settings.host))
        return [(part, next(ours) if part.is_upfolds else next(theirs)) for part in parts]
