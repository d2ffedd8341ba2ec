"""Tells whoever listens how far the compilation of kernels has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[int, int], None]] = ContextVar("progress", default=lambda done, total: None)


@contextmanager
def compile_progress(callback: Callable[[int, int], None]) -> Iterator[None]:
    """Calls `callback(done, total)` while kernels that are not at hand get compiled."""
    token = _listener.set(callback)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(done: int, total: int) -> None:
    _listener.get()(done, total)
