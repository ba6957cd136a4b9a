"""What a buffer's sampler and retention rules, taken together, say about its rows."""

from collections.abc import Sequence
from typing import Any

from rbpipe.retention.rules import HOOKS, Retention, has_hook
from rbpipe.sampling.queues import GroupSampler, QueueSampler
from rbpipe.sampling.samplers import Sampler, is_own_code
from rbpipe.views import view


class Policy:
    def __init__(
        self, sampler: Sampler, retention: Any, in_order: bool, token_budget: int | None
    ) -> None:
        """``in_order`` is whether the buffer has streams, or reads neighbouring rows."""
        is_list = isinstance(retention, Sequence) and not isinstance(retention, str)
        self.rules: list[Retention] = list(retention) if is_list else [retention] * bool(retention)
        for rule in self.rules:
            if not isinstance(rule, Retention):
                raise TypeError(f"retention takes rules such as MaxUses(2), and not {rule!r}.")
            if not any(has_hook(rule, hook) for hook in HOOKS):
                raise TypeError(f"{type(rule).__name__} needs one of: {', '.join(HOOKS)}.")
        self.worth, self.uses, self.last_version = map(self._only, HOOKS[:3])
        self.listeners = [rule for rule in self.rules if has_hook(rule, "handed_out")]
        self.groups = sampler if isinstance(sampler, GroupSampler) else None
        self.size = self.groups.size if self.groups else 1
        self.is_queue = isinstance(sampler, QueueSampler) or bool(self.groups and self.groups.queue)
        self._sampler = sampler if self.is_queue or self.groups else None
        self.counts_uses = self.is_queue or self.uses is not None
        # Whether a batch is looked at as it is handed out.
        self.watches_batches = bool(self.counts_uses or self.last_version or self.listeners)
        self.applies = bool(self._sampler or self.rules)
        self.is_unordered = self.applies and not in_order
        self.token_budget = token_budget
        self._check(in_order)

    def _only(self, hook: str) -> Retention | None:
        rules = [rule for rule in self.rules if has_hook(rule, hook)]
        if len(rules) > 1:
            names = " and ".join(type(rule).__name__ for rule in rules)
            raise ValueError(f"{names} would each set a row's {hook}. Keep one of them.")
        return rules[0] if rules else None

    def _check(self, in_order: bool) -> None:
        sampler, name = self._sampler, type(self._sampler).__name__
        if sampler and (is_own_code(sampler, "draw") or sampler.exhausts):
            raise TypeError(f"{name} cannot have a draw or epochs of its own. Subclass Sampler.")
        unordered = next(filter(None, (sampler, self.worth, self.uses, *self.listeners)), None)
        if in_order and unordered:
            raise ValueError(
                f"{type(unordered).__name__} lets rows leave out of order, so no row has a "
                "neighbour. It goes with neither slices, views that read other rows, share_next "
                "nor ndim=2. Store what you need in each row, or a whole episode as a ragged row."
            )
        if self.is_queue and (idle := self.worth or self.uses):
            raise ValueError(
                f"{type(idle).__name__} would have no say, since a queue hands out each row once "
                "and drops none for room. Leave it out, or sample at random."
            )
        if self.groups and self.worth:
            raise ValueError(
                f"{type(self.worth).__name__} judges single rows, and would break up the groups. "
                "Store each group as one row."
            )

    def signature(self) -> list[Any]:
        """What a saved position, and what is saved of each row, depends on."""
        rules: Any = self.rules
        groups = self.groups and [list(self.groups.key), self.size]
        return [self.is_queue, groups, *map(view.signature, rules)]
