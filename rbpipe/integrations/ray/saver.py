"""Saving the shards together, through the client."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from rbpipe import CheckpointError
from rbpipe.integrations.ray.gate import ShardedGate
from rbpipe.integrations.ray.link import Link
from rbpipe.integrations.ray.tuning import Tuning
from rbpipe.internals import (
    Config,
    Lock,
    Restored,
    SavedRows,
    Unsaved,
    pack,
    rank_and_world,
    unpack,
)


class ShardedSaver:
    def __init__(self, config: Config, link: Link, gate: ShardedGate, tuning: Tuning) -> None:
        self._config, self._link, self._gate, self._tuning = config, link, gate, tuning
        self.lock = Lock()  # it stops only this client. Each shard is saved at its own moment
        self.after_restore: Callable[[int], None] | None = None  # gets the count of rows written

    def between_saves(self) -> Lock:
        return self.lock

    def unsaved(self) -> None:
        return None

    def is_held_here(self) -> bool:
        return self.lock.is_held_here()

    def signature(self) -> dict[str, Any]:
        return {**self._config.signature(), "shards": self._link.shards}

    def fingerprint(self) -> str:
        return " ".join(self._link.ask_all("fingerprint"))

    @property
    def live(self) -> bool:
        return any(status.live for status in self._link.survey())

    def expect_writes(self, expected: bool) -> None:
        self._link.ask_all(
            "expect_writes",
            expected or self._gate.limits or not any(each.rows for each in self._link.survey()),
        )

    def end_episodes(self) -> None:
        self._link.ask_all("end_episodes", None)

    def parts(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        with_rows = rows == "all" or (rows == "live" and self.live)
        sampler = self._config.prioritized
        self._tuning.statuses(None)  # so that the shards and this client agree on alpha
        for shard in range(self._link.shards):
            for name, blob in self._link.ask_one(shard, "snapshot", with_rows, priorities).items():
                yield f"{prefix}{shard}/{name}", unpack(blob)
        exponents = sampler and [sampler.alpha, sampler.beta]
        header = {"count": self._link.shards, "rows": with_rows, "exponents": exponents}
        yield f"{prefix}shards", header | {"rank": rank_and_world().rank, "lane": self._link.lane}

    def restore(self, drafts: ExitStack, saved: Any, prefix: str) -> Restored:
        """Every shard checks its part, and then each takes it on at a moment of its own."""
        link, header = self._link, saved[f"{prefix}shards"]
        if header["count"] != link.shards:
            raise CheckpointError(
                f"The checkpoint has {header['count']} shards, and this buffer {link.shards}. "
                f"Create it with num_shards={header['count']}."
            )

        def restore(shard: int, era: tuple[int, int] | None) -> bool:
            own = f"{prefix}{shard}/"
            packed = {n.removeprefix(own): pack(saved[n]) for n in saved if n.startswith(own)}
            return bool(link.ask_one(shard, "restore", packed, era))

        same_places = all([restore(shard, None) for shard in range(link.shards)])  # noqa: C419
        era = self._era_after_load()
        for shard in range(link.shards):
            restore(shard, era)
        if self._config.prioritized is not None and header["exponents"]:
            self._config.prioritized.alpha, self._config.prioritized.beta = header["exponents"]
        # Which rank creates the shards differs from run to run, and must not change its batches.
        if header["rank"] == rank_and_world().rank and not link.is_copy:
            link.lane = header["lane"]
        if self.after_restore is not None:
            self.after_restore(self._gate.totals()[0])
        return Restored(same_places, *self._gate.totals(), commit=lambda: None)

    def _era_after_load(self) -> tuple[int, int]:
        """Ranks that share the shards each load them, which must not end each other's passes."""
        link = self._link
        loaded = link.ask_all("era_if_just_loaded") if rank_and_world().world_size > 1 else []
        return link.era if link.era in loaded else (link.era[0] + 1, link.era[1] + 1)
