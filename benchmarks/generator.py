"""Seeded random layers, shaped like those of real networks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from math import prod
from random import Random

from benchmarks.layer import Layer
from benchmarks.tables import shape_text

_WIDE = (16, 24, 32, 40, 48, 64, 72, 96, 120, 128, 144, 160, 192, 256, 320, 386, 512, 672, 960)
_NARROW = (1, 1, 2, 3, 3, 4, 8, 12, 19, 21)
_SIDES = {1: (50, 60_000), 2: (7, 400), 3: (5, 56)}
# A rough model of a good library on two cores. It only keeps the layers between these two times.
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 300e9, 50e9
_SHORTEST, _LONGEST = 20e-6, 8e-3
_GPU_FLOPS_PER_SECOND, _GPU_BYTES_PER_SECOND = 60e12, 3e12
_GPU_SECONDS, _LARGEST_GPU_BATCH = 100e-6, 256


def generate_layers(count: int, seed: int, op: str | None = None) -> list[Layer]:
    """The kinds take turns, unless `op` names one. A longer list starts with the shorter one."""
    makers = {"conv_transpose": _transposed, "depthwise": _depthwise, "upsample": _upsample, "conv": _conv}
    turns = [op] if op else ["conv_transpose", "depthwise", "conv", "conv_transpose", "upsample"]
    random = Random(seed)
    layers = (next(_of_realistic_cost(makers[turn], random)) for turn in islice(cycle(turns), count))
    return [replace(layer, name=f"{index}-{_describe(layer)}") for index, layer in enumerate(layers)]


def generate_gpu_layers(count: int, seed: int, op: str | None = None) -> list[Layer]:
    """Layers of the kinds in the GPU's list, with as many pictures as keep a large GPU busy for a while."""
    kinds = [op] if op else ["conv_transpose", "depthwise", "conv_transpose", "depthwise", "upsample"]
    supplies = {kind: iter(generate_layers(count, seed, kind)) for kind in kinds}
    layers = []
    for index, kind in enumerate(islice(cycle(kinds), count)):
        one = next(supplies[kind]).with_batch(1)
        moved = 4 * (prod(one.input_shape) + prod(one.output_shape))
        seconds = max(one.flops / _GPU_FLOPS_PER_SECOND, moved / _GPU_BYTES_PER_SECOND)
        layer = one.with_batch(min(max(round(_GPU_SECONDS / seconds), 1), _LARGEST_GPU_BATCH))
        layers.append(replace(layer, name=f"{index}-{_describe(layer)}"))
    return layers


def _of_realistic_cost(make: Callable[[Random], Layer], random: Random) -> Iterator[Layer]:
    while True:
        layer = make(random)
        elements = prod(layer.input_shape) + prod(layer.output_shape)
        if layer.kernel:
            elements += prod(layer.weight_shape)
        seconds = max(layer.flops / _FLOPS_PER_SECOND, 4 * elements / _BYTES_PER_SECOND)
        # Beyond a few million elements a tensor leaves the caches, and the model no longer holds.
        if min(layer.output_size) > 0 and _SHORTEST <= seconds <= _LONGEST and elements < 12_000_000:
            yield layer


def _input(random: Random, op: str, channels: int) -> Layer:
    rank = random.choices((1, 2, 3), (2, 7, 1))[0]
    shortest, longest = _SIDES[rank]
    side = shortest * (longest / shortest) ** random.random()
    if random.random() < 0.4:
        size = (round(side),) * rank
    else:
        size = tuple(max(shortest, round(side * random.uniform(0.65, 1.35))) for _ in range(rank))
    return Layer("", op, random.choices((1, 2, 3, 4, 8), (12, 2, 1, 2, 1))[0], channels, size)


def _with_kernel(
    layer: Layer,
    out: int,
    kernel: int,
    stride: int,
    pads: tuple[int, int],
    dilation: int = 1,
    groups: int = 1,
) -> Layer:
    rank = layer.rank
    return replace(
        layer,
        out_channels=out,
        kernel=(kernel,) * rank,
        stride=(stride,) * rank,
        pads=(pads[0],) * rank + (pads[1],) * rank,
        dilation=(dilation,) * rank,
        groups=groups,
    )


def _split_padding(random: Random, total: int, rank: int) -> tuple[int, int]:
    half = total // 2
    if rank == 1 and random.random() < 0.25:
        return total, 0  # Causal.
    return random.choice([(half, total - half), (total - half, half)])


def _conv_padding(random: Random, rank: int, reach: int, stride: int) -> tuple[int, int]:
    """None, as PyTorch's models pad, or as TensorFlow's do."""
    return _split_padding(random, random.choices((0, reach - 1, max(reach - stride, 0)), (1, 6, 3))[0], rank)


