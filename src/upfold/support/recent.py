"""The one kind of bounded cache."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from upfold.support.native_threads import RLock

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the `most` values that were last used, while their sizes add up to no more than `room`.

    The newest always stays. Threads share it, and a pickled copy starts empty.
    """

    def __init__(self, most: int, room: int = 0) -> None:
        self._most, self._room = most, room
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}
        # By process, because a fork may catch another thread holding it.
        self._locks: dict[int, RLock] = {}
        # It does not count as a use, and so costs no more than a dict's own look-up.
        self.peek: Callable[[Hashable], T | None] = self._values.get

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._most, self._room)

    def items(self) -> list[tuple[Hashable, T]]:
        """In the order in which they came."""
        with self._lock():
            return list(dict.items(self._values))

    def get(self, key: Hashable) -> T | None:
        try:
            self._values.move_to_end(key)
        except KeyError:
            return None
        return self.peek(key)

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        """Other threads wait for `make`."""
        with self._lock():
            return self.put(key, make()) if (value := self.get(key)) is None else value

    def put(self, key: Hashable, value: T, size: int = 0) -> T:
        with self._lock():
            self._sizes[key], self._values[key] = size, value
            self._values.move_to_end(key)
            while len(self._values) > self._most or (
                self._room and len(self._values) > 1 and sum(self._sizes.values()) > self._room
            ):
                self._sizes.pop(self._values.popitem(last=False)[0], None)
        return value

    def drop(self, key: Hashable) -> None:
        with self._lock():
            self._values.pop(key, None)
            self._sizes.pop(key, None)

    def _lock(self) -> RLock:
        return self._locks.setdefault(os.getpid(), RLock())
