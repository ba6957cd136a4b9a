"""Work and memory grow no faster than the job needs. Counted, never timed."""

import gc
import os
import sys
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch

import rbpipe
from rbpipe import LazyTensorStorage, ReplayBuffer, ReplayLoader
from rbpipe.storage import memory
from tests.support import filled, transitions


def lines_run(call):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace if "rbpipe" in frame.f_globals.get("__name__", "") else None

    gc.collect()  # or the finalizers of earlier garbage would count
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return len(lines)


@pytest.mark.parametrize(
    "sampler", [rbpipe.PrioritizedSliceSampler, rbpipe.SliceSamplerWithoutReplacement]
)
def test_no_call_loops_in_python_over_streams(sampler):
    def use(streams):
        storage = LazyTensorStorage(4 * streams, ndim=2, share_next=True)
        buffer = ReplayBuffer(
            storage=storage, sampler=sampler(slice_len=2, truncated_key=None), batch_size=2
        )
        rows = transitions(11, episode=3).expand(streams, 11)
        rows["episode"] = rows["x"] // 3
        buffer.extend(rows[:, :4])
        buffer.add(rows[:, 4], stream=torch.arange(streams))
        buffer.extend(rows[:, 5:])
        buffer.update_rows(buffer[:], [("next", "done")])
        buffer.sample()
        buffer.load_state_dict(buffer.state_dict())
        buffer.episodes()
        buffer.end_episodes()
        buffer.empty()

    use(2)
    assert lines_run(lambda: use(700)) < lines_run(lambda: use(2)) + 500


def test_planned_batches_do_not_each_save_the_epochs_episodes():
    def size(prefetch):
        sampler = rbpipe.SliceSamplerWithoutReplacement(slice_len=2)
        buffer = filled(
            transitions(20_000, episode=2), sampler=sampler, batch_size=8, prefetch=prefetch
        )
        loader = ReplayLoader(buffer)
        next(iter(loader))
        return sum(len(part["content"]) for part in loader.state_dict()["parts"].values())

    assert size(8) < 1.1 * size(0)


def test_shared_memory_stays_level_under_ever_new_strings():
    buffer, used = ReplayBuffer(storage=LazyTensorStorage(100, shared=True)), []
    for step in range(600):
        buffer.extend({"word": [f"{step} {row}" for row in range(50)]})
        used.append(os.fstat(buffer._store.arena._file.fileno()).st_blocks)
    assert max(used[300:]) <= max(used[:300]) * 1.25


def test_storages_that_will_not_all_fit_once_full_bring_a_warning(monkeypatch):
    # Earlier tests' storages count until they are collected.
    monkeypatch.setattr(memory, "_large_arrays", weakref.WeakSet())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=250 << 20))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0))
    row = {"x": torch.zeros(1, 1 << 20, dtype=torch.uint8)}
    buffers = [filled(row, capacity=100) for _ in range(2)]
    with pytest.warns(UserWarning, match="315 MB.*262 MB.*killed"):
        buffers.append(filled(row, capacity=100))
    assert all(map(len, buffers))


@pytest.mark.parametrize(("fields", "ragged"), [(100, False), (20, True)])
def test_a_checkpoint_takes_work_in_proportion_to_the_fields(fields, ragged):
    def work(count):
        names = [f"f{number}" for number in range(count)]
        storage = LazyTensorStorage(200, ragged=names * ragged)
        buffer = filled({name: torch.zeros(200, 8) for name in names}, storage=storage)
        return lines_run(lambda: buffer.load_state_dict(buffer.state_dict()))

    work(2)
    assert work(10 * fields) < 12 * work(fields)


def holding_itself():
    value = []
    value += [value, value]
    return value


def epochs():
    return filled(transitions(20), sampler=rbpipe.SamplerWithoutReplacement())


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: filled({"x": [1]}).add({"x": holding_itself()}), "over 32 deep"),
        (lambda: filled(transitions(9)).sample(10**10), "at most 268,435,456"),
        (lambda: epochs().sample((1, 10**10)), "at most 268,435,456"),
        (lambda: epochs().sample((1, 10**8)), "at most 4,096 epochs"),
        (lambda: rbpipe.Mixture([epochs()], [1], 10**10), "at most 268,435,456"),
        (lambda: rbpipe.Mixture([epochs()], [1], 10**8).sample(), "at most 4,096 epochs"),
        (lambda: rbpipe.Stage(abs, concurrency=60_000), "at most 1,024"),
        (
            lambda: filled(
                transitions(9),
                views=[rbpipe.FrameStack("x", 4096), rbpipe.Window({"x": range(4096)})],
            ),
            "65,536 rows",
        ),
    ],
)
def test_absurd_input_is_refused_by_a_stated_limit(call, limit):
    with pytest.raises(ValueError, match=limit):
        call()
