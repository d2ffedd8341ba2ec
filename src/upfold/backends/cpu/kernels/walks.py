"""Loops over views of any strides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import View, copy_run, for_moving
from upfold.backends.cpu.llvm.emitter import Carry, Count
from upfold.backends.cpu.llvm.values import Int, Pointer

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
    contiguous = steps[0].equals(source.item) & steps[1].equals(output.item)
    with k.when(contiguous):
        copy_run(source, output, origin, target, count)
    with k.when(~contiguous), k.loop(0, count) as index:
        copy_element(source, output, origin + index * steps[0], target + index * steps[1])
