"""Arithmetic that plain and symbolic sizes share."""

from typing import TypeVar

T = TypeVar("T")


def ceil_div(size: T, divisor: T | int) -> T:
    """For a positive divisor."""
    return (size + divisor - 1) // divisor  # type: ignore[operator, return-value]
