"""ONNX Runtime with bound inputs and outputs, on plain arrays and in its blocked (NCHWc) layout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from benchmarks.libraries import Prepared, Settings, Unsupported, Way
from benchmarks.onnx_layer import integer_model, layer_model
from benchmarks.onnxruntime_session import open_session
from benchmarks.problems import Array, LayerProblem, ModelProblem, to_channels_last

VERSION = onnxruntime.__version__
POOL_PER_WAY = True

_BLOCKED_DOMAIN = "com.microsoft.nchwc"


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    model, threads = layer_model(problem), settings.threads
    source = model.SerializeToString()
    yield Way("channels_first", True, lambda: _bind(open_session(source, threads), {"x": problem.x}, ["y"]))
    if problem.layer.rank == 2 and not problem.layer.transposed:
        yield Way("blocked", False, partial(_prepare_blocked, problem, model, threads))


def quantized_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    if problem.layer.transposed:
        raise Unsupported("a quantized transposed convolution runs in float32")
    forms = {dtype: problem.with_sign(dtype) for dtype in ("uint8", "int8")}
    if problem.layer.op != "upsample":  # The form that cannot saturate on processors without VNNI.
        forms["uint8 weights"] = replace(forms["uint8"], weight=problem.weight.view(np.uint8) ^ 128)
    for name, form in forms.items():
        yield Way(f"{name}/channels_first", True, partial(_prepare_integer, form, settings.threads, False))
        yield Way(f"{name}/channels_last", False, partial(_prepare_integer, form, settings.threads, True))


def _prepare_integer(problem: LayerProblem, threads: int, channels_last: bool) -> Prepared:
    session = open_session(integer_model(problem, channels_last).SerializeToString(), threads)
    if not channels_last:
        return _bind(session, {"x": problem.x}, ["y"])
    return _bind(session, {"x": to_channels_last(problem.x)}, ["y"]).with_channels_last_output()


def model_ways(problem: ModelProblem, settings: Settings) -> Iterator[Way]:
    def prepare() -> Prepared:
        return _bind(open_session(str(problem.path), settings.threads), problem.inputs, problem.output_names)

    yield Way("channels_first", True, prepare)


def _bind(session: onnxruntime.InferenceSession, inputs: dict[str, Array], names: Sequence[str]) -> Prepared:
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name in names:
        binding.bind_output(name)
    # The first run allocates the outputs, and they stay bound for the later ones.
    run = partial(session.run_with_iobinding, binding)

    def outputs() -> list[Array]:
        run()
        return binding.copy_outputs_to_cpu()

    return Prepared(run, outputs)


def _prepare_blocked(problem: LayerProblem, model: onnx.ModelProto, threads: int) -> Prepared:
    """Times the blocked node alone, as inside a network, with the layout changes around it left out."""
    model = _blocked_upsample(problem, model) if problem.layer.op == "upsample" else _optimized(model)
    if model.graph.node[-1].op_type != "ReorderOutput":
        raise Unsupported("no blocked kernel")
    *reorder_input, core, reorder_output = model.graph.node

    def alone(node: onnx.NodeProto, x: Array, threads: int) -> Prepared:
        inputs = [helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, x.shape)]
        outputs = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)]
        constants = [it for it in model.graph.initializer if it.name in node.input]
        graph = helper.make_graph([node], "part", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", 13), helper.make_opsetid(_BLOCKED_DOMAIN, 1)]
        part = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
        return _bind(open_session(part, threads), {node.input[0]: x}, node.output)

    x = problem.x
    if reorder_input:  # A picture's few channels are read unblocked.
        x = _aligned(alone(reorder_input[0], x, 1).outputs()[0])
    timed = alone(core, x, threads)
    return Prepared(timed.run, lambda: alone(reorder_output, timed.outputs()[0], 1).outputs())


def _aligned(array: Array) -> Array:
    """A copy on a cache line's boundary, as the runtime's own intermediates are."""
    storage = np.empty(array.size + 16, np.float32)
    start = -storage.ctypes.data % 64 // 4
    copy = storage[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


def _optimized(model: onnx.ModelProto) -> onnx.ModelProto:
    with TemporaryDirectory() as folder:
        path = str(Path(folder, "optimized.onnx"))
        open_session(model.SerializeToString(), 1, save_optimized=path)
        return onnx.load(path)


def _blocked_upsample(problem: LayerProblem, model: onnx.ModelProto) -> onnx.ModelProto:
    """The optimizer picks this kernel only after another blocked node, so it is named outright."""
    layer = problem.layer
    node = partial(helper.make_node, domain=_BLOCKED_DOMAIN)
    resize = node("Upsample", ["small"], ["large"], scales=[1, 1, *layer.scale])
    resize.attribute.extend(it for it in model.graph.node[0].attribute if it.name != "nearest_mode")
    nodes = [
        node("ReorderInput", ["x"], ["small"]),
        resize,
        node("ReorderOutput", ["large"], ["y"], channels=layer.channels),
    ]
    return helper.make_model(helper.make_graph(nodes, layer.name, [], []))
