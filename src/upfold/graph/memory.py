"""Lets tensors that are never alive together share memory."""

from collections.abc import Mapping


def share_buffers(lifetimes: Mapping[str, tuple[int, int]], sizes: Mapping[str, int]) -> list[list[str]]:
    """Groups of tensors that can each use one buffer. A lifetime is the first and last step that uses it.

    The groups stay valid at any other sizes, so a new input size needs no new search.
    """
    groups: list[list[str]] = []
    for name in sorted(lifetimes, key=lambda name: -sizes[name]):
        first, last = lifetimes[name]
        for group in groups:
            if all(last < lifetimes[other][0] or lifetimes[other][1] < first for other in group):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups
