import copy
import itertools

import pytest
import torch

import rbpipe
from rbpipe import CheckpointError, LazyTensorStorage, ReplayBuffer, ReplayLoader, Stage
from tests.support import epochs_of, filled, numbered, plain, transitions, values

SAMPLERS = {
    "uniform": rbpipe.RandomSampler,
    "epochs": rbpipe.SamplerWithoutReplacement,
    "prioritized": rbpipe.PrioritizedSampler,
    "slices": lambda: rbpipe.SliceSampler(slice_len=2),
    "slice epochs": lambda: rbpipe.SliceSamplerWithoutReplacement(slice_len=2),
    "prioritized slices": lambda: rbpipe.PrioritizedSliceSampler(slice_len=2),
    "mixture": rbpipe.PrioritizedSampler,
}
EPOCHS = 3


def jitter(batch, generator):
    batch["observation"].add_(torch.rand((), generator=generator))
    return batch


class Run:
    """A training loop that can be stopped after any batch, saved, and taken up by another."""

    def __init__(self, sampler, prefetch, workers, live, seed=0):
        storage = LazyTensorStorage(20, shared=bool(live and workers))
        shape = {
            "batch_size": 6,
            "prefetch": prefetch,
            "seed": seed,
            "transform": Stage(jitter, rng=True),
        }
        own = {} if sampler == "mixture" else shape
        self.buffer = self.source = filled(
            transitions(20), storage=storage, sampler=SAMPLERS[sampler](), **own
        )
        if sampler == "mixture":
            demonstrations = filled(transitions(7), sampler=rbpipe.SamplerWithoutReplacement())
            self.source = rbpipe.Mixture([demonstrations, self.buffer], [1, 1], **shape)
        length = None if self.source is self.buffer and self.buffer.sampler.exhausts else 4
        self.loader = ReplayLoader(self.source, batches_per_epoch=length, num_workers=workers)
        self.live = live

    def step(self, batch):
        if self.live:
            self.buffer.extend(transitions(3, start=self.buffer.stats()["written"]))
            if isinstance(self.buffer.sampler, rbpipe.PrioritizedSampler):
                self.source.update_priority(batch, batch["x"] % 3 + 1)
        return plain(batch)

    def save(self, folder):
        if self.live:
            self.source.dumps(folder)
        return self.loader.state_dict()

    def load(self, folder, state):
        if self.live:
            self.source.loads(folder)
        self.loader.load_state_dict(state)

    def batches(self):
        while True:
            yield from map(self.step, self.loader)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("prefetch", "workers"), [(0, 0), (3, 0), (1, 2)])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_resumed_run_is_the_unbroken_one(sampler, prefetch, workers, live, tmp_path):
    unbroken, expected, saved = Run(sampler, prefetch, workers, live), [], {}

    def save(cut):
        saved[cut] = len(expected), unbroken.save(tmp_path / cut)

    for epoch in range(EPOCHS):
        length = len(unbroken.loader)
        for number, batch in enumerate(unbroken.loader, 1):
            expected.append(unbroken.step(batch))
            cuts = {(0, 1): "first", (0, 2): "middle", (0, length): "last", (1, 1): "second epoch"}
            if (epoch, number) in cuts:
                save(cuts[epoch, number])
        if epoch == 0:
            save("epoch end")
    assert len(saved) >= 4
    for cut, (done, state) in saved.items():
        # Fixed rows resume under any settings; live ones need the same prefetch depth.
        resumed = Run(
            sampler, prefetch if live else 3 - prefetch, 1 if cut == "middle" else 0, live, seed=9
        )
        resumed.load(tmp_path / cut, state)
        assert list(itertools.islice(resumed.batches(), len(expected) - done)) == expected[done:], (
            cut
        )


def test_a_position_counts_batches_delivered_and_not_those_prefetched(tmp_path):
    def make():
        return epochs_of(20, 2, sampler=rbpipe.SamplerWithoutReplacement(shuffle=False), prefetch=3)

    buffer, restored = make(), make()
    assert values(itertools.islice(buffer, 2)) == [[0, 1], [2, 3]]
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    assert values(restored) == [[x, x + 1] for x in range(4, 20, 2)]
    assert len(values(restored)) == 10


def test_a_state_from_an_epochs_end_gives_the_whole_next_epoch():
    buffer, restored = epochs_of(10, 3, prefetch=2), epochs_of(10, 3, seed=7)
    list(buffer)
    restored.load_state_dict(buffer.state_dict())
    assert values(restored) == values(buffer)


