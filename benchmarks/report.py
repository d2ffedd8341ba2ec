"""Turns a run into tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean

from benchmarks.layer import KINDS
from benchmarks.libraries import UPFOLD
from benchmarks.results import Result, Run, Timing, fastest, speedup
from benchmarks.tables import cell, microseconds, milliseconds, print_table

_WORST_SHOWN = 5
_LARGE_FLOPS = 500e6
_NOTICEABLE_LOAD = 0.1


def print_setting(run: Run) -> None:
    peak = f", measured peak {run.peak_gflops:.0f} GFLOP/s" if run.peak_gflops else ""
    print(f"\n{run.processor}, {run.threads} thread(s), method {run.method}{peak}.")
    print(", ".join(f"{name} {version.partition('-')[0]}" for name, version in run.versions.items()) + ".")


def print_run(run: Run, markdown: bool = False, every_way: bool = False) -> None:
    print_setting(run)
    print("A ratio is the peer's time over upfold's. NCHW: channels-first in and out, on both sides.")
    if run.dtype != "float32":
        _print_beside_float32(run, markdown)
    elif all(result.layer for result in run.results):
        _print_layers(run, markdown)
        _print_means(run.results, markdown)
        _print_upfold_ways(run.results, markdown)
    else:
        _print_models(run.results, markdown)
    if every_way:
        _print_every_way(run.results, markdown)
    print_caveats(run, markdown)


def print_thread_gains(runs: list[Run], markdown: bool = False) -> None:
    """What the large layers gain from the fewest threads to the most, beside what the peak gains."""
    few, many = (extreme(runs, key=lambda run: run.threads) for extreme in (min, max))
    if few is many or not (few.peak_gflops and many.peak_gflops):
        return
    peak = many.peak_gflops / few.peak_gflops
    gains = {
        slow.name: gain
        for slow, fast in zip(few.results, many.results, strict=True)
        if slow.layer and slow.layer.flops >= _LARGE_FLOPS and (gain := speedup(fast.upfold(), slow.upfold()))
    }
    if gains:
        print(f"From {few.threads} to {many.threads} threads, the peak gains {peak:.1f}x.")
        rows = [*gains.items(), ("geometric mean", geometric_mean(gains.values()))]
        cells = [[name, cell(gain, ".1f"), cell(gain / peak, ".0%")] for name, gain in rows]
        print_table(["Large layer", "Gain", "Of the peak's"], cells, markdown=markdown)


def print_caveats(run: Run, markdown: bool = False) -> None:
    _print_failures(run.results, markdown)
    if run.other_load and run.other_load > _NOTICEABLE_LOAD:
        print(f"DISTURBED: other programs kept {run.other_load:.2f} cores busy, on average, during this run.")
    if run.peers_from:
        print(f"NOT SIDE BY SIDE: the peers' times come from an earlier run, {run.peers_from}.")


def _seconds(timing: Timing | None) -> float | None:
    return timing.seconds if timing else None


def _library(timing: Timing | None) -> str:
    return timing.library if timing else "-"


def _print_layers(run: Run, markdown: bool) -> None:
    def row(result: Result) -> list[str]:
        peer, ours = result.fastest_peer(), _seconds(result.upfold())
        nchw_peer = result.fastest_peer(channels_first=True)
        gflops = result.layer.flops / ours / 1e9 if ours and result.layer and result.layer.flops else None
        return [
            result.name,
            _library(peer),
            microseconds(_seconds(peer)),
            microseconds(ours),
            cell(result.ratio()),
            cell(gflops, ".0f"),
            cell(gflops / run.peak_gflops if gflops and run.peak_gflops else None, ".0%"),
            _library(nchw_peer),
            microseconds(_seconds(nchw_peer)),
            microseconds(_seconds(result.upfold(channels_first=True))),
            cell(result.ratio(channels_first=True)),
        ]

    headings = ["Layer", "Fastest peer", "Peer us", "upfold us", "Ratio", "GFLOP/s", "Of peak"]
    headings += ["NCHW peer", "Peer us", "upfold us", "NCHW ratio"]
    print_table(headings, map(row, run.results), 2, markdown)


def _mean(ratios: Iterable[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    return cell(geometric_mean(known) if known else None)


def _by_kind(results: list[Result]) -> dict[str, list[Result]]:
    kinds = {kind: [it for it in results if it.layer and it.layer.op == op] for op, kind in KINDS.items()}
    return kinds | {"all": results}


def _print_beside_float32(run: Run, markdown: bool) -> None:
    """An 8-bit or float16 run. Each rival has its columns, and its geometric means."""
    rivals: dict[str, Callable[[Result], Timing | None]] = {
        "8-bit peer": Result.fastest_peer_in_type,
        "Any peer": Result.fastest_peer,
        "upfold float32": lambda result: result.upfold(stand_in=True),
    }
    rivals = {title: rival for title, rival in rivals.items() if any(map(rival, run.results))}

    def ratios(title: str, results: list[Result]) -> list[float]:
        return [ratio for it in results if (ratio := speedup(it.upfold(), rivals[title](it)))]

    def row(result: Result) -> list[str]:
        cells = [result.name, microseconds(_seconds(result.upfold()))]
        for timing in (rival(result) for rival in rivals.values()):
            who = _library(timing) + (" f32" if timing and timing.stand_in else "")
            cells += [who, microseconds(_seconds(timing)), cell(speedup(result.upfold(), timing))]
        return cells

    headings = [heading for title in rivals for heading in (title, "us", "Ratio")]
    print_table(["Layer", f"upfold {run.dtype} us", *headings], map(row, run.results), 1, markdown)
    means = [
        [
            kind,
            *(
                f"{_mean(ratios(it, members))} ({len(ratios(it, members))} of {len(members)})"
                for it in rivals
            ),
        ]
        for kind, members in _by_kind(run.results).items()
        if members and rivals
    ]
    print_table(["Geometric mean", *rivals], means, 1, markdown)


def _print_means(results: list[Result], markdown: bool) -> None:
    rows = [
        [
            kind,
            f"{sum(1 for it in members if it.ratio())} of {len(members)}",
            _mean(it.ratio() for it in members),
            _mean(it.ratio(channels_first=True) for it in members),
        ]
        for kind, members in _by_kind(results).items()
        if any(it.ratio() for it in members)
    ]
    print_table(["Geometric mean", "Layers", "Ratio", "NCHW ratio"], rows, 1, markdown)
    for title, channels_first in (("Worst", False), ("Worst NCHW", True)):
        ranked = sorted((ratio, it.name) for it in results if (ratio := it.ratio(channels_first)))
        if ranked:
            print(
                f"{title}: " + ", ".join(f"{name} {ratio:.2f}" for ratio, name in ranked[:_WORST_SHOWN]) + "."
            )


def _print_upfold_ways(results: list[Result], markdown: bool) -> None:
    ways: dict[str, list[tuple[Timing, Result]]] = defaultdict(list)
    for result in results:
        for timing in result.timings:
            if timing.library == UPFOLD and timing.seconds and result.fastest_peer():
                ways[timing.way].append((timing, result))
    rows = [
        [
            way,
            f"{len(pairs)} of {len(results)}",
            _mean(speedup(ours, result.fastest_peer()) for ours, result in pairs),
            _mean(speedup(ours, result.fastest_peer(True)) for ours, result in pairs if ours.channels_first),
        ]
        for way, pairs in ways.items()
    ]
    print_table(["upfold's way", "Layers", "Ratio", "NCHW ratio"], rows, 1, markdown)


def _print_models(results: list[Result], markdown: bool) -> None:
    rows = [
        [
            result.name,
            timing.library + " in bfloat16" * timing.stand_in,
            milliseconds(timing.seconds),
            cell(speedup(result.upfold(), timing) if timing.library != UPFOLD else None),
            cell(timing.error, ".1e"),
            cell(timing.largest_difference, ".1e"),
        ]
        for result in results
        for timing in result.timings
        if timing.seconds
    ]
    print_table(
        ["Model", "Library", "ms", "Ratio", "Relative error", "Largest difference"], rows, 2, markdown
    )


def _print_every_way(results: list[Result], markdown: bool) -> None:
    rows = [
        [
            result.name,
            timing.library,
            timing.way,
            microseconds(timing.seconds),
            cell(speedup(fastest(result.timings), timing)),
            " ".join(map(microseconds, timing.medians)),
            cell(timing.error, ".0e"),
        ]
        for result in results
        for timing in result.timings
        if timing.seconds
    ]
    print_table(["Name", "Library", "Way", "us", "Over the best", "Medians", "Error"], rows, 3, markdown)


def _print_failures(results: list[Result], markdown: bool) -> None:
    """Leaves out a peer's refusal of one way when it has another that works."""
    ways: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for result in results:
        working = {it.library for it in result.timings if it.seconds} - {UPFOLD}
        for timing in result.timings:
            if timing.failure and not (timing.library in working and timing.failure.startswith("refused")):
                ways[result.name, timing.library, timing.failure].append(timing.way or "all")
    rows = [
        [name, library, "; ".join(names) if len(names) < 3 else f"{len(names)} ways", failure]
        for (name, library, failure), names in ways.items()
    ]
    print_table(["Not timed", "Library", "Way", "Why"], rows, 4, markdown)
