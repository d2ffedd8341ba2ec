"""About how much time upfold saves over ONNX Runtime on some nodes, before their sizes are known.

The rates are for one core, and only have to tell clear gains from none.
"""

from collections.abc import Iterable, Mapping
from math import ceil, prod

from upfold.frontends.onnx.source_node import SourceNode
from upfold.runtime.signature import TensorInfo
from upfold.support.types import Shape

CONVOLUTIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}  # and where the weight is
# Stopping one pool of threads and waking another, twice, with the caches and the Python in between.
HAND_OVER_SECONDS = 300e-6

_PRODUCT_SECONDS = 15e-12
_CONVERSION_SECONDS = 0.2e-9  # for an element that enters or leaves
_PASS_SECONDS = 0.1e-9  # for an element of a node that is fused away
# Threads share the work that is saved, but not the hand-over.
_MOST_HELPFUL_THREADS = 4
# By the number of spatial axes: the usual side of an input, and the least of the most reduced tensor.
_USUAL_SIDES = {1: (200, 50), 2: (256, 8), 3: (32, 4)}
_USUAL_CHANNELS = 32


def usual_shapes(nodes: Iterable[SourceNode], tensors: Mapping[str, TensorInfo]) -> dict[str, Shape]:
    """Guesses for free sizes, which follow the strides on the way to each tensor."""
    scales: dict[str, float] = {}
    for node in nodes:
        scale = max((scales[name] for name in node.inputs if name in scales), default=None)
        if "strides" in node.attributes:
            stride = max([1, *node.integers("strides")])
            scale = (scale or 1) * (stride if node.op_type == "ConvTranspose" else 1 / stride)
        elif scale and node.op_type in ("Resize", "Upsample", "DepthToSpace"):
            scale = max(scale, min(2 * scale, 1))
        if scale:
            scales |= dict.fromkeys(node.outputs, min(max(scale, 1e-3), 1e3))
    least = min(scales.values(), default=1)

    def guess(info: TensorInfo) -> Shape:
        usual, smallest = _USUAL_SIDES.get(len(info.shape) - 2, (1, 0))
        side = ceil(max(usual, smallest / least) * scales.get(info.name, 1))
        pairs = zip(info.shape, (1, _USUAL_CHANNELS, side, side, side), strict=False)
        return tuple(size if isinstance(size, int) else guessed for size, guessed in pairs)

    return {name: guess(info) for name, info in tensors.items()}


def seconds_saved(
    nodes: Iterable[SourceNode],
    ends: Iterable[str],
    shapes: Mapping[str, Shape],
    weights: Mapping[str, Shape],
    threads: int,
) -> float:
    """Not counting the hand-over. `ends` are the tensors that enter and leave."""
    seconds = -_CONVERSION_SECONDS * sum(prod(shapes[name]) for name in ends if name in shapes)
    for node in nodes:
        output = next(shapes[name] for name in node.outputs if name in shapes)
        if node.op_type not in CONVOLUTIONS:
            seconds += _PASS_SECONDS * prod(output) * (node.op_type != "Identity")
        elif node.inputs[0] in shapes:
            weight, source = weights[node.inputs[CONVOLUTIONS[node.op_type]]], shapes[node.inputs[0]]
            seconds += (
                multiply_adds(node.op_type, source, weight, output)
                * _PRODUCT_SECONDS
                * _share_saved(node, weight)
            )
    return seconds / min(threads, _MOST_HELPFUL_THREADS)


def multiply_adds(op_type: str, source: Shape, weight: Shape, output: Shape) -> int:
    """Of a convolution."""
    batch, _, *size = source if op_type == "ConvTranspose" else output
    return batch * prod(size) * prod(weight)


def _share_saved(node: SourceNode, weight: Shape) -> float:
    """Of the time that the products take at the processor's peak."""
    if node.op_type == "ConvTranspose":
        return 1
    strides = node.integers("strides", [1] * (len(weight) - 2))
    overlaps = any(taps > stride for taps, stride in zip(weight[2:], strides, strict=True))
    if len(weight) != 4:
        # ONNX Runtime's own kernels are for pictures. It unfolds other inputs into matrices.
        return 4 if weight[1] == 1 else 0.7 if overlaps else 0.05
    if weight[1] == 1:
        return 0.4
    return 0.03 if not overlaps else 0.5 if max(strides) == 1 else 0.15
