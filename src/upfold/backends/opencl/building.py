"""Builds each source once for a context."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from functools import cache, lru_cache, partial

import pyopencl as cl

from upfold.backends.opencl.binaries import cached_program
from upfold.backends.opencl.codegen.builder import KERNEL_NAME, Kernel
from upfold.backends.opencl.devices import MOST_CONTEXTS, is_nvidia, target_of
from upfold.backends.opencl.process import check_process, keep_in_forks
from upfold.backends.opencl.pyopencl_caches import keep_invokers_in_memory
from upfold.backends.progress import report_progress

_MOST_PROGRAMS = 1024

_lock = threading.Lock()


class _Programs:
    """By their sources. They keep their context alive, which takes much of a GPU's memory."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device = context, device
        self._built: dict[str, cl.Program] = {}
        self._options = ["-w", "-cl-denorms-are-zero"]
        if target_of(device).exact_division:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        keep_in_forks(self)

    def kernels(self, sources: list[str]) -> list[cl.Kernel]:
        self._build([source for source in dict.fromkeys(sources) if source not in self._built])
        kernels = [cl.Kernel(self._built[source], KERNEL_NAME) for source in sources]
        for oldest in list(self._built)[:-_MOST_PROGRAMS]:
            del self._built[oldest]
        return kernels

    def _build(self, sources: list[str]) -> None:
        """In other threads, so that Ctrl-C need not wait for the driver."""
        jobs = [partial(cached_program, self._context, self._device, text, self._options) for text in sources]
        started: list[futures.Future[cl.Program] | None] = []
        try:
            started.extend(_start(job, self._device) for job in jobs)
            for done, (source, job, future) in enumerate(zip(sources, jobs, started, strict=True)):
                report_progress(done, len(sources))
                check_process()
                self._built[source] = future.result() if future else job()
        finally:
            for future in filter(None, started):
                future.cancel()
        if sources:
            report_progress(len(sources), len(sources))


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


def most_threads(kernel: cl.Kernel, device: cl.Device) -> int:
    """A kernel that needs many registers may allow smaller work-groups than its device does."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def _start(job: Callable[[], cl.Program], device: cl.Device) -> futures.Future[cl.Program] | None:
    """None once the main thread has ended: executors then refuse work, though other threads may go on."""
    try:
        # The specification allows builds in several threads, but not every driver survives them.
        return _builders(os.cpu_count() if is_nvidia(device) else 1).submit(job)
    except RuntimeError:
        return None


@cache
def _builders(count: int | None) -> futures.Executor:
    return futures.ThreadPoolExecutor(count, "upfold-build")
