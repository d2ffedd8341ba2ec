"""Which free sizes a symbolic thing depends on."""

from collections.abc import Iterable

from upfold.ir.dims import Dim, Formula, Size, formulas_in


def depends_on(thing: object, free: Iterable[Size]) -> bool:
    """Whether any of the `free` sizes is in it."""
    return not (find := SymbolFinder())(thing).isdisjoint(find(*free))


class SymbolFinder:
    """Finds the free sizes in things. It looks into each formula once."""

    def __init__(self) -> None:
        self._found: dict[Formula, frozenset[Dim]] = {}

    def __call__(self, *things: object) -> frozenset[Dim]:
        found, outer = self._found, set(formulas_in(things))
        pending = list(outer)  # a deep network's formulas nest too deeply for recursion
        while pending:
            if (formula := pending[-1]) in found:
                pending.pop()
            elif missing := [inner for inner in formula.inner if inner not in found]:
                pending += missing
            else:
                own = [Dim({(formula,): 1})] if formula.is_free else []
                found[formula] = frozenset(own).union(*map(found.__getitem__, formula.inner))
        return frozenset[Dim]().union(*map(found.__getitem__, outer))
