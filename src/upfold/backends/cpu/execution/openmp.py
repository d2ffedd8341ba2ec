"""Runs plans on the OpenMP threads of another library in the process.

Those threads spin for milliseconds after their own work. Workers of upfold's would have to share cores with
them, so upfold borrows them instead.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.jit import load_functions, native_function
from upfold.backends.cpu.codegen.records import Address, Number, Record, Shared
from upfold.backends.cpu.execution.executor import Executor, PoolState, help_until
from upfold.backends.cpu.execution.tables import HEADER, PlanHeader
from upfold.backends.cpu.execution.task import array_data
from upfold.backends.cpu.execution.threads import Pool, function_address
from upfold.backends.cpu.llvm.values import Int
from upfold.support.native_threads import Lock
from upfold.support.types import Array


class _Functions(Record):
    parallel = Address()
    thread_number = Address()
    member = Address()
    executor = Address()


class _Run(Record):
    functions = Address()
    arrays = Address()
    over = Shared()
    result = Number()


@dataclass(frozen=True)
class TeamExecutor:
    """Takes the executor's tuple of arrays, and `_Functions`. Returns what the executor does."""

    argument_count: ClassVar[int] = 2

    def generate(self, k: Builder) -> Int:
        run, functions = _Run(k, k.local(_Run.size)), _Functions(k, k.arguments[1])
        run.arrays, run.functions = k.arguments
        k.atomic_store(run.over, 0)
        # Asking for another number of threads than the usual one would end some, or start some.
        usual_threads = no_flags = k.integer(0, "i32")
        k.call(functions.parallel, functions.member, run.address, usual_threads, no_flags)
        return run.result


@dataclass(frozen=True)
class TeamMember:
    """What each thread does with a `_Run`: the first walks the plan, and the others help."""

    argument_count: ClassVar[int] = 1

    def generate(self, k: Builder) -> None:
        run = _Run(k, k.arguments[0])
        functions, plan = _Functions(k, run.functions), PlanHeader(k, array_data(k, run.arrays, HEADER))
        thread = k.call(functions.thread_number).resized("i32").resized("i64")
        with k.when(thread.equals(0)):
            run.result = k.call(functions.executor, run.arrays)
            k.atomic_store(run.over, 1)
        with k.when(thread.within(1, plan.threads)):
            help_until(k, PoolState(k, plan.pool), thread, run.over)


class OpenMpPool(Pool):
    """A pool without threads of its own. `library` must lead to GCC's interface to OpenMP."""

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        pointer = ctypes.c_void_p
        self._parallel = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_uint, ctypes.c_uint)(
            ("GOMP_parallel", library)
        )
        generated = load_functions(self._isa, [TeamMember(), Executor()])
        self._functions = _Functions.pack(
            parallel=function_address(self._parallel),
            thread_number=function_address(library.omp_get_thread_num),
            member=generated[TeamMember()],
            executor=generated[Executor()],
        )
        self._with_team = native_function(self._isa, TeamExecutor(), ctypes.py_object, pointer)
        self._alone: Callable[..., int] = self.execute
        self._helped = Lock()
        self.execute = self._execute

    @staticmethod
    def can_use(library: ctypes.CDLL) -> bool:
        return hasattr(library, "GOMP_parallel") and hasattr(library, "omp_get_thread_num")

    def start_workers(self, threads: int) -> None:
        """They come with each run."""

    def on_each_thread(self, function: int, argument: int) -> None:
        """Takes the addresses of a native function and of its one argument."""
        self._parallel(function, argument, 0, 0)

    def _execute(self, arrays: tuple[Array | None, ...]) -> int:
        # Every calling thread has an OpenMP team, and two of them would take the same workers' places.
        if not self._helped.acquire(blocking=False):
            return self._alone(arrays)
        try:
            return self._with_team(arrays, self._functions.address)
        finally:
            self._helped.release()
