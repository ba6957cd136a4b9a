import itertools
import tracemalloc

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from rbpipe import (
    CheckpointError,
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
)
from tests.support import epochs_of, filled, first_batch, flat, numbered, plain, transitions, values

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


@pytest.mark.parametrize(
    ("workers", "persistent", "method", "storage"),
    [
        (0, False, None, LazyTensorStorage),
        (2, False, "fork", LazyTensorStorage),
        (2, True, "fork", LazyMemmapStorage),
        (1, False, "spawn", LazyTensorStorage),
        (2, True, "forkserver", LazyMemmapStorage),
        pytest.param(2, True, "spawn", LazyMemmapStorage, marks=pytest.mark.soak),
    ],
)
def test_a_stock_dataloader_gives_each_row_once_in_a_new_order(
    workers, persistent, method, storage
):
    buffer = epochs_of(23, 4, prefetch=2, storage=storage(23))
    assert isinstance(buffer, IterableDataset)
    loader = DataLoader(
        buffer,
        batch_size=None,
        num_workers=workers,
        persistent_workers=persistent,
        multiprocessing_context=method,
    )
    first, second = list(loader), list(loader)
    assert [batch.batch_size for batch in first] == [(4,)] * 5 + [(3,)]
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(23))
    assert flat(first) != flat(second)


def test_a_stock_dataloader_takes_what_stages_make_and_batches_still_iterate_by_row():
    def rebuild(batch):
        return TensorDict({"y": batch["x"], "n": {"z": batch["x"]}}, batch.batch_size), batch[
            "next"
        ]

    buffer = filled(transitions(5), batch_size=3, transform=rebuild)
    built, following = next(iter(DataLoader(buffer, batch_size=None)))
    assert [row["n", "z"] for row in built] == built["y"].tolist()
    assert following.batch_size == (3,)


def test_a_stock_dataloaders_workers_draw_different_batches():
    loader = DataLoader(filled(numbered(999), batch_size=9), batch_size=None, num_workers=2)
    assert len(set(map(tuple, values(itertools.islice(loader, 8))))) == 8


@pytest.mark.parametrize("workers", [0, 2])
def test_the_datapipe_chains_and_is_split_among_workers(workers):
    pipe = epochs_of(10, 3, prefetch=2).as_datapipe()
    assert isinstance(pipe, IterDataPipe)
    loader = DataLoader(pipe.map(torch.clone), batch_size=None, num_workers=workers)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def node_loader(buffer):
    return nodes.Loader(nodes.Prefetcher(buffer.as_node(), 2))


def stateful(workers):
    def make(buffer):
        generator = torch.Generator().manual_seed(0)
        return StatefulDataLoader(
            buffer,
            batch_size=None,
            num_workers=workers,
            persistent_workers=bool(workers),
            generator=generator,
        )

    return make


@pytest.mark.parametrize("cut", [1, 3, 4, 5])
@pytest.mark.parametrize("make", [node_loader, stateful(0), stateful(2)])
def test_torchdata_loaders_resume_exactly(make, cut):
    def stream(loader):
        while True:
            yield from loader

    loader = make(epochs_of(10, 3, prefetch=2))
    batches = stream(loader)
    assert len(list(itertools.islice(batches, cut))) == cut
    state, expected = loader.state_dict(), values(itertools.islice(batches, 12 - cut))
    resumed = make(epochs_of(10, 3, prefetch=1, seed=5))
    resumed.load_state_dict(state)
    assert values(itertools.islice(stream(resumed), 12 - cut)) == expected


@pytest.mark.parametrize("make", [node_loader, stateful(0)])
def test_torchdata_states_hold_no_fixed_rows_but_notice_other_ones(make, tmp_path):
    loader = make(epochs_of(100_000, 3))
    next(iter(loader))
    torch.save(loader.state_dict(), tmp_path / "state")
    assert (tmp_path / "state").stat().st_size < 20_000
    other = make(filled(numbered(100_000, start=1), batch_size=3))
    other.load_state_dict(torch.load(tmp_path / "state", weights_only=False))
    with pytest.raises(CheckpointError, match="not those"):
        next(iter(other))


