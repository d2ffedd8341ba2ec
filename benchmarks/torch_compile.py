"""Times `torch.compile(backend="upfold")` beside eager mode and the default compiler, taking turns.

Run it as `python -m benchmarks.torch_compile`. Each peer gets the faster of PyTorch's two memory formats.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import geometric_mean, median
from typing import Annotated

import torch
import typer
from torch import Tensor, nn

from benchmarks.machine import processor_name
from benchmarks.tables import cell, print_table, shape_text
from benchmarks.timing import median_seconds, wait_until_quiet
from benchmarks.torch_networks import NETWORKS, calibrated

Calls = dict[tuple[str, str], Callable[[], Tensor]]  # by way and memory format

_WAYS: dict[str, Callable[[nn.Module], Callable[[Tensor], Tensor]]] = {
    "eager": lambda model: model,
    "default": partial(torch.compile, dynamic=False),
    "upfold": partial(torch.compile, dynamic=False, backend="upfold"),
}
_TOLERANCE = 1e-4


def main(
    only: Annotated[str, typer.Option(help="Networks, with commas between.")] = ",".join(NETWORKS),
    batch: Annotated[int | None, typer.Option(min=1, help="In place of each network's own.")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    time: Annotated[float, typer.Option(help="Seconds for each way in each round.")] = 0.2,
    markdown: bool = False,
) -> None:
    if unknown := set(only.split(",")) - NETWORKS.keys():
        raise typer.BadParameter(f"{sorted(unknown)} are not among {list(NETWORKS)}", param_hint="--only")
    torch.set_num_threads(threads)
    rows, ratios = [], []
    for name in only.split(","):
        make, shape = NETWORKS[name]
        torch.compiler.reset()
        torch.manual_seed(0)
        x = torch.randn(batch or shape[0], *shape[1:])
        model = calibrated(make(), torch.randn(4, *shape[1:]))
        with torch.no_grad():
            calls = _calls(model, x)
            error = _checked_error(name, calls)
            eager, default, upfold = seconds = _best_seconds(calls, rounds, time)
        ratios.append((eager / upfold, default / upfold))
        times = [cell(value, scale=1e3) for value in seconds]
        rows.append([name, shape_text(x.shape), *times, *map(cell, ratios[-1]), cell(error, ".0e")])
    rows.append(
        ["geometric mean", *[""] * 4, *(cell(geometric_mean(r)) for r in zip(*ratios, strict=True)), ""]
    )
    print(f"{processor_name()}, {threads} threads, PyTorch {torch.__version__}")
    headings = ["Network", "Input", *(f"{way}, ms" for way in _WAYS), "To eager", "To default", "Difference"]
    print_table(headings, rows, text_columns=2, markdown=markdown)


def _calls(model: nn.Module, x: Tensor) -> Calls:
    """upfold takes the model as it comes."""
    calls: Calls = {(way, "contiguous"): partial(wrap(model), x) for way, wrap in _WAYS.items()}
    if x.ndim == 4:
        model, x = (value.to(memory_format=torch.channels_last) for value in (deepcopy(model), x))
        calls |= {(way, "channels_last"): partial(_WAYS[way](model), x) for way in ("eager", "default")}
    return calls


def _checked_error(name: str, calls: Calls) -> float:
    """Compiles every way, and returns upfold's relative difference from eager mode."""
    results = {key: call() for key, call in calls.items()}
    expected = results["eager", "contiguous"]
    errors = {key: float((result - expected).norm() / expected.norm()) for key, result in results.items()}
    if not all(error <= _TOLERANCE for error in errors.values()):
        raise SystemExit(f"error: results for {name} differ from eager mode's: {errors}")
    return errors["upfold", "contiguous"]


def _best_seconds(calls: Calls, rounds: int, time: float) -> list[float]:
    samples: dict[tuple[str, str], list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            wait_until_quiet()
            samples[key].append(median_seconds(call, time))
    return [min(median(times) for key, times in samples.items() if key[0] == way) for way in _WAYS]


if __name__ == "__main__":
    typer.run(main)
