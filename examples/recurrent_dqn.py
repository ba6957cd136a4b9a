"""A recurrent DQN on slices, for a CartPole whose velocities are hidden.

Each row holds the state that the agent had there, so a slice can start in mid-episode. Those
states go stale as the network learns, and `update_rows` writes fresh ones back.

python examples/recurrent_dqn.py
"""

import argparse
import copy

import gymnasium
import torch
from gymnasium.wrappers import TransformObservation
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, SliceSampler
from rbpipe.gym.evaluation import evaluate
from rbpipe.recipes.networks import MLP

SLICES, SLICE_LENGTH, STATE_SIZE, GAMMA = 32, 8, 64, 0.98


def hide_velocities(env: gymnasium.Env) -> gymnasium.Env:
    space = gymnasium.spaces.Box(-20, 20, shape=(2,))
    return TransformObservation(env, lambda state: state[::2] * (1, 20), space)


class RecurrentQ(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(2, STATE_SIZE, batch_first=True)
        self.head = MLP(STATE_SIZE, 2, hidden=[64])

    def forward(self, observations: Tensor, first_state: Tensor) -> tuple[Tensor, Tensor]:
        """Action values and the state after each step, as [slices, time, ...]."""
        states, _ = self.gru(observations, first_state[None].contiguous())
        return self.head(states), states

    def act(self, observation: Tensor, state: Tensor, epsilon: float = 0) -> tuple[Tensor, Tensor]:
        values, states = self(observation[:, None], state)
        greedy = values[:, 0].argmax(-1)
        explore = torch.rand(greedy.shape) < epsilon
        return torch.where(explore, torch.randint_like(greedy, 2), greedy), states[:, 0]


def unroll(network: RecurrentQ, target: RecurrentQ, batch: TensorDict) -> tuple[Tensor, Tensor]:
    """The loss, and the state before each step as today's network computes it."""
    outcome, first_state = batch["next"], batch["recurrent_state"][:, 0]
    observations = torch.cat([batch["observation"][:, :1], outcome["observation"]], dim=1)
    values, states = network(observations, first_state)
    with torch.no_grad():
        next_values = target(observations, first_state)[0][:, 1:]
        next_value = next_values.gather(-1, values[:, 1:].argmax(-1, keepdim=True))
        targets = outcome["reward"] + GAMMA * ~outcome["terminated"] * next_value
    loss = nn.functional.huber_loss(values[:, :-1].gather(-1, batch["action"][..., None]), targets)
    return loss, torch.cat([first_state[:, None], states[:, :-2].detach()], dim=1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brief", action="store_true", help="only show that it runs")
    batches = 10 if parser.parse_args(argv).brief else 10_000
    torch.manual_seed(0)

    network = RecurrentQ()
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(100_000, ndim=2),
        sampler=SliceSampler(slice_len=SLICE_LENGTH, output_layout="batch_time"),
        batch_size=SLICES * SLICE_LENGTH,
    )
    setting = {"num_envs": 8, "wrappers": [hide_velocities], "state_shape": [STATE_SIZE]}

    with GymCollector("CartPole-v1", warmup_steps=1000, **setting) as collector:
        collector.collect(buffer, 1000)
        for step in range(1, batches + 1):
            collector.collect(buffer, 8, lambda *inputs: network.act(*inputs, epsilon=0.1))
            batch = buffer.sample()
            loss, batch["recurrent_state"] = unroll(network, target, batch)
            buffer.update_rows(batch, ["recurrent_state"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0:
                target.load_state_dict(network.state_dict())
            if step % 1000 == 0:
                print(f"Batch {step}: recent return {collector.stats()['episode_return']:.1f}")

    returns = evaluate(network.act, "CartPole-v1", episodes=48, **setting)
    print(f"Evaluation return: {returns.mean():.1f} over {len(returns)} episodes")


if __name__ == "__main__":
    main()
