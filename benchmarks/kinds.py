"""What each kind of batch costs, against a plain one."""

from typing import Any

import rbpipe
from benchmarks.measure import in_turns
from benchmarks.results import Result, overhead
from benchmarks.workloads import BATCH, ROWS, full_rbpipe, transitions

PLAIN = "a plain sample"


class Anywhere(rbpipe.Sampler):
    def draw(self, rows: rbpipe.Rows, count: int, rng: Any) -> Any:
        return rows.ids(rng.integers(len(rows), size=count))


def run() -> list[Result]:
    rows = transitions()
    rows["next", "observation"] = rows["observation"].roll(-1, dims=0)
    twins = rbpipe.LazyTensorStorage(ROWS, share_next=True)
    kinds = {
        "Slices of 8": (full_rbpipe(rows, sampler=rbpipe.SliceSampler(slice_len=8)), 1.2),
        "share_next": (full_rbpipe(rows, storage=twins), 1.3),
        "NStep(3)": (full_rbpipe(rows, views=rbpipe.NStep(3, 0.99)), 1.8),
        "FrameStack(4)": (full_rbpipe(rows, views=rbpipe.FrameStack("observation", 4)), 1.8),
        "A mixture of two": (rbpipe.Mixture([full_rbpipe(rows) for _ in "ab"], [1, 1], BATCH), 2.2),
        "A sampler in NumPy": (full_rbpipe(rows, sampler=Anywhere()), 2),
    }
    jobs = {name: source.sample for name, (source, _) in kinds.items()}
    times = in_turns({PLAIN: full_rbpipe(rows).sample, **jobs})
    return [
        overhead(name, {"this": times[name], PLAIN: times[PLAIN]}, PLAIN, most, "this")
        for name, (_, most) in kinds.items()
    ]
