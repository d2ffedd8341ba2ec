"""Whether writing one array changes another, also where both are mapped from one file."""

import os
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np


def overlap(first: Any, second: Any) -> bool:
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        # Two handles on one HDF5 dataset are equal, but tensors compare their elements.
        return first is second or (
            isinstance(first, Hashable) and type(first) is type(second) and second in {first}
        )
    (one, start, stop), (other, other_start, other_stop) = place_in_file(first), place_in_file(second)
    if one is not None and other is not None and one is not other:
        with suppress(OSError):
            if os.path.samefile(str(one.filename), str(other.filename)):
                return start < other_stop and other_start < stop
    return bool(np.shares_memory(first, second))


def place_in_file(array: np.ndarray[Any, Any]) -> tuple[np.memmap[Any, Any] | None, int, int]:
    """The mapping that `array` is a view of, and the range of its bytes in the file."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not isinstance(owner, np.memmap) or owner.filename is None:
        return None, 0, 0
    start, stop = np.lib.array_utils.byte_bounds(array)
    shift = owner.offset - np.lib.array_utils.byte_bounds(owner)[0]
    return owner, start + shift, stop + shift
