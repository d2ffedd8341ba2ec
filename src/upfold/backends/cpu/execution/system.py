"""The calls into the operating system that generated code makes."""

import ctypes
from typing import Any


def yield_function(system: str) -> Any:
    """A C function without arguments that offers this thread's core to others."""
    return ctypes.CDLL("kernel32").SwitchToThread if system == "win32" else ctypes.CDLL(None).sched_yield
