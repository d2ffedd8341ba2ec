"""The libraries that are timed: one module each, behind the interface `Library`.

A module is imported only in the process that times it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

from benchmarks.problems import Array, LayerProblem, ModelProblem, Problem, view_channels_first

UPFOLD = "upfold"
FREE_SIZES = "free sizes"  # One of its ways.
# Our module's name, and the package that it needs.
PEERS = {
    "pytorch": "torch",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "litert": "ai_edge_litert",
    "ncnn": "ncnn",
    "mnn": "MNN",
}
ONNX_READERS = ("onnxruntime", "openvino", "mnn")
TFLITE_READERS = ("litert", "openvino")


class Unsupported(Exception):
    """The library has no way to express this problem."""


@dataclass(frozen=True)
class Settings:
    threads: int
    method: str = "auto"


@dataclass(frozen=True)
class Prepared:
    """`run` is all that is timed. `outputs` runs too, and gives the results in channels-first order."""

    run: Callable[[], object]
    outputs: Callable[[], list[Array]]

    def with_channels_last_output(self) -> "Prepared":
        return Prepared(self.run, lambda: [view_channels_first(self.outputs()[0])])


@dataclass(frozen=True)
class Way:
    """One way to call a library. `channels_first`: plain NCHW memory goes in and comes out."""

    name: str
    channels_first: bool
    prepare: Callable[[], Prepared]
    stand_in: bool = False  # At another precision than the problem's, timed for comparison.


class Library(Protocol):
    VERSION: str
    # Whether each prepared way has its own threads, which would spin while the next way is timed.
    POOL_PER_WAY: bool

    def layer_ways(self, problem: LayerProblem, settings: Settings) -> Iterator[Way]: ...

    def quantized_ways(self, problem: LayerProblem, settings: Settings) -> Iterator[Way]:
        """Only the ways that sum in integers. A library that has none leaves this out."""

    def model_ways(self, problem: ModelProblem, settings: Settings) -> Iterator[Way]:
        """Only upfold, the `ONNX_READERS` and the `TFLITE_READERS` have this."""


def installed_peers() -> list[str]:
    return [name for name, package in PEERS.items() if find_spec(package)]


def import_library(name: str) -> Library:
    return cast(Library, import_module(f"{__name__}.{name}"))


def ways_of(name: str, problem: Problem, settings: Settings) -> list[Way]:
    library = import_library(name)
    if isinstance(problem, ModelProblem):
        return list(library.model_ways(problem, settings))
    if problem.x.dtype == "float32":
        return _layer_ways(name, library.layer_ways, problem, settings)
    ways, refusals = [], []
    narrow_ways = getattr(library, "quantized_ways", None) if problem.scales else library.layer_ways
    for make, form in ((narrow_ways, problem), (library.layer_ways, problem.in_float32())):
        try:
            found = _layer_ways(name, make, form, settings) if make else []
        except Unsupported as refusal:
            refusals.append(refusal)
        else:
            ways += found if form is problem else map(_as_stand_in, found)
    if refusals and not ways:
        raise refusals[0]
    return ways


def _as_stand_in(way: Way) -> Way:
    return replace(way, name=f"{way.name}, in float32", stand_in=True)


def _layer_ways(
    name: str,
    make: Callable[[LayerProblem, Settings], Iterator[Way]],
    problem: LayerProblem,
    settings: Settings,
) -> list[Way]:
    ways = list(make(problem, settings))
    if problem.layer.rank == 1 and name != UPFOLD:
        # Some peers have no 1-D kernels, and others share out their work only by rows.
        for axis, form in enumerate(("row", "column")):
            as_picture = make(problem.with_unit_axis(axis), settings)
            ways += [replace(way, name=f"{way.name}, as a {form}") for way in as_picture]
    return ways
