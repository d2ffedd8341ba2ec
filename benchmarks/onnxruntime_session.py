"""The one set of options with which ONNX Runtime is run."""

import onnxruntime

onnxruntime.disable_telemetry_events()


def open_session(source: str | bytes, threads: int, save_optimized: str = "") -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.optimized_model_filepath = save_optimized
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
