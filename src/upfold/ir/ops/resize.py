"""Nearest and linear resampling, along any axes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from upfold.support.errors import Error
from upfold.support.types import Shape

Mode = Literal["nearest", "linear"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]

# Up to here a position is off by less than half a pixel, which kernels leave room for.
_LONGEST_IN_FLOAT32 = 1 << 21


class Sampling(NamedTuple):
    """Output `o` of `size` lies at input position `(o * step + start) / denominator`, exactly."""

    size: int
    step: int
    start: int
    denominator: int


class Piece(NamedTuple):
    """Makes an axis a piece of a longer one, which is sampled as `whole` says."""

    whole: Sampling
    extra: int  # outputs beyond those that the scale gives
    offsets: str  # an empty input of the graph, whose last two sizes count the inputs and outputs before it


@dataclass(frozen=True)
class ResizeAxis:
    """Either the factor or the size wanted. A factor gives floor(input size * scale) outputs."""

    scale: float | Fraction | None = None
    size: int | None = None
    piece: Piece | None = None

    def __post_init__(self) -> None:
        if (self.scale is None) == (self.size is None):
            raise Error(f"exactly one of scale and size must be given, got {self.scale} and {self.size}")
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise Error(f"scale must be positive and finite, got {self.scale}")
        if self.size is not None and self.size < 1:
            raise Error(f"size must be at least 1, got {self.size}")


@dataclass(frozen=True)
class Resize:
    """`axes` has an entry for every axis of the tensor, None where it is untouched. The rest is ONNX's."""

    mode: Mode
    axes: tuple[ResizeAxis | None, ...]
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    aspect_policy: AspectPolicy = "stretch"  # binds only the axes that are given a size
    copy_same_size: bool = False  # leave an axis alone if its scale is too near 1 to change its size
    float32_positions: bool = False  # round each step towards a position to float32, as ONNX Runtime does

    def __post_init__(self) -> None:
        for name, kind in (
            ("mode", Mode),
            ("coordinates", Coordinates),
            ("rounding", Rounding),
            ("aspect_policy", AspectPolicy),
        ):
            if getattr(self, name) not in get_args(kind):
                raise Error(f"{name} must be one of {get_args(kind)}, got {getattr(self, name)!r}")

    @staticmethod
    def like_torch(
        rank_spatial: int,
        mode: Mode,
        scale: tuple[float, ...] | None,
        size: tuple[int, ...] | None,
        align_corners: bool,
    ) -> Resize:
        """What `torch.nn.functional.interpolate` computes, without its float32 rounding of positions."""
        if (scale is None) == (size is None):
            raise Error(f"exactly one of scale and size must be given, got {scale} and {size}")
        if align_corners and mode == "nearest":
            raise Error("align_corners needs mode 'linear', got mode 'nearest'")
        axes = [ResizeAxis(scale=s) for s in scale or ()] + [ResizeAxis(size=s) for s in size or ()]
        if len(axes) != rank_spatial:
            name = "size" if scale is None else "scale"
            raise Error(f"{name} must have a value for each of {rank_spatial} spatial axes, got {len(axes)}")
        if mode == "nearest":
            return Resize(mode, (None, None, *axes), "asymmetric", "floor")
        coordinates: Coordinates = "align_corners" if align_corners else "half_pixel"
        return Resize(mode, (None, None, *axes), coordinates, copy_same_size=True)

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = shapes[0]
        if len(shape) != len(self.axes):
            raise Error(f"the input must have {len(self.axes)} axes, got {len(shape)}")
        result = tuple([self._output_size(shape, axis) for axis in range(len(shape))])
        if self.float32_positions and max(*shape, *result) > _LONGEST_IN_FLOAT32:
            raise Error(f"float32 cannot hold the positions of a resize from {shape} to {result}")
        return result

    @property
    def spatial_only(self) -> bool:
        return all(axis is None or axis.scale == 1 for axis in self.axes[:2])

    def repeats(self) -> tuple[int, ...] | None:
        """How often each pixel is repeated along each spatial axis, if that is all that this does."""
        scales = [1 if axis is None else axis.scale for axis in self.axes[2:]]
        centred = "half_pixel" in self.coordinates and self.coordinates != "tf_half_pixel_for_nn"
        repeating = self.rounding.startswith("round") if centred else self.rounding == "floor"
        if (
            self.mode != "nearest"
            or self.coordinates == "align_corners"
            or not repeating
            or not self.spatial_only
        ):
            return None
        factors = tuple(int(scale) for scale in scales if scale and scale == int(scale))
        return factors if len(factors) == len(scales) and max(factors, default=1) > 1 else None

    def placed(self, shapes: Mapping[str, Shape]) -> Resize:
        """With each piece's positions counted from its own start."""
        axes = list(self.axes)
        for index, axis in enumerate(self.axes):
            if axis and axis.piece:
                (*_, inputs, outputs), whole = shapes[axis.piece.offsets], axis.piece.whole
                moved = whole._replace(start=whole.start + outputs * whole.step - inputs * whole.denominator)
                axes[index] = replace(axis, piece=axis.piece._replace(whole=moved))
        return replace(self, axes=tuple(axes)) if tuple(axes) != self.axes else self

    def changed_axes(self, shape: Shape) -> list[tuple[int, Sampling]]:
        """The axes along which an input of `shape` is not simply kept."""
        samplings = [(axis, self.sampling(shape, axis)) for axis, wanted in enumerate(self.axes) if wanted]
        return [(axis, sampling) for axis, sampling in samplings if sampling != (shape[axis], 1, 0, 1)]

    def sampling(self, shape: Shape, axis: int) -> Sampling:
        """Where the outputs lie along `axis` of an input of `shape`."""
        source, size = shape[axis], self._output_size(shape, axis)
        if (wanted := self.axes[axis]) and wanted.piece:
            return wanted.piece.whole._replace(size=size)
        up, down = self._ratio(shape, axis)
        # An unscaled axis is kept in every mode. Read literally, tf_half_pixel_for_nn would shift the batch.
        if size == source and (up == down or size <= 1 or self.copy_same_size):
            return Sampling(size, 1, 0, 1)
        match self.coordinates:
            case "align_corners" | "pytorch_half_pixel" if size == 1:
                step, start, denominator = 0, 0, 1
            case "align_corners":
                step, start, denominator = source - 1, 0, size - 1
            case "asymmetric":
                step, start, denominator = down, 0, up
            case "tf_half_pixel_for_nn":
                step, start, denominator = 2 * down, down, 2 * up
            case "half_pixel_symmetric":
                step, start, denominator = 2 * down, (source - 1) * up - (size - 1) * down, 2 * up
            case _:
                step, start, denominator = 2 * down, down - up, 2 * up
        common = math.gcd(step, start, denominator)
        return Sampling(size, step // common, start // common, denominator // common)

    def _output_size(self, shape: Shape, axis: int) -> int:
        wanted, source = self.axes[axis], shape[axis]
        if wanted is None:
            return source
        if source < 1:
            raise Error(f"cannot resize the empty axis {axis} of shape {shape}")
        if wanted.scale is not None:
            size = math.floor(source * wanted.scale) + (wanted.piece.extra if wanted.piece else 0)
        else:
            up, down = self._ratio(shape, axis)
            size = (2 * source * up + down) // (2 * down)
        if size < 1:
            raise Error(f"resizing axis {axis} of shape {shape} leaves no output")
        return size

    def _ratio(self, shape: Shape, axis: int) -> tuple[int, int]:
        """The scale's numerator and denominator."""
        wanted = self.axes[axis]
        if wanted is None:
            return 1, 1
        if wanted.size is None:
            return _intended_ratio(wanted.scale)
        if self.aspect_policy == "stretch":
            return wanted.size, shape[axis]
        ratios = [Fraction(a.size, max(n, 1)) for a, n in zip(self.axes, shape, strict=True) if a and a.size]
        return (min(ratios) if self.aspect_policy == "not_larger" else max(ratios)).as_integer_ratio()


@lru_cache(maxsize=256)
def _intended_ratio(scale: float | Fraction) -> tuple[int, int]:
    """1.1 as 11/10: ties then fall where they were meant to, and positions fit 64-bit integers."""
    exact = Fraction(scale)
    return (exact.limit_denominator(2**26) or exact).as_integer_ratio()