def _some_groups(random: Random, channels: int, out: int) -> int:
    groups = random.choice((2, 4, 8, 32)) if random.random() < 0.2 else 1
    return groups if channels % groups == out % groups == 0 and channels > groups else 1


def _transposed(random: Random) -> Layer:
    layer = _input(random, "conv_transpose", random.choice((*_WIDE, 21)))
    kernels_and_strides = {
        1: [(4, 2), (8, 4), (16, 8), (10, 5), (6, 3), (11, 5), (7, 3), (3, 2), (31, 4), (25, 4)],
        2: [(4, 2)] * 4 + [(2, 2), (3, 2)] * 2 + [(5, 2), (6, 2), (9, 3), (8, 4), (4, 4), (16, 8), (3, 1)],
        3: [(2, 2), (2, 2), (3, 2), (4, 2)],
    }
    kernel, stride = random.choice(kernels_and_strides[layer.rank])
    role = random.choices(("decoder", "head", "depthwise"), (7, 2, 1))[0]
    if role == "depthwise":
        out = groups = layer.channels
    elif role == "head":
        out, groups = random.choice(_NARROW), 1
    else:
        out = layer.channels // random.choice((1, 2, 2, 4))
        groups = _some_groups(random, layer.channels, out)
    dilation = 2 if kernel == 3 and random.random() < 0.15 else 1
    overlap = (kernel - 1) * dilation + 1 - stride
    pads = _split_padding(random, overlap if random.random() < 0.9 else 0, layer.rank)
    return _with_kernel(layer, out, kernel, stride, pads, dilation, groups)


def _depthwise(random: Random) -> Layer:
    layer = _input(random, "depthwise", random.choice((*_WIDE, 3, 21)))
    kernels = {1: (3, 5, 7, 9, 15, 31), 2: (3, 3, 3, 3, 3, 5, 5, 7, 7, 9, 13, 31), 3: (3, 3, 5)}
    kernel, stride = random.choice(kernels[layer.rank]), random.choice((1, 1, 1, 2))
    dilation = random.choice((1, 1, 1, 2, 4, 6)) if stride == 1 and kernel == 3 else 1
    multiplier = random.choices((1, 2, 4), (12, 2, 1))[0]
    pads = _conv_padding(random, layer.rank, (kernel - 1) * dilation + 1, stride)
    return _with_kernel(layer, layer.channels * multiplier, kernel, stride, pads, dilation, layer.channels)


def _conv(random: Random) -> Layer:
    role = random.choices(("body", "stem", "head"), (7, 2, 1))[0]
    layer = _input(random, "conv", random.choice((1, 3, 3, 4) if role == "stem" else _WIDE))
    if role == "stem":
        out = random.choice((16, 24, 32, 64, 96))
        kernel, stride = random.choice([(3, 1), (3, 2), (5, 2), (7, 2), (4, 4), (8, 8)])
    else:
        similar = [width for width in _WIDE if layer.channels / 4 <= width <= layer.channels * 4]
        out = random.choice(_NARROW if role == "head" else similar)
        kernel = random.choice(
            {1: (1, 3, 5, 7, 11, 31), 2: (1, 1, 1, 3, 3, 3, 3, 5), 3: (1, 3, 3)}[layer.rank]
        )
        stride = random.choice((1, 1, 1, 1, 2))
    may_dilate = role == "body" and stride == 1 and kernel > 1
    dilation = random.choice((1, 3, 5, 9) if layer.rank == 1 else (1, 1, 1, 1, 2, 4)) if may_dilate else 1
    reach = (kernel - 1) * dilation + 1
    pads = (0, 0) if kernel == stride else _conv_padding(random, layer.rank, reach, stride)
    return _with_kernel(layer, out, kernel, stride, pads, dilation, _some_groups(random, layer.channels, out))


def _upsample(random: Random) -> Layer:
    layer = _input(random, "upsample", random.choice((*_WIDE, 1, 3, 19, 21)))
    scale = 2 if layer.rank == 3 else random.choice((2, 2, 2, 2, 3, 4, 4, 8))
    return replace(layer, scale=(scale,) * layer.rank, mode=random.choice(("nearest", "linear")))


def _describe(layer: Layer) -> str:
    shape = shape_text(layer.input_shape)
    if layer.op == "upsample":
        return f"{layer.mode}-{shape}-x{layer.scale[0]}"
    kind = {"conv_transpose": "up", "depthwise": "dw", "conv": "conv"}[layer.op]
    name = f"{kind}-{shape}-o{layer.out_channels}-k{layer.kernel[0]}s{layer.stride[0]}"
    name += f"d{layer.dilation[0]}" if layer.dilation[0] > 1 else ""
    return name + (f"g{layer.groups}" if layer.groups > 1 and layer.op != "depthwise" else "")
