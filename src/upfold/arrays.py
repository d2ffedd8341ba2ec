"""Turns what callers pass into arrays that kernels can read and write."""

from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from upfold.errors import Error
from upfold.ops.base import Array, Shape

FLOAT32 = np.dtype(np.float32)
_NDARRAY = np.ndarray


def is_ready(value: object) -> TypeGuard[Array]:
    """Whether a kernel can read and write `value` where it lies. This is on the path of every call."""
    return type(value) is _NDARRAY and value.dtype is FLOAT32 and value.flags.carray


def as_float32(name: str, value: ArrayLike) -> Array:
    """`value` as a contiguous, aligned, native float32 array, copied only if it is not one."""
    if is_ready(value):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{name} must be an array of numbers, got a {type(value).__name__}: {error}") from None
    # Integer and float16 arrays state a precision, so computing in another one would be a surprise.
    # The integers of a list state none.
    wide_float = array.dtype.kind == "f" and array.dtype.itemsize >= 4
    plain_integers = array.dtype.kind == "i" and isinstance(value, list | tuple)
    if not (wide_float or plain_integers):
        found = array.dtype if array.ndim else type(value).__name__
        raise Error(f"{name} must be a float32 or float64 array, got {found}")
    return np.require(array, FLOAT32, ["C_CONTIGUOUS", "ALIGNED"])


def check_out(out: object, shape: Shape) -> None:
    """Refuses an `out=` that cannot take a result of `shape`."""
    if not isinstance(out, np.ndarray):
        raise Error(f"out must be a NumPy array, got a {type(out).__name__}")
    if out.dtype.type is not np.float32:
        raise Error(f"out must be float32, got {out.dtype}")
    if not out.flags.writeable:
        raise Error("out must be writeable, got a read-only array")
    if out.shape != shape:
        raise Error(f"out must have shape {shape}, got {out.shape}")
