"""Prints tables that keep every column whole, in a terminal, in a pipe, or as Markdown."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_WIDER_THAN_ANY_TABLE = 1000


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1, markdown: bool = False
) -> None:
    """The first `text_columns` are set to the left, and the numbers after them to the right."""
    table = Table(box=box.MARKDOWN if markdown else box.SIMPLE_HEAD, pad_edge=markdown)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    if table.row_count:
        console = Console(width=_WIDER_THAN_ANY_TABLE, markup=False, emoji=False)
        with console.capture() as captured:
            console.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def cell(value: float | None, form: str = ".2f", scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, form)


def microseconds(seconds: float | None) -> str:
    return cell(seconds, ",.1f" if seconds and seconds < 1e-4 else ",.0f", 1e6)


def milliseconds(seconds: float | None) -> str:
    return cell(seconds, ",.1f", 1e3)


def mebibytes(size: int | None) -> str:
    return cell(size, ",.1f", 2**-20)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
