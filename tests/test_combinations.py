"""Every mix of storage, sampler, view, prefetch, workers and checkpoint works or is refused."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import rbpipe
from rbpipe import FrameStack, LazyMemmapStorage, LazyTensorStorage, ListStorage, NStep
from tests.support import filled, numbered, plain, transitions

STORAGES = {
    "ram": lambda: LazyTensorStorage(16),
    "twins": lambda: LazyTensorStorage(16, share_next=True),
    "shared": lambda: LazyTensorStorage(16, shared=True),
    "disk": lambda: LazyMemmapStorage(16),
    "shared twins on disk": lambda: LazyMemmapStorage(16, shared=True, share_next=True),
    "compressed twins": lambda: LazyTensorStorage(16, share_next=True, compress=["observation"]),
    "list": lambda: ListStorage(16),
}
SAMPLERS = [
    rbpipe.RandomSampler,
    rbpipe.SamplerWithoutReplacement,
    rbpipe.PrioritizedSampler,
    lambda: rbpipe.SliceSampler(slice_len=2),
    lambda: rbpipe.SliceSamplerWithoutReplacement(slice_len=2),
    lambda: rbpipe.PrioritizedSliceSampler(slice_len=2),
]
STACK, NSTEP = FrameStack("observation", 2), NStep(2, 0.5)
OVER_TIME = [
    rbpipe.Window({"timestep": [-1, 1], "return_to_go": [0, 1]}),
    *(rbpipe.Timestep(), rbpipe.ReturnToGo(0.5), rbpipe.Select(["x", "next"])),
]
GOALS = [
    rbpipe.Hindsight(torch.sub, achieved="observation", desired="observation"),
    rbpipe.Goal("x", "goal", future=0.5, random=0.5),
]
VIEWS = {"none": [], "stack": [STACK], "sum": [NSTEP], "both": [STACK, NSTEP]}
VIEWS |= {"time": OVER_TIME, "goals": GOALS}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_combination_gives_the_same_batches_or_is_refused(sampler, views, tmp_path):
    def make(storage, prefetch=0):
        settings = {"sampler": sampler(), "views": views, "batch_size": 4, "prefetch": prefetch}
        return rbpipe.ReplayBuffer(storage=STORAGES[storage](), seed=0, **settings)

    def written(buffer):
        for rows in transitions(23).split(5):
            buffer.extend(rows)
        return buffer

    def take(buffer, count, workers=0):
        for batch in itertools.islice(rbpipe.ReplayLoader(buffer, num_workers=workers), count):
            yield [plain(row.exclude("index", "row_id", "priority_weight")) for row in batch]

    sliced = "Slice" in type(sampler()).__name__
    if sliced and NSTEP in views:
        with pytest.raises(ValueError, match="counted twice"):
            make("ram")
        return
    expected = list(take(written(make("ram")), 3))
    for storage, (prefetch, workers) in itertools.product(STORAGES, [(0, 0), (2, 0), (1, 1)]):
        if storage == "list" and (sliced or views):
            with pytest.raises(ValueError, match="knows no fields"):
                make(storage)
            continue
        saved, loaded = written(make(storage, prefetch)), make(storage, prefetch)
        first = list(take(saved, 1))
        saved.dumps(tmp_path)
        loaded.loads(tmp_path)
        assert first + list(take(loaded, 2, workers)) == expected, (storage, prefetch, workers)


async def awaited(batch):
    return batch


def listed():
    return filled([{"x": 1}], storage=ListStorage(1))


def in_a_worker(buffer):
    return next(iter(DataLoader(buffer, batch_size=None, num_workers=1)))


@pytest.mark.parametrize(
    ("combine", "reason"),
    [
        (lambda: listed().update_rows(listed()[:], "x"), "knows no fields"),
        (lambda: filled([1], storage=ListStorage(1), text="ids"), "has none"),
        (lambda: rbpipe.Mixture([listed()], [1], 1), "tensor or memmap"),
        (
            lambda: rbpipe.Mixture([filled(numbered(1), transform=awaited)], [1], 1),
            "to the Mixture",
        ),
        (lambda: filled(transitions(1).set("w", ["w"]), views=FrameStack("w", 2)), "cannot stack"),
        (lambda: LazyTensorStorage(1, device="meta", shared=True), "rows in RAM"),
        (lambda: LazyTensorStorage(1, device="meta", compress=["x"]), "rows in RAM"),
        (lambda: in_a_worker(filled(numbered(1), batch_size=1, device="meta")), "ReplayLoader"),
    ],
)
def test_the_other_refusals_give_their_reason(combine, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        combine()
