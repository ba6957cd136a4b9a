"""Sampling rows that hold two 4 x 84 x 84 images, and the memory that Atari frames take."""

from functools import partial
from typing import Any

import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import in_turns, resident_growth
from benchmarks.results import Result, overhead, speedups
from benchmarks.workloads import BATCH, PIXEL_ROWS, full_rbpipe, torchrl_layouts, transitions

FRAMES, FRAME_BYTES, ATARI_EPISODE = 100_000, 84 * 84, 1000


def run() -> list[Result]:
    memory = _atari_memory()  # first, while there is no freed memory for it to reuse
    rows = transitions(PIXEL_ROWS, pixels=True)
    return [
        *_sample("in RAM", rows, rbpipe.LazyTensorStorage, torchrl.LazyTensorStorage),
        *_sample("in a warm memmap", rows, rbpipe.LazyMemmapStorage, torchrl.LazyMemmapStorage),
        *_two_threads(rows),
        memory,
    ]


def _sample(where: str, rows: TensorDict, storage: Any, peer_storage: Any) -> list[Result]:
    fields = list(rows.values(include_nested=True, leaves_only=True))
    outputs = [field[:BATCH].clone() for field in fields]  # fresh ones would cost page faults

    def index_select() -> None:
        index = torch.randint(PIXEL_ROWS, (BATCH,))
        for field, output in zip(fields, outputs, strict=True):
            torch.index_select(field, 0, index, out=output)

    contenders = {
        "rbpipe": full_rbpipe(rows, PIXEL_ROWS, storage(PIXEL_ROWS)).sample,
        "TorchRL": [buffer.sample for buffer in torchrl_layouts(rows, PIXEL_ROWS, peer_storage)],
        "a bare index_select": index_select,
    }
    what, times = f"Pixels {where}", in_turns(contenders, rounds=21, turn=0.03)
    return [
        *speedups(what, times, {"TorchRL": 5}),
        overhead(what, times, "a bare index_select", 1.25),
    ]


def _two_threads(rows: TensorDict) -> list[Result]:
    buffer = full_rbpipe(rows, PIXEL_ROWS)

    def sample(threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        buffer.sample()

    times = in_turns({"2 threads": partial(sample, 2), "1 thread": partial(sample, 1)}, turn=0.03)
    torch.set_num_threads(1)
    return speedups("Pixels with 2 threads", times, {"1 thread": 1}, ours="2 threads")


def _atari_memory() -> Result:
    frames = torch.randint(256, (ATARI_EPISODE + 1, 84, 84), dtype=torch.uint8)
    done = (torch.arange(1, ATARI_EPISODE + 1) == ATARI_EPISODE).unsqueeze(1)
    outcome = {"reward": done.float(), "terminated": done, "truncated": done & ~done, "done": done}
    episode = {
        "observation": frames[:-1],
        "action": torch.randint(18, (ATARI_EPISODE,)),
        "next": {"observation": frames[1:], **outcome},
    }

    def fill(size: int) -> rbpipe.ReplayBuffer:
        storage = rbpipe.LazyTensorStorage(size, share_next=True)
        stacks = rbpipe.FrameStack("observation", 4)
        buffer = full_rbpipe(TensorDict(episode, [ATARI_EPISODE]), size, storage, views=stacks)
        buffer.sample(32)
        return buffer

    _kernels_loaded = fill(ATARI_EPISODE)
    _, grown = resident_growth(partial(fill, FRAMES))
    ratio = grown / FRAMES / FRAME_BYTES
    measured = f"{ratio:.3f}x the raw frame ({grown / FRAMES:,.0f} bytes)"
    return "Memory of an Atari step, share_next and FrameStack", measured, "<= 1.1x", ratio <= 1.1
