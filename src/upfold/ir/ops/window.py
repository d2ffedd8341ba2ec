"""The geometry of a sliding window along one axis."""

from dataclasses import dataclass, field
from typing import Literal

from upfold.support.errors import Error

Padding = tuple[int, int] | Literal["same", "same_lower"]

# Sums of a few such lengths, as kernels work out, must fit 64 bits.
_LONGEST, LONGEST_SPAN = 1 << 48, 1 << 60


@dataclass(frozen=True)
class Window:
    """Output `o` reads inputs `o * stride + tap * dilation - before`."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    padding: Padding = (0, 0)
    ceil_mode: bool = False  # also keep a last window that overhangs, if it starts before the input's end
    may_be_empty: bool = field(default=False, kw_only=True)  # no input then gives no output, not an error

    def __post_init__(self) -> None:
        for name in ("kernel", "stride", "dilation"):
            if getattr(self, name) < 1:
                raise Error(f"{name} must be at least 1, got {getattr(self, name)}")
        if not isinstance(self.padding, str) and min(self.padding) < 0:
            raise Error(f"padding must not be negative, got {self.padding}")
        lengths = (self.stride, self.dilation, *(() if isinstance(self.padding, str) else self.padding))
        if max(lengths) > _LONGEST or self.span > LONGEST_SPAN:
            raise Error(
                f"a kernel of {self.kernel} with stride {self.stride}, dilation {self.dilation} and "
                f"padding {self.padding} reaches further than 64-bit offsets allow"
            )

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def pads(self, size: int) -> tuple[int, int]:
        """The padding before and after an input of `size`."""
        if not isinstance(self.padding, str):
            return self.padding
        return self._share(max(self.span - 1 - (size - 1) % self.stride, 0))

    def output_size(self, size: int) -> int:
        if size == 0 and self.may_be_empty:
            return 0
        before, after = self.pads(size)
        room = size + before + after - self.span
        count = room // self.stride + 1
        if self.ceil_mode and room % self.stride and count * self.stride < size + before:
            count += 1
        if size < 1 or count < 1:
            raise Error(
                f"an input of size {size} with padding ({before}, {after}) is too small "
                f"for a kernel that spans {self.span}"
            )
        return count

    def _share(self, total: int) -> tuple[int, int]:
        before = total // 2 if self.padding == "same" else total - total // 2
        return before, total - before


@dataclass(frozen=True)
class TransposedWindow(Window):
    """Input `i` adds to outputs `i * stride + tap * dilation - before`: here padding crops."""

    output_padding: int = 0
    wanted_size: int | None = None  # derive the padding from this; `padding` then only places the odd unit

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.output_padding < max(self.stride, self.dilation):
            raise Error(
                f"output_padding must be at least 0 and less than the stride ({self.stride}) "
                f"or the dilation ({self.dilation}), got {self.output_padding}"
            )
        if self.wanted_size is not None and self.wanted_size < 1:
            raise Error(f"output_size must be at least 1, got {self.wanted_size}")

    def pads(self, size: int) -> tuple[int, int]:
        """What is cropped before and after. A negative amount adds outputs that hold only the bias."""
        if self.wanted_size is None and not isinstance(self.padding, str):
            return self.padding
        excess = self._uncropped(size) - (self.wanted_size or size * self.stride)
        return self._share(excess) if excess >= 0 else (0, excess)

    def output_size(self, size: int) -> int:
        if size == 0 and self.may_be_empty:
            return 0
        before, after = self.pads(size)
        count = self._uncropped(size) - before - after
        if size < 1 or count < 1:
            raise Error(f"an input of size {size} leaves no output after padding ({before}, {after})")
        return count

    def _uncropped(self, size: int) -> int:
        return (size - 1) * self.stride + self.span + self.output_padding


def output_sizes(windows: tuple[Window, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The spatial size that `windows` make of a (batch, channels, *spatial) input."""
    if len(shape) != len(windows) + 2:
        raise Error(
            f"the input must have {len(windows) + 2} axes (batch, channels and {len(windows)} spatial), "
            f"got {len(shape)}"
        )
    return tuple([window.output_size(size) for window, size in zip(windows, shape[2:], strict=True)])
