"""Scores a policy in its environment, during training and at its end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from rbpipe.arguments import count
from rbpipe.gym.collector import GymCollector
from rbpipe.gym.environments import EnvConfig, Environments, EnvSource, EnvWrapper, StateShape
from rbpipe.gym.evaluation import evaluate, play
from rbpipe.gym.infos import InfoKeys
from rbpipe.gym.upgrade import upgraded
from rbpipe.gym.wrappers import Statistics
from rbpipe.integrations.trainer.random_state import own_random_numbers
from rbpipe.recipes.learning_curve import save_learning_curve, spell_return
from rbpipe.settings import FixedArguments

__all__ = ["Evaluation", "evaluate"]


class Evaluation(FixedArguments, Callback):
    """Scores the LightningModule's `act` method, with the module in eval mode.

    It logs `eval/return` as training goes. When `fit` or `validate` ends, it plays episodes with
    seeds that no earlier evaluation used and prints their mean return, which it keeps as
    `final_return`. After `fit` it also saves `learning_curve.png` in the log folder.

    It leaves the training's random numbers alone. Its normalizing wrappers start from the
    statistics of the collector's.

    Example:
        >>> import lightning
        >>> from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, ReplayDataModule
        >>> from rbpipe.recipes import dqn, evaluation, networks
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32)
        >>> data = ReplayDataModule(buffer, collector=GymCollector("CartPole-v1", warmup_steps=50))
        >>> callback = evaluation.Evaluation("CartPole-v1", final_episodes=3)
        >>> trainer = lightning.Trainer(max_steps=10, devices=1, barebones=True, callbacks=callback)
        >>> trainer.fit(dqn.DQN(networks.MLP(4, 2)), data)
        Learning curve: ...learning_curve.png
        Evaluation return: ... over 3 new episodes)

    Args:
        env: An environment id, an environment, or a function that builds one.
        every_n_batches: Training batches between evaluations.
        episodes: Episodes per evaluation during training.
        final_episodes: Episodes of the final evaluation.
        stop_at_return: Stop training once an evaluation's mean return reaches this.
        seed: Seeds the episodes.
        num_envs: As for `GymCollector`.
        env_kwargs: As for `GymCollector`.
        wrappers: As for `GymCollector`.
        frame_stack: As for `GymCollector`.
        state_shape: As for `GymCollector`.
        info_keys: As for `GymCollector`.
    """

    _fixed_arguments = (
        *("env", "every_n_batches", "episodes", "final_episodes", "stop_at_return", "seed"),
        *("num_envs", "env_kwargs", "wrappers", "frame_stack", "state_shape", "info_keys"),
    )

    def __init__(
        self,
        env: EnvSource,
        *,
        every_n_batches: int = 1000,
        episodes: int = 10,
        final_episodes: int = 100,
        stop_at_return: float | None = None,
        seed: int = 0,
        num_envs: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[EnvWrapper] = (),
        frame_stack: int | None = None,
        state_shape: StateShape | None = None,
        info_keys: InfoKeys = (),
    ) -> None:
        self._config = EnvConfig(
            env, num_envs, env_kwargs, wrappers, frame_stack, state_shape, info_keys
        )
        self._every_n_batches = count("every_n_batches", every_n_batches)
        self._episodes = count("episodes", episodes)
        self._final_episodes = count("final_episodes", final_episodes)
        self._stop_at_return = stop_at_return
        self._seed = count("seed", seed, least=0)
        self._batches = 0
        self._last_counted = -1  # by the trainer's count, since a resume may repeat some batches
        self._reached: float | None = None  # the mean return that stopped this fit
        self._curve: list[tuple[int, list[float]]] = []
        self._loaded_statistics: Statistics = {}
        self._final_returns: np.ndarray | None = None
        self.final_return: float | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Finds a mistake now rather than after hours of training."""
        if not hasattr(pl_module, "act"):
            raise TypeError(
                f"Evaluation needs {type(pl_module).__name__} to have an act(observation) method "
                "that returns a batch of actions."
            )
        self._last_counted, self._reached, self._loaded_statistics = -1, None, {}
        with own_random_numbers(0):
            Environments(self._config).close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning does not save that it was told to stop, so a resumed run is told again."""
        if self._reached is not None:
            self._stop_if_enough(trainer, self._reached)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Evaluates after every `every_n_batches` batches."""
        if trainer.fit_loop.total_batch_idx <= self._last_counted:
            return
        self._last_counted = trainer.fit_loop.total_batch_idx
        self._batches += 1
        if self._batches % self._every_n_batches:
            return
        returns = self._play(trainer, pl_module, self._episodes, series=self._batches)
        self._curve.append((self._batches, returns.tolist()))
        # Ranks must agree on when to stop.
        mean = trainer.strategy.broadcast(float(returns.mean()))
        pl_module.log("eval/return", mean, prog_bar=True, logger=False, batch_size=1)
        for logger in trainer.loggers:
            logger.log_metrics({"eval/return": mean}, step=self._batches - 1)
        self._stop_if_enough(trainer, mean)

    def _stop_if_enough(self, trainer: Trainer, mean: float) -> None:
        if self._stop_at_return is not None and mean >= self._stop_at_return:
            trainer.should_stop, self._reached = True, mean

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Plays the final episodes."""
        self._final_returns = self._play(trainer, pl_module, self._final_episodes, series=0)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Plays the final episodes of `trainer.validate`."""
        if trainer.state.fn == TrainerFn.VALIDATING:
            self.on_train_end(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Keeps and prints the final return, and after `fit` saves the learning curve."""
        returns, self._final_returns = self._final_returns, None
        if returns is None:
            return
        self.final_return = float(returns.mean())
        folder = Path(trainer.log_dir or trainer.default_root_dir)  # Every rank has to ask.
        if not trainer.is_global_zero:
            return
        if trainer.progress_bar_callback is not None:  # It would redraw itself below the report.
            trainer.progress_bar_callback.teardown(trainer, pl_module, stage)
        if stage == TrainerFn.FITTING:
            path = folder / "learning_curve.png"
            save_learning_curve(path, self._curve, (self._batches, returns.tolist()))
            print(f"Learning curve: {path}")
        print(
            f"Evaluation return: {spell_return(returns.mean())} "
            f"(standard deviation {returns.std():.3g} over {len(returns)} new episodes)"
        )

    def state_dict(self) -> dict[str, Any]:
        """The count of batches and the learning curve so far."""
        return {
            "batches": self._batches,
            "last_counted": self._last_counted,
            "curve": list(self._curve),
            "reached": self._reached,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on from what `state_dict` gave."""
        state = upgraded(state_dict)
        self._batches, self._curve = state["batches"], list(state["curve"])
        self._last_counted, self._reached = state["last_counted"], state["reached"]
        self._loaded_statistics = state["statistics"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Adds the statistics of the collector's wrappers, since `validate` loads no collector."""
        checkpoint["callbacks"][self.state_key]["statistics"] = self._statistics(trainer)

    def _statistics(self, trainer: Any) -> Statistics:
        """Of the normalizing wrappers on whose scale the policy has learned."""
        if self._loaded_statistics and trainer.state.fn != TrainerFn.FITTING:
            return self._loaded_statistics
        collector = getattr(trainer.datamodule, "collector", None)
        return collector.state_dict()["statistics"] if isinstance(collector, GymCollector) else {}

    def _play(self, trainer: Trainer, module: Any, episodes: int, series: int) -> np.ndarray:
        seeds = np.random.SeedSequence((self._seed, series))
        with (
            own_random_numbers(int(seeds.generate_state(1)[0])),
            _eval_mode(module),
            trainer.precision_plugin.forward_context(),
        ):
            return play(module.act, self._config, episodes, seeds, self._statistics(trainer))


@contextmanager
def _eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
