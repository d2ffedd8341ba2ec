"""PyTorch: the eager functions, and oneDNN with weights packed ahead as its compiler does.

PyTorch pads both sides alike. Unequal padding is done before the timing (ordinary convolution) or left to a
view of the result (transposed), so that it pays for no copy.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from benchmarks.layer import Layer
from benchmarks.libraries import Prepared, Settings, Way
from benchmarks.problems import Array, LayerProblem

VERSION = str(torch.__version__)
POOL_PER_WAY = False

CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    torch.set_num_threads(settings.threads)
    torch.set_grad_enabled(False)
    layer = problem.layer
    formats = {"channels_first": torch.contiguous_format}
    if layer.rank in CHANNELS_LAST:
        formats["channels_last"] = CHANNELS_LAST[layer.rank]
    prepare = _prepare_upsample if layer.op == "upsample" else _prepare_convolution
    entries = ["eager"]
    if layer.op == "upsample":
        entries.append("out")
    elif layer.rank > 1 and torch.backends.mkldnn.is_available():
        entries.append("packed")
    for entry in entries:
        for layout, memory_format in formats.items():
            first = layout == "channels_first"
            yield Way(f"{entry}/{layout}", first, partial(prepare, problem, entry, memory_format))
    if "packed" in entries and not layer.transposed:
        yield Way("packed/blocked", False, partial(_prepare_blocked, problem))


def quantized_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    torch.set_num_threads(settings.threads)
    problem, layer = problem.with_sign("uint8"), problem.layer
    if layer.rank == 1:  # Its 1-D operators are the 2-D ones on a row, which is tried anyway.
        return
    formats = {"channels_first": torch.contiguous_format, "channels_last": CHANNELS_LAST[layer.rank]}
    for layout, memory_format in formats.items():
        first = layout == "channels_first"
        if layer.op == "upsample":
            yield Way(
                f"quantized/{layout}", first, partial(_prepare_quantized_upsample, problem, memory_format)
            )
            continue
        for engine in ("fbgemm", "onednn", "qnnpack"):
            if engine in torch.backends.quantized.supported_engines:
                yield Way(
                    f"{engine}/{layout}", first, partial(_prepare_quantized, problem, engine, memory_format)
                )


def convolution_function(layer: Layer) -> Callable[..., torch.Tensor]:
    return getattr(functional, f"conv{'_transpose' if layer.transposed else ''}{layer.rank}d")


def interpolation_mode(layer: Layer) -> str:
    return "nearest" if layer.mode == "nearest" else ("linear", "bilinear", "trilinear")[layer.rank - 1]


def _prepare_upsample(problem: LayerProblem, entry: str, memory_format: torch.memory_format) -> Prepared:
    layer, mode = problem.layer, interpolation_mode(problem.layer)
    x = torch.from_numpy(problem.x).contiguous(memory_format=memory_format)
    if entry == "eager":
        run = partial(functional.interpolate, x, layer.output_size, mode=mode)
    else:
        kernel = getattr(torch._C._nn, f"upsample_{mode}{layer.rank}d")
        align_corners = () if mode == "nearest" else (False,)
        out = torch.empty(layer.output_shape, memory_format=memory_format)
        run = partial(kernel, x, layer.output_size, *align_corners, out=out)
    return Prepared(run, lambda: [run().numpy()])


def _prepare_convolution(problem: LayerProblem, entry: str, memory_format: torch.memory_format) -> Prepared:
    layer = problem.layer
    x, padding = with_equal_padding(problem)
    x = x.contiguous(memory_format=memory_format)
    weight = torch.from_numpy(problem.weight).contiguous(memory_format=memory_format)
    bias = torch.from_numpy(problem.bias)
    onednn, no_activation = torch.ops.mkldnn, ("none", [], "")
    stride, dilation, groups, output_padding = layer.stride, layer.dilation, layer.groups, [0] * layer.rank
    if entry == "eager":
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        run = partial(convolution_function(layer), x, weight, bias, **options)
    elif layer.transposed:
        geometry = (padding, output_padding, stride, dilation, groups)
        weight = onednn._reorder_convolution_transpose_weight(weight, *geometry, x.shape)
        kernel = onednn._convolution_transpose_pointwise.default
        run = partial(kernel, x, weight, bias, *geometry, *no_activation)
    else:
        geometry = (padding, stride, dilation, groups)
        weight = onednn._reorder_convolution_weight(weight, *geometry, x.shape)
        run = partial(onednn._convolution_pointwise.default, x, weight, bias, *geometry, *no_activation)
    if memory_format == torch.contiguous_format and not run().is_contiguous():
        run = partial(_then_contiguous, run)
    return Prepared(run, lambda: [cropped(run().numpy(), layer)])


def _prepare_blocked(problem: LayerProblem) -> Prepared:
    layer = problem.layer
    x, padding = with_equal_padding(problem)
    geometry = (padding, layer.stride, layer.dilation, layer.groups)
    reorder = getattr(torch._C._nn, f"mkldnn_reorder_conv{layer.rank}d_weight")
    weight = reorder(torch.from_numpy(problem.weight).to_mkldnn(), *geometry)
    # Only a convolution's output is blocked, so the input passes through one that changes nothing.
    channels, ones = x.shape[1], [1] * layer.rank
    identity = torch.ones(channels, 1, *ones).to_mkldnn()
    x = x.to_mkldnn()
    if channels > 3:  # oneDNN reads a picture's few channels unblocked.
        x = torch.mkldnn_convolution(x, identity, None, [0] * layer.rank, ones, ones, channels)
    run = partial(torch.mkldnn_convolution, x, weight, torch.from_numpy(problem.bias).to_mkldnn(), *geometry)
    return Prepared(run, lambda: [run().to_dense().numpy()])


def _prepare_quantized_upsample(problem: LayerProblem, memory_format: torch.memory_format) -> Prepared:
    x = torch.from_numpy(problem.x).contiguous(memory_format=memory_format)
    x = torch._make_per_tensor_quantized_tensor(x, problem.scales.x, problem.x_zero)
    run = partial(
        functional.interpolate, x, problem.layer.output_size, mode=interpolation_mode(problem.layer)
    )
    return Prepared(run, lambda: [run().int_repr().numpy()])


def _prepare_quantized(problem: LayerProblem, engine: str, memory_format: torch.memory_format) -> Prepared:
    layer, scales = problem.layer, problem.scales
    x, padding = with_equal_padding(problem)  # Its zeros are the zero point.
    x = torch._make_per_tensor_quantized_tensor(
        x.contiguous(memory_format=memory_format), scales.x, problem.x_zero
    )
    weight = torch._make_per_tensor_quantized_tensor(torch.from_numpy(problem.weight), scales.weight, 0)
    bias = torch.from_numpy(problem.in_float32().bias)
    name = convolution_function(layer).__name__
    output_padding = [[0] * layer.rank] if layer.transposed else []
    torch.backends.quantized.engine = engine  # The packed weights remember it.
    pack = getattr(torch.ops.quantized, f"{name}_prepack")
    packed = pack(weight, bias, layer.stride, padding, *output_padding, layer.dilation, layer.groups)
    kernel = getattr(getattr(torch.ops.quantized, name), "default" if layer.transposed else "new")
    run = partial(kernel, x, packed, scales.y, problem.y_zero)
    if memory_format == torch.contiguous_format and not run().is_contiguous():
        run = partial(_then_contiguous, run)
    return Prepared(run, lambda: [cropped(run().int_repr().numpy(), layer)])


def with_equal_padding(problem: LayerProblem) -> tuple[torch.Tensor, list[int]]:
    x, padding = torch.from_numpy(problem.x), problem.layer.padding
    excess = [side - min(pair) for pair in reversed(padding) for side in pair]
    if any(excess) and not problem.layer.transposed:
        x = functional.pad(x, excess)
    return x, [min(pair) for pair in padding]


def cropped(y: Array, layer: Layer) -> Array:
    if not layer.transposed:
        return y
    starts = [before - min(before, after) for before, after in layer.padding]
    return y[
        ..., *(slice(start, start + size) for start, size in zip(starts, layer.output_size, strict=True))
    ]


def _then_contiguous(run: Callable[[], torch.Tensor]) -> torch.Tensor:
    return run().contiguous()
