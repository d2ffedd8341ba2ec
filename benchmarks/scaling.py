"""upfold's time for each output element, and its scratch memory, at the usual size and at ten times it."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from benchmarks.fresh import in_fresh_process, peak_growth_bytes
from benchmarks.layer import Layer
from benchmarks.libraries import Settings
from benchmarks.problems import LayerProblem, to_channels_last
from benchmarks.tables import cell, mebibytes, print_table
from benchmarks.timing import median_seconds

_GROWTH = 10


def report_scaling(layers: list[Layer], settings: Settings, layout: str, duration: float) -> None:
    rows = []
    for layer in layers:
        (usual, usual_memory), (large, large_memory) = in_fresh_process(
            _probe, layer, settings, layout, duration
        )
        times = [cell(usual, ".3f", 1e9), cell(large, ".3f", 1e9), cell(large / usual)]
        rows.append([layer.name, *times, mebibytes(usual_memory), mebibytes(large_memory)])
    print(f"The prepared layer with out=, {layout}, {settings.threads} thread(s); {_GROWTH}x the pixels.")
    print(
        "Memory is the rise of the first call at each size, beyond its input and output. The usual size runs"
    )
    print("first, so its figure includes compiling or loading the kernels.")
    headings = [
        "Layer",
        "ns an element",
        f"At {_GROWTH}x",
        "Large over usual",
        "MiB",
        f"More MiB at {_GROWTH}x",
    ]
    print_table(headings, rows)


def _probe(layer: Layer, settings: Settings, layout: str, duration: float) -> list[tuple[float, int | None]]:
    import upfold
    from benchmarks.libraries.upfold import build_layer

    upfold.set_num_threads(settings.threads)
    enlarged = replace(layer, size=tuple(round(size * _GROWTH ** (1 / layer.rank)) for size in layer.size))
    problems = [LayerProblem.with_random_data(each) for each in (layer, enlarged)]
    prepared = build_layer(problems[0], settings.method, layout)
    calls = []
    for problem in problems:
        x = problem.x if layout == "channels_first" else to_channels_last(problem.x)
        # Written to, so that the output's pages are resident before the measurement.
        calls.append(partial(prepared, x, out=np.ones(prepared.output_shape(x.shape), np.float32)))
    growths = [peak_growth_bytes(call) for call in calls]
    rounds = [[median_seconds(call, duration) for call in calls] for _ in range(3)]
    return [
        (min(medians) / prod(problem.layer.output_shape), growth)
        for problem, growth, *medians in zip(problems, growths, *rounds, strict=True)
    ]
