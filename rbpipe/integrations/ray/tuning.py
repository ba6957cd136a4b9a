"""Keeping the shards' priority trees at one slice length and one ``alpha``."""

from typing import Any

from rbpipe import PrioritizedSampler
from rbpipe.integrations.ray.link import Link
from rbpipe.integrations.ray.shard import Status


class Tuning:
    def __init__(self, link: Link, sampler: PrioritizedSampler | None) -> None:
        self._link, self._prioritized = link, sampler
        # With the count of restarts seen by then, since a restarted shard must be told again.
        self._agreed_alpha = sampler and sampler.alpha, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the link has seen no restart."""
        vars(self).update(state, _agreed_alpha=(state["_agreed_alpha"][0], 0))

    def statuses(self, window: int | None) -> list[Status]:
        """Recent news of the shards, once they all weigh rows by this window and one alpha."""
        link, sampler = self._link, self._prioritized
        statuses, alpha = link.recent(), None
        if sampler is not None:
            alphas = {status.alpha for status in statuses}
            if (sampler.alpha, link.restarts_seen) != self._agreed_alpha:
                alpha = sampler.alpha
            elif len(alphas) == 1 and sampler.alpha not in alphas:  # another client has set it
                sampler.alpha = alphas.pop()  # type: ignore[assignment]
            self._agreed_alpha = sampler.alpha, link.restarts_seen
        if alpha is not None or any(window not in (None, status.window) for status in statuses):
            link.ask_all("tune", window, alpha)
            return link.known()
        return statuses
