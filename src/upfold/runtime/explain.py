"""Plans as plain text."""

from collections.abc import Sequence
from unicodedata import category

from upfold.backends.report import StepReport
from upfold.support.types import Layout


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name from a file cannot drive a terminal."""
    return "".join(c if _is_plain(c) else c.encode("unicode_escape").decode() for c in text)


def _is_plain(character: str) -> bool:
    """Wide and no-break spaces, and the joiners of Persian and of emoji, are ordinary text too."""
    return character.isprintable() or category(character) == "Zs" or character in "\u200c\u200d"


def describe_shape(shape: Sequence[int | str | None]) -> str:
    return printable(f"({', '.join('?' if size is None else str(size) for size in shape)})")


def describe_methods(step: StepReport) -> str:
    return printable(", then ".join(step.methods))


def describe_steps(steps: Sequence[StepReport], first: int = 1, layout: Layout = "channels_first") -> str:
    """For each step: its methods, where it runs, its result's shape, and the nodes that it stands for."""
    lines = []
    for number, step in enumerate(steps, first):
        shape = describe_shape(step.shape_in(layout))
        lines.append(f"{number:3}. {describe_methods(step)} on {step.where} -> {shape}")
        if step.labels:
            lines.append(f"     {printable(', '.join(step.labels))}")
    return "\n".join(lines)
