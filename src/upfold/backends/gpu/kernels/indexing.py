"""Kernels that check and follow positions."""

from upfold.backends.axes import C
from upfold.backends.gpu.codegen.formula import compute
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, call, select
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.indexing import CheckIndex, Gather, Scatter, combined

_ENOUGH_ITEMS = 1 << 16  # to fill a large GPU
_MOST_READS = 16  # of positions for each element that a scatter copies, if it takes that to fill the GPU


def check_index(op: CheckIndex, finish: Finish, indices: Tensor, bound: Tensor, fault: int, step: int) -> str:
    """`fault` is the memory for a finding, and `step` the number that it tells this kernel by."""
    k, words = indices.k, Memory.bound(indices.k, fault, "int64", writes=True)
    (size,), where = bound.read([0] * 5), k.size(step + 1)
    least = k.let(-size if op.from_end and indices.dtype.startswith("int") else as_value(0).to("long"))

    def position(value: Value) -> Value:
        index = k.let(value.to("long"))
        wrong = k.let((index < least) | ~(index < size))
        # Not every device has 64-bit atomics.
        claim = call("atomic_cmpxchg", "int", words.pointer.to("volatile __global int *"), 0, where.to("int"))
        with k.when(wrong), k.when(claim.equals(0)):
            for word, found in enumerate((least, size, index), 1):
                words.store(word, [found])
        return k.let(select(wrong, index - index, select(index < 0, index + size, index)))

    each_element(finish, lambda at, count: [position(value) for value in indices.read(at, count)], rows=1)
    return "check indices"


def gather(op: Gather, finish: Finish, source: Tensor, positions: Tensor) -> str:
    axis = source.axes[op.axis]

    def make(at: Position, count: int) -> list[Value]:
        return source.read(moved(at, {axis: _position(positions, at, source.extent[axis])}), count)

    each_element(finish, make, by_channels=axis != C and positions.channels == 1)
    return "gather"


def scatter(op: Scatter, finish: Finish, source: Tensor, positions: Tensor, updates: Tensor) -> str:
    """Each work-item owns every so-manyth element of a line, and goes through all of the line's updates."""
    k, output, axis = source.k, finish.output, source.axes[op.axis]
    size, others = output.extent[axis], [a for a in output.axes if a != axis]
    shares = k.derived(_shares, size, updates.extent[axis], k.count(*(output.extent[a] for a in others)))
    place = k.work_items([shares if a == axis else output.extent[a] for a in output.order])
    line = moved([0] * 5, dict(zip(output.order, place, strict=True)))
    with k.loop(0, (as_value(size) - line[axis] + shares - 1) // shares) as turn:
        at = moved(line, {axis: k.let(turn * shares + line[axis])})
        output.write(at, source.read(at))
    with k.when(updates.holds(line, others)), k.loop(0, updates.extent[axis], unroll=4) as index:
        given = moved(line, {axis: index})
        position = _position(positions, given, size)
        with k.when((position & shares - 1).equals(line[axis])):
            at, (value,) = moved(line, {axis: position}), updates.read(given)
            if op.reduction != "replace":
                value = compute(k, combined(op.reduction, output.dtype), [*output.read(at), value])
            output.write(at, [value])
    return "scatter"


def _shares(size: int, updates: int, lines: int) -> int:
    """A power of two."""
    wanted = min(size, _MOST_READS * size // max(updates, 1), _ENOUGH_ITEMS // max(lines, 1))
    return 1 << max(wanted, 1).bit_length() - 1


def _position(positions: Tensor, at: Position, size: Term) -> Value:
    given, last = positions.read(at)[0].to("long").to("ulong"), as_value(size - 1).to("ulong")
    return positions.k.let(call("min", "ulong", given, last).to("index"))
