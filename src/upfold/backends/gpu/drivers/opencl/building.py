"""Builds each source once for a context."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial

import pyopencl as cl

from upfold.backends.gpu.codegen.builder import KERNEL_NAME
from upfold.backends.gpu.drivers.opencl.binaries import cached_program
from upfold.backends.gpu.drivers.opencl.devices import MOST_CONTEXTS, is_nvidia, target_of
from upfold.backends.gpu.drivers.opencl.process import await_at_exit, check_process, keep_in_forks
from upfold.backends.gpu.drivers.opencl.pyopencl_caches import keep_invokers_in_memory
from upfold.backends.gpu.executable import Kernel
from upfold.backends.progress import report_progress
from upfold.ir.dims import Sizes
from upfold.support.integers import ceil_div
from upfold.support.memory_limit import MIB, require_room
from upfold.support.native_threads import Lock, Task, affordable_threads, start_thread
from upfold.support.recent import Recent
from upfold.support.types import Shape

_MOST_PROGRAMS = 1024  # a large network has about a hundred
_BUILDING_BYTES = 256 * MIB  # drivers compile with Clang, which ends the process if it gets no memory

_lock = Lock()


class _Builders:
    """Threads that take tasks while there are any. A build goes on after Ctrl-C, and the next one waits."""

    def __init__(self, count: int) -> None:
        self.waiting: deque[Task[cl.Program]] = deque()
        self._turns = [Lock() for _ in range(count)]
        await_at_exit(self)

    def start(self, tasks: list[Task[cl.Program]]) -> None:
        self.waiting.extend(tasks)
        count = affordable_threads(min(len(tasks), len(self._turns)))
        if not sum(start_thread(partial(self._work, index)) for index in range(count)):
            self._work(0)

    def is_busy(self) -> bool:
        return any(turn.locked() for turn in self._turns)

    def _work(self, index: int) -> None:
        with self._turns[index], suppress(IndexError):
            while True:
                self.waiting.popleft().run()


# The specification allows builds in several threads, but not every driver survives them.
_one_builder, _many_builders = _Builders(1), _Builders(os.cpu_count() or 1)


class _Programs:
    """By their sources. They keep their context alive, which takes much of a GPU's memory."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device = context, device
        self._built: Recent[cl.Program] = Recent(_MOST_PROGRAMS)
        self._options = ["-w", "-cl-denorms-are-zero"]
        if target_of(device).exact_division:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        keep_in_forks(self)

    def kernels(self, sources: list[str]) -> list[cl.Kernel]:
        found = {source: program for source in sources if (program := self._built.get(source))}
        found |= self._build([source for source in dict.fromkeys(sources) if source not in found])
        return [cl.Kernel(found[source], KERNEL_NAME) for source in sources]

    def _build(self, sources: list[str]) -> dict[str, cl.Program]:
        """In other threads, so that Ctrl-C need not wait for the driver."""
        if not sources:
            return {}
        require_room(_BUILDING_BYTES, "build a kernel")
        build = partial(cached_program, self._context, self._device)
        tasks = [Task(partial(build, source, self._options)) for source in sources]
        builders = _many_builders if is_nvidia(self._device) else _one_builder
        built = {}
        try:
            builders.start(tasks)
            for done, (source, task) in enumerate(zip(sources, tasks, strict=True)):
                report_progress(done, len(sources))
                check_process()
                built[source] = self._built.put(source, task.result())
        finally:
            builders.waiting.clear()
        report_progress(len(sources), len(sources))
        return built


_programs = lru_cache(MOST_CONTEXTS)(_Programs)


def build_kernels(
    context: cl.Context, device: cl.Device, kernels: Iterable[Kernel]
) -> dict[Kernel, cl.Kernel]:
    """Each gets an object of its own, because that holds its arguments."""
    kernels = list(kernels)
    with _lock:
        keep_invokers_in_memory()
        built = _programs(context, device).kernels([kernel.source for kernel in kernels])
    return dict(zip(kernels, built, strict=True))


def launch_grid(kernel: Kernel, built: cl.Kernel, device: cl.Device, sizes: Sizes) -> tuple[Shape, Shape]:
    """The global and the local size."""
    threads = min(kernel.threads, most_threads(built, device))
    return (ceil_div(sizes[kernel.work_items], threads) * threads,), (threads,)


def most_threads(kernel: cl.Kernel, device: cl.Device) -> int:
    """A kernel that needs many registers may allow smaller work-groups than its device does."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))
