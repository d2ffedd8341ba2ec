"""A convolution node: its method at each size, and its weights packed for that method."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod

import numpy as np

from upfold.backends.axes import INTERLEAVED, Box, as_box
from upfold.backends.cpu.codegen.records import Packed
from upfold.backends.cpu.lowering.basic import Finish, map_stage
from upfold.backends.cpu.lowering.methods import Geometry
from upfold.backends.cpu.lowering.problem import MOST_FUSED_OPERANDS, Method, Numbers, Weights
from upfold.backends.cpu.stage import SAME_BOX, Input, Stage
from upfold.backends.sensitivity import sensitivity
from upfold.ir.expr.core import Expr
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.window import Window
from upfold.support.types import DType, Shape

# Given the geometry and the output's size.
Chooser = Callable[[Geometry, Box], Method]


class PreparedConvolution:
    """With `varied_sizes`, few sizes are told apart, so that new inputs soon stop needing new kernels."""

    def __init__(
        self,
        op: Convolution,
        dtype: DType,
        choose: Chooser,
        varied_sizes: bool,
        planar: bool = False,
        activation: Expr | None = None,
    ) -> None:
        self._op, self._choose, self._planar = op, choose, planar
        if op.integer:
            fit_bytes = bool(op.weight.min() >= -128 and op.weight.max() <= 127)
            self._numbers = Numbers(
                dtype, True, op.input_zero, fit_bytes, min(31 - op.largest_sum.bit_length(), 2)
            )
        else:
            factor = sensitivity(activation, op) if activation and op.finite else 1
            self._numbers = Numbers(dtype, finite=op.finite, sensitivity=factor)
        self._nominal = _rough_size if varied_sizes else _close_size
        self._methods: dict[tuple[object, ...], Method] = {}
        self._sized_padding = [
            i
            for i, w in enumerate(op.windows)
            if (isinstance(w.padding, str) and w.stride > 1) or op.transposed
        ]
        self._records = lru_cache(maxsize=4)(partial(_pack, op, self._numbers))

    def method(self, source: Shape, output: Shape) -> Method:
        windows, size = self._op.windows, self._nominal(output)
        key = (
            size,
            *[(windows[i].pads(source[i + 2]), source[i + 2] == 1) for i in self._sized_padding],
        )
        method = self._methods.get(key)
        if method is None:
            if len(self._methods) > 256:
                self._methods.clear()
            method = self._choose(self._geometry(source), size)
            method = self._methods[key] = next(
                (m for m in list(self._methods.values()) if m == method), method
            )
        return method

    def stage(self, method: Method, source: str, finish: Finish, dense: bool) -> Stage:
        """`dense` says that nothing lies between the output's pixels."""
        target, records = method.problem.target, partial(self._records, method)
        wasteful = finish.formula.operations > 3 and 2 * method.lanes_used < target.lanes
        unable = len(finish.operands) > MOST_FUSED_OPERANDS or (
            method.mixes_pixels and (finish.formula.per_pixel or not dense)
        )
        if wasteful or unable:
            return map_stage(
                Input(method.stage(source, Finish(self._numbers.widened.sum_dtype), records), SAME_BOX),
                finish,
                INTERLEAVED,
                target,
            )
        return method.stage(source, finish, records)

    def _geometry(self, source: Shape) -> Geometry:
        op, missing = self._op, 3 - len(self._op.windows)
        pads = [window.pads(size) for window, size in zip(op.windows, source[2:], strict=True)]
        windows: list[Window] = [
            # A single input fills each output through one tap, just as with a stride as long as the kernel.
            replace(w, stride=max(w.stride, w.span))
            if op.transposed and size == 1 and w.span == w.kernel
            else w
            for w, size in zip(op.windows, source[2:], strict=True)
        ]
        return Geometry(
            (*[type(windows[0])(1)] * missing, *windows),
            (*[(0, 0)] * missing, *pads),
            op.groups,
            op.in_channels // op.groups,
            op.out_channels // op.groups,
            self._planar,
            self._numbers,
        )


def _pack(op: Convolution, numbers: Numbers, method: Method) -> Sequence[Packed]:
    weight = np.expand_dims(op.grouped_weight(), tuple(range(3, 6 - len(op.windows))))
    bias = np.zeros(op.out_channels, numbers.widened.sum_dtype) if op.bias is None else op.bias
    return method.pack(Weights(weight, bias.reshape(op.groups, -1)))


def _close_size(shape: Shape) -> Box:
    """Small sizes exactly, because tiles must fit them; large ones as a multiple of every tile.

    It never rounds up, so a method may count on rows being this long.
    """
    batch, *spatial, channels = as_box(shape)
    sizes = [max(n, 1) if n <= 64 else 60 << min((n // 60).bit_length() - 1, 7) for n in spatial]
    return (min(1 << max(batch, 1).bit_length() - 1, 16), *sizes, channels)


@lru_cache(maxsize=256)
def _rough_size(shape: Shape) -> Box:
    count, axes = prod(shape[2:]), len(shape) - 2
    side = 1 if count == 1 else (120, 12, 6)[axes - 1] if count < 200 else (3840, 120, 24)[axes - 1]
    return (1, *[1] * (3 - axes), *[side] * axes, shape[1])