@pytest.mark.parametrize("sampler", list(SAMPLERS)[:-1])
def test_sample_resumes_with_batches_whose_rows_have_since_been_overwritten(sampler):
    def make():
        storage = LazyTensorStorage(10)
        return ReplayBuffer(storage=storage, sampler=SAMPLERS[sampler](), batch_size=4, prefetch=3)

    buffer, restored = make(), make()
    buffer.extend(transitions(10).set("word", list("abcdefghij")))
    buffer.sample()
    buffer.extend(transitions(10, start=10).set("word", list("klmnopqrst")))
    restored.load_state_dict(buffer.state_dict())
    batches = [plain(restored.sample()) for _ in range(6)]
    assert batches == [plain(buffer.sample()) for _ in range(6)]
    assert max(batches[0]["x"]) < 10 <= min(batches[-1]["x"])


def test_a_state_says_when_the_rows_are_not_there():
    loader = ReplayLoader(filled(numbered(9), batch_size=2))
    next(iter(loader))
    with pytest.raises(CheckpointError, match="not those"):
        ReplayLoader(filled(numbered(9)[torch.arange(9).flip(0)], batch_size=2)).load_state_dict(
            loader.state_dict()
        )
    loader.buffer.add({"x": 9})
    with pytest.raises(CheckpointError, match="holds no rows"):
        filled(numbered(9), batch_size=2).as_node().reset(loader.buffer.as_node().state_dict())


def test_a_pass_that_was_running_during_a_load_does_not_go_on():
    buffer = epochs_of(10, 2)
    batches = iter(buffer)
    next(batches)
    buffer.load_state_dict(epochs_of(4, 2, capacity=10).state_dict())
    with pytest.raises(RuntimeError, match="Begin a new one"):
        next(batches)


def test_a_saved_pass_is_forgotten_with_its_rows():
    buffer = epochs_of(10, 2)
    next(iter(buffer))
    buffer.load_state_dict(buffer.state_dict())
    buffer.empty()
    buffer.extend(numbered(10))
    assert len(values(buffer)) == 5


def refill(buffer):
    buffer.empty()
    buffer.extend(numbered(10))


def emptied_pair(sampler, prefetch):
    def make():
        storage = LazyTensorStorage(10)
        return ReplayBuffer(
            storage=storage, sampler=SAMPLERS[sampler](), batch_size=2, prefetch=prefetch, seed=0
        )

    unbroken = make()
    refill(unbroken)
    return unbroken, make()


def ids(batches):
    return [batch["row_id"].tolist() for batch in batches]


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("sampler", ["uniform", "epochs", "prioritized"])
def test_sample_resumes_from_a_save_right_after_empty(sampler, prefetch):
    unbroken, resumed = emptied_pair(sampler, prefetch)
    unbroken.sample()
    refill(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    buffers = unbroken, resumed, copy.deepcopy(unbroken)
    wanted, *others = (ids(buffer.sample() for _ in range(7)) for buffer in buffers)
    assert others == [wanted, wanted]


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("taken", [2, 4], ids=["mid-epoch", "epoch end"])
@pytest.mark.parametrize("saved_first", [False, True])
@pytest.mark.parametrize("sampler", ["uniform", "epochs"])
def test_a_loader_resumes_on_either_side_of_empty(sampler, saved_first, taken, prefetch):
    unbroken, resumed = (
        ReplayLoader(buffer, batches_per_epoch=4) for buffer in emptied_pair(sampler, prefetch)
    )
    batches = iter(unbroken)
    ids(itertools.islice(batches, taken))
    if not saved_first:
        refill(unbroken.buffer)
    resumed.buffer.load_state_dict(unbroken.buffer.state_dict())
    resumed.load_state_dict(unbroken.state_dict())
    if saved_first:
        refill(unbroken.buffer)
        refill(resumed.buffer)
    wanted = ids(batches) + ids(unbroken)
    assert ids(resumed) + ids(resumed) == wanted


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_pass_over_rows_that_were_dropped_before_the_save_is_not_continued(prefetch):
    unbroken, resumed = emptied_pair("epochs", prefetch)
    next(iter(unbroken))
    refill(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    epoch = ids(resumed)
    assert len(epoch) == 5
    assert epoch == ids(unbroken)
