"""Reads and writes vectors of any storage type. In registers, every element takes 32 bits."""

from functools import cache

import numpy as np

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.llvm.emitter import Count
from upfold.backends.cpu.llvm.values import Float, Int, Pointer
from upfold.support.types import DType


@cache
def item_bytes(dtype: DType) -> int:
    return np.dtype(dtype).itemsize


def load_bits(k: Builder, dtype: DType, address: Pointer, count: Count = None) -> Int:
    stored = k.load_as(Int, f"i{8 * item_bytes(dtype)}", address, count)
    return stored.resized("i32", signed=dtype.startswith("int"))


def store_bits(k: Builder, dtype: DType, address: Pointer, value: Int, count: Count = None) -> None:
    k.store(address, value.resized(f"i{8 * item_bytes(dtype)}", signed=True), count)


def load_numbers(k: Builder, dtype: DType, address: Pointer, count: Count = None) -> Float:
    if dtype == "float32":
        return k.load(address, count)
    if dtype == "int64":
        return k.load_as(Int, "i64", address, count).to_float()
    bits = load_bits(k, dtype, address, count)
    return k.isa.from_half(k, bits) if dtype == "float16" else bits.to_float()


def store_numbers(k: Builder, dtype: DType, address: Pointer, value: Float, count: Count = None) -> None:
    """For an integer type, the values must be whole and in range."""
    if dtype == "float32":
        k.store(address, value, count)
    elif dtype == "int64":
        k.store(address, value.to_int("i64"), count)
    else:
        store_bits(
            k, dtype, address, k.isa.to_half(k, value) if dtype == "float16" else value.to_int(), count
        )
