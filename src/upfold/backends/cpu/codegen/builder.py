"""What kernels are written with."""

from upfold.backends.cpu.isa.base import Isa
from upfold.backends.cpu.llvm.emitter import Emitter


class Builder(Emitter):
    """An emitter with the operations of its instruction set, which are themselves written on the emitter."""

    isa: Isa
