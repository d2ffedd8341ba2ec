"""Interpolation at computed coordinates."""

from functools import reduce
from itertools import product

from upfold.backends.gpu.codegen.formula import compute
from upfold.backends.gpu.codegen.values import Value, all_hold, as_value, multiply_add, number
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.sample import Sample

_MOST_UNROLLED_TAPS = (
    16  # with more, a work-item makes a single element, or its code would take long to build
)


def sample(op: Sample, finish: Finish, source: Tensor, *coordinates: Tensor) -> str:
    k, axes = source.k, source.axes[2:]

    def make(position: Position, count: int) -> list[Value]:
        along_axes = []
        for axis, given in zip(axes, coordinates, strict=True):
            operands = [*given.read(position), as_value(source.extent[axis])]
            along_axes.append([[compute(k, part, operands) for part in tap] for tap in op.taps()])
        totals = [k.variable(number(0)) for _ in range(count)]
        for taps in product(*along_axes):
            places = {axis: k.let(place.to("index")) for axis, (place, _) in zip(axes, taps, strict=True)}
            weight = k.let(reduce(lambda a, b: a.binary("*", b), [weight for _, weight in taps]))
            exists = k.check(all_hold(*(place > -1 for place in places.values())))
            for total, value in zip(
                totals, source.read(moved(position, dict(places)), count, exists), strict=True
            ):
                k.set(total, multiply_add(value, weight, total))
        return totals

    if len(op.taps()) ** len(axes) <= _MOST_UNROLLED_TAPS and source.alignment >= 4:
        each_element(finish, make, rows=1)
    else:
        output = finish.output
        place = k.work_items([output.extent[axis] for axis in output.order])
        position = moved([0] * 5, dict(zip(output.order, place, strict=True)))
        finish.store(position, make(position, 1))
    return f"sample {op.interpolation}"
