"""Asking Ray for the shards' nodes, and noticing when it has none to give."""

import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ray._private import state as cluster_state

_PATIENCE_SECONDS = 900.0  # enough for an autoscaler to bring a machine
_IN_ORDER = "A shard must run its calls one at a time, in the order they were sent"
_BY_NAME = "Clients find the shards by the buffer's name="
# Each with the value that changes nothing, and the reason.
_REFUSED = {
    "max_concurrency": (1, f"{_IN_ORDER}, so for more throughput raise num_shards"),
    "allow_out_of_order_execution": (False, _IN_ORDER),
    "name": (None, _BY_NAME),
    "namespace": (None, _BY_NAME),
    "get_if_exists": (None, _BY_NAME),
}


def shard_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """A user's ``actor_options``, checked and with the defaults."""
    for option, (harmless, reason) in _REFUSED.items():
        if given.get(option) not in (None, harmless):
            raise ValueError(f"{reason}. Leave {option} out of actor_options.")
    options = {"num_cpus": 0, "enable_task_events": False, **given}
    if "scheduling_strategy" in given:
        return options
    # An actor that reserves nothing goes to a random node even under SPREAD, so reserve a byte.
    return {"scheduling_strategy": "SPREAD", "memory": 1, **options}


class Placement:
    """Ray keeps an actor that fits on no node waiting for ever, and with it every call."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._patience = names, _PATIENCE_SECONDS
        self._waiting_since: dict[int, float] = {}

    def stop_waiting(self) -> None:
        self._patience = 0

    def heard_from(self, shard: int) -> None:
        self._waiting_since.pop(shard, None)

    def without_node(self, state: str) -> list[int]:
        actors = cluster_state.actors(actor_state_name=state).values()
        names = {actor["Name"] for actor in actors if not actor["Address"]["IPAddress"]}
        return [shard for shard, name in enumerate(self._names) if name in names]

    def check(self, awaited: Iterable[int]) -> None:
        """Warn when one of these shards is first found to have no node, and in the end raise."""
        stranded = {*self.without_node("PENDING_CREATION"), *self.without_node("RESTARTING")}
        for shard in sorted(stranded.intersection(awaited)):
            is_news, now = shard not in self._waiting_since, time.monotonic()
            problem = (
                f"Shard {shard} cannot start, since no live node has what actor_options asks for. "
                "Add such a node to the cluster, or create the buffer with other actor_options."
            )
            if now - self._waiting_since.setdefault(shard, now) >= self._patience:
                raise RuntimeError(problem)
            if is_news:
                warnings.warn(f"{problem} Waiting up to {self._patience:g} s.", stacklevel=2)
