"""A limit on a total that grows."""

from upfold.importers.limits import check_limit


class Tally:
    def __init__(self, what: str, most: int) -> None:
        self._what, self._most, self._total = what, most, 0

    def add(self, amount: int) -> None:
        """Call it before the work that `amount` measures."""
        self._total += amount
        check_limit(self._what, self._total, self._most)