class Samples(IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        return (self.buffer.sample() for _ in range(2))


def test_sample_differs_between_a_stock_dataloaders_workers_and_epochs():
    buffer = filled(numbered(999), batch_size=9)
    buffer.sample()
    loader = DataLoader(Samples(buffer), batch_size=None, num_workers=2)
    assert len(set(map(tuple, values(loader) + values(loader)))) == 8


def test_a_stock_dataloaders_worker_does_not_replay_a_saved_remainder():
    buffer = epochs_of(20, 4)
    next(iter(buffer))
    buffer.load_state_dict(buffer.state_dict())
    loader = DataLoader(buffer, batch_size=None, num_workers=1)
    with pytest.raises(ValueError, match="cannot continue"):
        first_batch(loader)
    next(iter(buffer))
    assert sorted(flat(loader)) == list(range(20))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_stock_dataloaders_length_counts_batches_and_the_buffers_rows(kind):
    buffer = epochs_of(23, 4)
    assert (len(kind(buffer, batch_size=None)), len(buffer)) == (6, 23)
    with pytest.raises(TypeError, match="never runs out"):
        len(kind(filled(numbered(9), batch_size=2), batch_size=None))


def test_from_a_stock_dataloaders_worker_only_large_tensors_are_shared():
    rows = (
        transitions(4).set("pixels", torch.rand(4, 1 << 16)).set("half", torch.ones(4).bfloat16())
    )
    rows["word"] = NonTensorStack(*"abcd")
    buffer = filled(rows, sampler=SamplerWithoutReplacement(shuffle=False), batch_size=4)
    (batch,) = DataLoader(buffer, batch_size=None, num_workers=1)
    assert [key for key, leaf in batch.items(True, True) if leaf.is_shared()] == ["pixels"]
    assert type(batch) is type(own := next(iter(buffer))) and plain(batch) == plain(own)
    assert list(batch.keys(True)) == list(own.keys(True))


def test_a_sharding_filter_that_would_drop_batches_is_refused():
    pipe = epochs_of(10, 1).as_datapipe().shuffle().sharding_filter()
    assert sorted(flat(DataLoader(pipe, batch_size=None, num_workers=1))) == list(range(10))
    with pytest.raises(RuntimeError, match="takes no sharding_filter"):
        first_batch(DataLoader(pipe, batch_size=None, num_workers=2))


def test_a_nodes_state_after_a_break_is_of_its_new_epoch():
    def make():
        return nodes.Loader(nodes.Prefetcher(epochs_of(20, 2).as_node(), 2, snapshot_frequency=5))

    loader, resumed = make(), make()
    next(iter(loader))
    first = flat(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(first + flat(resumed)) == list(range(20))


@pytest.mark.parametrize("taken", range(1, 10))
def test_a_node_that_has_ended_resumes_as_ended_beside_one_that_has_not(taken):
    def make():
        sources = {"few": epochs_of(4, 2).as_node(), "many": epochs_of(16, 2).as_node()}
        weights, stop = dict.fromkeys(sources, 0.5), "ALL_DATASETS_EXHAUSTED"
        return nodes.Loader(nodes.MultiNodeWeightedSampler(sources, weights, stop))

    loader, resumed = make(), make()
    assert len(list(itertools.islice(loader, taken))) == taken
    resumed.load_state_dict(loader.state_dict())
    assert taken + len(list(resumed)) == 10


def test_a_nodes_state_reads_the_priorities_only_when_it_is_saved(tmp_path):
    def make():
        return filled(numbered(100_000), sampler=PrioritizedSampler(), batch_size=4)

    node = (buffer := make()).as_node()
    buffer.update_priority(next(node), 5.0)
    tracemalloc.start()
    state, (_, most) = node.state_dict(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    expected = values([next(node), next(node)])
    buffer.close()
    torch.save(state, tmp_path / "state")
    resumed = (other := make()).as_node()
    resumed.reset(torch.load(tmp_path / "state", weights_only=True))
    assert most < 20_000 and other.stats()["priority_max"] == 5
    assert values([next(resumed), next(resumed)]) == expected
