"""A bar chart of a run's speed-ups over TorchRL and cpprb."""

import re
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Result

COLOURS = {"TorchRL": "#3b6ea5", "cpprb": "#e08a2e"}


def draw(results: Iterable[Result], path: Path) -> None:
    ratios: dict[str, dict[str, float]] = {}
    for what, measured, _, _ in results:
        work, _, peer = what.rpartition(", against ")
        if peer in COLOURS and (ratio := re.match(r"([\d.]+)x as fast", measured)):
            ratios.setdefault(work, {})[peer] = float(ratio[1])
    if not ratios:
        raise SystemExit("There is nothing to chart: these groups time neither TorchRL nor cpprb.")

    figure = Figure(figsize=(8, 1 + 0.42 * len(ratios)), layout="constrained")
    axes, legend = figure.subplots(), {}
    for line, peers in enumerate(ratios.values()):
        for place, (peer, ratio) in enumerate(peers.items()):
            height = line + 0.38 * (place - (len(peers) - 1) / 2)
            # Bars start at 1, so that one where rbpipe is slower points the other way.
            legend[peer] = axes.barh(height, ratio - 1, 0.36, left=1, color=COLOURS[peer])
            axes.text(max(ratio, 1) * 1.03, height, f"{ratio:.1f}x", va="center", fontsize=8)
    axes.set(xscale="log", xlabel="rbpipe's speed as a multiple of the peer's")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper right", ncols=2, frameon=False)
    # Text as text keeps an SVG small, and with no date or random ids it changes only with the data.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rbpipe"}):
        figure.savefig(path, metadata={"Date": None})
