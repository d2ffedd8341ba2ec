"""The CPU back end: SIMD kernels generated through LLVM, and a native thread pool to run them."""

from upfold.backends.cpu.execution.threads import get_num_threads, rest_workers, set_num_threads
from upfold.backends.cpu.isa import select_isa
from upfold.backends.cpu.program import Program
from upfold.backends.object_cache import clear_objects

__all__ = [
    "Program",
    "check_settings",
    "clear_objects",
    "describe_device",
    "get_num_threads",
    "multiplies_bfloat16",
    "rest_workers",
    "set_num_threads",
]


def check_settings() -> None:
    """Refuses a wrong instruction set or thread count in the environment."""
    select_isa()
    get_num_threads()


def multiplies_bfloat16() -> bool:
    isa = select_isa()
    return isa.bfloat16_dots or isa.matrix_unit


def describe_device() -> str:
    isa = select_isa()
    return f"{isa.name}, {isa.lanes} lanes, {get_num_threads()} threads"
