"""Counts a graph's entries before protobuf parses them, which can take a hundred times their size."""

from collections.abc import Iterator
from contextlib import suppress

from upfold.support.limits import MOST_CONNECTIONS, MOST_NODES, check_limit

_GRAPH, _NODE = 7, 1  # field numbers in a model and in a graph
_NUMBER, _SIZED = 0, 2  # kinds of field
_FIXED_BYTES = {1: 8, 5: 4}
_HARMLESS_BYTES = 1 << 21


def check_entry_counts(data: bytes) -> None:
    """Bytes that make no sense are left for protobuf to report."""
    if len(data) <= _HARMLESS_BYTES:
        return
    nodes = 0
    with suppress(IndexError, KeyError):
        for entries, is_node in enumerate(_entries(memoryview(data)), 1):
            nodes += is_node
            if nodes > MOST_NODES or entries > MOST_CONNECTIONS:
                check_limit("or more nodes", nodes, MOST_NODES)
                check_limit("or more tensors and other entries", entries, MOST_CONNECTIONS)


def _entries(model: memoryview) -> Iterator[bool]:
    """For each field of the model and of its graph, whether it is a node."""
    for number, contents in _fields(model):
        yield False
        if number == _GRAPH:
            yield from (inner == _NODE for inner, _ in _fields(contents))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    place = 0
    while place < len(message):
        tag, place = _number(message, place)
        if tag & 7 in (_NUMBER, _SIZED):
            value, place = _number(message, place)
            size = value if tag & 7 == _SIZED else 0
        else:
            size = _FIXED_BYTES[tag & 7]
        yield tag >> 3, message[place : place + size]
        place += size


def _number(message: memoryview, place: int) -> tuple[int, int]:
    """A variable-length integer, and the place after it."""
    value = 0
    for index in range(10):
        value |= (message[place + index] & 0x7F) << 7 * index
        if message[place + index] < 0x80:
            return value, place + index + 1
    raise IndexError
