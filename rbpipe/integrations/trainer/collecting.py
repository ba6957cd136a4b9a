"""When a collector runs during a fit: a few steps for each batch, or a rollout for each epoch."""

from typing import Any, NamedTuple, Protocol

import torch
from lightning.pytorch import Trainer
from tensordict import TensorDictBase

from rbpipe import (
    FrameStack,
    Mixture,
    ReplayBuffer,
    ReplayLoader,
    SliceSamplerWithoutReplacement,
    Timestep,
)
from rbpipe.gym.collector import GymCollector
from rbpipe.internals import Epochs

Options = dict[str, Any]  # the keywords for the loader that the DataModule was given

_EACH_STEP_ONCE = (
    "Use a sampler that gives each step once: SamplerWithoutReplacement, or "
    "SliceSamplerWithoutReplacement with overlap=False, cross_episodes=True and a slice_len that "
    "divides rollout_steps."
)


class Pace(Protocol):
    """A DataModule's way to collect. It keeps no state, so a checkpoint needs none of it."""

    def check(self, epochs: Epochs, collector: GymCollector | None, options: Options) -> None:
        """Raise if the buffer, the collector and the loader's options do not suit it."""

    def check_own_loader(self) -> None:
        """For a subclass whose ``train_dataloader`` makes a loader of its own."""

    def check_first_rows(self, buffer: Any) -> None:
        """For a buffer that neither an earlier fit nor a checkpoint has filled."""

    def epoch_length(self, buffer: Any, collector: GymCollector | None) -> int | None:
        """In batches, unless that is left to the loader."""

    def start(self, collector: GymCollector, loader: ReplayLoader, trainer: Trainer | None) -> None:
        """Training begins or is resumed."""

    def before_epoch(self, collector: GymCollector, loader: ReplayLoader, trainer: Any) -> None:
        """Not called for an epoch that a checkpoint continues."""

    def before_batch(self, collector: GymCollector) -> None: ...


class StepsPerBatch:
    """The buffer keeps its rows, and the collector adds some before each batch."""

    def check(self, epochs: Epochs, collector: GymCollector | None, options: Options) -> None:
        if collector is not None and options.get("num_workers") and not epochs.shared_with_workers:
            raise ValueError(
                "Workers would see only a stale copy of the buffer that the collector writes. "
                "Create the storage with shared=True, or use num_workers=0 with prefetch."
            )

    def check_own_loader(self) -> None:
        pass

    def check_first_rows(self, buffer: Any) -> None:
        pass

    def epoch_length(self, buffer: Any, collector: GymCollector | None) -> None:
        return None

    def start(self, collector: GymCollector, loader: ReplayLoader, trainer: Trainer | None) -> None:
        buffer = loader.buffer
        target = buffer.buffers[-1] if isinstance(buffer, Mixture) else buffer
        collector.start(target, _module_method(trainer, "act"), rank=_rank(loader, trainer))

    def before_epoch(self, collector: GymCollector, loader: ReplayLoader, trainer: Any) -> None:
        pass

    def before_batch(self, collector: GymCollector) -> None:
        collector.before_batch()


