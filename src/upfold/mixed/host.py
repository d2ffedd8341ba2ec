"""Parts of a model in ONNX Runtime."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from upfold.errors import Error
from upfold.explain import printable
from upfold.importers.onnx.cut import Cut
from upfold.importers.onnx.file import ModelFile
from upfold.importers.onnx.handover import settle_tensors
from upfold.importers.onnx.schema import TensorProto, TypeProto
from upfold.importers.onnx.submodel import Types, submodel, tensor_type
from upfold.native_threads import affordable_threads

_ONLY_FATAL = 4


@dataclass(frozen=True)
class HostSettings:
    threads: int
    optimization: int = int(onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)


class HostPart:
    """What ONNX Runtime raises comes out as an `Error`."""

    def __init__(self, file: ModelFile, cut: Cut, types: Types, settings: HostSettings) -> None:
        self.inputs, self.outputs = cut.inputs, list(dict.fromkeys(cut.outputs))
        self.types = {name: types[name] for name in cut.inputs if name in types}
        options = onnxruntime.SessionOptions()
        # It hangs if the system refuses it a thread.
        options.intra_op_num_threads = 1 + affordable_threads(settings.threads - 1)
        options.log_severity_level = _ONLY_FATAL
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(settings.optimization)
        # Its threads may spin between its own nodes, but not while upfold's work.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        _share_memory()
        options.add_session_config_entry("session.use_env_allocators", "1")
        contents = submodel(file, cut, self.types)
        try:
            folder = settle_tensors(file, contents)
        except (OSError, UnicodeError) as error:
            raise Error(f"cannot read the model's external data: {_plain(error)}") from None
        try:
            if folder:
                options.add_session_config_entry(
                    "session.model_external_initializers_file_folder_path", folder
                )
            # With its fallback, it would print some errors and try the same provider again.
            self._session = InferenceSession(
                contents.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # its errors have no common base
            raise Error(f"ONNX Runtime refuses the model: {_plain(error)}") from None

    def run(self, values: Mapping[str, Any]) -> list[Any]:
        try:
            results: list[Any] = self._session.run(self.outputs, {name: values[name] for name in self.inputs})
        except Exception as error:
            raise Error(f"ONNX Runtime failed: {_plain(error)}") from None
        return results

    def output_types(self) -> dict[str, TypeProto]:
        """Of those that are tensors. It knows its own operators, which ONNX's inference does not."""
        codes = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
        outputs = self._session.get_outputs()
        return {
            output.name: tensor_type(
                codes[output.type], tuple(n if isinstance(n, int) else None for n in output.shape) or None
            )
            for output in outputs
            if output.type in codes
        }


def _plain(error: Exception) -> str:
    """Its messages quote the file's names as they are."""
    return printable(" ".join(str(error).split()))


@cache
def _share_memory() -> None:
    """One arena for all parts, each of which would otherwise keep the most that it ever needed."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    # The program may have registered one already.
    with suppress(RuntimeError):
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), None)
