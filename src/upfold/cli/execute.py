"""`upfold exec`: another program, unchanged, on upfold's session."""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from upfold.errors import Error


def execute(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> Callable[[], None]:
    """Run a Python program with upfold in place of onnxruntime.InferenceSession."""
    if not find_spec("onnxruntime"):
        raise Error("exec needs ONNX Runtime: install upfold's onnxruntime extra")
    from upfold.integrations.onnxruntime import patch_onnxruntime

    patch_onnxruntime()
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if module else Path(program).resolve(strict=True).parent)
    if module and not (program[:1].isidentifier() and find_spec(program.partition(".")[0])):
        raise Error(f"there is no module named {program!r}")
    sys.argv = [program, *(arguments or [])]
    # It is run by the caller, where its errors and signals are no longer taken for upfold's.
    return partial(_run, program, module)


def _run(program: str, module: bool) -> None:
    if module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
