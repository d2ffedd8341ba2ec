"""Times `torch.compile(backend="upfold")` on the catalog's networks, beside eager mode and frozen Inductor.

Run it as `python -m benchmarks.torch_compile`. The ways take turns. Each has a process of its own, because
Dynamo's limit on traces of one function counts those of all back ends.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from statistics import geometric_mean, median
from typing import Annotated

import numpy as np
import torch
import torch._inductor.config
import typer

from benchmarks.catalog import NETWORKS
from benchmarks.machine import processor_name
from benchmarks.tables import cell, print_table, shape_text
from benchmarks.timing import median_seconds, wait_until_quiet

# Inductor picks the memory format itself, and upfold takes the model as it comes.
_EAGER, _CHANNELS_LAST, _INDUCTOR, _UPFOLD = _WAYS = ("eager", "eager, channels last", "inductor", "upfold")
_TOLERANCE = 1e-4

_call: Callable[[], torch.Tensor]  # in a way's process


def main(
    only: Annotated[str, typer.Option(help="Networks, with commas between.")] = ",".join(NETWORKS),
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    time: Annotated[float, typer.Option(help="Seconds for each way in each round.")] = 0.3,
    allow_rnn: Annotated[bool, typer.Option(help="Let Dynamo hand recurrent layers to upfold.")] = False,
    markdown: bool = False,
) -> None:
    if unknown := set(only.split(",")) - NETWORKS.keys():
        raise typer.BadParameter(f"{sorted(unknown)} are not among {list(NETWORKS)}", param_hint="--only")
    rows, ratios = [], []
    with ExitStack() as stack:
        start = partial(ProcessPoolExecutor, 1, get_context("spawn"), _set_up)
        processes = {way: stack.enter_context(start((way, threads, allow_rnn))) for way in _WAYS}
        for name in only.split(","):
            shape = NETWORKS[name].shape
            ways = {way: it for way, it in processes.items() if way != _CHANNELS_LAST or len(shape) == 4}
            try:
                error = _checked_error(name, ways)
            except ModuleNotFoundError as missing:
                print(f"{name} is left out: {missing}")
                continue
            seconds = _seconds(ways, rounds, time)
            eager = min(seconds[_EAGER], seconds.get(_CHANNELS_LAST, np.inf))
            ratios.append(min(eager, seconds[_INDUCTOR]) / seconds[_UPFOLD])
            times = [cell(value, scale=1e3) for value in (eager, seconds[_INDUCTOR], seconds[_UPFOLD])]
            rows.append([name, shape_text(shape), *times, cell(ratios[-1]), cell(error, ".0e")])
    if ratios:
        rows.append(["geometric mean", *[""] * 4, cell(geometric_mean(ratios)), ""])
    print(f"{processor_name()}, {threads} threads, PyTorch {torch.__version__}")
    headings = ["Network", "Input", "Eager, ms", "Inductor, ms", "upfold, ms", "To the faster", "Difference"]
    print_table(headings, rows, text_columns=2, markdown=markdown)


def _checked_error(name: str, ways: dict[str, ProcessPoolExecutor]) -> float:
    """Compiles every way, and returns upfold's relative difference from eager mode."""
    loading = {way: process.submit(_load, way, name) for way, process in ways.items()}
    results = {way: future.result().astype(np.float64) for way, future in loading.items()}
    size = np.linalg.norm(results[_EAGER])
    errors = {way: float(np.linalg.norm(result - results[_EAGER]) / size) for way, result in results.items()}
    if not all(error <= _TOLERANCE for error in errors.values()):
        raise SystemExit(f"error: results for {name} differ from eager mode's: {errors}")
    return errors[_UPFOLD]


def _seconds(ways: dict[str, ProcessPoolExecutor], rounds: int, time: float) -> dict[str, float]:
    samples: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(rounds):
        for way, process in ways.items():
            samples[way].append(process.submit(_take_turn, time).result())
    return {way: median(times) for way, times in samples.items()}


def _set_up(way: str, threads: int, allow_rnn: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = way == _INDUCTOR
    torch._dynamo.config.allow_rnn = allow_rnn and way == _UPFOLD


def _load(way: str, name: str) -> np.ndarray:
    global _call
    torch.compiler.reset()
    model, x = NETWORKS[name].build()
    if way == _CHANNELS_LAST:
        model, x = (value.to(memory_format=torch.channels_last) for value in (model, x))
    _call = partial(torch.compile(model, backend=way) if way in (_INDUCTOR, _UPFOLD) else model, x)
    for _ in range(2):  # where a graph breaks, the second call may trace some functions again
        _call()
    return _call().numpy()


def _take_turn(time: float) -> float:
    seconds = median_seconds(_call, time)
    wait_until_quiet()
    return seconds


if __name__ == "__main__":
    typer.run(main)
