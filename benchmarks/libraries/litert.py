"""LiteRT with XNNPACK, its input and output staying in the interpreter's own tensors."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

from ai_edge_litert.interpreter import Interpreter

from benchmarks.libraries import Prepared, Settings, Unsupported, Way
from benchmarks.litert_interpreter import open_interpreter, run_interpreter
from benchmarks.problems import Array, LayerProblem, ModelProblem, to_channels_last, view_channels_first
from benchmarks.tflite_layer import layer_model

VERSION = version("ai-edge-litert")
POOL_PER_WAY = True


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    layer = problem.layer
    if layer.rank == 3:
        raise Unsupported("XNNPACK has no 3-D kernels")
    if layer.transposed and (layer.groups > 1 or max(layer.dilation) > 1):
        raise Unsupported("TFLite's transposed convolution has no groups or dilation")
    if layer.rank == 2:
        yield Way("channels_first", True, partial(_prepare, problem, settings, channels_first=True))
        yield Way("channels_last", False, partial(_prepare, problem, settings, channels_first=False))


def quantized_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    """XNNPACK's int8 kernels are the ones that LiteRT's converter aims at."""
    return layer_ways(problem.with_sign("int8"), settings)


def model_ways(problem: ModelProblem, settings: Settings) -> Iterator[Way]:
    def prepare() -> Prepared:
        interpreter = open_interpreter(problem.path, settings.threads)
        return Prepared(
            lambda: interpreter._interpreter.Invoke(), lambda: run_interpreter(interpreter, problem)
        )

    yield Way("channels_last", False, prepare)


def _prepare(problem: LayerProblem, settings: Settings, channels_first: bool) -> Prepared:
    layer = problem.layer
    interpreter = Interpreter(
        model_content=layer_model(problem, channels_first), num_threads=settings.threads
    )
    interpreter.allocate_tensors()
    x = problem.x if channels_first else to_channels_last(problem.x)

    def outputs() -> list[Array]:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        y = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        y = y if channels_first else view_channels_first(y)
        if y.shape == layer.output_shape:
            return [y]
        (top, _), (left, _), (height, width) = *layer.padding, layer.output_size
        return [y[..., top : top + height, left : left + width]]

    outputs()
    # The public `invoke` adds a check, in Python, that nobody holds a view of a tensor.
    return Prepared(lambda: interpreter._interpreter.Invoke(), outputs)
