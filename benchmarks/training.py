"""The same DQN loop on CartPole, with only the buffer changed."""

import copy
import statistics
from typing import Any

import gymnasium
import numpy as np
import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import seconds
from benchmarks.results import Result, figure, speedups
from benchmarks.workloads import BATCH
from rbpipe.recipes.networks import MLP

STEPS, TURN, WARM_UP, TARGET_UPDATE, GAMMA = 8000, 50, 500, 100, 0.99


def run() -> list[Result]:
    agents = {
        name: _Agent(library.ReplayBuffer(storage=library.LazyTensorStorage(STEPS)), as_row)
        for name, library, as_row in (("rbpipe", rbpipe, dict), ("TorchRL", torchrl, _as_tensors))
    }
    for agent in agents.values():
        seconds(agent.step, WARM_UP + TURN)
    times = dict.fromkeys(agents, 0.0)
    for _ in range((STEPS - WARM_UP) // TURN - 1):
        for name, agent in agents.items():
            times[name] += seconds(agent.step, TURN) * TURN
    returns = (f"{name} {statistics.mean(a.returns[-10:]):.0f}" for name, a in agents.items())
    return [
        *speedups(f"DQN on CartPole, {STEPS:,} steps", times, {"TorchRL": 1}),
        figure("Mean return of its last 10 training episodes", ", ".join(returns)),
    ]


def _as_tensors(row: dict[str, Any]) -> TensorDict:
    return TensorDict(row, [])


class _Agent:
    def __init__(self, buffer: Any, as_row: Any) -> None:
        self.buffer, self.as_row = buffer, as_row
        torch.manual_seed(0)
        self.network = MLP(4, 2, hidden=(64, 64))
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-3, fused=True)
        self.rng, self.environment = np.random.default_rng(0), gymnasium.make("CartPole-v1")
        self.observation, _ = self.environment.reset(seed=0)
        self.steps, self.returns, self.earned = 0, [], 0.0

    def step(self) -> None:
        self._collect()
        self.steps += 1
        if self.steps > WARM_UP:
            self._learn(self.buffer.sample(BATCH))
        if self.steps % TARGET_UPDATE == 0:
            self.target.load_state_dict(self.network.state_dict())

    @torch.no_grad()
    def _collect(self) -> None:
        if self.rng.random() < max(0.05, 1 - 3 * self.steps / STEPS):
            action = int(self.rng.integers(2))
        else:
            action = int(self.network(torch.from_numpy(self.observation)).argmax())
        following, reward, terminated, truncated, _ = self.environment.step(action)
        outcome = {
            "observation": following,
            "reward": np.float32([reward]),
            "terminated": np.array([terminated]),
        }
        row = {"observation": self.observation, "action": np.array([action]), "next": outcome}
        self.buffer.add(self.as_row(row))
        self.observation, self.earned = following, self.earned + reward
        if terminated or truncated:
            self.returns.append(self.earned)
            (self.observation, _), self.earned = self.environment.reset(), 0.0

    def _learn(self, batch: TensorDict) -> None:
        outcome = batch["next"]
        with torch.no_grad():
            best = self.target(outcome["observation"]).amax(-1, keepdim=True)
            targets = outcome["reward"] + GAMMA * ~outcome["terminated"] * best
        values = self.network(batch["observation"]).gather(-1, batch["action"])
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(values, targets).backward()
        self.optimizer.step()
