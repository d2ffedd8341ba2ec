"""What all operators share."""

from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Layout = Literal["channels_first", "channels_last"]
# With "direct", nothing trades accuracy for speed.
Method = Literal["auto", "direct"]

# How a tensor's elements are stored. Operators compute in float32, but integer convolutions sum exactly.
DType = Literal["float32", "float16", "uint8", "int8", "int16", "int32", "int64"]

MAX_RANK = 5


class Op(Protocol):
    def output_shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or an `Error`. Runs for every node at every new size: keep it cheap."""


def to_channels_first(shape: Shape, layout: Layout) -> Shape:
    """The (batch, channels, *spatial) shape of an array stored in `layout`."""
    return shape if layout == "channels_first" or len(shape) < 3 else (shape[0], shape[-1], *shape[1:-1])


def from_channels_first(shape: Shape, layout: Layout) -> Shape:
    """The shape of the array that stores a (batch, channels, *spatial) tensor in `layout`."""
    return shape if layout == "channels_first" or len(shape) < 3 else (shape[0], *shape[2:], shape[1])
