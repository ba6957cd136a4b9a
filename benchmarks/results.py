"""Rows of the results table, and the table."""

import os
import platform
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

import psutil

# What, the measurement, the target ("" for none) and whether it was met.
Result = tuple[str, str, str, bool]
Times = Mapping[str, float]


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def listed(times: Times) -> str:
    return ", ".join(f"{name} {duration(seconds)}" for name, seconds in times.items())


def speedups(
    what: str, times: Times, targets: Mapping[str, float | None], ours: str = "rbpipe"
) -> list[Result]:
    """For each peer in ``targets``: ours must be at least that many times as fast, if any."""
    results = []
    for peer, least in targets.items():
        ratio, both = times[peer] / times[ours], {name: times[name] for name in (ours, peer)}
        measured = f"{ratio:.2f}x as fast ({listed(both)})"
        verdict = ("", True) if least is None else (f">= {least:g}x", ratio >= least)
        results.append((f"{what}, against {peer}", measured, *verdict))
    return results


def overhead(what: str, times: Times, base: str, most: float, ours: str = "rbpipe") -> Result:
    """Ours may take at most ``most`` times as long as ``base``."""
    ratio, both = times[ours] / times[base], {name: times[name] for name in (ours, base)}
    measured = f"{ratio:.2f}x as long ({listed(both)})"
    return f"{what}, against {base}", measured, f"<= {most:g}x", ratio <= most


def figure(what: str, measured: str) -> Result:
    """A measurement that has no target."""
    return what, measured, "", True


def table(results: Iterable[Result]) -> str:
    lines = ["| What | Measured | Target | Met |", "|---|---|---|---|"]
    for what, measured, target, met in results:
        verdict = target and ("yes" if met else "**no**")
        lines.append(f"| {what} | {measured} | {target} | {verdict} |")
    return "\n".join(lines)


def machine() -> str:
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpus.read_text()) if cpus.exists() else None
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchrl", "cpprb"))
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} CPUs, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB; "
        f"Python {platform.python_version()}, {libraries}"
    )
