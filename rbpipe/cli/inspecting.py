"""The `rbpipe inspect` command."""

import argparse
import io
import json
import re
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from rbpipe import ReplayBuffer
from rbpipe.arguments import spell_bytes
from rbpipe.datasets.dataset import Dataset
from rbpipe.datasets.faults import printable
from rbpipe.datasets.images import FORMS
from rbpipe.datasets.readers.options import ALIGNMENTS
from rbpipe.datasets.stored import StoredRows
from rbpipe.datasets.summary import list_episodes
from rbpipe.paths import local_path

_FLAGS = {
    "alignment": "--alignment NAME",
    "cache_dir": "--cache-dir FOLDER",
    "drop_unobserved": "--drop-unobserved",
    "episodes": "--episodes ID ID ...",
    "fields": "--fields KEY KEY ...",
    "ignore_jumps": "--ignore-jumps",
    "ignore_terminals": "--ignore-terminals",
    "images": "--images FORM",
    "keys": "--key ROLE=ARRAY",
    "max_episode_steps": "--max-episode-steps N",
    "resize": "--resize HEIGHT WIDTH",
    "root": "--root FOLDER",
    "split": "--split NAME",
}


def main(argv: list[str]) -> None:
    """Any text may come from the dataset's files, so each line is made printable on its way out."""
    options = vars(_parser().parse_args(argv))
    as_json = options.pop("json")
    try:
        with warnings.catch_warnings(), redirect_stdout(_Asides()):
            warnings.showwarning = _show_warning
            report = _inspect(options.pop("source"), options.pop("plot"), options)
    except (ValueError, TypeError, OSError, ImportError) as error:
        _print([f"rbpipe inspect: error: {error}", *_as_flags(str(error))], sys.stderr)
        raise SystemExit(2) from None
    except Exception:
        _print(traceback.format_exc().splitlines(), sys.stderr)
        raise SystemExit(1) from None
    _print(json.dumps(report, indent=2).splitlines() if as_json else _as_text(report), sys.stdout)


def _print(lines: list[str], stream: TextIO) -> None:
    print(*map(printable, lines), sep="\n", file=stream)


class _Asides(io.StringIO):
    """For what a library prints, as Minari does while it downloads. It is no part of the report."""

    def write(self, text: str) -> int:
        sys.stderr.write("\n".join(map(printable, text.split("\n"))))
        return len(text)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _print([f"rbpipe inspect: warning: {message}"], sys.stderr)


def _inspect(sources: list[str], plot: Path | None, options: dict[str, Any]) -> dict[str, Any]:
    source = sources[0] if len(sources) == 1 else sources
    options["keys"] = _arrays_by_role(options["keys"])
    plot = plot and local_path("--plot", plot)
    dataset = Dataset(source, **options)
    with ReplayBuffer(storage=dataset.storage, seed=0) as buffer:
        rows = StoredRows(buffer, "rbpipe inspect")
        episodes, fields = list_episodes(rows), _list_fields(rows)
        if plot is not None:
            # It loads for longer than most reports take.
            from rbpipe.cli.plot import save_plot

            save_plot(rows, episodes, _title(source), plot)
    return {
        "source": source,
        "format": dataset.format,
        "rows": int(episodes.lengths.sum()),
        "bytes": sum(field["bytes"] for field in fields),
        "episodes": len(episodes.lengths),
        "lengths": _spread(episodes.lengths),
        "returns": _spread(episodes.returns),
        "fields": fields,
        "notes": dataset.notes,
    }


def _as_flags(advice: str) -> list[str]:
    """Readers name the keywords of ``load_dataset``. This is a line with their flags, if any."""
    keywords = dict.fromkeys(re.findall(r"\b(\w+)=", advice))
    pairs = [f"{keyword}= is {_FLAGS[keyword]}" for keyword in keywords if keyword in _FLAGS]
    return [f"For this command, {', '.join(pairs)}."] if pairs else []


def _title(source: str | list[str]) -> str:
    return source if isinstance(source, str) else f"{source[0]} and {len(source) - 1} more"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rbpipe inspect", description="Describe a dataset's fields and episodes."
    )
    add = parser.add_argument
    add("source", nargs="+", help="a dataset's id, folder or file, or its episodes' files")
    add("--plot", type=Path, metavar="FILE", help="save histograms of the episodes, and frames")
    add("--json", action="store_true", help="print JSON")
    add("--fields", nargs="+", action="extend", metavar="KEY", help="import only these")
    add("--episodes", nargs="+", action="extend", type=int, metavar="ID", help="only these")
    add("--split", metavar="NAME", help="a split that the source defines")
    add("--images", choices=FORMS, help="how to keep images")
    add("--resize", nargs=2, type=int, metavar=("HEIGHT", "WIDTH"), help="with --images")
    add("--alignment", choices=ALIGNMENTS, help="how rows pair actions with observations")
    add("--cache-dir", metavar="FOLDER", help="where imported datasets are kept")
    add("--root", metavar="FOLDER", help="where Minari and LeRobot ids are kept")
    add("--no-download", action="store_false", dest="download", help="never fetch an id")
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


def _list_fields(rows: StoredRows) -> list[dict[str, Any]]:
    fields = sorted(rows.schema.fields.values(), key=lambda f: (f.key[:1] == ("next",), f.key))
    return [
        {
            "key": list(field.key),
            "dtype": field.describe().partition("[")[0],
            "shape": list(field.shape),
            "bytes": field.nbytes * len(rows.ids),
        }
        for field in fields
    ]


def _spread(values: np.ndarray | None) -> dict[str, float | None] | None:
    """JSON has no NaN or infinity, so those become None."""
    if values is None:
        return None
    with np.errstate(invalid="ignore"):
        figures = {name: getattr(values, name)() for name in ("mean", "std", "min", "max")}
    return {name: value.item() if np.isfinite(value) else None for name, value in figures.items()}


def _as_text(report: dict[str, Any]) -> list[str]:
    lines = [
        f"{_title(report['source'])} ({report['format']})",
        f"{report['episodes']} episodes, {report['rows']} rows, {spell_bytes(report['bytes'])}",
    ]
    for quantity in ("length", "return"):
        if figures := report[f"{quantity}s"]:
            mean, std, low, high = map(_figure, figures.values())
            lines.append(f"mean {quantity} {mean} (std {std}, min {low}, max {high})")
    table = [("field", "type", "shape", "size")]
    for field in report["fields"]:
        name = printable(".".join(field["key"]))  # here too, for the widths
        table.append((name, field["dtype"], str(field["shape"]), spell_bytes(field["bytes"])))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    if report["notes"]:
        notes = report["notes"]
        lines += ["", *(f"Note: {note}" for note in notes), *_as_flags(" ".join(notes))]
    return lines


def _figure(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.3g}" if abs(value) < 1 else f"{value:.2f}".removesuffix(".00")
