"""Emits one LLVM function, directly in SSA form: no optimization passes run on it afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, TypeVar

from upfold.backends.cpu.llvm.values import Code, Float, Int, Pointer, Value, float_literal, type_name

V = TypeVar("V", bound=Value)
# Values that a loop or branch may replace. The list is updated in place, and holds the outcome afterwards.
Carry = list[Any]

# How many of a vector's lanes to touch; None for all.
Count = Int | int | None

FLOAT = 4
WORD = 8
CACHE_LINE = 64


class Vectors(Protocol):
    """What the emitter must know of an instruction set. `Isa` explains each."""

    vector_constraint: ClassVar[str]

    @property
    def lanes(self) -> int: ...
    @property
    def by_lane(self) -> bool: ...
    @property
    def cheap_masks(self) -> bool: ...


class Emitter:
    """The function takes `argument_count` pointers and returns an integer."""

    def __init__(self, isa: Vectors, argument_count: int) -> None:
        self.isa = isa
        self.lanes = isa.lanes
        self.code = Code()
        self.arguments = [Pointer(self.code, "ptr", 0, f"%a{i}") for i in range(argument_count)]
        self._block = "entry"
        self._locals: list[str] = []
        self._factors: list[float] = []
        self._attributes = "nounwind"

    def finish(self, name: str, result: Int | None) -> str:
        """The text of a module that holds just this function."""
        return "\n".join(
            [
                f"define i64 @{name}({', '.join(map(str, self.arguments))}) {self._attributes} {{",
                "entry:",
                *self._locals,
                *self._factor_vectors(),
                *self.code.lines,
                f"ret {self.integer(0) if result is None else result}",
                "}",
                *self.code.declarations.values(),
            ]
        )

    @contextmanager
    def longer_vectors(self, factor: int) -> Iterator[None]:
        """LLVM splits them as it needs to, so only plain integer operations may be used on them."""
        self.lanes *= factor
        yield
        self.lanes //= factor

    # Constants

    def integer(self, value: Int | int, element: str = "i64") -> Int:
        return value if isinstance(value, Int) else Int(self.code, element, 0, str(value))

    def integers(self, values: Sequence[int], element: str = "i64") -> Int:
        return Int(self.code, element, len(values), f"<{', '.join(f'{element} {v}' for v in values)}>")

    def constant(self, value: float) -> Float:
        """A vector full of `value`."""
        return Float(self.code, "float", self.lanes, f"splat ({float_literal(value)})")

    def factor(self, value: float) -> Float:
        """A constant to multiply by. Where a product can take a lane, several share one register."""
        if not self.isa.by_lane:
            return self.constant(value)
        if value not in self._factors:
            self._factors.append(value)
        vector, lane = divmod(self._factors.index(value), self.lanes)
        return self.constant(0).named(f"%factors{vector}").shuffle([lane] * self.lanes)

    def _factor_vectors(self) -> Iterator[str]:
        """They pass through empty assembly, or LLVM would take them apart again."""
        padded = self._factors + [0.0] * (self.lanes - 1)
        for vector, start in enumerate(range(0, len(self._factors), self.lanes)):
            values = ", ".join(map(float_literal, padded[start : start + self.lanes]))
            yield f"%factors{vector} = {self._unchanged(self.constant(0).named(f'<{values}>'))}"

    def null(self) -> Pointer:
        return Pointer(self.code, "ptr", 0, "null")

    def select(self, condition: Int, then: V, otherwise: V) -> V:
        return then.derive(f"select {condition}, {then}, {otherwise}")

    # Memory

    def local(self, size: int) -> Pointer:
        """`size` bytes on the stack."""
        name = self.code.fresh("%s")
        self._locals.append(f"{name} = alloca [{size} x i8], align {CACHE_LINE}")
        return Pointer(self.code, "ptr", 0, name)

    def align_spills(self) -> None:
        """Keeps spilled vectors from straddling cache lines, at the cost of a general register."""
        self._attributes += f" alignstack({self.lanes * FLOAT})"

    def read(self, kind: type[V], element: str, address: Pointer, lanes: int = 0) -> V:
        ref = self.code.assign(f"load {type_name(element, lanes)}, {address}, align 1")
        return kind(self.code, element, lanes, ref)

    def write(self, address: Pointer, value: Value) -> None:
        self.code.lines.append(f"store {value}, {address}, align 1")

    def load_int(self, address: Pointer) -> Int:
        return self.read(Int, "i64", address)

    def load_pointer(self, address: Pointer) -> Pointer:
        return self.read(Pointer, "ptr", address)

    def load(self, address: Pointer, count: Count = None) -> Float:
        return self.load_as(Float, "float", address, count)

    def load_as(self, kind: type[V], element: str, address: Pointer, count: Count = None) -> V:
        """A vector. With `count`, only so many elements are read, and the other lanes are zero."""
        if count is None or (isinstance(count, int) and count >= self.lanes):
            return self.read(kind, element, address, self.lanes)
        zero = kind(self.code, element, self.lanes, "zeroinitializer")
        if isinstance(count, int) and self._in_pieces(count):
            part = self.read(kind, element, address, count)
            wide = part.shuffle([i if i < count else None for i in range(self.lanes)])
            return wide.shuffle([i if i < count else self.lanes for i in range(self.lanes)], zero)
        name = f"llvm.masked.load.{zero.suffix}.p0"
        return zero.named(self.code.intrinsic(name, zero.type, address, self._first_lanes(count), zero))

    def broadcast(self, address: Pointer, count: int = 1) -> Float:
        """`count` floats, repeated to fill a vector."""
        if count == 2 and self.isa.by_lane:
            # As one element, the load itself repeats them.
            return self.load_int(address).splat(self.lanes // 2).split("i32").as_float()
        return self.read(Float, "float", address, count if count > 1 else 0).splat(self.lanes)

    def broadcasts(self, address: Pointer, count: int) -> Iterator[Float]:
        """A vector full of each of `count` floats, as factors. They are loaded as they are asked for."""
        if not self.isa.by_lane:
            yield from (self.broadcast(address + i * FLOAT) for i in range(count))
            return
        for start in range(0, count, self.lanes):
            # The last load overlaps the one before, if there is one.
            first = max(min(start, count - self.lanes), 0)
            loaded = self.load(address + first * FLOAT, count)
            for index in range(start, min(start + self.lanes, count)):
                yield loaded.shuffle([index - first] * self.lanes)

    def store(self, address: Pointer, value: Value, count: Count = None) -> None:
        """Stores a vector, or its first `count` lanes."""
        if count is None or (isinstance(count, int) and count >= self.lanes):
            self.write(address, value)
        elif isinstance(count, int) and self._in_pieces(count):
            self.write(address, value.shuffle(list(range(count))))
        else:
            name = f"llvm.masked.store.{value.suffix}.p0"
            self.code.intrinsic(name, "void", value, address, self._first_lanes(count))

    def prefetch(self, address: Pointer, level: int) -> None:
        """Asks for a line in the cache of that level. Any address is harmless."""
        read, locality, data = (self.integer(flag, "i32") for flag in (0, 4 - level, 1))
        self.code.intrinsic("llvm.prefetch.p0", "void", address, read, locality, data)

    def keep_order(self, *finished: Value) -> None:
        """Stops LLVM from moving loads across this point, which in a full tile makes it spill.

        The vectors `finished` are computed before it, so that their operands' registers are free.
        """
        finished = finished if self.isa.vector_constraint else ()
        constraints = ",".join(self.isa.vector_constraint for _ in finished)
        self.code.lines.append(
            f'call void asm sideeffect "", "{constraints}"({", ".join(map(str, finished))})'
        )

    def opaque(self, vector: V) -> V:
        """The vector, with its making hidden from LLVM on sets where that has to be told what to keep."""
        return vector.derive(self._unchanged(vector)) if self.isa.vector_constraint else vector

    def _unchanged(self, vector: Value) -> str:
        return f'call {vector.type} asm "", "={self.isa.vector_constraint},0"({vector})'

    def _in_pieces(self, count: int) -> bool:
        return count.bit_count() == 1 or not self.isa.cheap_masks

    def _first_lanes(self, count: Int | int) -> Int:
        if isinstance(count, int):
            return self.integers([int(i < count) for i in range(self.lanes)], "i1")
        return self.integers(range(self.lanes), "i32") < count.resized("i32")

    # Other threads and functions

    def atomic_load(self, address: Pointer) -> Int:
        return Int(self.code, "i64", 0, self.code.assign(f"load atomic i64, {address} acquire, align 8"))

    def atomic_store(self, address: Pointer, value: Int | int) -> None:
        self.code.lines.append(f"store atomic {self.integer(value)}, {address} release, align 8")

    def atomic_update(self, operation: str, address: Pointer, value: Int | int) -> Int:
        """Applies `add`, `or` or `xchg`, and returns the earlier value."""
        operand = self.integer(value)
        return operand.derive(f"atomicrmw {operation} {address}, {operand} acq_rel")

    def compare_exchange(self, address: Pointer, expected: Int, value: Int) -> Int:
        """Whether `expected` was there and has been replaced."""
        pair = self.code.assign(f"cmpxchg {address}, {expected}, {value} acq_rel acquire")
        return Int(self.code, "i1", 0, self.code.assign(f"extractvalue {{i64, i1}} {pair}, 1"))

    def call(self, function: Pointer, *arguments: Value) -> Int:
        return self.integer(0).derive(f"call i64 {function.ref}({', '.join(map(str, arguments))})")

    # Control flow

    @contextmanager
    def when(self, condition: Int, carry: Carry | None = None) -> Iterator[None]:
        carry = [] if carry is None else carry
        before, origin = list(carry), self._block
        body, after = self.code.fresh("then"), self.code.fresh("join")
        self.code.lines.append(f"br {condition}, label %{body}, label %{after}")
        self._begin(body)
        yield
        last = self._block
        self.code.lines.append(f"br label %{after}")
        self._begin(after)
        carry[:] = [
            old if new is old else old.derive(_phi(old, origin, new, last))
            for old, new in zip(before, carry, strict=True)
        ]

    @contextmanager
    def until_done(self, carry: Carry | None = None) -> Iterator[list[Int]]:
        """A loop that runs at least once. The body appends its condition for going round again."""
        carry = [] if carry is None else carry
        before, origin = list(carry), self._block
        body, after = self.code.fresh("loop"), self.code.fresh("done")
        self.code.lines.append(f"br label %{body}")
        self._begin(body)
        top = len(self.code.lines)
        entering = [value.named(self.code.fresh("%v")) for value in before]
        carry[:] = entering
        again: list[Int] = []
        yield again
        self.code.lines[top:top] = [
            f"{phi.ref} = {_phi(old, origin, new, self._block)}"
            for phi, old, new in zip(entering, before, carry, strict=True)
        ]
        self.code.lines.append(f"br {again[0]}, label %{body}, label %{after}")
        self._begin(after)

    @contextmanager
    def repeat(
        self, start: Int | int, stop: Int | int, step: Int | int = 1, carry: Carry | None = None
    ) -> Iterator[Int]:
        """`for i in range(start, stop, step)`, for a range known not to be empty."""
        carry = [] if carry is None else carry
        carry.append(self.integer(start))
        with self.until_done(carry) as again:
            index = carry.pop()
            yield index
            carry.append(index + step)
            again.append(carry[-1] < stop)
        carry.pop()

    @contextmanager
    def loop(
        self, start: Int | int, stop: Int | int, step: Int | int = 1, carry: Carry | None = None
    ) -> Iterator[Int]:
        """`for i in range(start, stop, step)`."""
        with self.when(self.integer(start) < stop, carry), self.repeat(start, stop, step, carry) as index:
            yield index

    def _begin(self, block: str) -> None:
        self.code.lines.append(f"{block}:")
        self._block = block


def assembly_function(name: str, instructions: str) -> str:
    """The text that adds to a module a local function of just these instructions."""
    return "\n".join(f'module asm "{line}"' for line in (".text", f"{name}:", *instructions.split("; ")))


def _phi(first: Value, first_block: str, second: Value, second_block: str) -> str:
    return f"phi {first.type} [{first.ref}, %{first_block}], [{second.ref}, %{second_block}]"
