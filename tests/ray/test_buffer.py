"""RayReplayBuffer on one real, local Ray. Shards are slow to start, so tests share buffers."""

import asyncio
import itertools
import multiprocessing
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from lightning.pytorch import LightningModule, Trainer
from scipy.stats import chisquare
from torch.utils.data import DataLoader

import rbpipe
from rbpipe import (
    BufferFinished,
    CheckpointError,
    FrameStack,
    GymCollector,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSample,
    NStep,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RateLimiter,
    RayReplayBuffer,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbpipe.ray.layout import Layout
from rbpipe.ray.runtime import connect
from rbpipe.recipes.dqn import DQN
from rbpipe.recipes.networks import MLP
from tests.ray.nodes import commands_and_addresses
from tests.support import batches_of, flat, plain, transitions, values

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)  # where the example's actors find it
        yield connect("local")
        ray.shutdown()


def prioritized_settings():
    """Streams 0 and 2 share the first shard."""
    return {
        "storage": LazyTensorStorage(300, ndim=2, streams=3),
        "sampler": PrioritizedSampler(alpha=0.7, beta=0.5),
        "views": NStep(3, 0.5),
        "batch_size": 200,
        "seed": 0,
    }


@pytest.fixture(scope="module")
def _prioritized(tmp_path_factory):
    recovery = {"recovery_dir": tmp_path_factory.mktemp("recovery"), "recovery_seconds": 1e6}
    with RayReplayBuffer(2, **prioritized_settings(), **recovery, prefetch=4) as buffer:
        yield buffer


@pytest.fixture
def prioritized(_prioritized):
    _prioritized.empty()
    _prioritized.sampler.alpha, _prioritized.sampler.beta = 0.7, 0.5
    return _prioritized


@pytest.fixture(scope="module")
def _sliced():
    sampler, storage = SliceSampler(num_slices=50), LazyTensorStorage(200)
    with RayReplayBuffer(2, storage=storage, sampler=sampler, batch_size=200, seed=0) as buffer:
        yield buffer


@pytest.fixture
def sliced(_sliced):
    _sliced.empty()
    return _sliced


def epoch_settings():
    storage, sampler = LazyTensorStorage(100), SamplerWithoutReplacement()
    return {"storage": storage, "sampler": sampler, "batch_size": 8, "seed": 0, "name": "epochs"}


def mixed(count, start=0):
    x = torch.arange(start, start + count)
    words = [f"row {number}" for number in x.tolist()]
    blobs = [word.encode() + b"\0" for word in words]
    return {"x": x, "deep": {"half": x.bfloat16()}, "text": words, "blob": blobs}


@pytest.fixture(scope="module")
def _epochs():
    with RayReplayBuffer(2, **epoch_settings(), prefetch=3) as buffer:
        yield buffer


@pytest.fixture
def epochs(_epochs):
    _epochs.empty()
    _epochs.extend(mixed(61))
    return _epochs


def scored(count, start, td_error=1.0):
    return transitions(count, start).set("td_error", torch.ones(count) * td_error)


def fill_unequally(buffer):
    """80 rows of low priority on one shard, and 20 of high priority on the other."""
    buffer.extend(scored(50, 0, torch.linspace(0.2, 1, 50)), stream=0)
    buffer.extend(scored(20, 50, torch.linspace(2, 9, 20)), stream=1)
    buffer.extend(scored(30, 70, 0.5), stream=2)


def draw(buffer, batches):
    return torch.cat([batch for batch, _ in zip(buffer, range(batches), strict=False)])


def assert_distributed(drawn, masses):
    masses = np.asarray(masses, float)
    counts = np.bincount(drawn, minlength=len(masses))
    assert not counts[masses == 0].any()
    assert chisquare(counts[masses > 0], masses[masses > 0] / masses.sum() * len(drawn))[1] > 1e-4


def copy_of(buffer):
    return pickle.loads(pickle.dumps(buffer))


def process_of(buffer, shard):
    actor = buffer._link.actors[shard]
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))


