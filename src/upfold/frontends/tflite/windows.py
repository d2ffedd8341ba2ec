"""TFLite's rules for padding."""

from upfold.frontends.tflite.flatbuffer import Table
from upfold.ir.conditions import Requirements
from upfold.ir.ops.window import Padding, TransposedWindow, Window
from upfold.ir.values import Value
from upfold.support.errors import Error
from upfold.support.types import Shape

_PADDINGS: dict[int, Padding] = {0: "same", 1: (0, 0)}


def picture(x: Value) -> Value:
    if x.rank != 4:
        raise Error(f"it needs a tensor of 4 axes, got shape {x.shape}")
    return x


def sliding_windows(options: Table, kernel: Shape, dilation_field: int | None = None) -> tuple[Window, ...]:
    """Options start with the padding and the strides, and give a width before its height."""
    return tuple(
        Window(
            size,
            options.integer(1 + later),
            1 if dilation_field is None else options.integer(dilation_field + later, default=1),
            _padding(options.integer(0, "b")),
        )
        for size, later in zip(kernel, (1, 0), strict=True)
    )


def transposed_windows(
    source: Shape, weight: Shape, output: Shape, padding_code: int, strides: Shape
) -> tuple[Window, ...]:
    """What is cropped at the start is what the ordinary convolution from `output` to `source` would pad."""
    misfit = Error(f"an input of shape {source} and weights of shape {weight} cannot give {output}")
    if len(output) != 4 or min(output) < 1 or (output[0], output[3]) != (source[0], weight[0]):
        raise misfit
    windows = []
    for axis, stride in enumerate(strides, 1):
        forward = Window(weight[axis], stride, padding=_padding(padding_code))
        before = forward.pads_at(output[axis])[0]
        after = (source[axis] - 1) * stride + weight[axis] - before - output[axis]
        if forward.output_size(Requirements(), output[axis]) != source[axis]:
            raise misfit
        windows.append(
            TransposedWindow(
                weight[axis], stride, padding=(before, max(after, 0)), output_padding=max(-after, 0)
            )
        )
    return tuple(windows)


def _padding(code: int) -> Padding:
    if code not in _PADDINGS:
        raise Error("its padding is neither SAME nor VALID")
    return _PADDINGS[code]
