"""The report of all that a model uses and upfold cannot run."""

from collections import Counter

from upfold.support.errors import Error, Unsupported


class Malformed(Error):
    """What the format does not allow, so that no other runtime is asked to try."""


class Refusals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add_input(self, name: str, reason: Unsupported) -> None:
        self._counts[f"input {name!r} with {reason}"] += 1

    def add_operator(self, operator: str, reason: Unsupported | str) -> None:
        name = repr(operator)[1:-1]
        self._counts[f"{name} with {reason}" if str(reason) else name] += 1

    def __str__(self) -> str:
        return "; ".join(what if n == 1 else f"{what} ({n} nodes)" for what, n in self._counts.items())

    def raise_if_any(self, error: type[Error] = Error) -> None:
        if self:
            raise error(f"the model uses what upfold does not support: {self}")
