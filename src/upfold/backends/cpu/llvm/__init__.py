"""LLVM IR as Python values, for any instruction set."""
