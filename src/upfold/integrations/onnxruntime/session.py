"""ONNX Runtime's session, with upfold running the convolutions."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from upfold.backends.cpu import check_settings, get_num_threads
from upfold.backends.cpu.runtime.threads import MAX_THREADS
from upfold.errors import Error
from upfold.importers.onnx.cut import Cut, cut_graph
from upfold.importers.onnx.file import read_model
from upfold.importers.onnx.partition import has_convolutions
from upfold.importers.onnx.schema import ModelProto, TensorProto
from upfold.importers.onnx.signature import describe_value
from upfold.mixed.host import HostSettings
from upfold.mixed.program import MixedProgram, Settings

# Azure's only runs operators of its own, and is among the defaults.
_PROCESSOR_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}


class _StandIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Where this class has taken the original's name, sessions made before that must still pass."""
        if cls is InferenceSession and onnxruntime.InferenceSession is cls:
            return isinstance(instance, Original)
        return super().__instancecheck__(instance)


class InferenceSession(Original, metaclass=_StandIn):  # type: ignore[misc]
    """A whole session of ONNX Runtime's answers for all that upfold cannot speed up, errors included."""

    _mixed: MixedProgram | None = None

    def __init__(self, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
        check_settings()
        super().__init__(path_or_bytes, *arguments, **keywords)
        options = self.get_session_options()
        # Profiles and saved models are those of the whole session.
        if self._is_on_processor() and not options.enable_profiling and not options.optimized_model_filepath:
            with suppress(Error, MemoryError):
                self._mixed = self._prepare(path_or_bytes, options)

    @property
    def is_accelerated(self) -> bool:
        """Whether upfold runs any part of the model."""
        return self._mixed is not None

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        if (mixed := self._mixed) is None:
            return Original.run(self, output_names, input_feed, run_options)
        # Run options can hold adapters, which replace weights.
        special = run_options is not None and (run_options.terminate or self.get_overridable_initializers())
        if special or not self._suits(input_feed):
            return super().run(output_names, input_feed, run_options)
        names = output_names or mixed.cut.outputs
        if not isinstance(names, list | tuple) or not all(name in mixed.cut.outputs for name in names):
            return super().run(output_names, input_feed, run_options)
        results = mixed.run(input_feed)
        return [results[name] for name in names]

    def set_providers(self, *arguments: Any, **keywords: Any) -> None:
        super().set_providers(*arguments, **keywords)
        if not self._is_on_processor():
            self._mixed = None

    def _is_on_processor(self) -> bool:
        return _PROCESSOR_PROVIDERS.issuperset(self.get_providers())

    def _prepare(self, source: Any, options: Any) -> MixedProgram | None:
        if not isinstance(source, bytes) and not os.path.isfile(source):
            return None  # a pipe cannot be read twice
        file = read_model(source)
        cut = cut_graph(file.model.graph, None, None)
        if not has_convolutions(cut) or _replaces_weights(options, file.model, cut):
            return None
        threads = min(max(options.intra_op_num_threads, 0), MAX_THREADS) or None
        host = HostSettings(threads or get_num_threads(), int(options.graph_optimization_level))
        # Through the session's core: a reference to `self` would keep its threads until a collection.
        whole = partial(_run_core, self._sess, list(dict.fromkeys(cut.outputs)))
        mixed = MixedProgram(file, cut, Settings(host, threads=threads), whole)
        self._inputs = {name: describe_value(name, mixed.types.get(name)) for name in cut.inputs}
        return mixed if mixed.steps else None

    def _suits(self, feed: Any) -> bool:
        """Whether these are just the arrays that the file asks for."""
        return (
            isinstance(feed, dict)
            and feed.keys() == self._inputs.keys()
            and all(
                isinstance(value := feed[name], np.ndarray)
                and value.dtype == info.dtype
                and info.fits(value.shape)
                for name, info in self._inputs.items()
            )
        )


def _run_core(core: Any, outputs: list[str], inputs: Mapping[str, Any]) -> list[Any]:
    results: list[Any] = core.run(outputs, inputs, None)
    return results


def _replaces_weights(options: Any, model: ModelProto, cut: Cut) -> bool:
    """Options can hold weights but do not show them, so they are tried on a model that returns its own."""
    probe = ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    for tensor in cut.initializers:
        probe.graph.initializer.add(name=tensor.name, data_type=TensorProto.FLOAT, float_data=[np.nan])
        probe.graph.output.add(name=tensor.name)
    if not cut.initializers:
        return False
    try:
        values = Original(probe.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, {})
    except Exception:
        return True
    return not all(value.shape == () and np.isnan(value) for value in values)
