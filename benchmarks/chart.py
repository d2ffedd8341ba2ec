"""A bar chart of upfold's ratio to the fastest peer, with a panel for each thread count."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.layer import KINDS
from benchmarks.results import Run

_COLOURS = dict(zip(KINDS, ("#0072b2", "#e69f00", "#009e73", "#999999"), strict=True))


def write_chart(runs: list[Run], path: Path) -> None:
    names = list(dict.fromkeys(it.name for run in runs for it in run.results if it.ratio()))
    if not names:
        raise ValueError("nothing to draw: no layer has a time from both upfold and a peer")
    figure = Figure(figsize=(2 + 3.5 * len(runs), 1.4 + 0.19 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
    legend = {}
    for panel, run in zip(panels, runs, strict=True):
        for result in run.results:
            if ratio := result.ratio():
                op = result.layer.op if result.layer else None
                bar = panel.barh(names.index(result.name), ratio, color=_COLOURS.get(op, "#0072b2"))
                panel.bar_label(bar, fmt="%.2f", padding=2, fontsize=7)
                legend[KINDS.get(op, "model")] = bar
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(
            f"{run.threads} thread(s)" + (", not side by side" if run.peers_from else ""), size=10
        )
        panel.set_xlabel("Fastest peer's time / upfold's time", size=9)
        panel.margins(x=0.12, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names, size=8)
    panels[0].invert_yaxis()
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=4, frameon=False)
    # Text stays text, and the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "upfold"}):
        figure.savefig(path, metadata={"Date": None})
