"""TFLite's rules for padding."""

from upfold.frontends.tflite.flatbuffer import Table
from upfold.ir.builder import Builder
from upfold.ir.dims import Dims
from upfold.ir.ops.window import Padding, TransposedWindow, Window
from upfold.ir.values import Value
from upfold.support.errors import Error
from upfold.support.types import Shape

_PADDINGS: dict[int, Padding] = {0: "same", 1: (0, 0)}
# Options give a width before its height, and a depth before both. These are each spatial axis's place there.
_PLACES = {2: (1, 0), 3: (0, 2, 1)}


def picture(x: Value, rank: int = 4) -> Value:
    if x.rank != rank:
        raise Error(f"it needs a tensor of {rank} axes, got shape {x.shape}")
    return x


def sliding_windows(options: Table, kernel: Shape, dilation_field: int | None = None) -> tuple[Window, ...]:
    """Options start with the padding and the strides."""
    return tuple(
        Window(
            size,
            options.integer(1 + place),
            1 if dilation_field is None else options.integer(dilation_field + place, default=1),
            padding(options.integer(0, "b")),
        )
        for size, place in zip(kernel, _PLACES[len(kernel)], strict=True)
    )


def transposed_windows(
    b: Builder, forward: tuple[Window, ...], source: Dims, output: Dims, channels: int
) -> tuple[Window, ...]:
    """They undo the sizes of the `forward` ones, and crop at the start what those would pad there."""
    misfit = ("an input of shape {} and {} output channels cannot give {}", source, channels, output)
    b.require.same_shape((output[0], output[-1]), (source[0], channels), *misfit)
    windows = []
    for window, size, wanted in zip(forward, source[1:-1], output[1:-1], strict=True):
        b.require.at_least(wanted, 1, *misfit)
        b.require.equal(window.output_size(b.require, wanted), size, *misfit)
        transposed = TransposedWindow(
            window.kernel, window.stride, window.dilation, "same", wanted_size=wanted
        )
        windows.append(transposed.stretched(size))
    return tuple(windows)


def padding(code: int) -> Padding:
    if code not in _PADDINGS:
        raise Error("its padding is neither SAME nor VALID")
    return _PADDINGS[code]
