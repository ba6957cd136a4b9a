"""Clones a CartPole expert from an .npz file with `obs` and `actions`, in a plain PyTorch loop.

python examples/clone_expert.py expert.npz
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from rbpipe import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from rbpipe.gym.evaluation import evaluate
from rbpipe.recipes.networks import MLP


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the .npz file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--brief", action="store_true", help="only show that it runs")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    with np.load(args.path.expanduser()) as expert:
        rows = {"observation": expert["obs"], "action": expert["actions"].reshape(-1)}
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(len(rows["action"])),
        sampler=SamplerWithoutReplacement(),
        batch_size=256,
    )
    buffer.extend(rows)

    network = MLP(inputs=4, outputs=2, hidden=[64, 64])
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for epoch in range(2 if args.brief else 10):
        total_loss = 0.0
        for batch in buffer:  # Every row once, in a new order each time.
            logits = network(batch["observation"])
            loss = torch.nn.functional.cross_entropy(logits, batch["action"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.item() * len(batch)
        print(f"Epoch {epoch}: loss {total_loss / len(buffer):.4f}")

    returns = evaluate(
        lambda observation: network(observation).argmax(-1),
        "CartPole-v1",
        episodes=100,
        num_envs=100,
    )
    print(f"Evaluation return: {returns.mean():.1f} over {len(returns)} episodes")


if __name__ == "__main__":
    main()
