"""The right answers: PyTorch in float64 for layers, ONNX Runtime or LiteRT for models.

All run on one thread, so that the harness leaves no workers spinning beside the measurements.
"""

import numpy as np

from benchmarks.problems import Array, LayerProblem, Problem


def expected_outputs(problem: Problem) -> list[Array]:
    if isinstance(problem, LayerProblem):
        return [layer_in_float64(problem.in_float32())]
    if problem.tflite:
        from benchmarks.litert_interpreter import open_interpreter, run_interpreter

        return run_interpreter(open_interpreter(problem.path, threads=1), problem)
    from benchmarks.onnxruntime_session import open_session

    return open_session(str(problem.path), threads=1).run(list(problem.output_names), problem.inputs)


def layer_in_float64(problem: LayerProblem, device: str = "cpu") -> Array:
    import torch
    from torch.nn import functional

    from benchmarks.libraries.pytorch import convolution_function, interpolation_mode

    torch.set_num_threads(1)
    layer = problem.layer
    x, weight, bias = (
        torch.from_numpy(it).to(device).double() for it in (problem.x, problem.weight, problem.bias)
    )
    if layer.op == "upsample":
        y = functional.interpolate(x, layer.output_size, mode=interpolation_mode(layer))
    else:
        convolve = convolution_function(layer)
        options = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
        pads = [side for pair in reversed(layer.padding) for side in pair]
        if layer.transposed:
            y = functional.pad(convolve(x, weight, bias, **options), [-side for side in pads])
        else:
            y = convolve(functional.pad(x, pads), weight, bias, **options)
    # Rounding once costs 3e-8, far below any tolerance, and halves what is sent to each process.
    return np.ascontiguousarray(y.cpu().numpy(), np.float32)
