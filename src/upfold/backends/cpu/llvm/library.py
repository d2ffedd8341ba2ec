"""The one import of LLVM. Without room, llvmlite would report that its library is missing."""

from upfold.support.lazy import importing

with importing("llvmlite"):
    import llvmlite.binding as llvm
    from llvmlite import __version__ as llvmlite_version

__all__ = ["llvm", "llvmlite_version"]
