"""What a graph asks of its sizes. Whatever cannot be settled while building is checked for each input."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from upfold.ir.dims import Dims, Size, Sizes, equal, is_natural, select
from upfold.support.errors import Error
from upfold.support.types import Shape

_MOST_ELEMENTS = 2**48  # beyond any memory; planning for such a tensor would hang or overflow


class Limit(Error):
    """Sizes that the network itself takes, but that its graph does not."""


class Branch(Error):
    """Sizes for which the code that the graph was traced from goes another way."""


class Condition(NamedTuple):
    """`message` is formatted with `details`, in which sizes and shapes are then numbers."""

    margin: Size  # must be zero if `exact`, and otherwise not negative
    exact: bool
    message: str
    details: tuple[Any, ...]
    label: str | None  # the file's node that asks for it
    error: type[Error]

    def check(self, sizes: Sizes) -> None:
        margin = sizes[self.margin]
        if margin < 0 or (margin and self.exact):
            message = self.message.format(*sizes.bind(self.details))
            raise self.error(f"at node {self.label!r}: {message}" if self.label else message)


def has_limits(conditions: Iterable[Condition]) -> bool:
    return any(condition.error is Limit for condition in conditions)


def branches(conditions: Iterable[Condition]) -> list[Condition]:
    return [condition for condition in conditions if condition.error is Branch]


def check_conditions(conditions: Iterable[Condition], sizes: Sizes, shapes: Sequence[Shape]) -> None:
    """`shapes` are those of the caller's arrays."""
    for condition in conditions:
        try:
            condition.check(sizes)
        except Error as error:
            # A layer's errors are about its input already. A model's may be about any tensor.
            if condition.label is None:
                raise
            listed = " and ".join(map(str, shapes))
            raise type(error)(f"{error}. So the model does not take input of shape {listed}") from None


class Requirements:
    """Raises an `Error` at once for what no size could meet, and collects the rest."""

    def __init__(self) -> None:
        self.label: str | None = None
        self._conditions: dict[tuple[Size, bool], Condition] = {}

    def conditions(self) -> tuple[Condition, ...]:
        return tuple(self._conditions.values())

    def equal(self, a: Size, b: Size, message: str, *details: Any, error: type[Error] = Error) -> None:
        if a != b:
            self._add(a - b, True, message, details, error)

    def at_least(
        self, size: Size, least: Size, message: str, *details: Any, error: type[Error] = Error
    ) -> None:
        if not is_natural(margin := size - least if least else size):
            self._add(margin, False, message, details, error)

    def limit(self, size: Size, least: Size, message: str, *details: Any) -> None:
        """`at_least`, where the network would take a smaller size."""
        self.at_least(size, least, message, *details, error=Limit)

    def broadcasts(self, size: Size, to: Size, message: str, *details: Any) -> None:
        if size != to and size != 1:
            self.equal(select(equal(size, 1), to, size), to, message, *details)

    def same_shape(self, a: Dims, b: Dims, message: str, *details: Any) -> None:
        if a == b:
            return
        self.equal(len(a), len(b), message, *details)
        for first, second in zip(a, b, strict=True):
            self.equal(first, second, message, *details)

    def _add(
        self, margin: Size, exact: bool, message: str, details: tuple[Any, ...], error: type[Error] = Error
    ) -> None:
        if isinstance(margin, int):
            raise error(message.format(*details))
        if (margin, exact) not in self._conditions:
            self._conditions[margin, exact] = Condition(margin, exact, message, details, self.label, error)


def planned_elements(shape: Any) -> int:
    """An empty axis counts as 1: the others are planned for all the same, and a sum can make it that."""
    return prod(filter(None, shape))


def spare_elements(shape: Shape) -> int:
    return _MOST_ELEMENTS - planned_elements(shape)
