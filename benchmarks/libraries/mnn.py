"""MNN in float32, its input and output staying in the session's own tensors, plain or packed."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

# The converter's native module. The wrappers in `MNN.tools` report usage over the network.
import _tools
import MNN
import numpy as np

from benchmarks.libraries import Prepared, Settings, Unsupported, Way
from benchmarks.onnx_layer import layer_model
from benchmarks.problems import Array, LayerProblem, ModelProblem

VERSION = MNN.version()
POOL_PER_WAY = False


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    prepare = partial(_prepare, layer_model(problem).SerializeToString(), {"x": problem.x}, ["y"], settings)
    yield Way("channels_first", True, partial(prepare, packed=False))
    yield Way("packed", False, partial(prepare, packed=True))


def model_ways(problem: ModelProblem, settings: Settings) -> Iterator[Way]:
    prepare = partial(_prepare, problem.path.read_bytes(), problem.inputs, problem.output_names, settings)
    yield Way("channels_first", True, partial(prepare, packed=False))


def _prepare(
    source: bytes, inputs: dict[str, Array], output_names: Sequence[str], settings: Settings, packed: bool
) -> Prepared:
    interpreter = _convert(source, packed)
    session = interpreter.createSession(
        {"backend": "CPU", "numThread": settings.threads, "precision": "high"}
    )
    for name, array in inputs.items():
        interpreter.resizeTensor(interpreter.getSessionInput(session, name), array.shape)
    interpreter.resizeSession(session)
    run = partial(interpreter.runSession, session)

    def read(name: str) -> Array:
        tensor = interpreter.getSessionOutput(session, name)
        host = _host_tensor(np.zeros(tensor.getShape(), np.float32))
        tensor.copyToHostTensor(host)
        return host.getNumpyData().copy()

    def outputs() -> list[Array]:
        for name, array in inputs.items():
            interpreter.getSessionInput(session, name).copyFrom(_host_tensor(array))
        if run():
            raise Unsupported("the session failed")
        return [read(name) for name in output_names]

    outputs()
    return Prepared(run, outputs)


def _convert(source: bytes, packed: bool) -> MNN.Interpreter:
    with TemporaryDirectory() as folder:
        original, converted = Path(folder, "model.onnx"), Path(folder, "model.mnn")
        original.write_bytes(source)
        files = ["--modelFile", str(original), "--MNNModel", str(converted)]
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", *files, f"--keepInputFormat={int(not packed)}"])
        if not converted.exists():
            raise Unsupported("the converter failed")
        return MNN.Interpreter(str(converted))


def _host_tensor(array: Array) -> MNN.Tensor:
    return MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, MNN.Tensor_DimensionType_Caffe)
