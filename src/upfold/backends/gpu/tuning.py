"""Times several methods for each convolution of a graph, and stores the fastest."""

from functools import cache, partial

from upfold.backends.gpu import tuned
from upfold.backends.gpu.lowering.convolution import candidates
from upfold.backends.gpu.lowering.problem import Method, Problem
from upfold.backends.gpu.program import Program
from upfold.backends.report import Tuned
from upfold.support.types import Array

_REPEATS = 9
# A smaller gain may be noise.
_LEAST_GAIN = 1.03


def tune(program: Program, arrays: tuple[Array, ...], tries: int) -> Tuned:
    """Each try runs the whole graph, with every convolution on the next of its most promising methods."""
    methods = cache(lambda problem: candidates(problem)[:tries])

    def pick(rank: int, problem: Problem) -> Method:
        chosen: Method = methods(problem)[rank % len(methods(problem))]
        return chosen

    times: dict[str, dict[str, float]] = {}
    for rank in range(tries):
        trial = program.choosing(partial(pick, rank))
        totals: dict[tuple[str, str], float] = {}
        for problem, (_, seconds) in zip(
            trial.problems(arrays), trial.profile(arrays, _REPEATS), strict=True
        ):
            if problem:
                key, target = (problem.signature, pick(rank, problem).name), problem.target
                totals[key] = totals.get(key, 0) + seconds
        for (signature, name), seconds in totals.items():
            times.setdefault(signature, {}).setdefault(name, seconds)
    best = {signature: _best(by_name) for signature, by_name in times.items()}
    return Tuned(
        sum(next(iter(by_name.values())) for by_name in times.values()),
        sum(times[signature][name] for signature, name in best.items()),
        tuned.store(target, best) if best else None,
    )


def _best(times: dict[str, float]) -> str:
    default, fastest = next(iter(times)), min(times, key=times.__getitem__)
    return fastest if times[fastest] * _LEAST_GAIN < times[default] else default
