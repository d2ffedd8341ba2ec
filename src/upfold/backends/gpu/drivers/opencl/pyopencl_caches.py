"""Keeps upfold's kernels out of PyOpenCL's caches on disk.

Those hold pickles and binaries, are loaded whoever can write them, have no bound, and fail when they are
damaged or read-only. The only public switch is for the whole process, and must be set before the import.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import pyopencl as cl


def build_program(
    context: cl.Context, device: cl.Device, code: str | bytes, options: Sequence[str]
) -> cl.Program:
    """From source or a binary, and without `PYOPENCL_BUILD_OPTIONS`, which could change results."""
    make = cl._cl._Program
    program = make(context, code) if isinstance(code, str) else make(context, [device], [code])
    try:
        program._build(" ".join(options).encode(), [device])
    except cl.Error as error:
        error.add_note(str(program.get_build_info(device, cl.program_build_info.LOG)))
        raise
    return cl.Program(program)


class _Invokers(dict[Hashable, Any]):
    store_if_not_present = dict.setdefault


@cache
def keep_invokers_in_memory() -> None:
    """They are a few lines of Python, which PyOpenCL generates for each count of arguments."""
    setting, cl._PYOPENCL_NO_CACHE = cl._PYOPENCL_NO_CACHE, True
    try:
        vars(import_module("pyopencl.invoker"))["invoker_cache"] = _Invokers()
    finally:
        cl._PYOPENCL_NO_CACHE = setting
