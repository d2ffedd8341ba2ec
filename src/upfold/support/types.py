"""The names of types that all packages share."""

from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Layout = Literal["channels_first", "channels_last"]
# With "direct", nothing trades accuracy for speed.
Method = Literal["auto", "direct"]

# How a run-time tensor is stored. Operators compute in float32, but integer convolutions sum exactly.
DType = Literal["float32", "float16", "uint8", "int8", "int16", "int32", "int64"]

MAX_RANK = 5
