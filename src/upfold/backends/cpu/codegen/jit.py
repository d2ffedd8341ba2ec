"""Compiles generated functions, at most once each, and loads them into the process for good."""

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, ClassVar, Protocol

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.toolchain import TOOLCHAIN
from upfold.backends.cpu.isa.base import Isa
from upfold.backends.cpu.isa.features import HOST, matrix_unit_is_refused
from upfold.backends.cpu.llvm.emitter import assembly_function
from upfold.backends.cpu.llvm.library import llvm
from upfold.backends.cpu.llvm.thread import undisturbed
from upfold.backends.cpu.llvm.values import Int
from upfold.backends.object_cache import ObjectCache, object_key
from upfold.backends.progress import report_progress
from upfold.support.errors import Error
from upfold.support.memory_limit import MIB, require_room

# Twice what LLVM was seen to take: for any kernel, and for each character of its text.
_COMPILING_BYTES, _BYTES_PER_CHARACTER = 40 * MIB, 256
_LOADING_BYTES = 8 * MIB  # far more than any kernel's code, with the loader's start


class Generator(Protocol):
    """A frozen dataclass. Its `repr` keys the disk cache, so its fields must settle all of its code."""

    argument_count: ClassVar[int]

    def generate(self, k: Builder) -> Int | None: ...


_addresses: dict[tuple[Isa, Generator], int] = {}


def load_functions(isa: Isa, generators: Iterable[Generator]) -> dict[Generator, int]:
    """The address of each generator's function."""
    wanted = dict.fromkeys(generators)
    if missing := [generator for generator in wanted if (isa, generator) not in _addresses]:
        if any(getattr(each, "uses_matrices", False) for each in missing) and matrix_unit_is_refused():
            raise Error("Linux refuses this process the use of AMX: set UPFOLD_ISA=avx512vnni")
        # A dataclass whose `repr` is interrupted can give "..." from then on.
        names = undisturbed(lambda: {generator: symbol(isa, generator) for generator in missing})
        disk = ObjectCache()
        objects = {generator: code for generator in missing if (code := disk.read(names[generator]))}
        uncompiled = [generator for generator in missing if generator not in objects]
        for done, generator in enumerate(uncompiled):
            report_progress(done, len(uncompiled))
            objects[generator] = compile_object(isa, generator)
            disk.write(names[generator], objects[generator])
        if uncompiled:
            report_progress(len(uncompiled), len(uncompiled))
        undisturbed(lambda: _load(isa, objects, names))
    return {generator: _addresses[isa, generator] for generator in wanted}


def native_function(isa: Isa, generator: Generator, *argument_types: type) -> Callable[..., int]:
    """A generated function that Python can call. The GIL is released meanwhile."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *argument_types)(load_functions(isa, [generator])[generator])


def compile_object(isa: Isa, generator: Generator, triple: str = HOST) -> bytes:
    """For the system of `triple`, on the architecture of `isa`. For Windows, that must be the host's."""
    return bytes(undisturbed(lambda: _emit(isa, generator, triple, llvm.TargetMachine.emit_object)))


def assembly(isa: Isa, generator: Generator, triple: str = HOST) -> str:
    return str(undisturbed(lambda: _emit(isa, generator, triple, llvm.TargetMachine.emit_assembly)))


def symbol(isa: Isa, generator: Generator, triple: str = HOST) -> str:
    """The function's name, which is also its key on disk."""
    identity = f"{TOOLCHAIN} {_object_triple(isa, triple)} {isa!r} {generator!r}"
    return object_key(identity)


def _emit(isa: Isa, generator: Generator, triple: str, form: Callable[..., Any]) -> Any:
    k = Builder(isa, generator.argument_count)
    text = k.finish(symbol(isa, generator, triple), generator.generate(k))
    if "windows" in triple:
        # Large frames call this. The system's own may lie further off than a call reaches.
        text += "\n" + assembly_function("__chkstk", isa.stack_probe)
    require_room(_COMPILING_BYTES + _BYTES_PER_CHARACTER * len(text), "compile a kernel")
    machine = _machine(isa, triple)
    # LLVM frees constants only with their context.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = _object_triple(isa, triple)
        module.data_layout = str(machine.target_data)
        module.verify()
        return form(machine, module)


def _load(isa: Isa, objects: Mapping[Generator, bytes], names: Mapping[Generator, str]) -> None:
    for generator, code in objects.items():
        if (isa, generator) not in _addresses:
            require_room(_LOADING_BYTES, "load a kernel")
            _check_executable_memory()
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            # The engine adds the underscore that Mach-O puts before names.
            _addresses[isa, generator] = _engine().get_function_address(names[generator])


def _check_executable_memory() -> None:
    """LLVM's loader passes over a refusal, and the process would die at the first call."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Error(
            f"upfold generates machine code, but this process may not make memory executable "
            f"({os.strerror(error.errno or 0)}). Allow that: under systemd with MemoryDenyWriteExecute=no, "
            "under SELinux with the execmem permission"
        ) from None


def _object_triple(isa: Isa, triple: str) -> str:
    architecture, system = triple.split("-", 1)
    # On Windows, the engine loads only ELF.
    return f"{isa.architecture or architecture}-{system}{'-elf' * ('windows' in system)}"


def _target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(triple)


@cache
def _machine(isa: Isa, triple: str) -> llvm.TargetMachine:
    target = _target(_object_triple(isa, triple))
    return target.create_target_machine(isa.cpu, isa.extensions, opt=2, reloc="pic", codemodel="small")


@cache
def _engine() -> llvm.ExecutionEngine:
    # The small code model needs constants near their code, and only llvmlite's memory manager sees to that.
    machine = _target(HOST).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    # Worker threads still run its code while the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
