"""One client's connection to the shards, and what it last heard from each."""

import contextlib
import os
import shutil
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from rbpipe.internals import signals_deferred
from rbpipe.ray.placement import Placement
from rbpipe.ray.runtime import claim_name, connect, has_own_ray
from rbpipe.ray.shard import GONE, Shard, ShardSetup, Status

Calls: TypeAlias = dict[int, Any]  # Ray's references to the answers, by shard

_NAMESPACE = "rbpipe"
_FRESH_SECONDS = 0.05
_SLOW_SECONDS = 5.0  # after which a call asks whether its shard has a node
# Enough to outlast the loss of a machine, and still an end to a call that kills its shard.
_RETRIES = 100


class Link:
    """Ray runs one process's calls to a shard in the order of ``send``."""

    def __init__(self, address: str, name: str, shards: int) -> None:
        self._address, self._name, self.shards = address, name, shards
        self.identity, self.closed = uuid.uuid4().hex, False
        self._names = [f"{name}/{shard}" for shard in range(shards)]
        self.placement = Placement(self._names)
        # Keeps apart the batches of clients that have one seed. The creator's is 0.
        self.lane, self.is_copy = int(self.identity[:15], 16), True
        self._must_claim_name = False
        self._recovery_folders: list[Path] = []  # of the shards that this client created
        self.lock = threading.RLock()  # guards the members below, and is never held for an answer
        self._process = os.getpid()
        self.actors: list[Any] = []
        self.created: list[int] = []
        self.heard: dict[int, Status] = {}
        self._heard_at = [0.0] * shards
        self.era, self.rows_lost, self.restarts = (0, 0), 0, 0
        self.writes = 0  # which are numbered, so that none is stored twice
        self.held_back: Callable[[], None] | None = None  # sends what must precede the next call

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a client of its own, and finds the shards by name when it first needs them."""
        return Link, (self._address, self._name, self.shards), {"era": self.era}

    def open(self, setup: ShardSetup, options: Mapping[str, Any]) -> None:
        """Create the shards, or join those that have this name."""
        is_named = self._name != setup.creator
        self._must_claim_name = is_named and has_own_ray() and not claim_name(self._name)
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(Shard)
        self.actors = [
            actor.options(name=name, namespace=_NAMESPACE, get_if_exists=True, **options).remote(
                shard, setup
            )
            for shard, name in enumerate(self._names)
        ]
        try:
            creators, choices, _ = zip(*self.ask_all("ping"), strict=True)
        except RuntimeError:
            if self.placement.without_node("PENDING_CREATION"):  # so no client has used them
                for each in self.actors:
                    ray.kill(each)
            raise
        self.created = [shard for shard, by in enumerate(creators) if by == setup.creator]
        self.is_copy = False
        if 0 in self.created:
            self.lane = 0
        self._recovery_folders = list(filter(None, map(setup.recovery_folder, self.created)))
        for name, ours in setup.choices.items():
            if other := {theirs.get(name, "none") for theirs in choices} - {ours}:
                self.close()
                raise ValueError(
                    f"The cluster already has a buffer named {self._name!r}, whose {name} is "
                    f"{other.pop()}, and not {ours}. Give the same, or another name."
                )

    def check_usable(self) -> None:
        if self.closed:
            raise RuntimeError("The buffer is closed. Use it before close(), or inside its `with`.")
        if self._process != os.getpid():
            raise RuntimeError(
                "Ray does not work in a forked process. Start processes with 'spawn'; for a "
                "loader's workers, use ReplayLoader."
            )

    def send(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> Calls:
        self.check_usable()
        with self.lock:
            if not self.actors:
                connect(self._address)
                try:
                    self.actors = [ray.get_actor(name, _NAMESPACE) for name in self._names]
                except ValueError:
                    raise RuntimeError(GONE) from None
            if not ray.is_initialized():  # a call would start a new Ray, with Ray's own defaults
                raise RuntimeError(GONE)
            if self._must_claim_name:  # Lightning joins the ranks after a buffer is created
                self._must_claim_name = not claim_name(self._name)
            earlier, self.held_back = self.held_back, None
            if earlier is not None:
                earlier()
            return {
                shard: self.actors[shard].call.remote(method, *args)
                for shard, args in arguments.items()
            }

    def receive(self, calls: Calls) -> dict[int, tuple[Any, Status]]:
        if not ray.is_initialized():
            raise RuntimeError(GONE)
        try:
            answers = self._await(calls)
        except RayTaskError as error:
            raise error.cause from error
        except RayActorError as error:
            failed = getattr(error, "actor_init_failed", False)
            raise RuntimeError(f"A shard could not start: {error}" if failed else GONE) from error
        found = {s: (got, Status(*status)) for s, (got, status) in zip(calls, answers, strict=True)}
        for shard, (_, status) in found.items():
            self._hear(shard, status)
        return found

    def _await(self, calls: Calls) -> list[Any]:
        while True:
            with contextlib.suppress(GetTimeoutError):
                return ray.get(list(calls.values()), timeout=_SLOW_SECONDS)
            signals_deferred.allow_interrupt()
            self.placement.check(calls)

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        return {
            shard: got for shard, (got, _) in self.receive(self.send(method, arguments)).items()
        }

    def ask_one(self, shard: int, method: str, *args: Any) -> Any:
        return self.ask(method, {shard: args})[shard]

    def ask_all(self, method: str, *args: Any) -> list[Any]:
        return list(self.ask(method, dict.fromkeys(range(self.shards), args)).values())

    def _hear(self, shard: int, status: Status) -> None:
        self.placement.heard_from(shard)
        with self.lock:
            before = self.heard.get(shard, status)
            if (status.life, status.version) < (before.life, before.version):
                return
            self.heard[shard], self._heard_at[shard] = status, time.monotonic()
            self.era = max(self.era, status.era)
            if status.life == before.life:
                return
            lost = min(max(before.written - status.recovered, 0), before.rows)
            self.rows_lost += lost
            self.restarts += 1
        how = "from its last checkpoint" if status.recovered else "empty, with no checkpoint"
        warnings.warn(
            f"Shard {shard} died and was restarted {how}. At least {lost:,} rows were lost. "
            "recovery_seconds limits such a loss.",
            stacklevel=2,
        )

    def survey(self) -> list[Status]:
        """Every shard's status as of now."""
        self.ask_all("tune")
        return self.known()

    def recent(self) -> list[Status]:
        """The same, from the answers that came lately if there are any."""
        stale = time.monotonic() - min(self._heard_at) > _FRESH_SECONDS
        return self.survey() if stale or len(self.heard) < self.shards else self.known()

    def known(self) -> list[Status]:
        heard = dict(self.heard)  # no lock: a forked loader worker may ask
        return [heard[shard] for shard in sorted(heard)]

    def _await_names(self) -> None:
        """Until Ray has freed them, a new buffer of this name would join the dying shards."""
        deadline = time.monotonic() + _SLOW_SECONDS
        for shard in self.created:
            with contextlib.suppress(ValueError):
                while time.monotonic() < deadline:
                    if ray.get_actor(self._names[shard], _NAMESPACE) != self.actors[shard]:
                        break
                    time.sleep(_FRESH_SECONDS)

    def close(self) -> None:
        """Stop the shards that this client created."""
        if not self.closed and self._process == os.getpid() and ray.is_initialized():
            self.held_back, self._must_claim_name = None, False
            self.placement.stop_waiting()
            with contextlib.suppress(RuntimeError):
                self.ask("close", dict.fromkeys(self.created, ()))
            for shard in self.created:
                ray.kill(self.actors[shard])
            self._await_names()
            for folder in self._recovery_folders:  # a shard without a node has left its own
                shutil.rmtree(folder, ignore_errors=True)
        self.closed = True
