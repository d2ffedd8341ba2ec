"""Arithmetic that plain and symbolic sizes share."""

from typing import Any, TypeVar, cast

T = TypeVar("T")


def ceil_div(size: T, divisor: T | int) -> T:
    """For a positive divisor."""
    return cast(T, (cast(Any, size) + divisor - 1) // divisor)
