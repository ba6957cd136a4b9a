"""Draws evaluation returns against training batches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Point = tuple[int, list[float]]  # Training batches so far, and the return of each episode.


def spell_return(value: float) -> str:
    """Tasks that pay from 0 to 1 need more decimals."""
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


def save_learning_curve(path: Path, curve: Sequence[Point], final: Point) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    if curve:
        batches, returns = zip(*curve, strict=True)
        lowest, highest = list(map(min, returns)), list(map(max, returns))
        axes.plot(batches, [np.mean(point) for point in returns], marker=".", label="mean")
        axes.fill_between(batches, lowest, highest, alpha=0.2, label="worst to best episode")
    final_batches, final_returns = final
    mean = float(np.mean(final_returns))
    label = f"final: {spell_return(mean)} over {len(final_returns)} new episodes"
    axes.plot(final_batches, mean, "*", markersize=14, color="C1", label=label)
    axes.set(xlabel="training batches", ylabel="evaluation return", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
