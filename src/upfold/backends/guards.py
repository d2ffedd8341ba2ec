"""What compiled steps take for granted about the sizes, so that it is known which other sizes they serve."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from upfold.ir.dims import Dims, Formula, Size, Sizes, is_symbolic

T = TypeVar("T")

# Each size or formula, and the value that it must have.
Guards = dict[Any, Any]


class Specializer:
    """A back end compiles at one set of `sizes`. It may read them freely to estimate costs.

    Whatever shapes a kernel or a record, it must ask for through `assume` or `fact`.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.guards: Guards = {}

    def assume(self, size: Size) -> int:
        if not isinstance(size, int):
            self.guards[size] = self.sizes[size]
        return self.sizes[size]

    def fact(self, function: Callable[..., T], *arguments: Any) -> T:
        """A module's function of operators, shapes and sizes, which gets them as numbers."""
        if not is_symbolic(arguments):
            return function(*arguments)
        formula = Formula(function, arguments, False)
        self.guards[formula] = self.sizes.bind(formula)
        return cast(T, self.guards[formula])

    def same_shape(self, a: Dims, b: Dims) -> bool:
        """Of two that broadcast together."""
        if any(first != second and 1 in (first, second) for first, second in zip(a, b, strict=True)):
            return False
        return a == b or self.fact(_are_equal, a, b)


def guards_hold(guards: Guards, sizes: Sizes) -> bool:
    return all(sizes.bind(size) == value for size, value in guards.items())


def _are_equal(a: object, b: object) -> bool:
    return a == b
