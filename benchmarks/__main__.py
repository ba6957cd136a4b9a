"""``python -m benchmarks [group ...] [--chart FILE]``"""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks import GROUPS, run_group
from benchmarks.chart import draw
from benchmarks.measure import in_new_process
from benchmarks.results import machine, table


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time rbpipe and peers.")
    parser.add_argument("groups", nargs="*", help=f"all by default: {', '.join(GROUPS)}")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups to this .svg or .png")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.groups) - set(GROUPS)):
        parser.error(f"no group is called {unknown[0]!r}; choose from {', '.join(GROUPS)}")

    os.environ["OMP_NUM_THREADS"] = "1"  # for every process below this one
    results, failed = [], []
    for group in arguments.groups or GROUPS:
        start = time.perf_counter()
        try:
            results += in_new_process(run_group, group)
        except Exception:
            traceback.print_exc()
            failed.append(group)
        print(f"{group}: {time.perf_counter() - start:.0f} s", file=sys.stderr)

    print(machine(), table(results), sep="\n\n")
    if arguments.chart:
        draw(results, arguments.chart)
    if failed:
        print(f"These groups failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
