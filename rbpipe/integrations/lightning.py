"""The DataModule that users create and subclass."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MethodType
from typing import Any, Literal, NoReturn, Self

import torch
from lightning.pytorch import LightningDataModule, Trainer

from rbpipe import Sampler, Stage, View
from rbpipe.arguments import amount, count
from rbpipe.datasets import load_dataset, split_dataset
from rbpipe.gym.collector import GymCollector
from rbpipe.integrations.trainer.collecting import Pace, RolloutPerEpoch, StepsPerBatch
from rbpipe.integrations.trainer.hooks import attach
from rbpipe.integrations.trainer.resume import is_state
from rbpipe.integrations.trainer.supply import Supply
from rbpipe.internals import LoaderOptions, ReplaySource, Share
from rbpipe.settings import FixedArguments

_BUFFERS = ("buffer", "val_buffer", "test_buffer", "predict_buffer")
_OLD_PACKAGE = (
    "ReplayDataModule is built on lightning, which does not mix with pytorch_lightning. "
    "Write `import lightning.pytorch as pl` in place of `import pytorch_lightning as pl`."
)


def _is_of_old_package(trainer: Any) -> bool:
    return any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)


class _OnlyIf:
    """A hook that Lightning finds only while ``condition`` holds, as it warns of an unused one."""

    def __init__(self, condition: Callable[[Any], bool], hook: Callable[[Any], Any]) -> None:
        self._condition, self._hook = condition, hook

    def __set_name__(self, owner: type, name: str) -> None:
        self._absent = getattr(LightningDataModule, name)

    def __get__(self, data: Any, owner: type | None = None) -> Any:
        if data is None:
            return self._hook
        return MethodType(self._hook if self._condition(data) else self._absent, data)


class ReplayDataModule(FixedArguments, LightningDataModule):
    """Feeds a trainer from a buffer or a dataset, and resumes with it from a checkpoint.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, ReplayDataModule
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
        >>> slots = buffer.extend({"x": list(range(10))})
        >>> data = ReplayDataModule(buffer, batches_per_epoch=3)  # for trainer.fit(model, data)
        >>> [len(batch) for batch in data.train_dataloader()]
        [4, 4, 4]

    Args:
        buffer: The training buffer, a ``Mixture`` or a ``RayReplayBuffer``.
        val_buffer: A buffer for validation, which sees the same batches each time.
        test_buffer: Likewise, for ``trainer.test``.
        predict_buffer: Likewise, for ``trainer.predict``.
        dataset: In place of ``buffer``, a source for ``load_dataset``.
        dataset_options: Further keywords for ``load_dataset``, such as ``keys`` or ``root``.
        val_fraction: The share of the dataset's episodes to keep for validation.
        split_seed: Says which episodes those are; 0 by default.
        collector: Steps environments before each batch, by the module's ``act`` method.
        rollout_steps: Train on-policy. Each of the trainer's epochs then collects this many steps
            in each environment, passes them to the module's ``prepare_rollout`` method if it has
            one, and puts them in the buffer in place of its rows.
        rollout_epochs: How often an epoch goes over its rollout; once by default.
        batches_per_epoch: As for ``ReplayLoader``, and so are the next five.
        num_workers: Processes that gather batches and run the stages.
        pin_memory: Put batches in pinned memory.
        device: Where batches go. By default, the trainer's GPU for this rank.
        multiprocessing_context: How to start workers.
        persistent_workers: Keep the workers between epochs.
        shard: Whether DDP ranks share one set of rows. By default they do, unless the buffer is
            written during training by a collector or through a limiter.
        batch_size: With ``dataset``, as for ``ReplayBuffer``, and so are the rest.
        sampler: By default, epochs without replacement.
        prefetch: Batches to prepare ahead.
        transform: Stages for each batch.
        views: Such as ``Window`` or ``NStep``.
        seed: Fixes the batches.
        text: ``"str"`` or ``"ids"``.
    """

    test_buffer: ReplaySource | None = None
    predict_buffer: ReplaySource | None = None
    _fixed_arguments = (
        *("dataset", "dataset_options", "val_fraction", "split_seed"),
        *("rollout_steps", "rollout_epochs"),
        *(name for name in LoaderOptions._fields if name not in Share._fields),
        *("batch_size", "sampler", "prefetch", "transform", "views", "seed", "text"),
    )

    def __init__(
        self,
        buffer: ReplaySource | None = None,
        *,
        val_buffer: ReplaySource | None = None,
        test_buffer: ReplaySource | None = None,
        predict_buffer: ReplaySource | None = None,
        dataset: str | Path | list[str] | None = None,
        dataset_options: dict[str, Any] | None = None,
        val_fraction: float = 0.0,
        split_seed: int | None = None,
        collector: GymCollector | None = None,
        rollout_steps: int | None = None,
        rollout_epochs: int | None = None,
        batches_per_epoch: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        device: str | torch.device | None = None,
        multiprocessing_context: str | None = None,
        persistent_workers: bool = False,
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
        self._dataset, self._val_fraction = dataset, amount("val_fraction", val_fraction, most=1)
        self._dataset_keywords = _given(
            batch_size=batch_size,
            sampler=sampler,
            prefetch=prefetch,
            transform=transform,
            views=views,
            seed=seed,
            text=text,
            split_seed=split_seed,
        )
        for name, value in (dataset_options or {}).items():
            if self._dataset_keywords.setdefault(name, value) != value:
                raise ValueError(f"{name} is also in dataset_options, with another value.")
        self.buffer, self.val_buffer, self.collector = buffer, val_buffer, collector
        vars(self).update(_given(test_buffer=test_buffer, predict_buffer=predict_buffer))
        loader_options = _given(
            batches_per_epoch=batches_per_epoch,
            num_workers=num_workers or None,
            pin_memory=pin_memory,
            device=device,
            multiprocessing_context=multiprocessing_context,
            persistent_workers=persistent_workers or None,
            shard=shard,
        )
        if rollout_steps is not None and hasattr(self, "prepare_rollout"):
            raise TypeError(
                f"{type(self).__name__}.prepare_rollout would never be called. Move it to the "
                "LightningModule."
            )
        self._supply = Supply(self, loader_options, _pace(rollout_steps, rollout_epochs))
        has_own_setup = type(self).setup is not ReplayDataModule.setup
        only_evaluates = test_buffer is not None or predict_buffer is not None
        if buffer is not None or dataset is not None or not (has_own_setup or only_evaluates):
            self._check_arguments()
        elif not has_own_setup:
            self._check_no_dataset_keywords()

    def __str__(self) -> str:
        """Lightning's own would build the loaders, and take a batch for a description of one."""
        buffers = {name: getattr(self, name) for name in _BUFFERS}
        rows = (f"{name}: {len(own):,} rows" for name, own in buffers.items() if own is not None)
        return f"{type(self).__name__}({', '.join(rows)})"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Lightning assigns the trainer as each run starts. Unlike setup(), no subclass hides that.
        if name == "trainer" and isinstance(value, Trainer):
            attach(value, self._supply)
        elif name == "trainer" and _is_of_old_package(value):
            raise TypeError(_OLD_PACKAGE)

    def __iter__(self) -> NoReturn:
        # pytorch_lightning's trainer takes this for a loader, and would hide a TypeError's text.
        raise ValueError(f"A ReplayDataModule is no loader: pass it as datamodule=. {_OLD_PACKAGE}")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        supply = Supply(twin, self._supply.options, self._supply.pace)
        vars(twin).update(vars(self), _supply=supply)
        return twin

    @functools.cached_property
    def _supply(self) -> Supply:
        """The constructor replaces this."""
        raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__().")

    def _check_no_dataset_keywords(self) -> None:
        if self._dataset_keywords or self._val_fraction:
            names = ", ".join(self._dataset_keywords or ["val_fraction"])
            raise ValueError(f"{names} goes with dataset=. Set up a buffer when you create it.")

    def _check_arguments(self) -> None:
        buffer = self.buffer
        if (buffer is None) == (self._dataset is None):
            raise ValueError("Give ReplayDataModule either a buffer or a dataset.")
        if buffer is not None:
            self._check_no_dataset_keywords()
        if "split_seed" in self._dataset_keywords and not self._val_fraction:
            raise ValueError("split_seed goes with val_fraction. Set that too, or leave it out.")
        if self._val_fraction and self.val_buffer is not None:
            raise ValueError("Give val_fraction or val_buffer, not both.")
        if buffer is not None:
            self._supply.check()  # fail now rather than once the trainer has started
        elif "batch_size" not in self._dataset_keywords:
            raise ValueError("With dataset=, give a batch_size too.")
        elif self.collector is not None:
            raise ValueError(
                "A collector cannot write to a dataset. Pass "
                "Mixture([load_dataset(...), live_buffer], ...) as the buffer."
            )

    def _open_dataset(self) -> None:
        if self.buffer is not None or self._dataset is None:
            return
        if self._val_fraction:
            both = split_dataset(self._dataset, self._val_fraction, **self._dataset_keywords)
            self.buffer, self.val_buffer = both
        else:
            self.buffer = load_dataset(self._dataset, **self._dataset_keywords)

    def setup(self, stage: str) -> None:
        """Open the dataset, if there is one, and get ready for a new run."""
        self._open_dataset()
        self._supply.start_over()

    def train_dataloader(self) -> Any:
        """The training batches."""
        self._open_dataset()
        if self._dataset is None:
            self._check_arguments()  # a subclass's setup may have made the buffer, or failed to
        return self._supply.training_batches()

    def _validates(self) -> bool:
        return self.val_buffer is not None or (self.buffer is None and self._val_fraction > 0)

    def _val_dataloader(self) -> Any:
        self._open_dataset()
        if self.val_buffer is None:
            raise ValueError("There is nothing to validate on. Give val_buffer or val_fraction.")
        return self._supply.validation_batches()

    val_dataloader = _OnlyIf(_validates, _val_dataloader)

    def test_dataloader(self) -> Any:
        """The batches of ``test_buffer``."""
        return self._evaluation_batches("test_buffer")

    def predict_dataloader(self) -> Any:
        """The batches of ``predict_buffer``."""
        return self._evaluation_batches("predict_buffer")

    def _evaluation_batches(self, name: str) -> Any:
        if (buffer := getattr(self, name)) is None:
            raise ValueError(f"ReplayDataModule has no rows for this. Give it a {name}.")
        if name == "predict_buffer" and not buffer.internals.source.exhausts:
            raise ValueError(
                "This predict_buffer draws at random, so it would repeat some rows and miss "
                "others. Give it sampler=SamplerWithoutReplacement(shuffle=False)."
            )
        return self._supply.evaluation_batches(buffer)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs to go on with the same batches."""
        return self._supply.snapshot().state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what ``state_dict`` gave."""
        # On a resume, this may be a subclass's own state. rbpipe's then comes from its own key.
        has_own_state = type(self).state_dict is not ReplayDataModule.state_dict
        resuming = self.trainer is not None and self.trainer.ckpt_path is not None
        if state_dict and (is_state(state_dict) or not (has_own_state and resuming)):
            self._supply.load(state_dict)

    def teardown(self, stage: str) -> None:
        """Stop supplying batches at the end of a run."""
        self._supply.close()

    def on_exception(self, exception: BaseException) -> None:
        """Stop supplying batches when a run fails or is interrupted."""
        self._supply.close()


def _pace(rollout_steps: int | None, rollout_epochs: int | None) -> Pace:
    if rollout_steps is not None:
        passes = 1 if rollout_epochs is None else count("rollout_epochs", rollout_epochs)
        return RolloutPerEpoch(count("rollout_steps", rollout_steps), passes)
    if rollout_epochs is not None:
        raise ValueError("rollout_epochs goes with rollout_steps. Set that too, or leave it out.")
    return StepsPerBatch()


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}
