"""Typed SSA values. Their operators emit LLVM IR."""

from __future__ import annotations

import struct
from typing import Self

# Added to a small float32, this rounds it, and leaves the integer in the last bits.
WHOLE = 1.5 * 2**23


class Code:
    """The text of one function, as it grows."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self._names = 0

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def assign(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return name

    def intrinsic(self, name: str, result: str, *arguments: Value) -> str:
        self.declarations[name] = f"declare {result} @{name}({', '.join(a.type for a in arguments)})"
        call = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.assign(call)
        self.lines.append(call)
        return ""


class Value:
    """A scalar (`lanes` is 0) or a vector of `element`."""

    __slots__ = ("code", "element", "lanes", "ref", "type")

    def __init__(self, code: Code, element: str, lanes: int, ref: str) -> None:
        self.code, self.element, self.lanes, self.ref = code, element, lanes, ref
        self.type = type_name(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: branch on it with Builder.when")

    @property
    def suffix(self) -> str:
        """How intrinsics' names spell this type."""
        element = {"float": "f32", "double": "f64", "bfloat": "bf16"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    @property
    def is_literal(self) -> bool:
        return not self.ref.startswith("%")

    def named(self, ref: str, lanes: int | None = None) -> Self:
        return type(self)(self.code, self.element, self.lanes if lanes is None else lanes, ref)

    def derive(self, instruction: str, lanes: int | None = None) -> Self:
        return self.named(self.code.assign(instruction), lanes)

    def shuffle(self, indices: list[int | None], other: Self | None = None) -> Self:
        """Lanes picked from this vector followed by `other`; None leaves a lane undefined."""
        mask = ", ".join("i32 poison" if i is None else f"i32 {i}" for i in indices)
        second = f"{self.type} poison" if other is None else other
        return self.derive(f"shufflevector {self}, {second}, <{len(indices)} x i32> <{mask}>", len(indices))

    def splat(self, lanes: int) -> Self:
        """The value repeated to fill `lanes`."""
        if self.lanes == lanes:
            return self
        vector = self
        if not self.lanes:
            vector = self.derive(f"insertelement {type_name(self.element, 1)} poison, {self}, i32 0", 1)
        return vector.shuffle([i % vector.lanes for i in range(lanes)])

    def lane(self, index: int | Int) -> Self:
        return self.derive(f"extractelement {self}, {f'i32 {index}' if isinstance(index, int) else index}", 0)

    def with_lane(self, index: int, scalar: Self) -> Self:
        return self.derive(f"insertelement {self}, {scalar}, i32 {index}")


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


class Int(Value):
    """Signed integers, and conditions (`i1`). A scalar operand is repeated over a vector's lanes."""

    __slots__ = ()

    @property
    def is_signed(self) -> bool:
        return self.element != "i1" and not isinstance(self, Unsigned)

    def like(self, other: Int | int) -> Int:
        if isinstance(other, Int):
            return other.splat(self.lanes)
        return self.named(f"splat ({self.element} {other})" if self.lanes else str(other))

    def _binary(self, opcode: str, other: Int | int) -> Int:
        return self.derive(f"{opcode} {self}, {self.like(other).ref}")

    def _compare(self, predicate: str, other: Int | int) -> Int:
        predicate = predicate if predicate == "eq" else "us"[self.is_signed] + predicate
        ref = self.code.assign(f"icmp {predicate} {self}, {self.like(other).ref}")
        return Int(self.code, "i1", self.lanes, ref)

    def __add__(self, other: Int | int) -> Int:
        return self if isinstance(other, int) and other == 0 else self._binary("add", other)

    def __sub__(self, other: Int | int) -> Int:
        return self._binary("sub", other)

    def __mul__(self, other: Int | int) -> Int:
        return self if isinstance(other, int) and other == 1 else self._binary("mul", other)

    def __floordiv__(self, divisor: Int | int) -> Int:
        """Rounds down, as Python does. The divisor must be positive."""
        sign = self >> 63
        return (self ^ sign)._binary("udiv", divisor) ^ sign

    def quotient(self, divisor: Int) -> Int:
        """Cut toward zero. The divisor must be neither 0 nor -1."""
        return self._binary("sdiv" if self.is_signed else "udiv", divisor)

    def __mod__(self, divisor: Int | int) -> Int:
        return self - self // divisor * divisor

    def __and__(self, other: Int | int) -> Int:
        return self._binary("and", other)

    def __or__(self, other: Int | int) -> Int:
        return self._binary("or", other)

    def __xor__(self, other: Int | int) -> Int:
        return self._binary("xor", other)

    def __neg__(self) -> Int:
        return self.like(0) - self

    def __invert__(self) -> Int:
        return self ^ -1

    def __lshift__(self, other: Int | int) -> Int:
        return self._binary("shl", other)

    def __rshift__(self, other: Int | int) -> Int:
        return self._binary("ashr" if self.is_signed else "lshr", other)

    def __lt__(self, other: Int | int) -> Int:
        return self._compare("lt", other)

    def __le__(self, other: Int | int) -> Int:
        return self._compare("le", other)

    def __gt__(self, other: Int | int) -> Int:
        return self._compare("gt", other)

    def __ge__(self, other: Int | int) -> Int:
        return self._compare("ge", other)

    def equals(self, other: Int | int) -> Int:
        return self._compare("eq", other)

    def within(self, lo: Int | int, hi: Int | int) -> Int:
        return (self >= lo) & (self < hi)

    def ceil_div(self, divisor: Int | int) -> Int:
        return (self - 1) // divisor + 1

    def at_most(self, other: Int | int) -> Int:
        return self.named(
            self.code.intrinsic(
                f"llvm.{'us'[self.is_signed]}min.{self.suffix}", self.type, self, self.like(other)
            )
        )

    def at_least(self, other: Int | int) -> Int:
        return self.named(
            self.code.intrinsic(
                f"llvm.{'us'[self.is_signed]}max.{self.suffix}", self.type, self, self.like(other)
            )
        )

    def any(self) -> Int:
        """Whether any lane of a condition holds."""
        return self.named(self.code.intrinsic(f"llvm.vector.reduce.or.{self.suffix}", "i1", self), 0)

    def lane_bits(self) -> Int:
        """A number with one bit for each lane of a condition."""
        bits = self.code.assign(f"bitcast {self} to i{self.lanes}")
        return Int(self.code, f"i{self.lanes}", 0, bits).resized("i64")

    def trailing_zeros(self) -> Int:
        """Of a number other than zero."""
        nonzero = Int(self.code, "i1", 0, "true")
        return self.named(self.code.intrinsic(f"llvm.cttz.{self.suffix}", self.type, self, nonzero))

    def resized(self, element: str, signed: bool = False) -> Int:
        """Truncated or extended to another width."""
        if element == self.element:
            return self
        opcode = "trunc" if int(element[1:]) < int(self.element[1:]) else "sext" if signed else "zext"
        return Int(self.code, element, self.lanes, _cast(opcode, self, element))

    def split(self, element: str) -> Int:
        """The same bits, as lanes of another `element`."""
        lanes = self.lanes * int(self.element[1:]) // int(element[1:])
        return Int(
            self.code, element, lanes, self.code.assign(f"bitcast {self} to {type_name(element, lanes)}")
        )

    def to_float(self, element: str = "float") -> Float:
        return Float(
            self.code, element, self.lanes, _cast("sitofp" if self.is_signed else "uitofp", self, element)
        )

    def as_float(self) -> Float:
        """The float with these bits."""
        element = "double" if self.element == "i64" else "float"
        return Float(self.code, element, self.lanes, _cast("bitcast", self, element))


class Unsigned(Int):
    __slots__ = ()


class Float(Value):
    __slots__ = ()

    def like(self, value: float) -> Float:
        literal = float_literal(value, self.element)
        return self.named(f"splat ({literal})" if self.lanes else literal.split()[1])

    def __add__(self, other: Float) -> Float:
        return self.derive(f"fadd {self}, {other.ref}")

    def __sub__(self, other: Float) -> Float:
        return self.derive(f"fsub {self}, {other.ref}")

    def __mul__(self, other: Float) -> Float:
        return self.derive(f"fmul {self}, {other.ref}")

    def __truediv__(self, other: Float) -> Float:
        return self.derive(f"fdiv {self}, {other.ref}")

    def __neg__(self) -> Float:
        return self.derive(f"fneg {self}")

    def __lt__(self, other: Float) -> Int:
        return Int(self.code, "i1", self.lanes, self.code.assign(f"fcmp olt {self}, {other.ref}"))

    def equals(self, other: Float) -> Int:
        return Int(self.code, "i1", self.lanes, self.code.assign(f"fcmp oeq {self}, {other.ref}"))

    def is_nan(self) -> Int:
        return Int(self.code, "i1", self.lanes, self.code.assign(f"fcmp uno {self}, {self.ref}"))

    def apply(self, function: str, *others: Float) -> Float:
        """One of LLVM's float intrinsics, which the target must have an instruction for."""
        return self.named(self.code.intrinsic(f"llvm.{function}.{self.suffix}", self.type, self, *others))

    def plus_product(self, a: Float, b: Float) -> Float:
        """self + a * b, fused where the target can."""
        return a.apply("fmuladd", b, self)

    def to_int(self, element: str = "i32", signed: bool = True) -> Int:
        """Rounded toward zero; arbitrary, but harmless, where that does not fit."""
        integers = Int(self.code, element, self.lanes, _cast("fptosi" if signed else "fptoui", self, element))
        return integers.derive(f"freeze {integers}")

    def to_float(self, element: str = "float") -> Float:
        if element == self.element:
            return self
        return Float(
            self.code, element, self.lanes, _cast("fptrunc" if element == "float" else "fpext", self, element)
        )

    def widened(self) -> Float:
        return self.to_float("double")

    def narrowed(self) -> Float:
        return self.to_float()

    def bfloat_pairs(self) -> Value:
        """The same bits, as twice as many bfloat16 lanes."""
        lanes = 2 * self.lanes
        ref = self.code.assign(f"bitcast {self} to {type_name('bfloat', lanes)}")
        return Value(self.code, "bfloat", lanes, ref)

    def to_bfloat_bits(self) -> Int:
        """Rounded to bfloat16, which the target must have an instruction for."""
        rounded = Value(self.code, "bfloat", self.lanes, _cast("fptrunc", self, "bfloat"))
        return Int(self.code, "i16", self.lanes, _cast("bitcast", rounded, "i16"))

    def bits(self) -> Int:
        element = "i64" if self.element == "double" else "i32"
        return Int(self.code, element, self.lanes, _cast("bitcast", self, element))


Number = Int | Float


class Pointer(Value):
    """An address. Offsets are in bytes, and a vector of offsets gives a vector of addresses."""

    __slots__ = ()

    def __add__(self, offset: Int | int) -> Pointer:
        if isinstance(offset, Int):
            return self.derive(f"getelementptr i8, {self}, {offset}", self.lanes or offset.lanes)
        return self.derive(f"getelementptr i8, {self}, i64 {offset}") if offset else self

    def to_int(self) -> Int:
        return Int(self.code, "i64", self.lanes, _cast("ptrtoint", self, "i64"))


def float_literal(value: float, element: str = "float") -> str:
    rounded = value if element == "double" else struct.unpack("f", struct.pack("f", value))[0]
    return f"{element} 0x{struct.pack('>d', rounded).hex()}"


def _cast(opcode: str, value: Value, element: str) -> str:
    return value.code.assign(f"{opcode} {value} to {type_name(element, value.lanes)}")
