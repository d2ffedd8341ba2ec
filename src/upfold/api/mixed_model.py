"""What `upfold.load` returns for a model that needs ONNX Runtime."""

from collections.abc import Mapping
from typing import Any, NoReturn

from upfold.api.model import Model
from upfold.backends.cpu import check_settings, get_num_threads
from upfold.backends.report import StepReport, Tuned
from upfold.frontends.onnx.cut import Cut, cut_graph
from upfold.frontends.onnx.file import ModelFile
from upfold.frontends.onnx.importer import import_cut
from upfold.frontends.onnx.mixed.program import mixed_program
from upfold.frontends.onnx.mixed.survey import Survey
from upfold.frontends.onnx.signature import declared_types, describe_value
from upfold.ir.graph import Graph
from upfold.runtime.arguments import check_shape, in_order
from upfold.runtime.arrays import as_array, to_numpy
from upfold.runtime.devices import tune_program
from upfold.runtime.explain import printable
from upfold.runtime.handover.host import HOST, HostSettings
from upfold.runtime.handover.program import Settings
from upfold.runtime.handover.region import Declined, Region
from upfold.runtime.handover.reports import explain_parts, profile_parts, trace
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.types import Array, Numerics


class MixedModel(Model):
    """`refusal` says why upfold cannot run it alone."""

    def __init__(self, file: ModelFile, cut: Cut, numerics: Numerics, device: str, refusal: str) -> None:
        self._layout, self._device, self._refusal = "channels_first", device, refusal
        self._file, self._cut = file, cut
        check_settings()
        try:
            self._mixed = mixed_program(
                file, cut, Settings(HostSettings(get_num_threads()), numerics, device)
            )
            if not self._mixed.steps and device != "cpu":
                raise Error(f"No part of it is worth running on {device}: use device='cpu'")
            if not self._mixed.steps:
                self._mixed.whole_part  # noqa: B018 - a file that cannot run is refused now
        except Error as error:
            raise type(error)(f"{refusal}. {error}") from None
        types = declared_types(file.model.graph, [*cut.inputs, *cut.outputs])
        if not all(name in types for name in cut.outputs):
            types = Survey(file, cut).types | types
        self._inputs = tuple(describe_value(name, types.get(name)) for name in cut.inputs)
        self._outputs = tuple(describe_value(name, types.get(name)) for name in cut.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedModel, (self._file, self._cut, self._mixed.settings.numerics, self._device, self._refusal)

    def explain(self, shapes: Mapping[str, Any]) -> str:
        """What runs where, and its share of the products.

        Sizes may depend on the data, so the model is run once: on ones, or on arrays given instead of shapes.
        """
        arrays = tuple(map(self._sample, self._inputs, in_order(self._inputs, shapes)))
        return explain_parts(self._mixed, self._by_name(arrays))

    def stream(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse_pieces()

    def map_tiles(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse_pieces()

    def _imported_regions(self) -> list[Graph]:
        """They are imported again, because a region keeps only what the passes made of it."""
        file, regions = self._file, [step for step in self._mixed.steps if isinstance(step, Region)]
        return [
            import_cut(
                file, cut_graph(file.model.graph, region.inputs, region.outputs), region.expected
            ).graph
            for region in regions
        ]

    def _refuse_pieces(self) -> NoReturn:
        survey = Survey(self._file, self._cut)
        node = next(iter(survey.refused), None)
        cause, ends = self._refusal, "the names of tensors"
        if node:
            cause = f"{HOST} runs node {node.label!r} ({printable(node.op_type)})"
            stored = {*(it.output for it in survey.free), *(it.name for it in self._cut.initializers)}
            before = [name for name in node.inputs if name and name not in stored]
            after = [name for name in node.outputs if name in self._cut.used]
            ends += f", such as outputs={before} to end before that node, or inputs={after} to start after it"
        raise Error(
            f"only a model that upfold runs by itself can be split, and {cause}. "
            f"Cut out the convolutional part by giving load {ends}"
        )

    def _run(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        inputs = self._by_name(arrays)
        try:
            results = self._mixed.run(inputs)
        except Declined as refusal:
            results = self._mixed.run_whole(inputs, refusal)
        return tuple([results[info.name] for info in self._outputs])

    def _profile(self, arrays: tuple[Array, ...], repeats: int) -> list[tuple[StepReport, float]]:
        return list(profile_parts(self._mixed, self._by_name(arrays), repeats))

    def _tune(self, arrays: tuple[Array, ...], tries: int) -> Tuned:
        steps, values, _ = trace(self._mixed, self._by_name(arrays))
        tuned = [
            tune_program(step.program, self._device, step.arrays(values), tries)
            for step in steps
            if isinstance(step, Region)
        ]
        return Tuned.total(tuned)

    def _by_name(self, arrays: tuple[Array, ...]) -> dict[str, Any]:
        return dict(zip(self._cut.inputs, arrays, strict=True))

    def _array(self, info: TensorInfo, value: Any) -> Any:
        name = f"input {info.name!r}"
        if info.dtype == object and not info.has_shape:
            return value  # a sequence, map or optional value, which ONNX Runtime checks
        array = as_array(name, value, info.dtype) if info.dtype.kind in "iuf" else to_numpy(name, value)
        check_shape(info, array.shape)
        return array

    def _sample(self, info: TensorInfo, value: Any) -> Any:
        return self._array(info, value) if info.dtype == object else super()._sample(info, value)
