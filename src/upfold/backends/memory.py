"""Lets tensors that are never alive together share memory."""

from bisect import bisect
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

# Real networks have fewer groups. Trying all would be quadratic where thousands of tensors are alive at once.
_MOST_TRIED = 128


def share_buffers(lifetimes: Mapping[T, tuple[int, int]], sizes: Mapping[T, int]) -> list[list[T]]:
    """Groups of tensors that can each use one buffer. A lifetime is the first and last step that uses it.

    The groups stay valid at any other sizes, so a new input size needs no new search.
    """
    groups: list[list[T]] = []
    busy: list[list[tuple[int, int]]] = []  # each group's lifetimes, in order
    for tensor in sorted(lifetimes, key=lambda tensor: -sizes[tensor]):
        first, last = lifetime = lifetimes[tensor]
        for group, spans in zip(groups[-_MOST_TRIED:], busy[-_MOST_TRIED:], strict=True):
            place = bisect(spans, lifetime)
            if (not place or spans[place - 1][1] < first) and (place == len(spans) or last < spans[place][0]):
                group.append(tensor)
                spans.insert(place, lifetime)
                break
        else:
            groups.append([tensor])
            busy.append([lifetime])
    return groups
