"""Reads LLVM's assembly listings, for tests and estimates."""

import re

_LABEL = re.compile(r"\.?L\w+:")


def inner_loops(listing: str) -> list[list[str]]:
    """The instructions of each loop that is a single block, with its closing branch."""
    loops, label = [], None
    block: list[str] = []
    for line in (" ".join(line.split()) for line in listing.splitlines()):
        if _LABEL.match(line):
            label, block = line.split(":")[0], []
        elif line and line[0] not in ".#/;":
            block.append(line)
            if line.split()[-1] == label:
                loops.append(block.copy())
    return loops
