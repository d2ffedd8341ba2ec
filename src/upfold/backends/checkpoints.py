"""Lets the caller end a long run between its native calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


@contextmanager
def at_checkpoints(check: Callable[[], None]) -> Iterator[None]:
    """What `check` raises ends the run."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def checkpoint() -> None:
    _check.get()()
