"""Lets tensors that are never alive together share memory."""

from bisect import bisect
from collections.abc import Mapping

# Real networks have fewer groups. Trying all would be quadratic where thousands of tensors are alive at once.
_MOST_TRIED = 128


def share_buffers(lifetimes: Mapping[str, tuple[int, int]], sizes: Mapping[str, int]) -> list[list[str]]:
    """Groups of tensors that can each use one buffer. A lifetime is the first and last step that uses it.

    The groups stay valid at any other sizes, so a new input size needs no new search.
    """
    groups: list[list[str]] = []
    busy: list[list[tuple[int, int]]] = []  # each group's lifetimes, in order
    for name in sorted(lifetimes, key=lambda name: -sizes[name]):
        first, last = lifetime = lifetimes[name]
        for group, spans in zip(groups[-_MOST_TRIED:], busy[-_MOST_TRIED:], strict=True):
            place = bisect(spans, lifetime)
            if (not place or spans[place - 1][1] < first) and (place == len(spans) or last < spans[place][0]):
                group.append(name)
                spans.insert(place, lifetime)
                break
        else:
            groups.append([name])
            busy.append([lifetime])
    return groups
