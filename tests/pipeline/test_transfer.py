import itertools

import pytest
import torch

from rbpipe import (
    FrameStack,
    LazyTensorStorage,
    ListStorage,
    NStep,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayLoader,
    SliceSampler,
)
from tests.support import filled, numbered, plain, transitions

gpu = pytest.mark.gpu


def with_text(count):
    return transitions(count).set("text", [f"t{i}" for i in range(count)])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_tensor_goes_to_the_device_and_the_rest_is_kept(prefetch):
    sampler = SliceSampler(slice_len=2, output_layout="batch_time")
    batch = filled(
        with_text(9), sampler=sampler, batch_size=6, prefetch=prefetch, device="meta"
    ).sample()
    assert batch["next", "reward"].is_meta
    assert batch["row_id"].is_meta
    assert (batch.batch_size, batch.names) == ((3, 2), [None, "time"])
    assert batch["text"][0][0].startswith("t")
    rows = filled([(torch.zeros(2), "a")], storage=ListStorage(1), device="meta").sample(1)
    assert (rows[0][0].is_meta, rows[0][1], rows["index"].is_meta) == (True, "a", True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_device_that_is_not_there_is_refused_at_once():
    with pytest.raises(ValueError, match="not available"):
        LazyTensorStorage(9, device="cuda")
    with pytest.raises(ValueError, match="not available"):
        ReplayLoader(filled(numbered(1), batch_size=1), device="cuda")


@gpu
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("transform", [None, torch.clone])
def test_pinned_batches_keep_their_values_and_text(transform, workers):
    buffer = filled(with_text(9), batch_size=4, pin_memory=True, transform=transform)
    batch = next(iter(ReplayLoader(buffer, num_workers=workers)))
    assert all(batch[key].is_pinned() for key in ("x", "index", ("next", "reward")))
    assert batch["text"] == [f"t{i}" for i in batch["x"].tolist()]


def pixels(count):
    frames = torch.arange(count, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 4, 84, 84)
    return numbered(count).set("pixels", frames)


@gpu
@pytest.mark.parametrize("own_copy", [False, True])
def test_values_are_right_while_the_gpu_lags_far_behind(own_copy):
    place = {"pin_memory": True} if own_copy else {"device": "cuda"}
    buffer = filled(pixels(250), batch_size=128, prefetch=4, **place)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for batch in itertools.islice(buffer, 300):
        torch.cuda._sleep(5_000_000)
        frames, x = (batch[key].to("cuda", non_blocking=True) for key in ("pixels", "x"))
        wrong += (frames.flatten(1) != x[:, None]).sum()
    assert wrong.item() == 0


@gpu
@pytest.mark.parametrize("place", ["batches", "storage"])
def test_the_uniform_path_never_makes_the_host_wait(place):
    storage = LazyTensorStorage(99, device="cuda" if place == "storage" else "cpu")
    rows = transitions(20).to("cuda" if place == "storage" else "cpu")
    device = "cuda" if place == "batches" else None
    buffer = filled(rows, storage=storage, batch_size=8, prefetch=2, device=device)
    buffer.sample()
    torch.cuda.set_sync_debug_mode("error")
    try:
        buffer.extend(rows)
        batches = [buffer.sample() for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(batch["x"].is_cuda and batch["x"].equal(batch["row_id"] % 20) for batch in batches)


@gpu
def test_a_storage_on_the_gpu_gives_the_batches_of_one_in_ram(tmp_path):
    def make(device):
        views = [NStep(2, 0.5), FrameStack("observation", 3)]
        storage = LazyTensorStorage(9, device=device)
        return ReplayBuffer(storage=storage, sampler=PrioritizedSampler(), views=views, seed=0)

    def run(buffer):
        for start in (0, 7):
            buffer.extend(transitions(7, start).set("text", list("abcdefg")))
            batch = buffer.sample(8)
            buffer.update_priority(batch, batch["x"].float())
        return buffer

    run(make("cuda")).dumps(tmp_path)
    loaded = make("cuda")
    loaded.loads(tmp_path)
    assert plain(loaded.sample(50)) == plain(run(make("cpu")).sample(50))
