"""upfold's OpenCL back end beside PyTorch with cuDNN, on one NVIDIA GPU, with the data on the device."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from statistics import geometric_mean, median

import numpy as np
import pyopencl as cl
import pyopencl.array
import torch
from torch.nn import functional

import upfold
from benchmarks.expected import layer_in_float64
from benchmarks.layer import Layer
from benchmarks.libraries import pytorch
from benchmarks.libraries.upfold import build_layer
from benchmarks.problems import Array, LayerProblem, ModelProblem, relative_error, to_channels_last
from benchmarks.tables import cell, microseconds, print_table
from upfold.backends.gpu.drivers.opencl.devices import find_device, own_queue

_LAYOUTS = ("channels_first", "channels_last")
_TOLERANCES = {"float32": (1e-5, 1e-3), "float16": (1e-3, 5e-3)}  # upfold's, and the peer's
_ROUNDS = 3
_SAMPLE_SECONDS, _MOST_CALLS = 2e-3, 100
_COPY_BYTES = 1 << 29


@dataclass
class _Way:
    call: Callable[[], object]
    wait: Callable[[], object]
    seconds: float = float("inf")

    def take_turn(self) -> None:
        """Calls follow each other without waiting, so a call costs the longer of launch and kernel."""
        calls = min(max(round(_SAMPLE_SECONDS / min(self._time(1), self._time(1))), 3), _MOST_CALLS)
        self.seconds = min(self.seconds, median(self._time(calls) for _ in range(3)))

    def _time(self, calls: int) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        self.wait()
        return (time.perf_counter() - start) / calls


def _contest(ways: list[_Way]) -> None:
    for _ in range(_ROUNDS):
        for way in ways:
            way.take_turn()


def _queue() -> cl.CommandQueue:
    return own_queue(find_device(0))


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    way = _Way(partial(torch.empty_like(source).copy_, source), torch.cuda.synchronize)
    _contest([way])
    return 2 * _COPY_BYTES / way.seconds


def report_layers(layers: list[Layer], dtype: str) -> None:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_grad_enabled(False)
    bandwidth, rows, ratios = copy_bandwidth(), [], []
    for layer in layers:
        # Two pictures, repeated, spare the host most of its work. The last is checked.
        problem = LayerProblem.with_random_data(layer.with_batch(min(layer.batch, 2)), dtype)
        pictures = np.arange(layer.batch) % len(problem.x)
        expected = layer_in_float64(problem, "cuda")[pictures[-1]]
        check = partial(_check, layer, expected)
        ours = list(_upfold_ways(problem, pictures, partial(check, "upfold", _TOLERANCES[dtype][0])))
        theirs = list(_pytorch_ways(problem, pictures, partial(check, "PyTorch", _TOLERANCES[dtype][1])))
        _contest(ours + theirs)
        best, peer = (min(way.seconds for way in ways) for ways in (ours, theirs))
        moved = (prod(layer.input_shape) + prod(layer.output_shape)) * problem.x.itemsize
        ratios.append((peer / best, theirs[0].seconds / ours[0].seconds))
        times = [microseconds(peer), microseconds(best), cell(peer / best)]
        rates = [cell(layer.flops / best, ".1f", 1e-12), cell(moved / best / bandwidth, ".0%")]
        rows.append([layer.name, *times, *rates, microseconds(ours[0].seconds), cell(ratios[-1][1])])
    print(
        f"{_queue().device.name}, {dtype}, PyTorch {pytorch.VERSION}; copying: {bandwidth / 1e12:.2f} TB/s."
    )
    print_table(
        ["Layer", "PyTorch us", "upfold us", "Ratio", "TFLOP/s", "Of copy", "NCHW us", "NCHW ratio"], rows
    )
    for name, values in zip(("Faster layouts", "NCHW"), zip(*ratios, strict=True), strict=True):
        print(f"{name}: geometric mean {geometric_mean(values):.2f}, worst {min(values):.2f}.")


def report_model(name: str, problem: ModelProblem) -> None:
    """Beside upfold on the processor: no peer here reads ONNX files on the GPU."""
    queue, start = _queue(), time.perf_counter()
    model = upfold.load(problem.path, device="opencl")
    outputs = model.run(problem.inputs)
    first = time.perf_counter() - start
    on_processor = partial(upfold.load(problem.path).run, problem.inputs)
    error = max(relative_error(outputs[name], expected) for name, expected in on_processor().items())
    resident = {name: pyopencl.array.to_device(queue, x) for name, x in problem.inputs.items()}
    calls = (partial(model.run, resident), partial(model.run, problem.inputs), on_processor)
    ways = [_Way(call, queue.finish) for call in calls]
    _contest(ways)
    print_table(
        ["Model", "On the device, ms", "From NumPy, ms", "Processor, ms", "First result, s", "Difference"],
        [[name, *(cell(way.seconds, ".2f", 1e3) for way in ways), cell(first, ".1f"), cell(error, ".1e")]],
    )


def _check(layer: Layer, expected: Array, library: str, tolerance: float, last_picture: Array) -> None:
    if not (error := relative_error(last_picture, expected)) <= tolerance:
        raise ValueError(f"{library} is wrong on {layer.name}: relative error {error:.1e}")


def _upfold_ways(problem: LayerProblem, pictures: Array, check: Callable[[Array], None]) -> Iterator[_Way]:
    queue = _queue()
    for layout, x in zip(_LAYOUTS, (problem.x, to_channels_last(problem.x)), strict=True):
        layer, x = (
            build_layer(problem, "auto", layout, "opencl"),
            pyopencl.array.to_device(queue, x[pictures]),
        )
        out = pyopencl.array.empty(queue, layer.output_shape(x.shape), x.dtype)
        last = layer(x, out=out)[-1].get()
        check(last if layout == "channels_first" else np.moveaxis(last, -1, 0))
        yield _Way(partial(layer, x, out=out), queue.finish)


def _pytorch_ways(problem: LayerProblem, pictures: Array, check: Callable[[Array], None]) -> Iterator[_Way]:
    """A 1-D layer is also tried as a row of a picture, which has a channels-last form."""
    forms = [(problem, torch.contiguous_format)]
    last = problem.with_unit_axis(0) if problem.layer.rank == 1 else problem
    forms.append((last, pytorch.CHANNELS_LAST[last.layer.rank]))
    for form, memory_format in forms:
        layer = form.layer
        x, padding = (
            (torch.from_numpy(form.x), ()) if layer.op == "upsample" else pytorch.with_equal_padding(form)
        )
        x = x.cuda()[torch.from_numpy(pictures)].contiguous(memory_format=memory_format)
        if layer.op == "upsample":
            call = partial(
                functional.interpolate, x, layer.output_size, mode=pytorch.interpolation_mode(layer)
            )
        else:
            weight = torch.from_numpy(form.weight).cuda().contiguous(memory_format=memory_format)
            options = {
                "stride": layer.stride,
                "padding": padding,
                "dilation": layer.dilation,
                "groups": layer.groups,
            }
            call = partial(
                pytorch.convolution_function(layer), x, weight, torch.from_numpy(form.bias).cuda(), **options
            )
        y = call()[-1:].cpu().numpy()
        check((y if layer.op == "upsample" else pytorch.cropped(y, layer))[0])
        yield _Way(call, torch.cuda.synchronize)
