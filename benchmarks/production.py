"""How upfold behaves under what servers do to it: too many threads, odd values, signals and idleness."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

import numpy as np

import upfold
from benchmarks.models import model_problem
from benchmarks.tables import cell, print_table
from benchmarks.timing import median_seconds, seconds_for, wait_until_quiet

_ROUNDS = 5
_Row = tuple[str, str]


def report_production(model: str, threads: int, duration: float) -> None:
    upfold.set_num_threads(threads)
    problem = model_problem(model, None)
    network, (x,) = upfold.load(problem.path), problem.inputs.values()
    layer = upfold.Conv(np.random.default_rng(0).standard_normal((64, 64, 3, 3)), padding=1)
    small = np.random.default_rng(1).standard_normal((1, 64, 56, 56), np.float32)
    rows: list[_Row] = []
    for name, function, array in ((model, network, x), ("a 3x3 layer", layer, small)):
        rows += _slowdowns(name, function, array, _odd_pictures(array), threads, duration)
    filters = upfold.Conv(np.random.default_rng(2).standard_normal((64, 64, 7)), padding=[(6, 0)])
    sound = np.random.default_rng(3).standard_normal((1, 64, 8000), np.float32)
    rows += _slowdowns("a causal 1-D layer", filters, sound, _odd_sounds(sound), threads, duration)
    rows += [
        ("two processes at once, against one after the other", _sharing(model, threads)),
        ("workers' spinning after a run, ms each", _spinning(lambda: layer(small), threads)),
        ("longest wait for Ctrl-C in a layer, ms", _interrupting(layer, np.ones((16, 64, 1024, 1024), "f"))),
        (f"the same in {model}", _interrupting(network, np.tile(x, (4, 1, 6, 6)))),
    ]
    print(f"{threads} thread(s). A ratio is the time over that of the usual case.")
    print_table(["Case", "Figure"], rows)


def _odd_pictures(x: np.ndarray) -> dict[str, np.ndarray]:
    height, width = x.shape[-2:]
    middle = np.zeros((height, width), bool)
    middle[height // 3 : 2 * height // 3, width // 3 : 2 * width // 3] = True
    return {
        "zeros after ReLU": np.maximum(x, 0),
        "blank paper": np.full_like(x, x.max()),
        "all zeros": np.zeros_like(x),
        "a hole of zeros in the middle ninth": np.where(middle, 0, x),
        "a no-data marker in the middle ninth": np.where(middle, np.float32(-3e38), x),
        "one pixel in 20, and zeros between": x * (np.random.default_rng(4).random((height, width)) < 0.05),
    }


def _odd_sounds(x: np.ndarray) -> dict[str, np.ndarray]:
    position = np.arange(x.shape[-1])
    return {
        "silence": np.zeros_like(x),
        "pauses of 500 samples": x * (position // 500 % 2 == 0),
        "a click every 500 samples": np.where(position % 500 == 0, x, x * 1e-6),
    }


def _slowdowns(
    name: str, function: Callable, x: np.ndarray, others: dict[str, np.ndarray], threads: int, duration: float
) -> list[_Row]:
    with_nan = x.copy()
    with_nan.flat[x.size // 2] = np.nan
    cases = {
        "usual": (x, threads),
        "twice as many threads as cores": (x, 2 * threads),
        "eight times as many": (x, 8 * threads),
        "subnormal input": (x * np.float32(1e-39), threads),
        "a NaN in the input": (with_nan, threads),
        **{case: (array, threads) for case, array in others.items()},
    }
    best = dict.fromkeys(cases, np.inf)
    for _ in range(_ROUNDS):
        for case, (array, count) in cases.items():
            upfold.set_num_threads(count)
            function(array)
            best[case] = min(best[case], median_seconds(lambda array=array: function(array), duration))
            wait_until_quiet()
    upfold.set_num_threads(threads)
    usual = best.pop("usual")
    return [(f"{name}: {case}", cell(seconds / usual)) for case, seconds in best.items()]


def _sharing(model: str, threads: int) -> str:
    with get_context("spawn").Manager() as manager, ProcessPoolExecutor(2, get_context("spawn")) as pool:

        def seconds(processes: int) -> float:
            start = manager.Barrier(processes)
            jobs = [pool.submit(_run_from, start, model, threads) for _ in range(processes)]
            return max(job.result() for job in jobs) / processes

        return cell(median(seconds(2) / seconds(1) for _ in range(_ROUNDS)))


def _run_from(start: threading.Barrier, model: str, threads: int) -> float:
    upfold.set_num_threads(threads)
    problem = model_problem(model, None)
    network = upfold.load(problem.path)
    network.run(problem.inputs)
    start.wait()
    return seconds_for(lambda: network.run(problem.inputs), 50)


def _spinning(call: Callable[[], object], threads: int) -> str:
    def others() -> float:
        return time.process_time() - time.thread_time()

    times = []
    for _ in range(50):
        call()
        before = others()
        time.sleep(0.05)
        times.append((others() - before) / max(threads - 1, 1))
    return cell(median(times), ".1f", 1e3)


def _interrupting(function: Callable, x: np.ndarray) -> str:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    function(x)
    whole, waits = seconds_for(lambda: function(x)), []
    for share in np.linspace(0.05, 0.7, 10):
        sent: list[float] = []

        def interrupt(sent: list[float] = sent) -> None:
            sent.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

        try:
            threading.Timer(share * whole, interrupt).start()
            while True:
                function(x)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - sent[0])
    return f"{max(waits) * 1e3:.0f}, in a run of {whole * 1e3:,.0f}"
