"""OpenVINO, compiled for a fixed shape, with its outputs left in the request."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import openvino
from openvino.preprocess import PrePostProcessor

from benchmarks.libraries import Prepared, Settings, Unsupported, Way
from benchmarks.onnx_layer import layer_model
from benchmarks.problems import Array, LayerProblem, ModelProblem, to_channels_last, view_channels_first

VERSION = openvino.get_version()
POOL_PER_WAY = False

_core = cache(openvino.Core)


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    read = partial(_core().read_model, layer_model(problem).SerializeToString())
    yield Way("channels_first", True, lambda: _compile(read(), {"x": problem.x}, ["y"], settings))
    yield Way("channels_last", False, lambda: _prepare_channels_last(read(), problem, settings))


def quantized_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    for dtype in ("uint8", "int8"):
        for way in layer_ways(problem.with_sign(dtype), settings):
            yield Way(f"{dtype}/{way.name}", way.channels_first, partial(_only_in_8_bits, way.prepare))


def _only_in_8_bits(prepare: Callable[[], Prepared]) -> Prepared:
    """Where OpenVINO has no integer kernel, it runs a quantized graph in float32 without a word."""
    prepared = prepare()
    (request, *_) = prepared.run.args
    for node in request.get_compiled_model().get_runtime_model().get_ops():
        facts = node.get_rt_info()
        kind, precision = (facts[key].astype(str) for key in ("layerType", "runtimePrecision"))
        if kind in ("Convolution", "Deconvolution", "Interpolate") and precision not in ("u8", "i8"):
            raise Unsupported(f"{kind} runs in {precision}")
    return prepared


def model_ways(problem: ModelProblem, settings: Settings) -> Iterator[Way]:
    def prepare() -> Prepared:
        model = _core().read_model(problem.path)
        model.reshape({name: list(array.shape) for name, array in problem.inputs.items()})
        return _compile(model, problem.inputs, problem.output_names, settings)

    yield Way("channels_first", True, prepare)


def _prepare_channels_last(model: openvino.Model, problem: LayerProblem, settings: Settings) -> Prepared:
    axes = "DHW"[-problem.layer.rank :]
    steps = PrePostProcessor(model)
    for port in (steps.input(), steps.output()):
        port.tensor().set_layout(openvino.Layout(f"N{axes}C"))
        port.model().set_layout(openvino.Layout(f"NC{axes}"))
    prepared = _compile(steps.build(), {"x": to_channels_last(problem.x)}, ["y"], settings)
    return Prepared(prepared.run, lambda: [view_channels_first(prepared.outputs()[0])])


def _compile(
    model: openvino.Model, inputs: dict[str, Array], output_names: Sequence[str], settings: Settings
) -> Prepared:
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        "CPU_DENORMALS_OPTIMIZATION": True,
    }
    request = _core().compile_model(model, "CPU", config).create_infer_request()
    for name, array in inputs.items():
        request.get_tensor(name).data[...] = array
    # The base class's method skips the Python wrapper's sorting of inputs and outputs.
    run = partial(openvino._pyopenvino.InferRequest.infer, request, {}, True, False)

    def outputs() -> list[Array]:
        run()
        return [request.get_tensor(name).data for name in output_names]

    return Prepared(run, outputs)
