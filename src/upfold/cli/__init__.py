"""The `upfold` command."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from upfold import __version__
from upfold.cli import commands
from upfold.cli.demo import demo
from upfold.cli.execute import execute
from upfold.cli.progress import show_compile_progress
from upfold.runtime.explain import printable
from upfold.support.errors import Error

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, commands.run, commands.explain, commands.bench, commands.tune, commands.devices):
    app.command()(command)
# All that follows the script's or module's name is the program's own.
app.command("exec", context_settings={"allow_interspersed_args": False})(execute)
cache = typer.Typer(help="Manage the kernels that are kept on disk.", rich_markup_mode=None)
cache.command("clear")(commands.clear_cache)
app.add_typer(cache, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"upfold {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run convolutional networks fast."""


def main() -> None:
    # A name from a file may not fit the output's encoding. The program under `exec` keeps Python's default.
    if sys.argv[1:2] != ["exec"] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with show_compile_progress():
            status = app(sys.argv[1:] or ["--help"], prog_name="upfold", standalone_mode=False)
    except typer.TyperException as mistake:
        print(_line(f"{mistake.format_message().rstrip('.')} (see --help)"), file=sys.stderr)
        status = 2
    except OSError as error:
        status = _line(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (Error, MemoryError) as error:
        status = _line(str(error) or "out of memory")
    if status == 128 + signal.SIGINT:
        # The command has cleaned up. An ordinary exit would wait for an OpenCL device to finish.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status() if callable(status) else status)


def _line(message: str) -> str:
    return f"upfold: {printable(' '.join(message.split()))}"
