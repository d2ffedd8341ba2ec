"""ncnn in float32 with pooled memory, on plain and on packed channels. A batch runs image by image."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import ncnn
import numpy as np

from benchmarks.layer import Layer
from benchmarks.libraries import Prepared, Settings, Unsupported, Way
from benchmarks.problems import Array, LayerProblem

VERSION = ncnn.__version__
POOL_PER_WAY = False

# Parameter numbers for the width, height and depth axes.
_KERNEL, _DILATION, _STRIDE = (1, 11, 21), (2, 12, 22), (3, 13, 23)
_PAD_BEFORE, _PAD_AFTER = (4, 14, 24), (15, 16, 17)
_FLOAT32_TAG = bytes(4)
# These must outlive every network and matrix. With its default pool, ncnn copies each output.
_BLOB_POOL, _WORKSPACE_POOL = ncnn.UnlockedPoolAllocator(), ncnn.PoolAllocator()


def layer_ways(problem: LayerProblem, settings: Settings) -> Iterator[Way]:
    layer = problem.layer
    if layer.op == "upsample" and layer.rank == 3:
        raise Unsupported("no 3-D resize")
    if layer.rank > 1 or (layer.op == "conv" and layer.groups == 1):  # Its other 1-D kernels are plain loops.
        yield Way("channels_first", True, lambda: _prepare(problem, settings, packed=False))
    if layer.rank == 2:  # Its 3-D kernels do not take packed channels.
        yield Way("packed", False, lambda: _prepare(problem, settings, packed=True))


def _prepare(problem: LayerProblem, settings: Settings, packed: bool) -> Prepared:
    net = _load(problem, settings)
    images = [ncnn.Mat(image).clone() for image in problem.x]
    if packed:
        lanes = next(n for n in (16, 8, 4, 1) if n <= _widest_packing() and problem.layer.channels % n == 0)
        images = [ncnn.convert_packing(image, lanes) for image in images]
    pairs = [(image, ncnn.Mat()) for image in images]
    keep_packing = int(packed)

    def run() -> None:
        for image, result in pairs:
            result.release()  # Back to the pool, so that the same memory is written again.
            extractor = net.create_extractor()
            extractor.input(0, image)
            if extractor.extract(1, result, keep_packing):
                raise Unsupported("the layer failed")

    def outputs() -> list[Array]:
        run()
        return [np.stack([np.array(ncnn.convert_packing(result, 1)) for _, result in pairs])]

    return Prepared(run, outputs)


def _widest_packing() -> int:
    # ncnn's Python module does not tell whether it uses AVX-512.
    if np._core._multiarray_umath.__cpu_features__.get("AVX512_SKX"):
        return 16
    return 8 if ncnn.cpu_support_x86_avx() else 4


def _load(problem: LayerProblem, settings: Settings) -> ncnn.Net:
    net = ncnn.Net()
    options = net.opt
    options.num_threads = settings.threads
    options.use_vulkan_compute = False
    options.use_bf16_storage = options.use_bf16_packed = False
    options.use_fp16_storage = options.use_fp16_packed = options.use_fp16_arithmetic = False
    kind, parameters = _describe(problem.layer)
    fields = " ".join(f"{number}={value}" for number, value in parameters.items())
    with TemporaryDirectory() as folder:
        weights = Path(folder, "weights.bin")
        weights.write_bytes(_FLOAT32_TAG + _weight_in_ncnn_order(problem).tobytes() + problem.bias.tobytes())
        text = f"7767517\n2 2\nInput x 0 1 x\n{kind} y 1 1 x y {fields}\n"
        if net.load_param_mem(text) or net.load_model(str(weights)):
            raise Unsupported("the layer did not load")
    options.blob_allocator, options.workspace_allocator = _BLOB_POOL, _WORKSPACE_POOL
    return net


def _describe(layer: Layer) -> tuple[str, dict[int, float]]:
    if layer.op == "upsample":
        return "Interp", {
            0: 1 if layer.mode == "nearest" else 2,
            1: float(layer.scale[0]),
            2: float(layer.scale[1]),
        }
    kind = "Deconvolution" if layer.transposed else "Convolution"
    kind += ("DepthWise" if layer.groups > 1 else "") + ("1D", "", "3D")[layer.rank - 1]
    parameters: dict[int, float] = {
        0: layer.out_channels,
        5: 1,
        6: np.prod(layer.weight_shape),
        7: layer.groups,
    }
    for numbers, values in (
        (_KERNEL, layer.kernel),
        (_DILATION, layer.dilation),
        (_STRIDE, layer.stride),
        (_PAD_BEFORE, layer.pads[: layer.rank]),
        (_PAD_AFTER, layer.pads[layer.rank :]),
    ):
        parameters.update(zip(numbers, reversed(values), strict=False))
    return kind, parameters


def _weight_in_ncnn_order(problem: LayerProblem) -> Array:
    weight = problem.weight
    if not problem.layer.transposed:
        return weight
    return weight.reshape(problem.layer.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
