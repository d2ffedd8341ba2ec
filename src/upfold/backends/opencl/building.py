"""Builds each source once for a context. The driver or PyOpenCL keeps the results on disk."""

import os
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import pyopencl as cl

from upfold.backends.opencl.codegen.builder import KERNEL_NAME, Kernel
from upfold.backends.opencl.devices import is_nvidia, target_of
from upfold.backends.progress import report_progress

_MOST_PROGRAMS = 1024

_lock = threading.Lock()
_programs: dict[tuple[cl.Context, cl.Device, str], cl.Program] = {}


def build_kernels(
    context: cl.Context, device: cl.Device, kernels: Iterable[Kernel]
) -> dict[Kernel, cl.Kernel]:
    """Each gets an object of its own, because that holds its arguments."""
    options = ["-w", "-cl-denorms-are-zero"]
    if target_of(device).exact_division:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    # The specification allows builds in several threads, but not every driver survives them.
    at_once = os.cpu_count() if is_nvidia(device) else 1
    keys = {kernel: (context, device, kernel.source) for kernel in kernels}
    with _lock, warnings.catch_warnings(), ThreadPoolExecutor(at_once) as pool:
        # Some drivers say something about every build.
        warnings.simplefilter("ignore", cl.CompilerWarning)
        missing = [key for key in dict.fromkeys(keys.values()) if key not in _programs]
        programs = pool.map(lambda key: cl.Program(context, key[2]).build(options, [device]), missing)
        for done, key in enumerate(missing):
            report_progress(done, len(missing))
            _programs[key] = next(programs)
        if missing:
            report_progress(len(missing), len(missing))
        built = {kernel: cl.Kernel(_programs[key], KERNEL_NAME) for kernel, key in keys.items()}
        for oldest in list(_programs)[:-_MOST_PROGRAMS]:
            del _programs[oldest]
    return built


def most_threads(kernel: cl.Kernel, device: cl.Device) -> int:
    """A kernel that needs many registers may allow smaller work-groups than its device does."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))
