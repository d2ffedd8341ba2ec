"""The devices that upfold can run on, and the programs for them."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

from upfold.backends import cpu
from upfold.backends.report import Runnable, Tuned
from upfold.ir.dims import Sizes
from upfold.ir.graph import Graph
from upfold.support.errors import Error
from upfold.support.lazy import importing
from upfold.support.memory_limit import reserve_for_numpy
from upfold.support.types import Array, Numerics


@dataclass(frozen=True)
class Device:
    name: str  # what `device=` takes
    description: str


def devices() -> list[Device]:
    """Every device that layers and models can run on. OpenCL's need the `opencl` extra and a driver."""
    found = [Device("cpu", cpu.describe_device())]
    if find_spec("pyopencl"):
        with importing("pyopencl"):
            from upfold.backends.gpu.drivers.opencl.devices import all_devices, describe

        found += [Device(f"opencl:{index}", describe(device)) for index, device in enumerate(all_devices())]
    return found


def check_device(device: str) -> None:
    """Refuses a device that is not there, or a process without the memory to begin."""
    reserve_for_numpy()
    if (index := _opencl_index(device)) is not None:
        with importing("pyopencl"):
            from upfold.backends.gpu.drivers.opencl.devices import find_device

        find_device(index)


def make_program(
    graph: Graph, numerics: Numerics, device: str, threads: int | None = None, tuned_for: Sizes | None = None
) -> Runnable:
    """`threads` overrules the process's setting, and `tuned_for` says which sizes to prepare for."""
    if (index := _opencl_index(device)) is None:
        return cpu.Program(graph, numerics, threads, tuned_for)
    with importing("pyopencl"):
        from upfold.backends.gpu.drivers.opencl.program import Program

    return Program(graph, numerics.method, index)


def rounds_products(numerics: Numerics, device: str) -> bool:
    """Whether programs may multiply in bfloat16."""
    return numerics.precision == "bfloat16" and device == "cpu" and cpu.multiplies_bfloat16()


def tune_program(
    program: Runnable, device: str, arrays: tuple[Array, ...], tries: int, parameters: tuple[int, ...] = ()
) -> Tuned:
    if _opencl_index(device) is None:
        raise Error("only OpenCL devices can be tuned: pass device 'opencl'")
    with importing("pyopencl"):
        from upfold.backends.gpu.drivers.opencl.program import Program

    assert isinstance(program, Program)
    return program.tune(arrays, tries, parameters)


def _opencl_index(device: str) -> int | None:
    named = re.fullmatch(r"cpu|opencl(?::([0-9]{1,9}))?", device) if isinstance(device, str) else None
    if not named:
        raise Error(f"device must be 'cpu', 'opencl' or 'opencl:N', got {device!r}")
    if device == "cpu":
        return None
    if not find_spec("pyopencl"):
        raise Error(
            f"device={device!r} needs PyOpenCL: install upfold's opencl extra, or pip install pyopencl"
        )
    return int(named[1] or 0)
