"""Feeding a Lightning trainer."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from tensordict import TensorDict

from rbpipe.arguments import amount
from rbpipe.datasets import load_dataset, split_dataset
from rbpipe.integrations.gymnasium import GymCollector
from rbpipe.integrations.resume import Resume, leave_finished_epoch
from rbpipe.iteration.source import ReplaySource
from rbpipe.loader import ReplayLoader, from_all_ranks
from rbpipe.mixture import Mixture
from rbpipe.pipeline.stage import Stage
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.sampling.samplers import Sampler
from rbpipe.sampling.views import View

_ENDLESS = 10**9


class _Batches:
    """A loader as Lightning gets it: always with a length, and with no state of its own.

    Without a length Lightning fetches a batch ahead, which a resume would skip. A loader's state it
    would save for the first rank only, and often not restore.
    """

    batch_sampler = None

    def __init__(
        self,
        loader: ReplayLoader,
        endless: int = _ENDLESS,
        on_epoch: Callable[[], None] | None = None,
    ) -> None:
        self.loader, self._endless, self._on_epoch = loader, endless, on_epoch
        self._iterator: Any = None
        self._planned: int | None = None

    @property
    def sampler(self) -> "_Batches":
        return self

    def set_epoch(self, epoch: int) -> None:
        if self._on_epoch is not None:
            self._on_epoch()

    def __len__(self) -> int:
        return self._endless if self.loader._endless else len(self.loader)

    def length_has_changed(self) -> bool:
        """Every rank calls this, and all get the same answer."""
        before, self._planned = self._planned, len(self)
        if len(lengths := set(from_all_ranks(self._planned))) > 1:
            raise ValueError(
                f"The ranks' epochs have {sorted(lengths)} batches, so some would wait for ever "
                "for the others. Set batches_per_epoch."
            )
        return before not in (None, self._planned)

    def check_length(self) -> None:
        """At an epoch's first batch, after the last hook that could have written rows."""
        if self._planned is not None and len(self) > self._planned:
            warnings.warn(
                "The buffer grew after Lightning had set this epoch's length, so the epoch leaves "
                "out some rows. Write in on_train_epoch_end, or set batches_per_epoch.",
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self._iterator = iter(self.loader)
        return self._iterator

    # Without these two, Lightning warns on a resume that the loader cannot follow.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The DataModule has restored the position."""

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator.close()


def _convert_input(plugin: Any, root: torch.device, batch: Any) -> Any:
    """Lightning's own walk would rebuild a TensorDict as a plain mapping, with no batch size."""
    convert = functools.partial(type(plugin).convert_input, plugin)
    if not isinstance(batch, TensorDict):
        return convert(batch)
    # A batch that is marked as being on the CPU is spared a slow move to there.
    return map_tensors(batch, convert, root if root.type == "cpu" else None)


def _training_batches(trainer: Any) -> _Batches | None:
    data = trainer.datamodule
    return data._train if isinstance(data, ReplayDataModule) else None


class _Monitor(Callback):
    """Logs the buffer's health, and keeps the trainer's epochs in step with the buffer's."""

    def __init__(self) -> None:
        self._batches = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        leave_finished_epoch(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = _training_batches(trainer)
        if batches is not None and batches.length_has_changed():
            trainer.fit_loop._combined_loader = None  # Lightning asks for the length only here
            trainer.fit_loop.setup_data()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._batches += 1
        every, data = trainer.log_every_n_steps, getattr(trainer, "datamodule", None)
        due = trainer.loggers and every and not self._batches % every
        if due and isinstance(data, ReplayDataModule) and data.buffer is not None:
            metrics = {f"replay/{name}": value for name, value in data.buffer.stats().items()}
            if data.collector is not None:
                metrics |= {f"collector/{name}": v for name, v in data.collector.stats().items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = _training_batches(trainer)
        if batches is not None and batches.loader._ran_dry():
            trainer.should_stop = True


class ReplayDataModule(LightningDataModule):
    """Feeds a trainer from a buffer or a dataset, and resumes with it from a checkpoint.

    Args:
        buffer: The training buffer, a ``Mixture`` or a ``RayReplayBuffer``.
        val_buffer: A buffer for validation, which sees the same batches each time.
        dataset: In place of ``buffer``, a source for ``load_dataset``.
        dataset_options: Further keywords for ``load_dataset``, such as ``keys`` or ``root``.
        val_fraction: The share of the dataset's episodes to keep for validation.
        collector: Steps environments before each batch, by the module's ``act`` method.
        batches_per_epoch: As for ``ReplayLoader``, and so are the next four.
        num_workers: Processes that gather batches and run the stages.
        pin_memory: Put batches in pinned memory.
        device: Where batches go. By default, the trainer's GPU for this rank.
        multiprocessing_context: How to start workers.
        shard: Whether DDP ranks share one set of rows. By default they do, unless the buffer is
            written during training by a collector or through a limiter.
        batch_size: With ``dataset``, as for ``ReplayBuffer``, and so are the rest.
        sampler: By default, epochs without replacement.
        prefetch: Batches to prepare ahead.
        transform: Stages for each batch.
        views: ``NStep`` and ``FrameStack``.
        seed: Fixes the batches.
        text: ``"str"`` or ``"ids"``.
    """

    def __init__(
        self,
        buffer: ReplaySource | None = None,
        *,
        val_buffer: ReplaySource | None = None,
        dataset: str | Path | None = None,
        dataset_options: dict[str, Any] | None = None,
        val_fraction: float = 0.0,
        collector: GymCollector | None = None,
        batches_per_epoch: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        device: str | torch.device | None = None,
        multiprocessing_context: str | None = None,
        shard: bool | None = None,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
        prefetch: int | None = None,
        transform: Sequence[Stage | Callable[..., Any]] | Stage | Callable[..., Any] | None = None,
        views: Sequence[View] | None = None,
        seed: int | None = None,
        text: Literal["str", "ids"] | None = None,
    ) -> None:
        super().__init__()
        given = {
            "batch_size": batch_size,
            "sampler": sampler,
            "prefetch": prefetch,
            "transform": transform,
            "views": views,
            "seed": seed,
            "text": text,
        }
        self._dataset_keywords = {name: v for name, v in given.items() if v is not None}
        self._dataset_keywords |= dataset_options or {}
        self._dataset, self._val_fraction = dataset, amount("val_fraction", val_fraction, most=1)
        self.buffer, self.val_buffer, self.collector = buffer, val_buffer, collector
        self._batches_per_epoch, self._shard, self._device = batches_per_epoch, shard, device
        self._loader_keywords: dict[str, Any] = {
            "num_workers": num_workers,
            "pin_memory": pin_memory,
            "multiprocessing_context": multiprocessing_context,
        }
        self._check_arguments()
        if val_buffer is not None or val_fraction:
            # Lightning warns about a val_dataloader that it finds no use for.
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]
        self._train: _Batches | None = None
        self._val: _Batches | None = None
        self._resume = Resume(type(self).__qualname__)
        self._has_trained = False

    def _check_arguments(self) -> None:
        buffer = self.buffer
        if (buffer is None) == (self._dataset is None):
            raise ValueError("Give ReplayDataModule either a buffer or a dataset.")
        if buffer is not None and (self._dataset_keywords or self._val_fraction):
            names = ", ".join(self._dataset_keywords or ["val_fraction"])
            raise ValueError(f"{names} goes with dataset=. Set up a buffer when you create it.")
        if self._val_fraction and self.val_buffer is not None:
            raise ValueError("Give val_fraction or val_buffer, not both.")
        if buffer is None and "batch_size" not in self._dataset_keywords:
            raise ValueError("With dataset=, give a batch_size too.")
        if buffer is not None:  # fail now rather than once the trainer has started
            ReplayLoader(buffer, batches_per_epoch=self._batches_per_epoch)
        if self.collector is None:
            return
        if buffer is None:
            raise ValueError(
                "A collector cannot write to a dataset. Pass "
                "Mixture([load_dataset(...), live_buffer], ...) as the buffer."
            )
        if buffer._feed.gated:
            raise ValueError(
                "A collector runs on the training thread, where a limiter would make it wait for "
                "itself. Use its warm-up steps and steps per batch instead."
            )
        if self._loader_keywords["num_workers"] and not buffer._feed.shared:
            raise ValueError(
                "Workers would see only a stale copy of the buffer that the collector writes. "
                "Create the storage with shared=True, or use num_workers=0 with prefetch."
            )

    def setup(self, stage: str) -> None:
        if self.buffer is None:
            assert self._dataset is not None
            if self._val_fraction:
                both = split_dataset(self._dataset, self._val_fraction, **self._dataset_keywords)
                self.buffer, self.val_buffer = both
            else:
                self.buffer = load_dataset(self._dataset, **self._dataset_keywords)
        self._stop()
        self._train = self._val = None
        self._resume.forget_loaded()
        trainer = self.trainer
        if trainer is not None:
            plugin, root = trainer.precision_plugin, trainer.strategy.root_device
            plugin.convert_input = functools.partial(_convert_input, plugin, root)  # type: ignore[method-assign]
            self._resume.follow_checkpoints(trainer)
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            if not any(isinstance(callback, _Monitor) for callback in callbacks):
                callbacks.insert(0, _Monitor())

    def _loader(self, buffer: ReplaySource, **keywords: Any) -> ReplayLoader:
        device = self._device or buffer._device
        if device is None and self.trainer is not None:
            root = self.trainer.strategy.root_device
            device = root if root.type == "cuda" else None
        return ReplayLoader(buffer, device=device, **self._loader_keywords, **keywords)

    def train_dataloader(self) -> Any:
        if self.buffer is None:
            self.setup("fit")
        if self._train is None:
            self._train = self._start_training()
        return self._train

    def _start_training(self) -> _Batches:
        buffer, collector, trainer = self.buffer, self.collector, self.trainer
        assert buffer is not None
        feed = buffer._feed
        feed.expect_writes(collector is not None or (self._has_trained and feed.live))
        self._has_trained = True
        shard = collector is None and not feed.gated if self._shard is None else self._shard
        loader = self._loader(buffer, batches_per_epoch=self._batches_per_epoch, shard=shard)
        self._resume.begin(loader, collector, trainer)
        if collector is not None:
            target: Any = buffer.buffers[-1] if isinstance(buffer, Mixture) else buffer
            policy = getattr(trainer.lightning_module, "act", None) if trainer else None
            collector.start(target, policy, rank=trainer.global_rank if trainer else 0)
            loader._before_batch = collector.before_batch
        batches = _Batches(loader, self._endless_length(loader), self._resume.restore_random_state)
        batches.length_has_changed()
        loader._on_begin = batches.check_length
        return batches

    def _endless_length(self, loader: ReplayLoader) -> int:
        trainer = self.trainer
        if trainer is None or not loader._endless:
            return _ENDLESS
        if trainer.max_steps > 0:
            return trainer.max_steps * trainer.accumulate_grad_batches
        timed = any(isinstance(each, Timer) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if not (timed or isinstance(trainer.limit_train_batches, int) or loader.buffer._feed.gated):
            warnings.warn(
                "This sampler never runs out, so the first epoch will not end. Set "
                "batches_per_epoch, or the trainer's max_steps.",
                stacklevel=2,
            )
        return _ENDLESS

    def _val_dataloader(self) -> Any:
        if self.buffer is None:
            self.setup("validate")
        buffer = self.val_buffer
        assert buffer is not None
        length = None if buffer._feed.exhausts else -(-len(buffer) // buffer._required_batch_size())
        loader = self._loader(
            buffer, batches_per_epoch=length or None, shard=self._shard is not False
        )
        loader._fixed_epoch = 0
        self._val = _Batches(loader)
        return self._val

    def state_dict(self) -> dict[str, Any]:
        return self._resume.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resume.load_state_dict(state_dict)

    def teardown(self, stage: str) -> None:
        self._stop()

    def on_exception(self, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        for batches in (self._train, self._val):
            if batches is not None:
                batches.close()
        if self.collector is not None:
            self.collector.close()
