"""Runs a model's parts in turn, each in upfold or in ONNX Runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from upfold.backends.cpu import rest_workers
from upfold.errors import Error
from upfold.graph.passes import optimize
from upfold.hardware import make_program
from upfold.importers.imported import TensorInfo
from upfold.importers.limits import OverLimit
from upfold.importers.onnx.convert import import_cut
from upfold.importers.onnx.cut import Cut
from upfold.importers.onnx.file import ModelFile, element_code
from upfold.importers.onnx.gain import HAND_OVER_SECONDS
from upfold.importers.onnx.partition import Part, has_convolutions, partition
from upfold.importers.onnx.schema import TypeProto
from upfold.importers.onnx.source_node import SourceNode
from upfold.importers.onnx.submodel import infer_types, tensor_type
from upfold.importers.onnx.survey import survey
from upfold.lazy import cached_property
from upfold.mixed.host import HostPart, HostSettings
from upfold.ops.base import Array, Method


@dataclass(frozen=True)
class Settings:
    host: HostSettings
    method: Method = "auto"
    device: str = "cpu"
    threads: int | None = None  # upfold's; None follows `set_num_threads`


class Region:
    """A part that upfold runs."""

    def __init__(self, file: ModelFile, part: Part, settings: Settings) -> None:
        imported = import_cut(file, part.cut, part.inputs)
        if imported.graph_for:
            raise Error("a region computes with its inputs' sizes")
        self.inputs, self.outputs, self.infos = part.cut.inputs, part.cut.outputs, imported
        self.program = make_program(
            optimize(imported.graph),
            "channels_first",
            settings.method,
            settings.device,
            imported.varies,
            settings.threads,
        )

    def arrays(self, values: Mapping[str, Any]) -> tuple[Array, ...]:
        return tuple([_as_planned(info, values[info.name]) for info in self.infos.inputs])

    def run(self, values: Mapping[str, Any]) -> Sequence[Array]:
        return self.program.run(self.arrays(values))

    def output_types(self) -> dict[str, TypeProto]:
        outputs = self.infos.outputs
        return {
            info.name: tensor_type(element_code(info.dtype), (None,) * len(info.shape)) for info in outputs
        }


def _as_planned(info: TensorInfo, value: Any) -> Array:
    if not isinstance(value, np.ndarray) or value.dtype != info.dtype or not info.fits(value.shape):
        raise Error(f"tensor {info.name!r} is not what ONNX's inference made of it")
    return value if value.flags.carray else np.require(value, requirements=["C_CONTIGUOUS", "ALIGNED"])


class MixedProgram:
    """`whole` runs all of the cut in ONNX Runtime, given the inputs by name.

    It takes the inputs that are too small to pay for the hand-overs, and those that a part refuses: its
    answer or its error is then the model's.
    """

    def __init__(
        self,
        file: ModelFile,
        cut: Cut,
        settings: Settings,
        whole: Callable[[Mapping[str, Any]], list[Any]] | None = None,
    ) -> None:
        self.file, self.cut, self.settings, self._given_whole = file, cut, settings, whole
        self.steps: list[tuple[Part, Region | HostPart]] = []
        if has_convolutions(cut):
            with self._unless_refused():
                self.steps = list(self._prepare())
        last_use = {name: index for index, (_, step) in enumerate(self.steps) for name in step.inputs}
        returned = set(cut.outputs)
        self._spent = [
            [name for name in step.inputs if last_use[name] == index and name not in returned]
            for index, (_, step) in enumerate(self.steps)
        ]
        self._too_few_elements = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedProgram, (self.file, self.cut, self.settings)

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        return infer_types(self.file, self.cut)

    @cached_property
    def whole_part(self) -> HostPart:
        return HostPart(self.file, self.cut, self.types, self.settings.host)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name."""
        elements = sum([value.size for value in inputs.values() if isinstance(value, np.ndarray)])
        if self.steps and elements > self._too_few_elements:
            with self._unless_refused():
                results, saved = self._run_parts(dict(inputs))
                if saved > 0 or self.settings.device != "cpu":
                    return results
                # Run it again, or this call's last digits would differ from the next one's.
                self._too_few_elements = max(self._too_few_elements, elements)
        whole = (self._given_whole or self.whole_part.run)(inputs)
        return dict(zip(dict.fromkeys(self.cut.outputs), whole, strict=True))

    def first_foreign_node(self) -> SourceNode | None:
        """The first that upfold cannot run."""
        found = survey(self.file, self.cut, self.types)
        return next(
            (node for node in self.cut.nodes if node not in found.supported and node not in found.free), None
        )

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            # Work that was asked of another device must not move to the CPU unnoticed.
            if self.settings.device != "cpu" or isinstance(error, OverLimit):
                raise

    def _run_parts(self, values: dict[str, Any]) -> tuple[dict[str, Any], float]:
        """Also gives about how many seconds that saved."""
        saved = 0.0
        for (part, step), spent in zip(self.steps, self._spent, strict=True):
            if isinstance(step, Region):
                results = step.run(values)
                saved += (
                    part.saving_per_element * sum([values[name].size for name in step.inputs])
                    - HAND_OVER_SECONDS
                )
            else:
                rest_workers()
                results = step.run(values)
            values.update(zip(step.outputs, results, strict=True))
            for name in spent:
                del values[name]
        return {name: values[name] for name in self.cut.outputs}, saved

    def _prepare(self) -> Iterator[tuple[Part, Region | HostPart]]:
        types = dict(self.types)
        parts = partition(self.file, self.cut, types, self.settings.host.threads)
        for part in parts if any(part.is_upfolds for part in parts) else ():
            step: Region | HostPart = (
                Region(self.file, part, self.settings)
                if part.is_upfolds
                else HostPart(self.file, part.cut, types, self.settings.host)
            )
            for name, made in step.output_types().items():
                if name not in types or not types[name].tensor_type.HasField("shape"):
                    types[name] = made
            yield part, step
