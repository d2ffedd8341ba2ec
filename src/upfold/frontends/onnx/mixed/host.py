"""Parts of a model in ONNX Runtime."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.file import ModelFile
from upfold.frontends.onnx.handover import guard_ranks, settle_tensors
from upfold.frontends.onnx.randomness import seeding_places
from upfold.frontends.onnx.schema import ModelProto, TensorProto, TypeProto
from upfold.frontends.onnx.submodel import Types, submodel, tensor_type
from upfold.frontends.onnx.turns import can_take_turns, in_turns
from upfold.runtime.explain import printable
from upfold.support.errors import Error
from upfold.support.native_threads import affordable_threads

_ONLY_FATAL = 4


class HostError(Error):
    """What ONNX Runtime raised. Its own errors have no common base."""


@dataclass(frozen=True)
class HostSettings:
    threads: int
    new_options: Callable[[], Any] | None = None  # gives a copy of a program's own `SessionOptions`
    disabled_optimizers: Collection[str] | None = None

    def options(self, threaded: bool = True) -> Any:
        options = (self.new_options or onnxruntime.SessionOptions)()
        # It hangs if the system refuses it a thread.
        options.intra_op_num_threads = 1 + affordable_threads(self.threads - 1) if threaded else 1
        if not threaded:
            options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
        # Its errors are raised, so they need not be printed.
        if options.log_severity_level not in (0, 1):
            options.log_severity_level = _ONLY_FATAL
        # Its threads may spin between its own nodes, but not while upfold's work.
        if config_entry(options.get_session_config_entry, "session.force_spinning_stop") != "1":
            options.add_session_config_entry("session.force_spinning_stop", "1")
        return options


def config_entry(getter: Callable[[str], str], key: str) -> str:
    """Empty if it is not set."""
    try:
        return getter(key)
    except RuntimeError:
        return ""


class HostSession:
    def __init__(
        self, file: ModelFile, model: ModelProto, options: Any, disabled_optimizers: Any = None
    ) -> None:
        weights = settle_tensors(file, model)
        if not file.like_onnxruntime:  # a stand-in's whole session would abort all the same
            guard_ranks(model)
        try:
            # It may read these for as long as it lives.
            self._weights = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, weights.values()))
            if weights:
                options.add_external_initializers(list(weights), self._weights)
            # With its fallback, it would print some errors and try the same provider again.
            self._session = InferenceSession(
                model.SerializeToString(),
                options,
                ["CPUExecutionProvider"],
                enable_fallback=0,
                disabled_optimizers=disabled_optimizers,
                read_config_from_model=0,
            )
        except Exception as error:
            raise HostError(f"ONNX Runtime refuses the model: {_plain(error)}") from None

    def run(self, outputs: list[str], feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        try:
            # Its wrapper in Python would ask for the inputs of the parts that do not run.
            results: list[Any] = self._session._sess.run(outputs, feed, run_options)
        except Exception as error:
            raise HostError(f"ONNX Runtime failed: {_plain(error)}") from None
        return results

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def output_types(self) -> dict[str, TypeProto]:
        """Of those that are tensors. It knows its own operators, which ONNX's inference does not."""
        codes = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
        return {
            output.name: tensor_type(
                codes[output.type], tuple(n if isinstance(n, int) else None for n in output.shape) or None
            )
            for output in self._session.get_outputs()
            if output.type in codes
        }


@dataclass(frozen=True)
class HostPart:
    """A session may hold other parts too, and then has names of its own for this one's ends."""

    session: HostSession
    inputs: list[str]
    outputs: list[str]
    fed_as: list[str]
    fetched_as: list[str]
    selection: Mapping[str, Any]

    @staticmethod
    def alone(
        file: ModelFile, cut: Cut, types: Types, settings: HostSettings, threaded: bool = True
    ) -> "HostPart":
        model = submodel(file, cut, types, places=seeding_places(file))
        session = HostSession(file, model, settings.options(threaded), settings.disabled_optimizers)
        outputs = list(dict.fromkeys(cut.outputs))
        return HostPart(session, cut.inputs, outputs, cut.inputs, outputs, {})

    def run(self, values: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        feed = {fed: values[name] for fed, name in zip(self.fed_as, self.inputs, strict=True)}
        return self.session.run(self.fetched_as, {**feed, **self.selection}, run_options)


def host_parts(
    file: ModelFile, cuts: Sequence[Cut], types: dict[str, TypeProto], settings: HostSettings
) -> list[HostPart]:
    """Adds to `types` what only ONNX Runtime can tell.

    Each session has threads and an arena of its own, so the parts share one. Those that cannot, because they
    pass sequences or the like, get a single thread, all but the largest.
    """
    if len(cuts) == 1:
        return [HostPart.alone(file, cuts[0], types, settings)]
    for cut in cuts:
        if not all(name in types for name in cut.outputs):
            told = HostPart.alone(file, cut, types, settings, threaded=False).session.output_types()
            types.update(told | types)
    shared = [index for index, cut in enumerate(cuts) if can_take_turns(cut, types)]
    apart = sorted({*range(len(cuts))}.difference(shared), key=lambda index: len(cuts[index].nodes))
    parts = {index: HostPart.alone(file, cuts[index], types, settings, index == apart[-1]) for index in apart}
    if shared:
        turns = in_turns(file, [cuts[index] for index in shared], types, seeding_places(file))
        session = HostSession(file, turns.model, settings.options(), settings.disabled_optimizers)
        for number, index in enumerate(shared):
            inputs, outputs = cuts[index].inputs, list(dict.fromkeys(cuts[index].outputs))
            names = [turns.inputs[name] for name in inputs], [turns.outputs[name] for name in outputs]
            parts[index] = HostPart(
                session, inputs, outputs, *names, {turns.selector: np.array(number, np.int32)}
            )
    return [parts[index] for index in range(len(cuts))]


def _plain(error: Exception) -> str:
    """Its messages quote the file's names as they are."""
    return printable(" ".join(str(error).split()))
