"""Action chunks against a bare gather, and hindsight goals against their peers."""

from typing import Any

import numpy as np
import torch
import torchrl.data as torchrl
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import in_turns
from benchmarks.results import Result, figure, listed, overhead, speedups
from benchmarks.workloads import BATCH, ROWS, full_rbpipe, transitions

BARE, CHUNK, IMAGE, ANCHORS, DEMONSTRATED = "a bare gather", 100, (480, 640, 3), 8, 400
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
SB3, ENVIRONMENTS = "Stable-Baselines3", 100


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
    return -((achieved - desired).norm(dim=-1) > 0.05).float()


def _ours(size: int, episode: int) -> Any:
    view = rbpipe.Hindsight(_reward, achieved="achieved_goal", desired="desired_goal")
    return full_rbpipe(_reaching(100_000, episode), size, views=view).sample


def _torchrl(size: int) -> Any:
    buffer = torchrl.HERReplayBuffer(
        lambda rows: _reward(rows["achieved_goal"], rows["desired_goal"]),
        storage=torchrl.LazyTensorStorage(size),
        batch_size=BATCH,
    )
    buffer.extend(_reaching(size, 100))
    return buffer.sample


class _Judge:
    """All that ``HerReplayBuffer`` asks of its environments."""

    def env_method(self, name: str, achieved: Any, desired: Any, *_: Any, **__: Any) -> list[Any]:
        return [-(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)]


def _stable_baselines(size: int) -> Any:
    observed = spaces.Dict({name: spaces.Box(-9, 9, (n,)) for name, n in SIZES.items()})
    buffer = HerReplayBuffer(size, observed, spaces.Box(-9, 9, (4,)), _Judge(), "cpu", ENVIRONMENTS)
    rows, infos = _reaching(ENVIRONMENTS, 1), [{}] * ENVIRONMENTS
    before, after = ({name: node[name].numpy() for name in SIZES} for node in (rows, rows["next"]))
    for step in range(1, size // ENVIRONMENTS + 1):
        done = np.full(ENVIRONMENTS, step % 100 == 0)
        buffer.add(before, after, rows["action"].numpy(), np.zeros(ENVIRONMENTS), done, infos)
    return lambda: buffer.sample(BATCH)


def _hindsight() -> list[Result]:
    short, long = "100-step episodes", "10,000-step episodes"
    jobs = {"rbpipe": _ours(ROWS, 100), SB3: _stable_baselines(ROWS), "TorchRL": _torchrl(ROWS)}
    times = in_turns(jobs | {long: _ours(ROWS, 10_000)})
    by_length = {short: times["rbpipe"], long: times[long]}
    few = 100_000
    small = in_turns(
        {"rbpipe": _ours(few, 100), SB3: _stable_baselines(few), "TorchRL": _torchrl(few)}
    )
    return [
        *speedups("Hindsight", times, {SB3: 10, "TorchRL": 10}),
        overhead(f"Hindsight with {long}", by_length, short, 1.5, long),
        figure("Hindsight at 100k rows", listed(small)),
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
