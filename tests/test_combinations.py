"""Every mix of features works, or is refused as docs/combinations.md says."""

import itertools
import uuid
from pathlib import Path

import pytest
import torch

import rbpipe
from rbpipe import FrameStack, LazyMemmapStorage, LazyTensorStorage, ListStorage, NStep
from tests.refusals import REFUSALS
from tests.support import plain, transitions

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
@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.soak)])
def test_each_combination_gives_the_same_batches_or_is_refused(sampler, views, stride, tmp_path):
    """Workers start slowly. At any stride, each storage has them with each sampler and view."""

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
    turn = SAMPLERS.index(sampler) + list(VIEWS.values()).index(views)
    runs = [(storage, prefetch, 0) for storage in STORAGES for prefetch in (0, 2)]
    runs += [
        (storage, 1, 1)
        for n, storage in enumerate(STORAGES)
        if (turn + n) % stride == 0 or storage == "list"
    ]
    for storage, prefetch, workers in runs:
        if storage == "list" and (sliced or views):
            with pytest.raises(ValueError, match="knows no fields"):
                make(storage)
            continue
        saved, loaded = written(make(storage, prefetch)), make(storage, prefetch)
        first = list(take(saved, 1))
        saved.dumps(tmp_path)
        loaded.loads(tmp_path)
        assert first + list(take(loaded, 2, workers)) == expected, (storage, prefetch, workers)


COLUMNS = {
    "ram": lambda **ragged: LazyTensorStorage(32, **ragged),
    "compressed and shared": lambda **ragged: LazyTensorStorage(
        32, shared=True, compress=["observation"], **ragged
    ),
    "compressed on disk": lambda **ragged: LazyMemmapStorage(
        32, compress=["observation"], **ragged
    ),
}
ORDERS = {
    "random": rbpipe.RandomSampler,
    "epochs": rbpipe.SamplerWithoutReplacement,
    "priorities": rbpipe.PrioritizedSampler,
    "slices": lambda: rbpipe.SliceSampler(slice_len=2, cross_episodes=True),
    "queue": rbpipe.QueueSampler,
    "groups": lambda: rbpipe.GroupSampler("prompt", 2),
    "group queue": lambda: rbpipe.GroupSampler("prompt", 2, queue=True),
}
QUEUES, GROUPS = {"queue", "group queue"}, {"groups", "group queue"}
FRAMES = [STACK, rbpipe.Window({"x": [0, 1]}), rbpipe.Timestep(), rbpipe.Goal("x", "goal")]
# Each feature's settings, and the orders that the page rules out for it.
FEATURES = {
    "ragged": (dict, set()),
    "Jagged": (lambda: {"views": rbpipe.Jagged("tokens")}, GROUPS),
    "Select": (lambda: {"views": rbpipe.Select(["tokens", "observation"])}, set()),
    "other rows": (lambda: {"views": FRAMES}, QUEUES | GROUPS),
    "token_budget": (lambda: {"token_budget": 9}, {"slices"}),
    "priority_lag": (lambda: {"priority_lag": 1}, ORDERS.keys() - {"priorities"}),
    "MaxStaleness": (lambda: {"retention": rbpipe.MaxStaleness(1)}, set()),
    "MaxUses": (lambda: {"retention": rbpipe.MaxUses(1)}, {"slices", *QUEUES}),
    "KeepBest": (lambda: {"retention": rbpipe.KeepBest("prompt")}, {"slices", *QUEUES, *GROUPS}),
    "Reservoir": (lambda: {"retention": rbpipe.Reservoir()}, {"slices", *QUEUES, *GROUPS}),
}


def answers(start, count):
    x = torch.arange(start, start + count)
    rows = transitions(count, start).to_dict() | {
        "prompt": x // 2,
        "policy_version": 1 + x // 2 % 4,
    }
    return rows | {"tokens": [torch.arange(n, n + 1 + n % 3) for n in x.tolist()]}


def contents(batch):
    fields = batch.exclude("index", "row_id").items(include_nested=True, leaves_only=True)
    return {key: [row.tolist() for row in value.unbind()] for key, value in fields}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("order", ORDERS)
def test_each_feature_gives_the_same_batches_in_any_storage_and_after_a_resume(
    order, feature, tmp_path
):
    settings, ruled_out = FEATURES[feature]

    def make(storage="ram", prefetch=0):
        keywords = {"sampler": ORDERS[order](), "batch_size": 4, "prefetch": prefetch, "seed": 0}
        return rbpipe.ReplayBuffer(
            storage=COLUMNS[storage](ragged=["tokens"]), **keywords, **settings()
        )

    def written(buffer):
        buffer.extend(answers(0, 32))
        if order not in QUEUES:
            buffer.extend(answers(32, 8))
        buffer.version = 3
        return buffer

    def take(buffer, count):
        return [contents(buffer.sample()) for _ in range(count)]

    if order in ruled_out:
        with pytest.raises(
            ValueError, match=r"out of order|no say|break up|one axis|token_budget|priority_lag"
        ):
            written(make()).sample()
        return
    expected = take(written(make()), 4)
    assert all(batch["tokens"] for batch in expected)
    places = [tmp_path, f"memory://{uuid.uuid4().hex}", f"file://{tmp_path}"]
    for storage, prefetch, place in zip(COLUMNS, (2, 2, 0), places, strict=True):
        with written(make(storage, prefetch)) as saved, make(storage, prefetch) as loaded:
            first = take(saved, 2)
            saving = saved.dumps(place, wait=False)
            assert first + take(saved, 2) == expected, storage
            saving.result()
            loaded.loads(place)
            assert first + take(loaded, 2) == expected, storage


def test_the_page_has_a_row_for_each_refusal_and_no_other():
    page = Path(__file__).parents[1] / "docs" / "combinations.md"
    lines = [line for line in page.read_text().splitlines() if line.startswith("| ")]
    rows = [" | ".join(line[2:].split(" | ")[:2]) for line in lines[1:]]
    assert sorted(rows) == sorted(REFUSALS)
    assert all(REFUSALS.values())


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:data.npz")
@pytest.mark.parametrize(
    ("cause", "combine"),
    [pytest.param(*case, id=row) for row, cases in REFUSALS.items() for case in cases],
)
def test_each_row_of_the_page_is_refused_with_its_cause(cause, combine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError, RuntimeError, rbpipe.CheckpointError), match=cause):
        combine()
