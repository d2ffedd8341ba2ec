"""The table of convolution methods, and the choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from upfold.algorithms.phases import split_phases, stacked_taps
from upfold.backends.cpu.boxes import Tensor, best_cut, whole_cycles
from upfold.backends.cpu.kernels.kernel import INTERLEAVED, C, N
from upfold.backends.cpu.lowering.basic import UNCHANGED
from upfold.backends.cpu.lowering.depthwise import propose_depthwise
from upfold.backends.cpu.lowering.direct import DirectMethod, propose_direct
from upfold.backends.cpu.lowering.problem import Method, Problem
from upfold.backends.cpu.lowering.stacked import StackedMethod
from upfold.backends.cpu.lowering.winograd import propose_winograd
from upfold.backends.cpu.stage import Box
from upfold.backends.cpu.target import Target
from upfold.ops.window import TransposedWindow, Window

# Each yields its best few settings for a problem and an output size, or nothing if it does not apply.
_PROPOSERS = (propose_direct, propose_depthwise, propose_winograd)

# Results must not depend on the thread count, so methods are always priced for this one.
_PRICED_THREADS = 2
# How many methods, the cheapest by their arithmetic, are priced in full.
_FINALISTS = 5


@dataclass(frozen=True)
class Geometry:
    """A convolution without its weights: windows along Z, Y and X, and the padding that each has."""

    windows: tuple[Window, ...]
    pads: tuple[tuple[int, int], ...]
    groups: int
    depth: int
    columns: int


def candidates(geometry: Geometry, size: Box, target: Target) -> list[Method]:
    """Every method that can compute the layer, set up for an output of `size`."""
    axes = tuple(
        split_phases(w, before) for w, (before, _) in zip(geometry.windows, geometry.pads, strict=True)
    )
    bordered = any(map(_reads_outside, geometry.windows, geometry.pads))
    problem = Problem(target, axes, geometry.groups, geometry.depth, geometry.columns, bordered)
    return [
        *(m for propose in _PROPOSERS for m in propose(problem, size)),
        *_stacked(geometry, problem, size),
    ]


@lru_cache(maxsize=4096)
def best_method(geometry: Geometry, size: Box, target: Target, exact: bool) -> Method:
    methods = [method for method in candidates(geometry, size, target) if method.exact or not exact]
    if len(methods) == 1:
        return methods[0]
    spatial = (
        -(-n * axis[0].in_step // axis[0].out_step)
        for n, axis in zip(size[N + 1 : C], methods[0].problem.axes, strict=True)
    )
    tensors = {"input": Tensor((size[N], *spatial, geometry.groups * geometry.depth), INTERLEAVED)}
    stages = {method: method.stage("input", UNCHANGED, list) for method in methods}
    methods.sort(key=lambda method: whole_cycles(stages[method], size, tensors, target))
    return min(
        methods[:_FINALISTS], key=lambda m: best_cut(stages[m], size, tensors, target, _PRICED_THREADS).cycles
    )


def _reads_outside(window: Window, pads: tuple[int, int]) -> bool:
    if isinstance(window, TransposedWindow):
        return window.span + max(window.output_padding - pads[1], 0) > window.stride
    return pads != (0, 0)


def _stacked(geometry: Geometry, problem: Problem, size: Box) -> Iterator[Method]:
    windows, pads = geometry.windows, geometry.pads
    last = windows[-1]
    if (
        not isinstance(last, TransposedWindow)
        or len(problem.phases) == 1
        or geometry.groups > 1
        or any(window.span > window.kernel for window in windows)
    ):
        return
    strides = tuple(window.stride for window in windows)
    taps = [stacked_taps(window, before) for window, (before, _) in zip(windows, pads, strict=True)]
    crop = tuple(before % stride for (before, _), stride in zip(pads, strides, strict=True))
    padded = [window.kernel % window.stride > 0 for window in windows]

    spatial = zip(size[N + 1 : C], crop, strides, strict=True)
    grid = (size[N], *(-(-(n + ahead) // stride) for n, ahead, stride in spatial), size[C] * prod(strides))
    inner = replace(problem, axes=tuple((t,) for t in taps), columns=problem.columns * prod(strides))
    for propose in (propose_direct, propose_winograd):
        for method in propose(inner, grid):
            watching = replace(method, watch=any(padded)) if isinstance(method, DirectMethod) else method
            yield StackedMethod(problem, watching, strides, crop, any(padded))

    if (
        last.stride > 1
        and not padded[-1]
        and not crop[-1]
        and (last.output_padding - pads[-1][1]) % last.stride == 0
    ):
        row = (replace(taps[-1], out_step=last.stride),)
        inner = replace(problem, axes=(*problem.axes[:2], row), columns=problem.columns * last.stride)
        for direct in propose_direct(inner, size):
            yield StackedMethod(
                problem, replace(direct, pixels_in_row=last.stride), (1, 1, last.stride), None, False
            )
