"""Action chunks against a bare gather, and hindsight goals against their peers."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import torchrl.data as torchrl
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import Job, in_turns
from benchmarks.results import Result, figure, listed, overhead, speedups
from benchmarks.workloads import BATCH, ROWS, full_rbpipe, transitions

BARE, CHUNK, IMAGE, ANCHORS, DEMONSTRATED = "a bare gather", 100, (480, 640, 3), 8, 400
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
SB3 = "Stable-Baselines3"


def _chunks() -> Result:
    """As ACT trains: one image and 100 actions a row. The rows also hold a second camera."""
    images = torch.randint(256, (DEMONSTRATED, *IMAGE), dtype=torch.uint8)
    actions, done = torch.randn(DEMONSTRATED, 14), torch.zeros(DEMONSTRATED, dtype=torch.bool)
    views = [rbpipe.Select(["top", "action"]), rbpipe.Window({"action": range(CHUNK)})]
    storage = rbpipe.LazyTensorStorage(DEMONSTRATED)
    buffer = rbpipe.ReplayBuffer(storage=storage, views=views, batch_size=ANCHORS)
    buffer.extend({"top": images, "wrist": images, "action": actions, "next": {"done": done}})
    image_out, action_out = images[:ANCHORS].clone(), torch.empty(ANCHORS * CHUNK, 14)

    def bare() -> None:
        rows = torch.randint(DEMONSTRATED - CHUNK, (ANCHORS,))
        torch.index_select(images, 0, rows, out=image_out)
        torch.index_select(
            actions, 0, (rows[:, None] + torch.arange(CHUNK)).view(-1), out=action_out
        )

    times = in_turns({"rbpipe": buffer.sample, BARE: bare})
    return overhead("One image and 100 actions", times, BARE, 1.3)


def _reaching(count: int, episode: int) -> TensorDict:
    def observations() -> dict[str, torch.Tensor]:
        return {name: torch.randn(count, size) for name, size in SIZES.items()}

    done = (torch.arange(1, count + 1) % episode == 0).unsqueeze(1)
    outcome = {"reward": torch.zeros(count, 1), "done": done, "terminated": torch.zeros_like(done)}
    rows = {**observations(), "action": torch.randn(count, 4), "next": observations() | outcome}
    return TensorDict(rows, [count])


def _reward(achieved: torch.Tensor, desired: torch.Tensor) -> torch.Tensor:
    return -(torch.linalg.vector_norm(achieved - desired, dim=-1, keepdim=True) > 0.05).float()


class _Jobs(NamedTuple):
    sample: Job
    add: Job


def _ours(episode: int) -> _Jobs:
    view = rbpipe.Hindsight(_reward, achieved="achieved_goal", desired="desired_goal")
    buffer = full_rbpipe(_reaching(100_000, episode), views=view)
    rows = itertools.cycle(_reaching(100, 100).unbind(0))
    return _Jobs(buffer.sample, lambda: buffer.add(next(rows)))


def _torchrl() -> _Jobs:
    buffer = torchrl.HERReplayBuffer(
        lambda rows: _reward(rows["achieved_goal"], rows["desired_goal"]),
        storage=torchrl.LazyTensorStorage(ROWS),
        batch_size=BATCH,
    )
    buffer.extend(_reaching(ROWS, 100))
    rows = itertools.cycle(_reaching(100, 100).unbind(0))
    buffer.add(next(rows))  # if it first samples after an extend, it fails after the next add
    return _Jobs(buffer.sample, lambda: buffer.add(next(rows)))


class _Judge:
    """All that ``HerReplayBuffer`` asks of its environments."""

    def env_method(self, name: str, achieved: Any, desired: Any, *_: Any, **__: Any) -> list[Any]:
        return [-(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)]


def _stable_baselines() -> _Jobs:
    observed = spaces.Dict({name: spaces.Box(-9, 9, (n,)) for name, n in SIZES.items()})
    buffer = HerReplayBuffer(ROWS, observed, spaces.Box(-9, 9, (4,)), _Judge(), "cpu")
    row, steps = _reaching(1, 1), itertools.count(1)
    before, after = ({name: node[name].numpy() for name in SIZES} for node in (row, row["next"]))
    action, reward = row["action"].numpy(), np.zeros(1)

    def add() -> None:
        buffer.add(before, after, action, reward, np.array([next(steps) % 100 == 0]), [{}])

    for _ in range(ROWS):
        add()
    return _Jobs(lambda: buffer.sample(BATCH), add)


def _hindsight() -> list[Result]:
    short, long = "100-step episodes", "10,000-step episodes"
    each = {"rbpipe": _ours(100), SB3: _stable_baselines(), "TorchRL": _torchrl()}
    times = in_turns({name: job.sample for name, job in (each | {long: _ours(10_000)}).items()})
    online = in_turns(
        {name: lambda job=job: (job.add(), job.sample()) for name, job in each.items()}
    )
    targets, by_length = {SB3: 10, "TorchRL": 10}, {short: times["rbpipe"], long: times[long]}
    return [
        *speedups("Add plus a Hindsight batch", online, targets),
        *speedups("A Hindsight batch from fixed rows", times, targets),
        overhead(f"Hindsight with {long}", by_length, short, 1.5, long),
    ]


def _others() -> Result:
    context = dict.fromkeys(["observation", "action", "return_to_go", "timestep"], range(20))
    kinds = {
        "a plain sample": [],
        "Goal": [rbpipe.Goal("observation", "goal", discount=0.99)],
        "ReturnToGo": [rbpipe.ReturnToGo()],
        "20 steps for a Decision Transformer": [
            *(rbpipe.ReturnToGo(), rbpipe.Timestep()),
            *(rbpipe.Window(context), rbpipe.Select(["action"])),
        ],
    }
    rows = transitions()
    buffers = {name: full_rbpipe(rows, views=views) for name, views in kinds.items()}
    for buffer in buffers.values():
        buffer.read(torch.arange(0, ROWS, 100))  # each episode's returns are computed once
    return figure("Other views", listed(in_turns({n: b.sample for n, b in buffers.items()})))


def run() -> list[Result]:
    return [_chunks(), *_hindsight(), _others()]
