"""The work of a ``ReplayLoader``: it begins, continues and saves passes over a buffer."""

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from rbpipe.checkpoint import folder
from rbpipe.checkpoint.snapshot import SavedRows
from rbpipe.kernels.random import derive
from rbpipe.passes.buffer_source import BufferSource
from rbpipe.passes.iterable import ENDLESS, ReplaySource
from rbpipe.passes.progress import Progress
from rbpipe.passes.ranks import Share, from_all_ranks, given_share, rank_and_world
from rbpipe.passes.run import BatchIterator, Pass
from rbpipe.paths import Place
from rbpipe.pipeline.workers import WorkerPool
from rbpipe.storage.storages import available_device
from rbpipe.views.view import View

_RANK_BRANCH = -3


class LoaderOptions(NamedTuple):
    """The keywords of ``ReplayLoader``, which are fixed once it exists."""

    batches_per_epoch: int | None
    num_workers: int
    pin_memory: bool | None
    device: str | torch.device | None
    shard: bool
    multiprocessing_context: str | None
    persistent_workers: bool
    rank: int | None
    world_size: int | None


class Steering(NamedTuple):
    """What a trainer decides about a loader's epochs. See ``steer``."""

    repeat_first_epoch: bool = False  # as validation does
    before_epoch: Callable[[], None] | None = None  # not called for one that a checkpoint continues
    before_batch: Callable[[], None] | None = None
    is_mid_epoch: Callable[[], bool] | None = None  # asked once, after a checkpoint was loaded
    share: Share | None = None  # unless the loader was given one
    same_batches: bool = False  # in every epoch of training, as for overfitting


