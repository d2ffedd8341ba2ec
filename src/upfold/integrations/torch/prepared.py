"""The programs of one region, by the contents of the weights that they were made from."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import count

from upfold.backends.cpu import Program

# All instances of a module's class share a region, as do the repeated blocks of a model with graph breaks.
_MOST_ENTRIES = 32
# Packing weights costs about as much as this many calls gain.
_CALLS_THAT_PAY = 16
# How many calls new weights wait, by how many earlier ones in a row did not last long enough to pay.
_WAITS = (0, 0, 0, 1, 3, 7, _CALLS_THAT_PAY)


@dataclass(slots=True)
class Entry:
    addresses: list[int]
    watchers: list[weakref.ref[object]]
    calls_to_wait: int
    calls: int = 0
    last_use: int = 0
    program: Program | None = None
    refused: bool = False

    def is_due(self) -> bool:
        return self.program is None and not self.refused and self.calls > self.calls_to_wait


class PreparedPrograms:
    """While weights keep changing, as in training, new ones must last some calls before they are packed."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._short_lived = 0
        self._clock = count()

    def use(self, key: Hashable, addresses: list[int], owners: Iterable[object]) -> Entry:
        """A new entry replaces any other for the same addresses, and lasts no longer than its `owners`."""
        entry = self._entries.get(key) or self._add(key, addresses, owners)
        entry.calls += 1
        entry.last_use = next(self._clock)
        return entry

    def _add(self, key: Hashable, addresses: list[int], owners: Iterable[object]) -> Entry:
        newest_first = sorted(self._entries.copy().items(), key=lambda item: -item[1].last_use)
        for rank, (old_key, old) in enumerate(newest_first, 1):
            if old.addresses == addresses or rank >= _MOST_ENTRIES:
                self._retire(old_key)
        watchers = [weakref.ref(owner, lambda _: self._retire(key)) for owner in owners]
        entry = self._entries[key] = Entry(addresses, watchers, _WAITS[self._short_lived])
        return entry

    def _retire(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            paid = entry.calls >= entry.calls_to_wait + _CALLS_THAT_PAY
            self._short_lived = 0 if paid else min(self._short_lived + 1, len(_WAITS) - 1)
