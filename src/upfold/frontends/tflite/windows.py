"""TFLite's rules for padding."""

from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.value import Value
from upfold.ir.ops.window import Padding, TransposedWindow, Window
from upfold.support.errors import Error
from upfold.support.types import Shape

_PADDINGS: dict[int, Padding] = {0: "same", 1: (0, 0)}


def picture(x: Value) -> Value:
    if x.rank != 4:
        raise Error(f"it needs a tensor of 4 axes, got shape {x.shape}")
    return x


def sliding_windows(
    operator: SourceOperator, kernel: Shape, dilation_field: int | None = None
) -> tuple[Window, ...]:
    """Options start with the padding and the strides, and give a width before its height."""
    options = operator.options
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
    windows = []
    for axis, stride in enumerate(strides, 1):
        forward = Window(weight[axis], stride, padding=_padding(padding_code))
        before = forward.pads(output[axis])[0]
        after = (source[axis] - 1) * stride + weight[axis] - before - output[axis]
        fits = output[axis] > 0 and forward.output_size(output[axis]) == source[axis]
        if not fits or (output[0], output[3]) != (source[0], weight[0]):
            raise Error(f"an input of shape {source} and weights of shape {weight} cannot give {output}")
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
