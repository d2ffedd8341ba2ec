"""About how much time upfold saves over ONNX Runtime on some nodes, before their sizes are known.

The rates are for one core, and only have to tell clear gains from none.
"""

from collections.abc import Iterable, Mapping
from math import prod

from upfold.importers.imported import TensorInfo
from upfold.importers.onnx.source_node import SourceNode
from upfold.ops.base import Shape

CONVOLUTIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}  # and where the weight is
# Stopping one pool of threads and waking another, twice, and the Python in between.
HAND_OVER_SECONDS = 100e-6

_PRODUCT_SECONDS = 25e-12
_CONVERSION_SECONDS = 0.4e-9  # for an element that enters or leaves
_PASS_SECONDS = 0.2e-9  # for an element of a node that is fused away
# Threads share the work that is saved, but not the hand-over.
_MOST_HELPFUL_THREADS = 4
# For a spatial axis of free size, by the number of those axes.
_USUAL_SIDES = {1: 200, 2: 48, 3: 16}
_USUAL_CHANNELS = 32


def usual_shape(info: TensorInfo) -> Shape:
    usual = (1, _USUAL_CHANNELS, *[_USUAL_SIDES.get(len(info.shape) - 2, 1)] * 3)
    return tuple(
        size if isinstance(size, int) else guess for size, guess in zip(info.shape, usual, strict=False)
    )


def seconds_saved(
    nodes: Iterable[SourceNode],
    ends: Iterable[str],
    tensors: Mapping[str, TensorInfo],
    weights: Mapping[str, Shape],
    threads: int,
) -> float:
    """Not counting the hand-over. `ends` are the tensors that enter and leave."""
    seconds = -_CONVERSION_SECONDS * sum(prod(usual_shape(tensors[name])) for name in ends if name in tensors)
    for node in nodes:
        output = usual_shape(next(tensors[name] for name in node.outputs if name in tensors))
        if node.op_type not in CONVOLUTIONS:
            seconds += _PASS_SECONDS * prod(output) * (node.op_type != "Identity")
        elif node.inputs[0] in tensors:
            weight, source = (
                weights[node.inputs[CONVOLUTIONS[node.op_type]]],
                usual_shape(tensors[node.inputs[0]]),
            )
            seconds += (
                multiply_adds(node, source, weight, output) * _PRODUCT_SECONDS * _share_saved(node, weight)
            )
    return seconds / min(threads, _MOST_HELPFUL_THREADS)


def multiply_adds(node: SourceNode, source: Shape, weight: Shape, output: Shape) -> int:
    """Of a convolution."""
    batch, _, *size = source if node.op_type == "ConvTranspose" else output
    return batch * prod(size) * prod(weight)


def _share_saved(node: SourceNode, weight: Shape) -> float:
    """Of the time that the products take at the processor's peak."""
    if node.op_type == "ConvTranspose":
        return 1
    if weight[1] == 1:
        return 1  # depthwise layers run far below the peak, and gain from their neighbours' strips
    strides = node.integers("strides", [1] * (len(weight) - 2))
    return 0.5 if any(taps > stride for taps, stride in zip(weight[2:], strides, strict=True)) else 0.1
