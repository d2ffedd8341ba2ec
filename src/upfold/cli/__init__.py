"""The `upfold` command."""

import sys

import typer

from upfold.cli import commands
from upfold.cli.demo import demo
from upfold.cli.progress import show_compile_progress
from upfold.errors import Error
from upfold.explain import printable

app = typer.Typer(
    help="Run convolutional networks fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, commands.run, commands.explain, commands.bench, commands.devices):
    app.command()(command)


def main() -> None:
    try:
        with show_compile_progress():
            app(prog_name="upfold")
    except (Error, OSError, MemoryError) as error:
        sys.exit(f"upfold: {printable(' '.join(str(error).split()) or 'out of memory')}")
