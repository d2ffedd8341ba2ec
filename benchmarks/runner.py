"""What runs inside a library's process: it holds one problem's prepared ways, and times them on request."""

import numpy as np

from benchmarks.libraries import Prepared, Settings, Unsupported, Way, import_library, ways_of
from benchmarks.problems import Array, LayerProblem, Problem, relative_error
from benchmarks.timing import median_seconds, wait_until_quiet


class Runner:
    def __init__(self, library: str, settings: Settings) -> None:
        self._library = library
        self._settings = settings
        self._ways: dict[str, Way] = {}
        self._prepared: dict[str, Prepared] = {}
        self._problem: Problem | None = None
        self._expected: list[Array] = []
        self._last_timed = ""

    def version(self) -> str:
        return import_library(self._library).VERSION

    def peak(self) -> float:
        from benchmarks.peak import measure_peak

        return measure_peak(self._settings.threads)

    def load(self, problem: Problem, expected: list[Array]) -> dict[str, tuple[bool, bool]]:
        """Names the ways to run the problem, and whether each is channels-first, and a stand-in."""
        self._prepared.clear()
        self._problem, self._expected = problem, expected
        self._last_timed = ""
        self._ways = {way.name: way for way in ways_of(self._library, problem, self._settings)}
        return {name: (way.channels_first, way.stand_in) for name, way in self._ways.items()}

    def prepare(self, way: str) -> tuple[float, float]:
        """Returns the worst output's error: as a relative norm, and as the largest difference."""
        self._prepared[way] = self._ways[way].prepare()
        relative, largest = [], []
        for output, expected in zip(self._prepared[way].outputs(), self._expected, strict=True):
            if np.squeeze(output).shape != np.squeeze(expected).shape:
                raise Unsupported(f"gave the shape {output.shape} for {expected.shape}")
            if isinstance(self._problem, LayerProblem) and output.dtype.kind != "f":
                expected = self._problem.in_steps(expected, output.dtype.name).astype(np.float32)
            difference = np.subtract(np.squeeze(output), np.squeeze(expected), dtype=np.float32)
            relative.append(relative_error(output, expected))
            largest.append(np.abs(difference).max())
        return float(np.max(relative)), float(np.max(largest))

    def time(self, way: str, duration: float, least_samples: int) -> float:
        own_pools = self._settings.threads > 1 and import_library(self._library).POOL_PER_WAY
        if own_pools and way != self._last_timed:
            wait_until_quiet()
        self._last_timed = way
        return median_seconds(self._prepared[way].run, duration, least_samples)