def kill_shard(buffer, shard):
    process_of(buffer, shard).kill()


def test_the_local_ray_listens_on_loopback_and_has_no_api_server():
    commands, addresses = commands_and_addresses()
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    assert addresses
    assert all(address.is_loopback for address in addresses)


def test_a_wrong_schema_fails_even_on_a_shard_that_is_still_empty(prioritized):
    latecomer = copy_of(prioritized)
    prioritized.extend(scored(5, 0), stream=0)
    with pytest.raises(ValueError, match="lacks 'x'"):
        latecomer.extend(scored(5, 0).exclude("x"), stream=1)
    latecomer.extend(scored(5, 5), stream=1)
    assert len(prioritized) == 10


def test_a_bad_write_reaches_no_shard(prioritized):
    rows = torch.stack([scored(4, 0), scored(4, 4), scored(4, 8)])
    with pytest.raises(IndexError, match="no stream 3"):
        prioritized.extend(rows, stream=[0, 1, 3])
    rows["td_error"][1, 2] = torch.nan
    with pytest.raises(ValueError, match="A priority must be"):
        prioritized.extend(rows)
    with pytest.raises(NothingToSample, match="empty"):
        prioritized.sample()


def test_unequal_shards_sample_as_one_prioritized_buffer(prioritized):
    single = ReplayBuffer(**prioritized_settings())
    fill_unequally(single)
    fill_unequally(prioritized)
    assert [prioritized.stats()[f"shard_rows/{shard}"] for shard in (0, 1)] == [80, 20]
    for alpha, beta in ((0.7, 0.5), (0.3, 1.0)):
        for buffer in (single, prioritized):
            buffer.sampler.alpha, buffer.sampler.beta = alpha, beta
        ours, theirs = draw(prioritized, 200), draw(single, 50)
        masses = (single[:]["td_error"] + 1e-8) ** alpha
        assert_distributed(ours["x"], masses)
        # No part of a batch favours a shard.
        assert_distributed(ours["x"][::200] // 50, masses.view(2, 50).sum(1))
        by_row = theirs[np.unique(theirs["x"], return_index=True)[1]][ours["x"]]
        for key in ("index", "priority_weight", "discount", ("next", "reward")):
            torch.testing.assert_close(ours[key], by_row[key])
        assert len(ours["row_id"].unique()) == 100


def test_updates_find_their_rows_and_skip_overwritten_ones(prioritized):
    fill_unequally(prioritized)
    old = draw(prioritized, 20)
    prioritized.extend(scored(100, 100, 1.0), stream=2)
    old["td_error"] = (old["x"] % 2).float() * 3
    prioritized.update_tensordict_priority(old)
    old["observation"] += 0.5
    assert prioritized.update_rows(old, "observation") == 70
    prioritized.update_priority(torch.tensor([0, 100]), 3.0)  # rows 0 and 50
    with pytest.raises(IndexError, match="Slot 199"):
        prioritized.update_priority(torch.tensor([2, 199]), 1e6)
    masses = np.concatenate([np.arange(70) % 2 * 3**0.7, np.zeros(30), np.ones(100)])
    masses[[0, 50]] = 3**0.7
    new = draw(prioritized, 100)
    assert_distributed(new["x"], masses)
    assert torch.equal(new["observation"][:, 0], new["x"] + 0.5 * (new["x"] < 70))


def test_masked_adds_return_the_slots_of_a_single_buffer(prioritized):
    single, mask = ReplayBuffer(**prioritized_settings()), [False, True, True]
    for write in (
        lambda buffer: buffer.add(scored(3, 0), mask=mask).tolist(),
        lambda buffer: buffer.add(scored(1, 0)[0], stream=2),
        lambda buffer: buffer.extend(scored(8, 0).reshape(2, 4), stream=[2, 1]).tolist(),
    ):
        assert write(prioritized) == write(single)


def test_a_planned_batch_shows_the_rows_from_before_the_next_write(prioritized):
    def run():
        prioritized.empty()
        prioritized.internals._next_epoch = 0
        fill_unequally(prioritized)
        seen = []
        for step, batch in zip(range(30), prioritized, strict=False):
            seen.append(batch["x"].tolist())
            assert batch["x"].max() < 100 + 10 * max(step - 4, 0)
            prioritized.extend(scored(10, 100 + 10 * step, 5.0), stream=step % 3)
        return seen

    assert run() == run()


def test_a_write_that_is_sent_again_is_stored_once(prioritized):
    slots = prioritized.extend(scored(7, 0), stream=1)
    prioritized._link.writes -= 1  # the same call as Ray would repeat it
    assert torch.equal(prioritized.extend(scored(7, 0), stream=1), slots)
    assert len(prioritized) == 7


def test_a_ray_task_writes_and_samples_through_its_own_copy(prioritized):
    def visit(buffer, rows):
        buffer.extend(rows, stream=1)
        with buffer:
            return buffer.sample()["x"].tolist()

    assert set(ray.get(ray.remote(visit).remote(prioritized, scored(5, 0)))) == set(range(5))
    assert len(prioritized) == 5


class Learner(LightningModule):
    def __init__(self, on_batch):
        super().__init__()
        self.layer, self.on_batch = torch.nn.Linear(1, 1), on_batch

    def training_step(self, batch):
        self.on_batch(self.global_step, batch)
        return self.layer(batch["observation"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def test_training_goes_on_after_a_shard_is_killed(prioritized, tmp_path):
    fill_unequally(prioritized)
    prioritized.dumps(tmp_path / "saved")
    prioritized.extend(scored(10, 100, 9.0), stream=1)
    before, batches = draw(prioritized, 5), []

    def on_batch(step, batch):
        batches.append(batch)
        if step == 3:
            kill_shard(prioritized, 1)

    trainer = Trainer(max_steps=20, enable_checkpointing=False, accelerator="cpu", **QUIET)
    with pytest.warns(UserWarning, match="Shard 1 died .* last checkpoint. At least 10 rows"):
        trainer.fit(Learner(on_batch), datamodule=ReplayDataModule(prioritized))
    assert [len(batch) for batch in batches] == [200] * 20
    assert set(range(50, 70)) <= set(flat(batches[10:])) <= set(range(100))
    stats = prioritized.stats()
    assert (stats["rows"], stats["restarts"], stats["rows_lost"]) == (100, 1, 10)

    # New rows take the lost ones' places, and must not get their updates.
    prioritized.extend(scored(10, 200, 9.0), stream=1)
    lost = before[before["x"] >= 100]
    assert len(lost)
    prioritized.update_priority(lost, 1e6)
    assert prioritized.update_rows(lost, "x") == 0
    assert prioritized.stats()["priority_max"] == 9


def test_slices_are_uniform_over_the_windows_of_all_shards(sliced):
    # The first shard is full of short episodes; the second has fewer rows and more windows.
    sliced.extend(transitions(100))
    sliced.extend(transitions(60, 100, episode=20))
    x = np.arange(160)
    for length in (4, 2):
        slices = torch.cat([sliced.sample(50 * length) for _ in range(100)])["x"].view(-1, length)
        assert (slices.diff() == 1).all()
        assert_distributed(
            slices[:, 0], np.where(x < 100, x % 5 + length <= 5, x % 20 + length <= 20)
        )


def test_slices_never_join_two_writers_or_two_visits_to_a_shard(sliced):
    other = copy_of(sliced)
    for start in range(0, 150, 10):
        sliced.extend(transitions(10, start, episode=10**6))
        other.extend(transitions(10, 1000 + start, episode=10**6))
    assert (draw(sliced, 40)["x"].view(-1, 4).diff() == 1).all()
    sliced.empty()
    sliced.extend(transitions(250, episode=10**6))
    slices = draw(sliced, 100)["x"].view(-1, 4)
    assert (slices.diff() == 1).all()
    assert set(slices.flatten().tolist()) == set(range(50, 250))


def test_episodes_that_are_too_short_are_explained(sliced):
    for start in range(0, 9, 3):
        sliced.extend(transitions(3, start, episode=10**6))
        sliced.end_episodes()
    with pytest.raises(NothingToSample, match="the longest has 3"):
        sliced.sample()


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("layout", [Layout(1, 1, 5), Layout(3, 3, 77), Layout(2, 2, 5000)])
def test_each_lap_of_a_writer_fills_every_shard_exactly(layout, in_order):
    shards = layout.deal(np.arange(layout.capacity) + 13, in_order)
    assert np.bincount(shards).tolist() == [layout.length] * layout.shards


def test_an_epoch_gives_each_row_once_bit_for_bit(epochs):
    first, second = list(epochs), list(epochs)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(61))
    assert values(first) != values(second)
    assert [len(batch) for batch in first] == [8] * 7 + [5]
    for batch in first:
        assert torch.equal(batch["deep", "half"], batch["x"].bfloat16())
        assert list(batch["text"]) == [f"row {x}" for x in batch["x"].tolist()]
    assert len(set(flat(first, "index"))) == len(set(flat(first, "row_id"))) == 61


def test_an_epoch_skips_rows_that_are_overwritten_meanwhile(epochs):
    batches = iter(epochs)
    seen = next(batches)["x"].tolist()
    epochs.extend(mixed(69, 61))  # replaces rows 0 to 29
    seen += flat(batches)
    assert len(seen) == len(set(seen))
    assert set(range(30, 61)) <= set(seen) < set(range(61))


async def test_async_iteration_and_loader_workers_see_a_whole_epoch(epochs):
    assert sorted(flat([batch async for batch in epochs])) == list(range(61))
    loader = ReplayLoader(epochs, num_workers=2, multiprocessing_context="fork")
    assert len(loader) == 8
    assert sorted(flat(loader)) == list(range(61))


def test_a_forked_process_is_told_to_spawn(epochs):
    loader = DataLoader(epochs, batch_size=None, num_workers=1, multiprocessing_context="fork")
    with (
        batches_of(loader) as batches,
        pytest.raises(RuntimeError, match="does not work in a forked process"),
    ):
        list(batches)


def test_a_checkpoint_restores_rows_and_position(epochs, tmp_path):
    other, batches = copy_of(epochs), iter(epochs)
    next(batches)
    epochs.dumps(tmp_path)
    state, rest = epochs.state_dict(), [plain(batch) for batch in batches]
    for load in (lambda: epochs.loads(tmp_path), lambda: epochs.load_state_dict(state)):
        epochs.extend(mixed(100, 100))
        load()
        assert [plain(batch) for batch in epochs] == rest
        assert len(epochs) == 61
    assert sorted(flat(other)) == list(range(61))


def test_a_checkpoint_at_a_url_restores_rows_and_position(epochs, tmp_path):
    url, batches = f"memory://{tmp_path.name}/saved", iter(epochs)
    next(batches)
    epochs.dumps(url)
    rest = [plain(batch) for batch in batches]
    epochs.extend(mixed(100, 100))
    epochs.loads(url)
    assert [plain(batch) for batch in epochs] == rest
    assert sorted(flat(epochs)) == list(range(61))


def test_a_save_in_the_background_holds_the_rows_of_its_moment(epochs, tmp_path):
    saving = epochs.dumps(tmp_path, wait=False)
    epochs.extend(mixed(100, 100))
    saving.result()
    epochs.loads(tmp_path)
    assert sorted(flat(epochs)) == list(range(61))


def test_rows_are_read_by_slot_and_by_id_as_in_a_single_buffer(prioritized):
    single = ReplayBuffer(**prioritized_settings())
    for buffer in (single, prioritized):
        fill_unequally(buffer)
    grid = torch.tensor([[200, 3], [101, 3]])
    for slots in (slice(None), slice(40, -5, 7), 100, -1, [205, 0, 110], grid):
        ours, theirs = (each[slots].exclude("row_id") for each in (prioritized, single))
        assert plain(ours) == plain(theirs)
    ours, theirs = (each.read(each[grid]["row_id"]) for each in (prioritized, single))
    assert plain(ours.exclude("row_id")) == plain(theirs.exclude("row_id"))
    assert list(map(list, prioritized.episodes())) == list(map(list, single.episodes()))
    with pytest.raises(IndexError, match="slot 199"):
        prioritized[[0, 199]]
    with pytest.raises(ValueError, match="NStep has put other values"):
        prioritized.update_rows(ours, ("next", "reward"))
    assert prioritized.update_rows(prioritized[grid], ("next", "reward")) == 3


def test_shards_take_a_place_in_a_mixture(prioritized):
    fill_unequally(prioritized)
    local = ReplayBuffer(**prioritized_settings())
    local.extend(scored(10, 500), stream=0)
    mixture = rbpipe.Mixture([local, prioritized], [1, 3], 400, prefetch=2, seed=0)
    with mixture:
        batch = mixture.sample()
        assert batch["x"].ge(500).tolist() == [True] * 100 + [False] * 300
        mixture.update_priority(batch, (batch["x"] % 500 == 7) * 1e12 + 0.1)
        state, expected = mixture.state_dict(), values(mixture.sample() for _ in range(4))
        assert set(expected[-1]) <= {7, 507} | set(range(100)) and 507 in expected[-1]
        prioritized.empty()
        mixture.load_state_dict(state)
        assert values(mixture.sample() for _ in range(4)) == expected


def test_an_assigned_setting_reaches_the_shards(epochs):
    epochs.sampler.shuffle = False
    try:
        assert flat(epochs) == flat(epochs) == epochs[:]["x"].tolist()
    finally:
        epochs.sampler.shuffle = True


async def test_coroutines_write_to_the_shards(epochs):
    await asyncio.gather(*(epochs.extend_async(mixed(3, start)) for start in (61, 64)))
    assert sorted(flat(epochs)) == list(range(67))


def test_a_timeout_covers_a_shard_that_does_not_answer(epochs):
    shard = process_of(epochs, 0)
    with copy_of(epochs) as client:
        len(client)
        shard.suspend()
        try:
            with pytest.raises(TimeoutError):
                client.sample(timeout=0.05)
        finally:
            shard.resume()
        assert len(client.sample(timeout=60)) == 8


def test_without_recovery_a_shards_death_is_an_error_until_a_load(epochs):
    state = epochs.state_dict()
    kill_shard(epochs, 1)
    for call in (epochs.sample, epochs.stats, lambda: epochs.extend(mixed(100))):
        with pytest.raises(RuntimeError, match="Shard 1 died, and its rows are lost"):
            call()
    with pytest.warns(UserWarning, match="Shard 1 died"):
        epochs.load_state_dict(state)
    assert sorted(flat(epochs)) == list(range(61))


def test_a_checkpoint_that_one_shard_refuses_changes_none(epochs):
    state = epochs.state_dict()
    del state["parts"][next(name for name in state["parts"] if name.startswith("0/1/rows-"))]
    epochs.extend(mixed(100, 100))
    with pytest.raises(CheckpointError, match="no part"):
        epochs.load_state_dict(state)
    assert sorted(flat(epochs)) == list(range(100, 200))


def test_buffers_of_one_name_share_their_shards(epochs):
    with RayReplayBuffer(2, **epoch_settings()) as twin:
        assert sorted(flat(twin)) == list(range(61))
    with pytest.raises(ValueError, match="already has a buffer named 'epochs'"):
        RayReplayBuffer(2, **epoch_settings() | {"storage": LazyTensorStorage(50)})
    assert len(epochs) == 61


def test_a_later_client_is_refused_arguments_that_only_the_creator_can_set(epochs, tmp_path):
    own = {"dtypes": {"x": torch.int16}, "priority_key": "loss", "recovery_dir": tmp_path}
    for name, value in own.items():
        with pytest.raises(ValueError, match=f"whose {name} is none"):
            RayReplayBuffer(2, **epoch_settings(), **{name: value})
    assert len(epochs) == 61


def test_a_run_with_a_collector_resumes_with_its_rows(tmp_path):
    def fit(steps, **resume):
        collector = GymCollector("CartPole-v1", warmup_steps=40, steps_per_batch=10, seed=0)
        data = ReplayDataModule(buffer, collector=collector, batches_per_epoch=3)
        trainer = Trainer(max_steps=steps, default_root_dir=tmp_path, accelerator="cpu", **QUIET)
        trainer.fit(DQN(MLP(4, 2, [8])), datamodule=data, **resume)
        return trainer.checkpoint_callback.best_model_path

    with RayReplayBuffer(2, storage=LazyTensorStorage(1000), batch_size=500, seed=0) as buffer:
        checkpoint = fit(3)
        buffer.empty()
        fit(12, ckpt_path=checkpoint)
        stats = buffer.stats()
        assert (stats["rows"], stats["shard_rows/0"]) == (160, 98)
        assert_distributed(draw(buffer, 40)["index"].unique(return_inverse=True)[1], np.ones(160))


@pytest.fixture(scope="module")
def _limited():
    limiter = RateLimiter(samples_per_insert=1, min_size=1, tolerance=20)
    settings = {"storage": LazyTensorStorage(100), "text": "ids", "limiter": limiter, "seed": 0}
    with RayReplayBuffer(2, **settings) as buffer:
        yield buffer, buffer.state_dict()


@pytest.fixture
def limited(_limited):
    buffer, unused = _limited
    buffer.load_state_dict(unused)
    return buffer


def test_text_ids_are_those_of_a_single_buffer_and_decode_from_any_shard(limited):
    single = ReplayBuffer(storage=LazyTensorStorage(100), text="ids")
    single.extend(mixed(18))
    limited.extend(mixed(18))
    batch = limited.sample(20)
    assert set((batch["index"] // 50).tolist()) == {0, 1}
    assert torch.equal(batch["text"], single[:]["text"][batch["x"]])
    for ids in (batch["text"].view(4, 5), batch["text"][0], batch["text"][:0]):
        assert limited.decode(ids) == single.decode(ids)
    with pytest.raises(ValueError, match="7 is not the id of a string"):
        limited.decode([int(batch["text"][0]), 7])


def test_a_permit_that_is_sent_again_counts_once(limited, monkeypatch):
    send = limited._link.send

    def send_twice(method, arguments):  # as Ray does when an answer is lost
        if method == "permit":
            send(method, arguments)
        return send(method, arguments)

    monkeypatch.setattr(limited._link, "send", send_twice)
    limited.extend(mixed(5))
    for _ in range((5 - 1 + 20) // 4):
        limited.sample(4, timeout=0)
    with pytest.raises(TimeoutError):
        limited.sample(4, timeout=0)


def test_a_limiter_holds_all_clients_to_one_ratio_until_the_end():
    limiter = RateLimiter(samples_per_insert=2, min_size=10, tolerance=12)
    storage = LazyTensorStorage(16)
    buffer = RayReplayBuffer(2, storage=storage, batch_size=4, limiter=limiter, prefetch=2)
    writer = copy_of(buffer)
    writer.extend(torch.arange(9))
    with pytest.raises(TimeoutError):
        buffer.sample(timeout=0.05)
    writer.add(torch.tensor(9))
    for _ in range(3):
        batch, info = buffer.sample(return_info=True)
        assert batch.shape == info["row_id"].shape == (4,)
    with pytest.raises(TimeoutError):
        buffer.sample(timeout=0.05)

    def write():
        for start in range(10, 110, 5):
            writer.extend(torch.arange(start, start + 5))
        writer.finish()

    thread = threading.Thread(target=write, daemon=True)
    thread.start()
    taken = 12
    for _ in buffer:
        taken += 4
        assert 2 * (buffer.stats()["written"] - 10) - taken <= 12
    thread.join()
    assert taken == 2 * 100 + 12
    with pytest.raises(BufferFinished):
        buffer.add(torch.tensor(0))

    buffer.close()
    with pytest.raises(RuntimeError, match="The buffer is closed"):
        buffer.sample()
    with pytest.raises(RuntimeError, match="shards are gone"):
        len(writer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"storage": LazyTensorStorage(10, shared=True)}, "Leave out shared=True"),
        ({"storage": LazyTensorStorage(10, ndim=2)}, "must say streams="),
        ({"storage": LazyTensorStorage(1)}, "leaves a shard without a row"),
        ({"sampler": rbpipe.QueueSampler()}, "one shard's rows at a time"),
        ({"views": rbpipe.Timestep()}, "only NStep, FrameStack and Window"),
        ({"sampler": rbpipe.SliceSampler(slice_len=2, cross_episodes=True)}, "cannot cross"),
        ({"recovery_seconds": 5}, "needs a recovery_dir"),
        ({"address": "ray://127.0.0.1:1"}, "not the 'host:port'"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RayReplayBuffer(2, **{"storage": LazyTensorStorage(10), **settings})


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("max_concurrency", 2, "one at a time"),
        ("allow_out_of_order_execution", True, "in the order"),
        ("name", "mine", "buffer's name="),
    ],
)
def test_actor_options_that_would_break_a_shard_are_refused(option, value, reason):
    with pytest.raises(ValueError, match=f"{reason}.* Leave {option} out of actor_options"):
        RayReplayBuffer(1, storage=LazyTensorStorage(10), actor_options={option: value})


@pytest.mark.soak
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: SliceSamplerWithoutReplacement(slice_len=4, strict_length=False, overlap=False),
        lambda: SliceSamplerWithoutReplacement(slice_len=4, output_layout="batch_time"),
        lambda: PrioritizedSliceSampler(slice_len=4, strict_length=False),
        lambda: PrioritizedSliceSampler(slice_len=4, output_layout="batch_time"),
        lambda: PrioritizedSliceSampler(slice_len=4, max_fraction=0.9),
        lambda: SliceSampler(slice_len=4, cross_episodes=True),
    ],
)
def test_every_kind_of_slice_is_that_of_a_single_buffer(sampler):
    def slices_of(kind, *shards):
        compress = ["observation"] if shards else []
        storage = LazyMemmapStorage(300, ndim=2, streams=3, share_next=True, compress=compress)
        views = [FrameStack("observation", 2), rbpipe.Select(["x", "observation", "next"])]
        found = {}
        settings = {"storage": storage, "sampler": sampler(), "views": views, "batch_size": 24}
        with kind(*shards, **settings) as buffer:
            fill_unequally(buffer)
            buffer.extend(scored(2, 100), stream=1)
            for batch in itertools.islice(buffer, 1000):
                for one in batch.exclude("row_id").reshape(-1, 4).unbind(0):
                    found.setdefault(int(one["x"][0]), []).append(one)
        return found, buffer.sampler.exhausts

    (ours, exhausts), (theirs, _) = slices_of(RayReplayBuffer, 2), slices_of(ReplayBuffer)
    assert ours.keys() == theirs.keys()
    for first, found in ours.items():
        assert len(found) == 1 or not exhausts
        ours, expected = found[0], theirs[first][0]
        torch.testing.assert_close(
            ours.pop("priority_weight", 1), expected.pop("priority_weight", 1)
        )
        assert plain(ours) == plain(expected)


def test_views_that_read_whole_episodes_work_where_each_stream_has_one_shard():
    def rows_of(kind, *shards):
        views = [rbpipe.Timestep(), rbpipe.ReturnToGo(0.5), rbpipe.Window({"x": [-1, 0, 2]})]
        settings = {"sampler": SamplerWithoutReplacement(), "views": views, "batch_size": 7}
        with kind(*shards, storage=LazyTensorStorage(300, ndim=2, streams=3), **settings) as buffer:
            fill_unequally(buffer)
            rows = torch.cat(list(buffer)).exclude("row_id")
        return plain(rows[rows["index"].argsort()])

    assert rows_of(RayReplayBuffer, 2) == rows_of(ReplayBuffer)


@pytest.mark.soak
def test_ragged_rows_and_objects_come_back_from_the_shards():
    settings = {"sampler": SamplerWithoutReplacement(), "batch_size": 16}
    with RayReplayBuffer(2, storage=LazyTensorStorage(16, ragged=["x"]), **settings) as buffer:
        buffer.extend({"x": [torch.full((n,), n) for n in range(1, 17)]})
        batch = buffer.sample()
        rows = [
            x[~is_pad].tolist() for x, is_pad in zip(batch["x"], batch["x_is_pad"], strict=True)
        ]
        assert sorted(rows) == [[n] * n for n in range(1, 17)]
    with RayReplayBuffer(2, storage=ListStorage(16), **settings) as buffer:
        slots = buffer.extend([("row", n) for n in range(16)])
        batch = buffer.sample()
        assert sorted(batch) == [("row", n) for n in range(16)]
        assert batch["index"].tolist() == [slots[n] for _, n in batch]


@pytest.mark.soak
def test_no_write_is_lost_or_doubled_across_kills_if_each_is_checkpointed(tmp_path):
    storage, sampler = LazyTensorStorage(10_000), SamplerWithoutReplacement()
    recovery = {"recovery_dir": tmp_path, "recovery_seconds": 0}
    with RayReplayBuffer(2, storage=storage, sampler=sampler, batch_size=64, **recovery) as buffer:
        with pytest.warns(UserWarning, match="died"):
            for start in range(0, 3000, 300):
                if start in (600, 1800):
                    kill_shard(buffer, start // 1000)
                buffer.extend(mixed(300, start))
        buffer._link.writes -= 1
        kill_shard(buffer, 0)
        with pytest.warns(UserWarning, match="At least 0 rows"):
            buffer._source.turn -= 300
            buffer.extend(mixed(300, 2700))  # a retry that reaches the shard's next life
        assert sorted(flat(buffer)) == list(range(3000))
    assert not any(tmp_path.iterdir())


def test_a_missing_package_and_an_unreachable_cluster_are_named():
    program = """
import sys, rbpipe
sys.modules["ray"] = None
try:
    rbpipe.RayReplayBuffer
except ImportError as error:
    print(error)
del sys.modules["ray"]
rbpipe.RayReplayBuffer(1, storage=rbpipe.LazyTensorStorage(10), address=sys.argv[1])
"""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        run = subprocess.run(
            [sys.executable, "-c", program, address], capture_output=True, text=True
        )
    assert "pip install 'ray>=" in run.stdout
    assert f"ConnectionError: No Ray cluster answers at {address}" in run.stderr


@pytest.mark.parametrize(
    "config", ["apex_shared", pytest.param("apex_ray", marks=pytest.mark.soak)]
)
def test_the_apex_example_runs_briefly(config, tmp_path, monkeypatch, capsys):
    import apex

    monkeypatch.chdir(tmp_path)
    apex.main(["--config", str(EXAMPLES / f"{config}.yaml"), "--brief"])
    printed = capsys.readouterr().out
    assert 8 <= float(re.search(r"Evaluation return: ([^ ,]+)", printed)[1]) <= 500
    assert int(re.search(r"Trained on 20 batches, from (\d+) steps", printed)[1]) >= 1000
    assert not multiprocessing.active_children()


def test_a_users_own_sampler_is_refused():
    class Newest(PrioritizedSampler):
        def draw(self, rows, count, rng):
            return rows.ids([-1] * count)

    with pytest.raises(TypeError, match="Newest would see one shard's rows"):
        RayReplayBuffer(1, storage=LazyTensorStorage(9), sampler=Newest())
