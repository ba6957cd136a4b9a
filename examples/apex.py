"""Ape-X on CartPole: actor processes fill one buffer while a Lightning learner trains on it.

python examples/apex.py --config examples/apex_shared.yaml
python examples/apex.py --config examples/apex_ray.yaml
"""

import contextlib
import copy
from typing import Any

import torch
from jsonargparse import ArgumentParser
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe import BufferFinished, GymCollector, LazyTensorStorage, ReplayBuffer
from rbpipe.internals import ReplaySource

ENV, GAMMA = "CartPole-v1", 0.99
STEPS_PER_WRITE, BATCHES_PER_BROADCAST = 64, 20


@torch.no_grad()
def td_errors(network: nn.Module, rows: TensorDict) -> Tensor:
    outcome = rows["next"]
    next_value = network(outcome["observation"]).amax(-1, keepdim=True)
    targets = outcome["reward"] + GAMMA * ~outcome["terminated"] * next_value
    return (targets - network(rows["observation"]).gather(-1, rows["action"][:, None])).abs()[:, 0]


def run_actor(buffer: Any, network: nn.Module, stream: int, epsilon: float, seed: int) -> None:
    """Writes to its own stream until the learner calls finish()."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)

    def explore(observation: Tensor) -> Tensor:
        return (
            torch.randint(2, (1,)) if torch.rand(()) < epsilon else network(observation).argmax(-1)
        )

    recent = ReplayBuffer(storage=LazyTensorStorage(STEPS_PER_WRITE))
    collector = GymCollector(ENV, policy=explore, warmup_steps=500, seed=seed)
    with buffer, collector, contextlib.suppress(BufferFinished):
        while True:
            collector.collect(recent, STEPS_PER_WRITE)
            rows = recent[:]
            rows["td_error"] = td_errors(network, rows)  # each row's first priority
            buffer.extend(rows, stream=stream)
            recent.empty()


def learn(buffer: Any, batches: int, seed: int) -> None:
    # Imported here, since each actor process imports this file and has no use for Lightning.
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.loggers import CSVLogger

    from rbpipe import ReplayDataModule
    from rbpipe.recipes.dqn import DQN
    from rbpipe.recipes.evaluation import Evaluation
    from rbpipe.recipes.networks import MLP

    learner = DQN(MLP(4, 2, [128, 128]), target_update_batches=25, beta_batches=batches)
    # The actors' copy. Reading it while it is replaced costs one slightly odd action at most.
    broadcast = copy.deepcopy(learner.network).share_memory()

    def publish(trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % BATCHES_PER_BROADCAST == 0:
            broadcast.load_state_dict(learner.network.state_dict())

    evaluation = Evaluation(ENV, num_envs=20, episodes=20, every_n_batches=500, stop_at_return=490)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=batches,
        logger=CSVLogger("runs", name="apex"),
        enable_checkpointing=False,
        callbacks=[evaluation, LambdaCallback(on_train_batch_end=publish)],
    )
    spawn = torch.multiprocessing.get_context("spawn")
    epsilons = torch.logspace(-0.4, -1.6, buffer.storage.streams).tolist()
    actors = [
        spawn.Process(target=run_actor, args=(buffer, broadcast, stream, epsilon, seed + stream))
        for stream, epsilon in enumerate(epsilons)
    ]
    for actor in actors:
        actor.start()
    try:
        trainer.fit(learner, datamodule=ReplayDataModule(buffer))
    finally:
        buffer.finish()
        for actor in actors:
            actor.join()
    if any(actor.exitcode for actor in actors):
        raise SystemExit("An actor failed; its traceback is above.")
    print(f"Trained on {trainer.global_step} batches, from {buffer.stats()['written']} steps")


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--config", action="config")
    parser.add_subclass_arguments(ReplaySource, "buffer", required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batches", type=int, default=20_000, help="train on at most this many")
    parser.add_argument("--brief", action="store_true", help="only show that it runs")
    config = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(config.seed)
    with parser.instantiate(config).buffer as buffer:
        learn(buffer, 20 if config.brief else config.batches, config.seed)


if __name__ == "__main__":
    main()
