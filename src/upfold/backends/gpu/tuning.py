"""Times several methods for each convolution of a graph, and stores the fastest."""

from collections.abc import Callable
from functools import cache, partial

from upfold.backends.gpu import tuned
from upfold.backends.gpu.executable import Executable
from upfold.backends.gpu.lowering.convolution import candidates
from upfold.backends.gpu.lowering.problem import Method, Problem
from upfold.backends.report import Tuned

# A smaller gain may be noise.
_LEAST_GAIN = 1.03


def tune(trial: Callable[[Callable[[Problem], Method]], tuple[Executable, list[float]]], tries: int) -> Tuned:
    """Each try runs the whole graph, with every convolution on the next of its most promising methods."""
    methods = cache(lambda problem: candidates(problem)[:tries])

    def pick(rank: int, problem: Problem) -> Method:
        chosen: Method = methods(problem)[rank % len(methods(problem))]
        return chosen

    times: dict[str, dict[str, float]] = {}
    for rank in range(tries):
        executable, step_seconds = trial(partial(pick, rank))
        totals: dict[tuple[str, str], float] = {}
        for step, seconds in zip(executable.steps, step_seconds, strict=True):
            if step.choice:
                totals[step.choice] = totals.get(step.choice, 0) + seconds
        for (signature, name), seconds in totals.items():
            times.setdefault(signature, {}).setdefault(name, seconds)
    best = {signature: _best(by_name) for signature, by_name in times.items()}
    return Tuned(
        sum(next(iter(by_name.values())) for by_name in times.values()),
        sum(times[signature][name] for signature, name in best.items()),
        tuned.store(executable.target, best) if best else None,
    )


def _best(times: dict[str, float]) -> str:
    default, fastest = next(iter(times)), min(times, key=times.__getitem__)
    return fastest if times[fastest] * _LEAST_GAIN < times[default] else default
