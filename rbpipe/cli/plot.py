"""The picture that `rbpipe inspect --plot` saves."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from rbpipe.datasets.faults import printable
from rbpipe.datasets.images import is_image
from rbpipe.datasets.stored import StoredRows
from rbpipe.datasets.summary import Episodes

_FRAMES, _MOST_CAMERAS = 6, 8


def save_plot(rows: StoredRows, episodes: Episodes, title: str, file: Path) -> None:
    """Histograms of the episodes, and below them a line of frames for each camera."""
    fields = [field for field in rows.schema.fields.values() if field.key[:1] != ("next",)]
    cameras = [f.key for f in fields if f.dtype is torch.uint8 and is_image(f.shape, (1, 3, 4))]
    heights = [3.5, *[1.7] * len(cameras[:_MOST_CAMERAS])]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    top, *lines = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    panels = {"episode length": episodes.lengths}
    if episodes.returns is not None:
        panels["episode return"] = episodes.returns[np.isfinite(episodes.returns)]
    for position, (label, values) in enumerate(panels.items(), start=1):
        axes = top.add_subplot(1, len(panels), position, xlabel=label, ylabel="episodes")
        # Rounding apart, all returns may be equal, and that range would be too narrow for bins.
        flat = len(values) and np.allclose(values, values[0], rtol=1e-9, atol=0)
        axes.hist(np.full_like(values, values[0]) if flat else values, bins=30)
    shown = np.linspace(0, len(rows.ids) - 1, _FRAMES).astype(np.int64)
    numbers = np.searchsorted(rows.starts, shown, side="right") - 1
    for line, key in zip(lines, cameras, strict=False):
        line.suptitle(printable(".".join(key)), parse_math=False, fontsize=9)
        images = rows.read(key, rows.ids[shown]).numpy()
        for axes, image, row, number in zip(
            line.subplots(1, _FRAMES), images, shown, numbers, strict=True
        ):
            axes.imshow(image, cmap="gray", vmin=0, vmax=255)
            axes.set_title(
                f"episode {episodes.ids[number]}, step {row - rows.starts[number]}", fontsize=7
            )
            axes.set_axis_off()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120, format=file.suffix[1:] or "png")
