"""OpenVINO, compiled for a fixed shape, with its outputs left in the request."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import openvino
from openvino.preprocess import PrePostProcessor

from benchmarks.libraries import Prepared, Settings, Unsupported, Way
from benchmarks.onnx_layer import dequantizing_model, layer_model
from benchmarks.problems import Array, LayerProblem, ModelProblem, to_channels_last

VERSION = openvino.get_version()
POOL_PER_WAY = False

_core = cache(openvino.Core)


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    read = partial(_core().read_model, layer_model(problem).SerializeToString())
    yield Way("channels_first", True, lambda: _compile(read(), {"x": problem.x}, ["y"], settings))
    yield Way("channels_last", False, lambda: _prepare_channels_last(read(), problem, settings))


def quantized_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    for dtype in ("uint8", "int8"):
        prepare = partial(_prepare_quantized, problem.with_sign(dtype), settings)
        yield Way(f"{dtype}/channels_first", True, partial(prepare, channels_last=False))
        yield Way(f"{dtype}/channels_last", False, partial(prepare, channels_last=True))


def _prepare_quantized(problem: LayerProblem, settings: Settings, channels_last: bool) -> Prepared:
    model = _core().read_model(dequantizing_model(problem, channels_last).SerializeToString())
    prepared = _compile(
        model, {"x": to_channels_last(problem.x) if channels_last else problem.x}, ["y"], settings
    )
    _check_runs_in_8_bits(request=prepared.run.args[0])
    return prepared.with_channels_last_output() if channels_last else prepared


def _check_runs_in_8_bits(request: openvino.InferRequest) -> None:
    """Where OpenVINO has no integer kernel, it runs a quantized graph in float32 without a word."""
    for node in request.get_compiled_model().get_runtime_model().get_ops():
        facts = node.get_rt_info()
        kind, precision = (facts[key].astype(str) for key in ("layerType", "runtimePrecision"))
        if kind in ("Convolution", "Deconvolution", "Interpolate") and precision not in ("u8", "i8"):
            raise Unsupported(f"{kind} runs in {precision}")


def model_ways(problem: ModelProblem, settings: Settings) -> Iterator[Way]:
    def prepare(precision: str = "f32") -> Prepared:
        model = _core().read_model(problem.path)
        model.reshape({name: list(array.shape) for name, array in problem.inputs.items()})
        return _compile(model, problem.inputs, problem.output_names, settings, precision)

    yield Way("channels_last" if problem.tflite else "channels_first", not problem.tflite, prepare)
    if problem.with_free_sizes and "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        yield Way("bfloat16, its default", True, partial(prepare, "bf16"), stand_in=True)


def _prepare_channels_last(model: openvino.Model, problem: LayerProblem, settings: Settings) -> Prepared:
    axes = "DHW"[-problem.layer.rank :]
    steps = PrePostProcessor(model)
    for port in (steps.input(), steps.output()):
        port.tensor().set_layout(openvino.Layout(f"N{axes}C"))
        port.model().set_layout(openvino.Layout(f"NC{axes}"))
    return _compile(
        steps.build(), {"x": to_channels_last(problem.x)}, ["y"], settings
    ).with_channels_last_output()


def configuration(threads: int) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "CPU_DENORMALS_OPTIMIZATION": True,
    }


def _compile(
    model: openvino.Model,
    inputs: dict[str, Array],
    output_names: Sequence[str],
    settings: Settings,
    precision: str = "f32",
) -> Prepared:
    options = configuration(settings.threads) | {"INFERENCE_PRECISION_HINT": precision}
    request = _core().compile_model(model, "CPU", options).create_infer_request()
    for name, array in inputs.items():
        request.get_tensor(name).data[...] = array
    # The base class's method skips the Python wrapper's sorting of inputs and outputs.
    run = partial(openvino._pyopenvino.InferRequest.infer, request, {}, True, False)

    def outputs() -> list[Array]:
        run()
        return [request.get_tensor(name).data for name in output_names]

    return Prepared(run, outputs)
