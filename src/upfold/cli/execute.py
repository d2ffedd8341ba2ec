"""`upfold exec`: another program, unchanged, on upfold's session."""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from upfold.cli.commands import LeastPrecision
from upfold.support.errors import Error


def execute(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    precision: LeastPrecision = "float32",
) -> Callable[[], None]:
    """Run a Python program with upfold in place of onnxruntime.InferenceSession."""
    if not find_spec("onnxruntime"):
        raise Error("exec needs ONNX Runtime: install upfold's onnxruntime extra")
    from upfold.integrations.onnxruntime import patch_onnxruntime

    patch_onnxruntime(precision)
    source = None if module else Path(program).read_bytes()
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if module else Path(program).resolve().parent)
    sys.argv = [program, *(arguments or [])]
    # It is run by the caller, where its errors and signals are no longer taken for upfold's.
    return partial(_run, program, source)


def _run(program: str, source: bytes | None) -> None:
    # runpy's public functions take the main module away again, while threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if source is None:
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    else:
        main.__file__ = str(Path(program).absolute())
        exec(compile(source, main.__file__, "exec"), vars(main))