class EpochListener:
    """Stands where Lightning looks for a sampler to tell the trainer's epoch."""

    def __init__(self) -> None:
        self.epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class Epochs:
    def __init__(
        self, buffer: ReplaySource, options: LoaderOptions, listener: EpochListener
    ) -> None:
        if not isinstance(buffer, ReplaySource):
            raise TypeError(
                f"ReplayLoader needs a buffer or a Mixture, not {type(buffer).__name__}."
            )
        self.buffer, self.options, self.steering = buffer, options, Steering()
        self._runner = runner = buffer.internals
        self.batch_size = runner.required_batch_size()
        self.device = (
            runner.settings.device if options.device is None else available_device(options.device)
        )
        if options.num_workers and runner.source.on_device:
            raise ValueError("Workers cannot read a storage on a device. Use num_workers=0.")
        if options.num_workers and runner.source.can_lapse and not runner.source.shared:
            raise ValueError(
                "Rows leave this buffer as it is sampled, so workers need shared=True."
            )
        if options.multiprocessing_context is not None and not options.num_workers:
            raise ValueError("multiprocessing_context needs num_workers above 0.")
        if options.persistent_workers and not options.num_workers:
            raise ValueError("persistent_workers needs num_workers above 0.")
        self._given_share = given_share(options.rank, options.world_size)
        pool = options.num_workers, options.multiprocessing_context, options.persistent_workers
        self._workers = WorkerPool(*pool) if options.num_workers else None
        self._listener = listener
        self._progress: Progress | None = None
        self._trainer_epoch: int | None = None  # in which `_progress` began
        self._loaded: Progress | None = None  # from this loader's own state, for its next epoch
        self._saved_by: int | None = None  # the rank whose state was loaded
        self._dealt_again: Progress | None = None  # the pass that began with other ranks

    @property
    def endless(self) -> bool:
        return self.options.batches_per_epoch is None and not self._runner.source.exhausts

    @property
    def rate_limited(self) -> bool:
        return self._runner.source.waits

    @property
    def can_lapse(self) -> bool:
        return self._runner.source.can_lapse

    @property
    def shared_with_workers(self) -> bool:
        return self._runner.source.shared

    @property
    def views(self) -> list[View]:
        """Those of a single buffer."""
        source = self._runner.source
        return source.config.views if isinstance(source, BufferSource) else []

    @property
    def live(self) -> bool:
        """Whether the buffer is written during training, so that a checkpoint needs its rows."""
        return self._runner.source.is_live

    @property
    def ran_dry(self) -> bool:
        """Whether the last epoch was cut short by ``finish()``, as every later one would be."""
        return self._progress is not None and self._progress.dry

    @property
    def has_saved_epoch(self) -> bool:
        """Whether a checkpoint was loaded whose epoch can be continued."""
        return self._saved is not None

    @property
    def _saved(self) -> Progress | None:
        """From the loader's own state, or else from the buffer's."""
        return self._loaded or self._runner.resume

    def expect_writes(self, expected: bool) -> None:
        """Training begins. Unless ``expected``, the rows count as fixed until they are written."""
        self._runner.source.expect_writes(expected)

    def length(self) -> int:
        if self.endless:
            raise TypeError(ENDLESS)
        source, world = self._runner.source, self._place()[1]
        return self.options.batches_per_epoch or source.length(self.batch_size, world)

    def batches(self) -> BatchIterator:
        batches = BatchIterator(self._begin, self.device, self.steering.before_batch)
        self._runner.running.add(batches)
        return batches

    def stop_workers(self) -> None:
        if self._workers is not None:
            self._workers.close()

    @property
    def share(self) -> Share:
        return self._given_share or self.steering.share or rank_and_world()

    def _place(self) -> Share:
        return self.share if self.options.shard else Share(0, 1)

    def _begin(self) -> Pass:
        self._runner.check_not_overridden()
        runner, options, progress = self._runner, self.options, self._continued()
        if progress is None:
            if self.steering.before_epoch is not None:
                self.steering.before_epoch()
            progress = self._fresh()
        self._progress, self._trainer_epoch = progress, self._listener.epoch
        if not self.steering.repeat_first_epoch:
            runner.latest = progress
        settings = dataclasses.replace(runner.settings, device=self.device, workers=self._workers)
        if options.pin_memory is not None:
            settings.pin_memory = options.pin_memory
        if self._workers is not None:
            runner.running.add(self._workers)
        return runner.run(progress, settings)

    def _continued(self) -> Progress | None:
        """The pass that a checkpoint left unfinished, if this epoch is its continuation."""
        self._loaded = self._runner.after_other_loads(self._loaded)
        source, is_own = self._runner.source, self._loaded is not None
        if self.steering.repeat_first_epoch:
            return None
        self.deal_again()
        progress, self._loaded = self._loaded or self._runner.take_resume(), None
        if progress is None:
            return None
        if progress.is_outdated(source) and not progress.is_endless(source):
            progress.pending.clear()  # an epoch over rows that were dropped is at its end
            progress.limit, progress.era, progress.ended = progress.handed_out, source.era(), True
        if not self._fits(progress):
            self._abandon(progress, "loader or batch size")
            return None
        if progress.rank != (rank := self._place()[0]):  # Lightning hands each the first's state
            progress.rank = rank
            progress.pending.clear()
        self._progress = progress
        # A trainer knows best, for it may have ended the epoch early.
        if self.steering.is_mid_epoch is not None:
            return progress if self.steering.is_mid_epoch() else None
        epoch, saved_epoch = self._listener.epoch, self._trainer_epoch if is_own else None
        if epoch is not None and saved_epoch is not None:
            return progress if epoch == saved_epoch else None
        is_over = progress.ended if is_own else progress.is_at_end(source)
        return None if is_over else progress

    def deal_again(self, back_to: tuple[int, Any] | None = None) -> int | None:
        """Share out the rest of a saved epoch, if the ranks have changed.

        That rest may begin earlier, at a count of batches and its cursor. Returns how many batches
        each rank then has left, if that is up to the rows.
        """
        progress, source, (rank, world) = self._saved, self._runner.source, self._place()
        saved_by, self._saved_by = self._saved_by, None
        if progress is None or not self._fits(progress):
            return None
        is_anothers = not self.options.shard and saved_by not in (None, self.share.rank)
        if progress.world == world and back_to is None and not is_anothers:
            return None
        (handed_out, cursor), seed = (
            back_to or (progress.handed_out, progress.cursor),
            progress.seed,
        )
        if is_anothers:
            seed, cursor = derive(derive(seed, _RANK_BRANCH), self.share.rank), None
        elif cursor is not None:
            cursor = source.reshare(cursor, self.batch_size, progress.world, world)
        place = {"rank": rank, "world": world, "handed_out": handed_out, "cursor": cursor}
        dealt = dataclasses.replace(progress, seed=seed, pending=deque(), **place)
        self._dealt_again = dealt
        if self._loaded is not None:
            self._loaded = dealt
        else:
            self._runner.resume = dealt
        if cursor is None or progress.limit is not None or self.endless or not self.options.shard:
            return None
        left = 0
        while step := source.advance(cursor, self.batch_size, rank, world, False):
            left, cursor = left + 1, step[1]
        return left

    def _check_not_cut_off(self) -> None:
        progress, self._dealt_again = self._dealt_again, None
        if progress is None or self.endless or progress.is_at_end(self._runner.source):
            return
        if progress is self._progress and progress.handed_out == self.length():
            raise RuntimeError(
                "The epoch that was resumed with other ranks had more than len(loader) batches, "
                "and was stopped there, with rows left. Let its loop run to the end; under "
                "Lightning, use ReplayDataModule."
            )

    def _fits(self, progress: Progress) -> bool:
        return (
            progress.cycle == self._cycles
            and progress.workers == 1
            and progress.batch_size == self.batch_size
        )

    @property
    def _cycles(self) -> bool:
        return self.options.batches_per_epoch is not None and self._runner.source.exhausts

    def _fresh(self) -> Progress:
        runner, before, length = self._runner, self._progress, self.options.batches_per_epoch
        (rank, world), seed = self._place(), runner.own_seed()
        repeats = self.steering.repeat_first_epoch or self.steering.same_batches
        self._check_not_cut_off()
        epoch = 0 if repeats else runner.claim_epoch(at_least=self._listener.epoch or 0)
        if world > 1 and runner.source.uses_rows_up:
            raise ValueError(
                "Ranks cannot share out rows that are used up, since each would use up its own "
                "copy. Pass shard=False, with a buffer for each rank or one with shared=True."
            )
        if self.share.has_peers and runner.source.uses_rows_up and runner.source.shared:
            raise ValueError(
                "Processes with the same rank must get the same batches, and a shared buffer gives "
                "each row to only one. Sample in one of them, and broadcast its batches."
            )
        if world > 1 or self.share.has_peers:
            seed, epoch = self._agree(seed, epoch)
        if world == 1 and self.share.rank:
            seed = derive(derive(seed, _RANK_BRANCH), self.share.rank)
        if not self._cycles:
            return Progress(seed, epoch, self.batch_size, rank, world, limit=length)
        assert length is not None
        if before is None or repeats or before.is_outdated(runner.source):
            return Progress(seed, epoch, self.batch_size, rank, world, True, length)
        limit = before.handed_out + length
        going_on = Progress(before.seed, before.epoch, self.batch_size, rank, world, True, limit)
        return dataclasses.replace(going_on, handed_out=before.handed_out, cursor=before.cursor)

    def _agree(self, seed: int, epoch: int) -> tuple[int, int]:
        """Those who share rows take the first one's order. All fail together if the rows differ."""
        source, shard = self._runner.source, self.options.shard
        facts = {
            "rows": len(source),
            "batch size": self.batch_size,
            "batches_per_epoch": self.options.batches_per_epoch,
            "sampler or views": source.signature(),
            "contents": source.fingerprint() if shard or not self.live else None,
        }
        own_group = 0 if shard else self.share.rank
        groups, starts, each = zip(*from_all_ranks((own_group, (seed, epoch), facts)), strict=True)
        for name in facts:
            for rank, theirs in enumerate(each):
                first = groups.index(groups[rank])
                if theirs[name] != each[first][name]:
                    mend = ", or pass shard=False if each has a buffer of its own" * shard
                    raise RuntimeError(
                        f"Ranks {first} and {rank} differ in their {name} ({each[first][name]} and "
                        f"{theirs[name]}), so they cannot share an epoch. Give them the same "
                        f"data{mend}."
                    )
        return starts[groups.index(own_group)]

    def bookmark(self) -> Progress:
        """Where the running epoch is now, for a later save to continue from."""
        assert self._progress is not None
        return self._progress.bookmark()

    def state(self, bookmark: Progress | None = None, with_rows: bool = False) -> dict[str, Any]:
        """Rows that are one rank's own are left out, since its state may be given to all."""
        is_for_all = self.options.shard or self.share.world_size == 1
        rows: SavedRows = "live" if with_rows and is_for_all else "none"
        return self._runner.state(rows, self._to_save(bookmark), self._extra())

    def dump(
        self, path: Place, earlier: Place | None, wait: bool, bookmark: Progress | None = None
    ) -> Future[None] | None:
        """Save the state with any live rows. Parts that ``earlier`` holds are taken from there."""
        return self._runner.dump(
            path, "live", self._to_save(bookmark), self._extra(), earlier, wait
        )

    def _to_save(self, bookmark: Progress | None) -> Progress | None:
        return bookmark or self._saved or self._progress

    def _extra(self) -> dict[str, Any]:
        return {
            "trainer_epoch": self._trainer_epoch,
            "rank": self.share.rank,
            "batches_per_epoch": self.options.batches_per_epoch,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._take_on(self._runner.restore(folder.from_state(state)))

    def load_dump(self, path: Place) -> None:
        self._take_on(self._runner.load(path))

    def end_episodes(self) -> None:
        self._runner.source.end_episodes()

    def _take_on(self, extra: dict[str, Any] | None) -> None:
        extra = extra or {}
        self._progress, self._loaded = None, self._runner.take_resume()
        self._trainer_epoch, self._saved_by = extra.get("trainer_epoch"), extra.get("rank")
        progress, length = self._loaded, self.options.batches_per_epoch
        if progress is not None and extra.get("batches_per_epoch") != length:
            self._abandon(progress, "batches_per_epoch")

    def _abandon(self, progress: Progress, changed: str) -> None:
        self._loaded = None
        if not progress.is_at_end(self._runner.source):
            message = f"The saved epoch had another {changed}, so a new one begins in its place."
            warnings.warn(message, stacklevel=5)
