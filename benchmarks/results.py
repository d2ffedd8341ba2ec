"""Measurements, and the file that holds them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.layer import Layer
from benchmarks.libraries import UPFOLD


@dataclass
class Timing:
    """One way of one library. It has either a time or a failure."""

    library: str
    way: str
    channels_first: bool = False
    seconds: float | None = None
    medians: list[float] = field(default_factory=list)  # One a round; none for a way that was far behind.
    error: float | None = None
    largest_difference: float | None = None
    failure: str = ""
    stand_in: bool = False  # At another precision than the problem's.


@dataclass
class Result:
    """Every timing of one layer or, with no `layer`, of one model."""

    name: str
    timings: list[Timing]
    layer: Layer | None = None

    def fastest_peer(self, channels_first: bool = False) -> Timing | None:
        return fastest((it for it in self.timings if it.library != UPFOLD), channels_first)

    def fastest_peer_in_type(self) -> Timing | None:
        return fastest(it for it in self.timings if it.library != UPFOLD and not it.stand_in)

    def upfold(self, channels_first: bool = False, stand_in: bool = False) -> Timing | None:
        """The prepared layer with `out=`, in its faster layout, or else the fastest way that was run."""
        ours = [it for it in self.timings if it.library == UPFOLD and it.stand_in == stand_in]
        return fastest([it for it in ours if it.way.startswith("out/")] or ours, channels_first)

    def ratio(self, channels_first: bool = False) -> float | None:
        return speedup(self.upfold(channels_first), self.fastest_peer(channels_first))


@dataclass
class Run:
    """Everything measured at one thread count."""

    threads: int
    method: str
    processor: str
    versions: dict[str, str]
    peak_gflops: float | None = None
    other_load: float | None = None  # Cores that other programs kept busy, on average.
    peers_from: str = ""  # The earlier file that the peers' times came from, if they are not side by side.
    results: list[Result] = field(default_factory=list)
    dtype: str = "float32"

    def borrow_peers(self, earlier: "Run", source: str) -> None:
        """Adds the peers' times of those layers that the earlier run also had."""
        timings = {result.layer: result.timings for result in earlier.results}
        for result in self.results:
            result.timings += [it for it in timings.get(result.layer, []) if it.library != UPFOLD]
        self.versions = earlier.versions | self.versions
        self.peers_from = source


def fastest(timings: Iterable[Timing], channels_first: bool = False) -> Timing | None:
    timed = [it for it in timings if it.seconds and (it.channels_first or not channels_first)]
    return min(timed, key=lambda it: it.seconds or 0, default=None)


def speedup(ours: Timing | None, peer: Timing | None) -> float | None:
    """Above one, upfold is faster."""
    return peer.seconds / ours.seconds if ours and peer and ours.seconds and peer.seconds else None


def write_runs(path: Path, runs: list[Run]) -> None:
    path.write_text(json.dumps([asdict(run) for run in runs], indent=1) + "\n")


def read_runs(path: Path) -> list[Run]:
    runs = json.loads(path.read_text())
    for run in runs:
        run["results"] = [
            Result(
                it["name"],
                [Timing(**timing) for timing in it["timings"]],
                it["layer"] and Layer.from_json(it["layer"]),
            )
            for it in run["results"]
        ]
    return [Run(**run) for run in runs]
