"""The `rbpipe inspect` command."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.arguments import spell_bytes
from rbpipe.datasets.dataset import Dataset
from rbpipe.datasets.summary import Summary, summarize
from rbpipe.paths import local_path


def main(argv: list[str]) -> None:
    options = vars(_parser().parse_args(argv))
    source, plot, as_json = options.pop("source"), options.pop("plot"), options.pop("json")
    try:
        options["keys"] = _arrays_by_role(options["keys"])
        with redirect_stdout(sys.stderr):  # Minari prints while it downloads
            dataset = Dataset(source, **options)
        summary = summarize(dataset.rows)
        if plot is not None:
            _save_plot(summary, source, local_path("--plot", plot))
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"rbpipe inspect: error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    report = {
        "source": source,
        "format": dataset.source.format,
        "rows": int(summary.lengths.sum()),
        "bytes": sum(field["bytes"] for field in summary.fields),
        "episodes": len(summary.lengths),
        "lengths": _spread(summary.lengths),
        "returns": _spread(summary.returns),
        "fields": summary.fields,
        "notes": dataset.notes,
    }
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rbpipe inspect", description="Describe a dataset's fields and episodes."
    )
    add = parser.add_argument
    add("source", help="a Minari id or folder, an hdf5 or npz file, or a folder written by dumps")
    add("--plot", type=Path, metavar="FILE", help="save histograms of lengths and returns")
    add("--json", action="store_true", help="print JSON")
    add("--cache-dir", metavar="FOLDER", help="where imported datasets are kept")
    add("--root", metavar="FOLDER", help="where Minari ids are kept")
    add("--no-download", action="store_false", dest="download", help="never fetch a Minari id")
    add("--max-episode-steps", type=int, metavar="N", help="a time limit that the file lacks")
    add("--drop-unobserved", action="store_true", help="drop rows that lack a next observation")
    add("--ignore-jumps", action="store_true", help="end no episode where observations jump")
    add("--ignore-terminals", action="store_true", help="end episodes at time-outs only")
    add(
        "--key",
        type=_role_and_array,
        action="append",
        dest="keys",
        default=[],
        metavar="ROLE=ARRAY",
        help="an array with an unusual name, as in observation=states; may be repeated",
    )
    return parser


def _role_and_array(text: str) -> tuple[str, str]:
    role, equals, array = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write it as observation=states, not as {text!r}")
    return role, array


def _arrays_by_role(pairs: list[tuple[str, str]]) -> dict[str, str]:
    arrays: dict[str, str] = {}
    for role, array in pairs:
        if arrays.setdefault(role, array) != array:
            raise ValueError(f"--key gives {role} as {arrays[role]!r} and as {array!r}. Keep one.")
    return arrays


def _spread(values: np.ndarray | None) -> dict[str, float | None] | None:
    """JSON has no NaN or infinity, so those become None."""
    if values is None:
        return None
    with np.errstate(invalid="ignore"):
        figures = {name: getattr(values, name)() for name in ("mean", "std", "min", "max")}
    return {name: value.item() if np.isfinite(value) else None for name, value in figures.items()}


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        f"{report['source']} ({report['format']})",
        f"{report['episodes']} episodes, {report['rows']} rows, {spell_bytes(report['bytes'])}",
    ]
    for quantity in ("length", "return"):
        if figures := report[f"{quantity}s"]:
            mean, std, low, high = map(_figure, figures.values())
            lines.append(f"mean {quantity} {mean} (std {std}, min {low}, max {high})")
    table = [("field", "type", "shape", "size")] + [
        (".".join(field["key"]), field["dtype"], str(field["shape"]), spell_bytes(field["bytes"]))
        for field in report["fields"]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    if report["notes"]:
        lines += ["", *(f"Note: {note}" for note in report["notes"])]
    return "\n".join(lines)


def _figure(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.3g}" if abs(value) < 1 else f"{value:.2f}".removesuffix(".00")


def _save_plot(summary: Summary, title: str, file: Path) -> None:
    from matplotlib.figure import Figure  # takes longer to load than most reports take

    panels = {"episode length": summary.lengths}
    if summary.returns is not None:
        panels["episode return"] = summary.returns[np.isfinite(summary.returns)]
    figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for position, (label, values) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), position, xlabel=label, ylabel="episodes")
        # Rounding apart, all returns may be equal, and that range would be too narrow for bins.
        flat = len(values) and np.allclose(values, values[0], rtol=1e-9, atol=0)
        axes.hist(np.full_like(values, values[0]) if flat else values, bins=30)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120, format=file.suffix[1:] or "png")
