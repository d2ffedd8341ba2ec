"""Times one problem in several libraries, side by side.

Every way is first prepared, checked and timed briefly. The contenders then take turns for three rounds, so
that the machine's drift hits all alike, and each keeps the best of its three medians.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from benchmarks.expected import expected_outputs
from benchmarks.libraries import UPFOLD, Settings
from benchmarks.machine import OtherLoad, processor_name
from benchmarks.problems import Array, LayerProblem, Problem
from benchmarks.results import Result, Run, Timing, fastest
from benchmarks.worker import Crashed, Refused, Worker

_ROUNDS = 3
_UPFOLD_LAYER_TOLERANCE, _PEER_LAYER_TOLERANCE = 1e-5, 1e-3
_FLOAT16_TOLERANCE = 1e-3
_BFLOAT16_TOLERANCE = 0.2  # for a whole network
# Against the rounded float64 result, which an exact 8-bit one can miss by a step near a tie.
_UPFOLD_STEPS, _PEER_STEPS = 1, 3
# A peer's way this many times slower than the best, in two brief timings, cannot win and sits the rounds out.
# A model's few ways always take part, since each is reported.
_FAR_BEHIND = 2.0
_WORTH_A_SECOND_LOOK = 0.02  # Seconds. A longer call outlasts most disturbances.


@dataclass(frozen=True)
class _Contest:
    workers: dict[str, Worker]
    settings: Settings
    duration: float
    wanted: Callable[[str, str], bool]

    def describe_run(self) -> Run:
        versions, peak = {}, None
        for library, worker in self.workers.items():
            with suppress(Refused, Crashed):  # The same failure is then reported for each problem.
                versions[library] = worker.call("version")
        if UPFOLD in self.workers:
            with suppress(Refused, Crashed):
                peak = self.workers[UPFOLD].call("peak")
        return Run(self.settings.threads, self.settings.method, processor_name(), versions, peak)

    def measure(self, problem: Problem) -> list[Timing]:
        expected = expected_outputs(problem)
        timings = [it for worker in self.workers.values() for it in self._enter(worker, problem, expected)]
        contenders = self._shortlist(timings) if isinstance(problem, LayerProblem) else timings.copy()
        for _ in range(_ROUNDS):
            for timing in contenders:
                if not timing.failure:
                    self._take_turn(timing)
            contenders.reverse()
        return timings

    def _shortlist(self, timings: list[Timing]) -> list[Timing]:
        # A second look, so that one disturbed moment cannot put the true winner out.
        hopeful = _contenders(timings)
        for timing in timings:
            if timing not in hopeful and timing.seconds and timing.seconds < _WORTH_A_SECOND_LOOK:
                with suppress(Refused, Crashed):
                    timing.seconds = min(timing.seconds, self._time_briefly(timing))
        return _contenders(timings)

    def _enter(self, worker: Worker, problem: Problem, expected: list[Array]) -> list[Timing]:
        """Prepares a library's ways. After a crash it starts again without the way that caused it."""
        crashes: dict[str, Timing] = {}
        while True:
            try:
                ways = worker.call("load", problem, expected)
            except (Refused, Crashed) as error:
                return [Timing(worker.library, "", failure=_describe(error))]
            timings = [
                Timing(worker.library, way, channels_first, stand_in=stand_in)
                for way, (channels_first, stand_in) in ways.items()
                if self.wanted(worker.library, way) and way not in crashes
            ]
            for timing in timings:
                try:
                    self._check_and_time_briefly(timing, problem)
                except Refused as error:
                    timing.failure = _describe(error)
                except Crashed as error:
                    timing.failure = _describe(error)
                    crashes[timing.way] = timing
                    break
            else:
                return timings + list(crashes.values())

    def _check_and_time_briefly(self, timing: Timing, problem: Problem) -> None:
        worker = self.workers[timing.library]
        timing.error, timing.largest_difference = worker.call("prepare", timing.way)
        timing.failure = _fault(timing, problem)
        if not timing.failure and timing.library != UPFOLD:
            timing.seconds = self._time_briefly(timing)

    def _time_briefly(self, timing: Timing) -> float:
        return self.workers[timing.library].call("time", timing.way, self.duration / 3, 1)

    def _take_turn(self, timing: Timing) -> None:
        try:
            timing.medians.append(self.workers[timing.library].call("time", timing.way, self.duration, 3))
            timing.seconds = min(timing.medians)
        except (Refused, Crashed) as error:
            timing.seconds, timing.failure = None, _describe(error)


def run_contest(
    problems: Iterable[tuple[str, Problem]],
    libraries: list[str],
    settings: Settings,
    duration: float,
    wanted: Callable[[str, str], bool] = lambda library, way: True,
) -> Run:
    """Times named problems. `duration` is for one median; `wanted` is given a library and a way."""
    other_load = OtherLoad()
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(name, settings))) for name in libraries}
        contest = _Contest(workers, settings, duration, wanted)
        run = contest.describe_run()
        for name, problem in problems:
            layer = problem.layer if isinstance(problem, LayerProblem) else None
            run.results.append(Result(name, contest.measure(problem), layer))
    run.other_load = other_load.mean_cores()
    return run


def _contenders(timings: list[Timing]) -> list[Timing]:
    def has_a_chance(timing: Timing) -> bool:
        if timing.library == UPFOLD:
            return True
        # A channels-first way has only the channels-first ways to beat, and an 8-bit way the 8-bit ones.
        best = fastest((it for it in timings if timing.stand_in or not it.stand_in), timing.channels_first)
        return bool(best and best.seconds and timing.seconds and timing.seconds < _FAR_BEHIND * best.seconds)

    return [timing for timing in timings if not timing.failure and has_a_chance(timing)]


def _fault(timing: Timing, problem: Problem) -> str:
    """What is wrong with a way's result, if anything."""
    if isinstance(problem, LayerProblem) and problem.scales and not timing.stand_in:
        allowed = _UPFOLD_STEPS if timing.library == UPFOLD else _PEER_STEPS
        return (
            "" if timing.largest_difference <= allowed else f"wrong by {timing.largest_difference:.0f} steps"
        )
    # NaN fails too.
    return "" if timing.error <= _tolerance(timing, problem) else f"wrong: relative error {timing.error:.1e}"


def _tolerance(timing: Timing, problem: Problem) -> float:
    if not isinstance(problem, LayerProblem):
        rounds = timing.stand_in or (timing.library == UPFOLD and problem.precision == "bfloat16")
        return _BFLOAT16_TOLERANCE if rounds else problem.tolerance
    if problem.x.dtype == "float16" and not timing.stand_in:
        return _FLOAT16_TOLERANCE
    return _UPFOLD_LAYER_TOLERANCE if timing.library == UPFOLD else _PEER_LAYER_TOLERANCE


def _describe(error: Refused | Crashed) -> str:
    return f"{type(error).__name__.lower()}: {error}"
