"""The fixed cost of a call: a prepared layer on a tiny input, against PyTorch's eager function."""

from dataclasses import replace

from benchmarks.contest import run_contest
from benchmarks.layer import Layer
from benchmarks.libraries import UPFOLD, Settings
from benchmarks.problems import LayerProblem
from benchmarks.report import print_caveats
from benchmarks.results import speedup
from benchmarks.tables import cell, print_table

_CONV = Layer("conv", "conv", 1, 4, (4, 4), 4, kernel=(3, 3), stride=(1, 1), pads=(1,) * 4, dilation=(1, 1))
_TINY_LAYERS = (
    replace(_CONV, name="conv_transpose", op="conv_transpose", kernel=(4, 4), stride=(2, 2)),
    replace(_CONV, name="depthwise", op="depthwise", groups=4),
    Layer("upsample", "upsample", 1, 4, (4, 4), scale=(2, 2), mode="nearest"),
    _CONV,
)
_WAYS = ("eager/channels_first", "prepared/channels_first", "out/channels_first")


def report_overhead(threads: int, duration: float) -> None:
    def wanted(library: str, way: str) -> bool:
        return way in (_WAYS[1:] if library == UPFOLD else _WAYS[:1])

    problems = ((layer.name, LayerProblem.with_random_data(layer)) for layer in _TINY_LAYERS)
    run = run_contest(problems, ["pytorch", UPFOLD], Settings(threads), duration, wanted)
    rows = []
    for result in run.results:
        eager, prepared, with_out = map({it.way: it for it in result.timings}.get, _WAYS)
        times = [cell(it.seconds if it else None, scale=1e6) for it in (eager, prepared, with_out)]
        rows.append([result.name, *times, cell(speedup(prepared, eager)), cell(speedup(with_out, eager))])
    print(f"Input 1x4x4x4, channels-first, {threads} thread(s). A ratio is PyTorch's time over upfold's.")
    print_table(["Operator", "PyTorch us", "upfold us", "With out= us", "Ratio", "With out="], rows)
    print_caveats(run)