class RolloutPerEpoch(NamedTuple):
    """Each epoch replaces the buffer's rows by a new rollout, and goes over it ``passes`` times.

    The rows change only between the loader's epochs. A loader plans no batch beyond its epoch, so
    nothing that was prepared ahead outlives a rollout.
    """

    steps: int
    passes: int

    def check(self, epochs: Epochs, collector: GymCollector | None, options: Options) -> None:
        if collector is None:
            raise ValueError("rollout_steps needs a collector. Pass collector=GymCollector(...).")
        if not isinstance(epochs.buffer, ReplayBuffer):
            raise TypeError(
                f"rollout_steps needs a ReplayBuffer, not a {type(epochs.buffer).__name__}: a "
                "rollout must be all that a batch can come from."
            )
        if any(isinstance(view, FrameStack) for view in epochs.views):
            raise ValueError(
                "FrameStack would lack the frames from before a rollout, which the policy saw. "
                "Leave it out: with the collector's frame_stack, a rollout holds whole stacks."
            )
        if any(isinstance(view, Timestep) for view in epochs.views):
            raise ValueError(
                "Timestep would count from 0 again in each rollout. Leave it out, and have the "
                "environment report the step in its info."
            )
        if epochs.buffer.sampler.exhausts and any(view.skip_last for view in epochs.views):
            raise ValueError(
                "skip_last would give each rollout another number of batches. Leave it out, and "
                "mask the loss by the window's padding."
            )
        if "batches_per_epoch" in options:
            raise ValueError(
                "With rollout_steps, an epoch is rollout_epochs passes over one rollout. Leave "
                "batches_per_epoch out, or set the trainer's limit_train_batches."
            )

    def check_own_loader(self) -> None:
        raise TypeError(
            "rollout_steps would have no effect, as train_dataloader() makes its own loader. "
            "Build on super().train_dataloader()."
        )

    def check_first_rows(self, buffer: Any) -> None:
        if len(buffer):
            raise ValueError(
                f"Each rollout replaces the buffer's rows, so the {len(buffer):,} that it holds "
                "would be lost unused. Pass an empty buffer, or call its empty() first."
            )

    def epoch_length(self, buffer: Any, collector: GymCollector | None) -> int:
        assert collector is not None
        envs, storage = collector.count_envs(), buffer.storage
        rows = envs * self.steps
        if storage.max_size < rows:
            raise ValueError(
                f"A rollout of {self.steps:,} steps in {envs} environment(s) has {rows:,} rows, "
                f"and the storage holds {storage.max_size:,}. Raise its max_size."
            )
        if storage.ndim == 1 and envs > 1 and buffer.needs_episodes:
            raise ValueError(
                f"The sampler, views or share_next would read the steps of {envs} environments in "
                "this flat storage as one stream. Build the storage with ndim=2."
            )
        if storage.ndim == 2 and storage.streams not in (None, envs):
            raise ValueError(
                f"The storage has {storage.streams} streams, and a rollout has {envs}. Set streams "
                "to the number of environments, or leave it out."
            )
        if buffer.sampler.drop_last and rows < buffer.batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch of {buffer.batch_size:,} in a rollout of {rows:,} "
                "rows. Lower the batch size, or raise rollout_steps."
            )
        _check_slices(buffer, self.steps)
        return self.passes * _batches_in(rows, buffer)

    def start(self, collector: GymCollector, loader: ReplayLoader, trainer: Trainer | None) -> None:
        collector.start_rollouts(_module_method(trainer, "act"), rank=_rank(loader, trainer))

    def before_epoch(self, collector: GymCollector, loader: ReplayLoader, trainer: Any) -> None:
        rollout = _prepared(collector.rollout(self.steps), trainer)
        buffer: Any = loader.buffer
        buffer.empty()
        buffer.extend(rollout if buffer.storage.ndim == 2 else rollout.reshape(-1))
        if trainer is not None:  # each pass gets a number, and so an order, that no other has
            loader.sampler.set_epoch(trainer.current_epoch * self.passes)

    def before_batch(self, collector: GymCollector) -> None:
        pass


def end_other_episodes(source: Any, streams: list[int] | None) -> None:
    """Ends all but those of a collector that writes these streams, or every one if None."""
    members: Any = source.buffers if isinstance(source, Mixture) else [source]
    *others, target = members
    for other in others:
        other.internals.source.end_episodes()  # unlike the buffer's, also if it is read-only
    if streams is not None and len(target):
        total = target.storage.streams or target.internals.source.store.table.timeline.streams
        if rest := sorted(set(range(total)) - set(streams)):
            target.end_episodes(stream=rest)


def _module_method(trainer: Trainer | None, name: str) -> Any:
    return None if trainer is None else getattr(trainer.lightning_module, name, None)


def _rank(loader: ReplayLoader, trainer: Trainer | None) -> int:
    return 0 if trainer is None else loader.internals.share.rank


@torch.no_grad()
def _prepared(rollout: TensorDictBase, trainer: Trainer | None) -> TensorDictBase:
    prepare, shape = _module_method(trainer, "prepare_rollout"), rollout.batch_size
    returned = None if prepare is None else prepare(rollout)
    prepared = rollout if returned is None else returned
    if not isinstance(prepared, TensorDictBase):
        raise TypeError(
            f"prepare_rollout returned a {type(prepared).__name__}. Set fields of the rollout that "
            "it is given, and return that TensorDict or nothing."
        )
    if prepared.batch_size != shape:
        raise ValueError(
            f"prepare_rollout changed the rollout's shape from {list(shape)} to "
            f"{list(prepared.batch_size)}. Keep every row in its place, and add a mask for those "
            "to ignore."
        )
    return prepared


def _batches_in(rows: int, buffer: Any) -> int:
    full, rest = divmod(rows, buffer.batch_size)
    return full + bool(rest and not buffer.sampler.drop_last)


def _check_slices(buffer: Any, steps: int) -> None:
    sampler = buffer.sampler
    if not isinstance(sampler, SliceSamplerWithoutReplacement):
        return
    if not sampler.cross_episodes:
        raise ValueError(
            "Slices that stop at an episode's end would give each rollout another number of "
            f"batches. {_EACH_STEP_ONCE}"
        )
    if sampler.overlap:
        raise ValueError(f"Overlapping slices give some steps more often. {_EACH_STEP_ONCE}")
    length = sampler.slice_len or buffer.batch_size // (sampler.num_slices or 1)
    if steps % length:
        raise ValueError(
            f"Slices of {length} steps do not fill a rollout of {steps}. {_EACH_STEP_ONCE}"
        )
