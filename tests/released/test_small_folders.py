"""Folders of each format that are small enough for their contents to be spelled out here."""

from pathlib import Path

import pytest
import torch

from rbpipe import (
    FrameStack,
    GroupSampler,
    LazyTensorStorage,
    MaxStaleness,
    PrioritizedSliceSampler,
    ReplayBuffer,
)
from tests.support import filled, plain, transitions, values

FIXTURES = Path(__file__).with_name("fixtures")


def fixture_buffer():
    return ReplayBuffer(
        storage=LazyTensorStorage(16, ndim=2, streams=2, share_next=True),
        sampler=PrioritizedSliceSampler(alpha=1, beta=1, eps=0, slice_len=2),
        views=FrameStack("observation", 2),
        batch_size=4,
        prefetch=2,
        seed=0,
    )


def fixture_rows(count, start):
    return transitions(count, start).set("word", [f"é{start + i}" for i in range(count)])


def write_fixture(folder):
    """How the fixture of each format version is made. A released one is never made again."""
    buffer = fixture_buffer()
    buffer.extend(fixture_rows(8, 0), stream=0)
    buffer.extend(fixture_rows(3, 100), stream=1)
    buffer.update_priority(buffer[:], buffer[:]["x"] % 2 + 1)
    buffer.sample()
    buffer.extend(fixture_rows(4, 8), stream=0)
    buffer.dumps(folder)
    return buffer


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_format_version_opens_whole(version):
    buffer = fixture_buffer()
    buffer.loads(FIXTURES / version / "two-streams")
    rows = buffer[:]
    steps = [8, 9, 10, 11, 4, 5, 6, 7, 100, 101, 102]
    assert plain(rows.exclude("index", "row_id")) == plain(fixture_rows(103, 0)[steps])
    assert rows["row_id"].tolist() == [16, 18, 20, 22, 8, 10, 12, 14, 1, 3, 5]
    assert [len(run) for run in buffer.episodes()] == [1, 5, 2, 3]
    many = buffer.sample(2000)[::2]
    weights = dict(zip(many["x"].tolist(), many["priority_weight"].tolist(), strict=True))
    assert weights == {5: 0.5, 6: 1, 7: 0.5, 8: 0.5, 10: 0.5, 100: 1, 101: 0.5}


def compressed_fixture_rows():
    frames = (torch.arange(41)[:, None] // 20 * 7 + torch.arange(300) ** 2 % 251).to(torch.uint8)
    frames[torch.arange(41), torch.arange(41)] = 0
    rows = transitions(40, episode=100).set("blob", [b"\0" * step for step in range(40)])
    return rows.set("observation", frames[:-1]).set(("next", "observation"), frames[1:])


def write_compressed_fixture(folder):
    storage = LazyTensorStorage(32, share_next=True, compress=["observation"])
    filled(compressed_fixture_rows(), storage=storage).dumps(folder)


@pytest.mark.parametrize("compress", [[], ["observation"]])
def test_compressed_values_and_bytes_of_format_2_open_whole(compress):
    buffer = ReplayBuffer(storage=LazyTensorStorage(32, compress=compress))
    buffer.loads(FIXTURES / "v2" / "frames-and-bytes")
    assert plain(buffer[:].exclude("index", "row_id")) == plain(compressed_fixture_rows()[8:])


def queue_fixture_buffer():
    return ReplayBuffer(
        storage=LazyTensorStorage(8, ragged=["tokens"]),
        sampler=GroupSampler("prompt", 2, queue=True),
        retention=MaxStaleness(1),
        batch_size=2,
        prefetch=1,
    )


def write_queue_fixture(folder):
    buffer, prompts = queue_fixture_buffer(), [9, 0, 0, 1, 2, 2, 1, 3]
    tokens = [[prompt] * row for row, prompt in enumerate(prompts)]
    buffer.extend({"tokens": tokens, "prompt": prompts, "policy_version": [0] + [2] * 7})
    buffer.version = 2
    buffer.sample()
    buffer.dumps(folder)


def test_a_queue_of_ragged_groups_in_format_2_opens_whole():
    buffer = queue_fixture_buffer()
    buffer.loads(FIXTURES / "v2" / "ragged-groups")
    assert (buffer.version, buffer.stats()["dropped/MaxStaleness"]) == (2, 1)
    buffer.add({"tokens": [3], "prompt": 3, "policy_version": 2})
    buffer.finish()
    batches = list(buffer)
    assert values(batches, "row_id") == [[[4, 5]], [[3, 6]], [[7, 8]]]
    assert [batch["tokens"].sum(-1).tolist() for batch in batches] == [
        [[8, 10]],
        [[3, 6]],
        [[21, 3]],
    ]
