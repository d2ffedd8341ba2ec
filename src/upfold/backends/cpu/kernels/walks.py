"""Loops over views of any strides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import View, copy_run, for_moving, sweep
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, WORD, Carry, Count
from upfold.backends.cpu.llvm.values import Int, Number, Pointer, Value

# Along each axis, from the outermost loop inwards: where to start, where to stop, and perhaps a step.
Ranges = Mapping[int, tuple[Int, ...]]


def box_of(view: View, axes: Sequence[int]) -> dict[int, tuple[Int, ...]]:
    return {axis: (view.lo[axis], view.hi[axis]) for axis in axes}


@contextmanager
def walk(ranges: Ranges, *views: View, fixed: Mapping[View, int] | None = None) -> Iterator[list[Pointer]]:
    """Nested loops that give each view's address. A view stays at 0 along the axis that is `fixed` for it."""
    k, addresses = views[0].k, [view.base for view in views]
    strides = [{a: view.stride[a] for a in ranges if (fixed or {}).get(view) != a} for view in views]
    with ExitStack() as loops:
        for axis, (start, stop, *step) in ranges.items():
            index = loops.enter_context(k.loop(start, stop, step[0] if step else 1))
            pairs = zip(addresses, strides, strict=True)
            addresses = [at + index * stride[axis] if axis in stride else at for at, stride in pairs]
        yield addresses


def rows_of(box: Ranges, *views: View, apart: int | None = None) -> tuple[Ranges, Int]:
    """Ranges that give the start of each row along the last axis, and the rows' length.

    Rows that follow each other with no gap in all `views` are taken as one, but never along the axis `apart`.
    """
    k, (*outer, inner) = views[0].k, box
    count, joined = box[inner][1] - box[inner][0], k.integer(1, "i1")
    ranges = {**box, inner: (box[inner][0], box[inner][0] + 1)}
    for axis in takewhile(lambda axis: axis != apart, reversed(outer)):
        for view in views:
            joined &= view.stride[axis].equals(count * view.stride[inner])
        rows = k.select(joined, box[axis][1] - box[axis][0], k.integer(1)).at_least(1)
        ranges[axis], count = (*box[axis], rows), count * rows
    return ranges, count


def spilled(k: Builder, vector: Value) -> Pointer:
    k.write(address := k.local(k.lanes * WORD), vector)
    return address


def gathered_bits(view: View, origin: Pointer, offsets: Pointer) -> Int:
    """A vector of the elements at `origin` plus each of the `spilled` offsets.

    Lane by lane, this is several times faster than AMD's own instruction, and Arm has none.
    """
    k, element = view.k, f"i{8 * view.item}"
    bits = Int(k.code, element, k.lanes, "poison")
    for lane in range(k.lanes):
        bits = bits.with_lane(lane, k.read(Int, element, origin + k.load_int(offsets + lane * WORD)))
    return bits


def gathered(view: View, origin: Pointer, offsets: Pointer) -> Number:
    """The same, as `load_value` would give them."""
    return view.load_value(spilled(view.k, gathered_bits(view, origin, offsets)))


def in_vectors(
    k: Builder, count: Int, body: Callable[[Int, Count], None], carry: Carry | None = None
) -> None:
    """Calls `body(first element, lanes to touch)`. Unlike in a `sweep`, no element is touched twice."""
    whole = count & -k.lanes
    with k.loop(0, whole, k.lanes, carry) as index:
        body(index, None)
    with k.when(whole < count, carry):
        body(whole, count - whole)


def copy_element(source: View, output: View, origin: Pointer, target: Pointer) -> None:
    k = source.k
    if source.dtype == output.dtype:
        k.write(target, k.read(Int, f"i{8 * source.item}", origin))
    else:
        source, output = for_moving(source, output)
        output.store(target, source.load(origin, 1), 1)


def copy_line(
    source: View, output: View, origin: Pointer, target: Pointer, count: Int, steps: tuple[Int, Int]
) -> None:
    """`steps` are the bytes from one element to the next, in each of the two."""
    k = source.k
    contiguous, repeats = (steps[0].equals(step) & steps[1].equals(output.item) for step in (source.item, 0))
    size = count * source.item
    short = (size < CACHE_LINE) & int(source.dtype == output.dtype)
    with k.when(contiguous & ~short):
        copy_run(source, output, origin, target, count)
    with k.when(contiguous & short):
        # Two moves that overlap are faster than a masked one.
        for piece in (piece for piece in (32, 16, 8, 4, 2, 1) if piece >= source.item):
            with k.when(size.within(piece, 2 * piece)):
                for offset in (0, size - piece):
                    k.write(target + offset, k.read(Int, "i8", origin + offset, piece))
    with k.when(repeats):
        reader, writer = for_moving(source, output)
        value = reader.load(origin, 1).lane(0).splat(k.lanes)
        sweep(
            output,
            target,
            count,
            lambda index, lanes: writer.store(target + index * output.item, value, lanes),
        )
    with k.when(~(contiguous | repeats)), k.loop(0, count) as index:
        copy_element(source, output, origin + index * steps[0], target + index * steps[1])
