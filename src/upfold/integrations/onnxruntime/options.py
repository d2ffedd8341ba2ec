"""The settings of ONNX Runtime's that upfold cannot obey. Its own parts get a copy of all the others."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.external import is_external
from upfold.frontends.onnx.schema import ModelProto, TensorProto
from upfold.runtime.handover.host import config_entry

_UNSET = ("", "0")
# They concern every node, or all threads or memory of a session.
_ENTRIES_FOR_THE_WHOLE = (
    "ep.context_enable",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.collect_node_memory_stats_to_file",
    "session.compile_only",
    "session.debug_layout_transformation",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.intra_op_thread_affinities",
    "session.max_shape_override",
    "session.model_external_initializers_file_folder_path",
    "session.use_env_allocators",
)


def unobeyed_setting(options: Any) -> str | None:
    """The first of these `SessionOptions` that only a whole session of ONNX Runtime's obeys."""
    if options.enable_profiling:
        return "enable_profiling"
    if options.optimized_model_filepath:
        return "optimized_model_filepath"
    if not getattr(options, "use_per_session_threads", True):  # older versions lack it
        return "use_per_session_threads"
    entry = options.get_session_config_entry
    return next((key for key in _ENTRIES_FOR_THE_WHOLE if config_entry(entry, key) not in _UNSET), None)


def unobeyed_run_setting(run_options: Any) -> str | None:
    key = "memory.enable_memory_arena_shrinkage"
    return key if config_entry(run_options.get_run_config_entry, key) else None


def limits_spinning(options: Any) -> bool:
    entry = options.get_session_config_entry
    return (
        config_entry(entry, "session.intra_op.allow_spinning") == "0"
        or config_entry(entry, "session.force_spinning_stop") == "1"
        or config_entry(entry, "session.intra_op.spin_duration_us") != ""
    )


def replaces_weights(options: Any, model: ModelProto, cut: Cut) -> bool:
    """Options can hold weights but do not show them, so they are tried on a model that returns its own.

    They must be the program's own: a session's copy has lost some.
    """
    probe = ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    constants = [node.output for node in cut.nodes if node.op_type == "Constant"]
    for name in (*(tensor.name for tensor in cut.initializers), *constants, next(cut.fresh_names())):
        tensor = probe.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, float_data=[np.nan])
        probe.graph.output.add(name=name)
    if not any(map(is_external, model.graph.initializer)):
        return not _returns_nan(probe.SerializeToString(), options)
    # Where the options hold files, it looks for none on disk.
    tensor.ClearField("float_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="probe.data")
    with TemporaryDirectory() as folder:
        Path(folder, "probe.data").write_bytes(np.array(np.nan, "<f4").tobytes())
        Path(folder, "probe.onnx").write_bytes(probe.SerializeToString())
        return not _returns_nan(str(Path(folder, "probe.onnx")), options)


def _returns_nan(source: str | bytes, options: Any) -> bool:
    try:
        values = Original(source, options, enable_fallback=0).run(None, {})
    except Exception:  # its errors have no common base
        return False
    return all(value.shape == () and np.isnan(value) for value in values)
