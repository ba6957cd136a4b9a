import itertools

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from rbpipe import CheckpointError, LazyMemmapStorage, LazyTensorStorage
from tests.support import epochs_of, filled, flat, numbered, transitions, values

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
    assert sorted(flat(DataLoader(buffer, batch_size=None, num_workers=1))) == list(range(20))
