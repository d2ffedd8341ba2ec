"""The windows of pools and convolutions."""

from typing import Literal

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.statistics import norm_order
from upfold.frontends.onnx.table import Operator, primitive
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import pooling
from upfold.ir.composites.positions import iota
from upfold.ir.dims import product
from upfold.ir.ops.conv import check_weight_shape
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.window import Padding, TransposedWindow, Window
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array


def kernel_windows(node: Call, weight: Array) -> tuple[Window, ...]:
    """The windows of any kind of convolution."""
    check_weight_shape(weight.shape)
    kernel = node.integers("kernel_shape", list(weight.shape[2:]))
    return _checked(
        node, (_transposed_windows if node.op_type == "ConvTranspose" else _windows)(node, kernel)
    )


def pool_op(node: Call) -> Pool:
    statistic: Literal["max", "mean"] = "max" if node.op_type == "MaxPool" else "mean"
    windows, count_padding = _windows(node, node.integers("kernel_shape")), node.flag("count_include_pad")
    return Pool(statistic, _checked(node, windows), count_padding)


def max_pool(b: Builder, node: Call) -> list[Value]:
    maxima, x = b.add(op := pool_op(node), node.value()), node.value()
    if not node.wants(1):
        return [maxima]
    within = pooling.positions_of_maxima(b, x, maxima, op.windows, node.flag("storage_order"))
    channels = b.reshape(iota(b, product(x.shape[:2])), (*x.shape[:2], *[1] * len(op.windows)))
    pixels = constant(product(x.shape[2:]))
    return [maxima, b.map(lambda place, channel, pixels: place + channel * pixels, within, channels, pixels)]


def lp_pool(b: Builder, node: Call) -> Value:
    return pooling.lp_pool(b, node.real(), pool_op(node).windows, norm_order(node))


def _checked(node: Call, windows: tuple[Window, ...]) -> tuple[Window, ...]:
    if not windows or node.value().rank != len(windows) + 2:
        raise Malformed(f"a kernel with {len(windows)} axes does not fit an input with {node.value().rank}")
    return windows


def _windows(node: Call, kernel: list[int]) -> tuple[Window, ...]:
    # With automatic padding, the specification's output size is the same in both rounding modes.
    ceil_mode = node.flag("ceil_mode") and _auto_pad(node) == "NOTSET"
    return tuple([Window(*axis, ceil_mode) for axis in _geometry(node, kernel)])


def _transposed_windows(node: Call, kernel: list[int]) -> tuple[Window, ...]:
    rank = len(kernel)
    geometry = _geometry(node, kernel)
    extras = node.integers("output_padding", [0] * rank)
    if "output_shape" not in node.attributes:
        return tuple(TransposedWindow(*a, output_padding=e) for a, e in zip(geometry, extras, strict=True))
    sizes = node.integers("output_shape")
    if len(sizes) not in (rank, rank + 2):  # some exporters include the batch and the channels
        raise Malformed(f"output_shape must have {rank} values, got {sizes}")
    padding: Padding = "same" if _auto_pad(node) == "SAME_UPPER" else "same_lower"
    return tuple(
        TransposedWindow(*axis[:3], padding, output_padding=extra, wanted_size=size)
        for axis, extra, size in zip(geometry, extras, sizes[-rank:], strict=True)
    )


def _geometry(node: Call, kernel: list[int]) -> list[tuple[int, int, int, Padding]]:
    """The kernel size, stride, dilation and padding of each axis."""
    rank = len(kernel)
    paddings: list[Padding]
    ones = [1] * rank
    strides, dilations = node.integers("strides", ones), node.integers("dilations", ones)
    for name, values in (("kernel_shape", kernel), ("strides", strides), ("dilations", dilations)):
        if values and min(values) < 1:
            raise Malformed(f"{name} must be positive, got {values}")
    match _auto_pad(node):
        case "NOTSET":
            pads = node.integers("pads", [0] * 2 * rank)
            paddings = list(zip(pads[:rank], pads[rank:], strict=True))
        case _ if "pads" in node.attributes and any(node.integers("pads")):
            raise Unsupported("both pads and auto_pad")
        case "VALID":
            paddings = [(0, 0)] * rank
        case "SAME_UPPER":
            paddings = ["same"] * rank
        case _:
            paddings = ["same_lower"] * rank
    return list(zip(kernel, strides, dilations, paddings, strict=True))


def _auto_pad(node: Call) -> str:
    return node.choice("auto_pad", "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")

OPERATORS = {
    "AveragePool": Operator(primitive(pool_op), (*WINDOW, "ceil_mode", "count_include_pad")),
    "LpPool": Operator(lp_pool, (*WINDOW, "ceil_mode", "p")),
    "MaxPool": Operator(max_pool, (*WINDOW, "ceil_mode", "storage_order")),
}
