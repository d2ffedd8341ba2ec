"""Convolution: ordinary, grouped, depthwise and transposed."""

from dataclasses import dataclass
from math import prod

import numpy as np

from upfold.ir.ops.window import TransposedWindow, Window, output_sizes
from upfold.support.errors import Error
from upfold.support.lazy import cached_property
from upfold.support.types import Array, Shape

# Each phase has its own taps and records, however few outputs there are.
_MOST_PHASES = 1 << 16


def check_weight_shape(shape: Shape) -> None:
    if not 3 <= len(shape) <= 5 or 0 in shape:
        raise Error(
            f"weight must have two channel axes and 1 to 3 kernel axes, none empty; got shape {shape}"
        )


@dataclass(frozen=True, eq=False)
class Convolution:
    """`weight` is (out, in/groups, *kernel), or (in, out/groups, *kernel) with transposed windows.

    An integer convolution has int16 weights, less their zero point, and an int32 bias. Its input is 8-bit,
    with padding counted as `input_zero`. It gives the exact int32 `bias + sum((x - input_zero) * weight)`.
    """

    weight: Array
    bias: Array | None
    windows: tuple[Window, ...]
    groups: int = 1
    input_zero: int = 0

    def __post_init__(self) -> None:
        shape = self.weight.shape
        check_weight_shape(shape)
        kernel = tuple(window.kernel for window in self.windows)
        if kernel != shape[2:]:
            raise Error(f"the kernel shape {kernel} does not match the weight's shape {shape}")
        if self.groups < 1 or shape[0] % self.groups:
            raise Error(f"groups must divide the weight's first axis ({shape[0]}), got {self.groups}")
        if self.bias is not None and self.bias.shape != (self.out_channels,):
            raise Error(
                f"bias must hold one value for each of {self.out_channels} output channels, "
                f"got shape {self.bias.shape}"
            )
        strides = tuple(window.stride for window in self.windows)
        if self.transposed and prod(strides) > _MOST_PHASES:
            raise Error(
                f"a transposed convolution's strides may multiply to at most {_MOST_PHASES}, got {strides}"
            )
        # Kernels read zeros beyond the input's edge, which such a weight would turn into NaN.
        if self.transposed and not self.finite:
            raise Error("the weight of a transposed convolution must be finite, but holds NaN or infinity")
        if self.integer and self.largest_sum >= 2**31:
            raise Error(
                f"the sums of this 8-bit convolution could reach {self.largest_sum}, which is past int32"
            )

    @cached_property
    def integer(self) -> bool:
        return bool(self.weight.dtype.kind == "i")

    @cached_property
    def largest_sum(self) -> int:
        """A bound on an integer convolution's output. Of a transposed one, each phase takes only its taps."""
        weight = np.abs(self.grouped_weight()).sum(axis=1, dtype=np.int64)
        for axis, window in enumerate(self.windows if self.transposed else (), 2):
            phases = np.arange(window.kernel) * window.dilation % window.stride
            weight = np.stack([weight.compress(phases == p, axis).sum(axis) for p in set(phases)], axis)
        by_output = weight.reshape(self.out_channels, -1)
        products = by_output.max(axis=1) if self.transposed else by_output.sum(axis=1)
        return int((255 * products + (0 if self.bias is None else np.abs(self.bias.astype(np.int64)))).max())

    @cached_property
    def transposed(self) -> bool:
        return isinstance(self.windows[0], TransposedWindow)

    @cached_property
    def finite(self) -> bool:
        return bool(np.isfinite(self.weight).all())

    @cached_property
    def in_channels(self) -> int:
        return int(self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups)

    @cached_property
    def out_channels(self) -> int:
        return int(self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0])

    @cached_property
    def _keeps_size(self) -> bool:
        """True of most layers, which then need no arithmetic at a new size."""
        return not self.transposed and all(
            w.stride == 1 and sum(w.pads(1)) == w.span - 1 for w in self.windows
        )

    def grouped_weight(self) -> Array:
        """A view of the weight as (groups, in/groups, out/groups, *kernel)."""
        grouped = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        return grouped if self.transposed else grouped.swapaxes(1, 2)

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = shapes[0]
        unchanged = self._keeps_size and len(shape) == self.weight.ndim and 0 not in shape
        sizes = shape[2:] if unchanged else output_sizes(self.windows, shape)
        if shape[1] != self.in_channels:
            raise Error(f"the input has {shape[1]} channels, but the weight expects {self.in_channels}")
        return (shape[0], self.out_channels, *sizes)
