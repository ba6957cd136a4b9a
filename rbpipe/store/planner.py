"""A sampler and its views over one table: from anchors to all the rows that a batch reads."""

import functools
from collections.abc import Callable

import numpy as np

from rbpipe.arguments import Key, as_key, spell
from rbpipe.retention.keeper import Keeper
from rbpipe.retention.leases import EVERY_LEASE
from rbpipe.retention.rules import keys_of
from rbpipe.rows.schema import lookup
from rbpipe.sampling import token_budget
from rbpipe.sampling.diagnostics import Interleaving, ShortEpisodes
from rbpipe.sampling.orders import Picker
from rbpipe.sampling.plans import Plan, Request
from rbpipe.sampling.priorities import Tree, Weighing
from rbpipe.sampling.randomness import Randomness
from rbpipe.sampling.rows import Rows
from rbpipe.sampling.samplers import is_own_code
from rbpipe.storage.table import Table
from rbpipe.store.config import Config
from rbpipe.store.writes import compile_packer
from rbpipe.views.reader import Gathered, Reader


class Planner:
    """A table, with all that a buffer's settings build on it. The caller holds the lock."""

    def __init__(self, table: Table, config: Config, wake: Callable[[], None]) -> None:
        sampler, views, slices, policy = config.sampler, config.views, config.slices, config.policy
        self.table, self._timeline, self._config = table, table.timeline, config
        self._sampler, self._views, self._slices = sampler, views, slices
        self._prioritized, self._group = config.prioritized, policy.size if policy.groups else None
        self._weighing = weighing = Weighing(
            eps=self._prioritized.eps if self._prioritized else None,
            padded=slices is not None and not slices.strict_length,
            crossing=slices is not None and slices.cross_episodes,
            skip_last=max((view.skip_last for view in views), default=0),
            max_fraction=getattr(slices and self._prioritized, "max_fraction", None),
            slices=slices is not None,
        )
        self._skips_rows = bool(weighing.skip_last) or (policy.is_unordered and not policy.is_queue)
        self.tree: Tree | None = None
        if self._prioritized or ((slices or self._skips_rows) and not sampler.exhausts):
            self.tree = Tree(table.directory, table.timeline, weighing)
        # The tree gives only anchors of whole slices, so their edges need no second look.
        self._are_whole = not (sampler.exhausts or weighing.padded or is_own_code(sampler, "draw"))
        self._randomness, self._short = Randomness(), ShortEpisodes(table, weighing)
        self.rows = self._new_rows(self._randomness)
        self.picker = Picker(table, sampler, weighing, self.rows, self._randomness, self._short)
        self.keeper = (
            Keeper(table, self.tree, self.picker, policy, wake) if policy.applies else None
        )
        # Whether a batch is just its anchors.
        self.is_plain = not (slices or views or config.token_budget or self._group)
        reads_on = weighing.crossing or any(view.needs_episodes for view in views)
        self._interleaving = Interleaving(table) if reads_on else None
        self.plain_reader = Reader(table, decode=config.decodes)
        self.pack = None if table.is_frozen else compile_packer(config, table)

    def _new_rows(self, randomness: Randomness) -> Rows:
        return Rows(
            self.table, self.tree, randomness, self._short.explain_nothing, self._skips_rows
        )

    def check_updatable(self, keys: list[Key]) -> None:
        policy, twins = self._config.policy, self.table.twins
        for key in keys:
            if twins and (key in twins.keys or key not in self.table.offsets):
                raise ValueError(
                    f"{spell(key)} is stored once for two rows (share_next), so updating it would "
                    "change the neighbour too. Name only the other fields in share_next=[...]."
                )
        judges = [(type(rule), key) for rule in policy.rules for key in keys_of(rule)]
        for judge, key in judges + (
            [(type(policy.groups), policy.groups.key)] if policy.groups else []
        ):
            if found := lookup(as_key(key), dict.fromkeys(keys)):
                raise ValueError(
                    f"{judge.__name__} has placed the rows by {spell(found)}, so that cannot be "
                    "updated. Write the rows again with their new values."
                )

    def clear(self) -> None:
        slots = self._timeline.slots_of(self._timeline.held_ids()) if self.keeper else None
        self.table.clear()
        if self.tree is not None:
            self.tree.rebuild()
        if self.keeper is not None and slots is not None:
            self.keeper.book.leases.end(EVERY_LEASE)
            self.keeper.book.review(slots)

    def repair(self) -> None:
        """Derive everything afresh from the rows, after a change was cut short."""
        self.table.repair()
        if self.tree is not None:
            self.tree.rebuild()
        if self.keeper is not None:
            self.keeper.book.rebuild()

    @functools.cached_property
    def reader(self) -> Reader:
        if self.is_plain:
            return self.plain_reader
        if max((view.skip_last for view in self._views), default=0) != self._weighing.skip_last:
            raise ValueError("A view's skip_last has changed. Set that before the first write.")
        return Reader(self.table, self._views, self._slices, self._config.decodes, self._group)

    @functools.cached_property
    def _view_reader(self) -> Reader:
        return (
            Reader(self.table, self._views, None, self._config.decodes)
            if self._slices or self._group
            else self.reader
        )

    def forget_readers(self) -> None:
        """A view's settings are about to change."""
        for name in ("reader", "_view_reader"):
            vars(self).pop(name, None)

    def read(self, ids: np.ndarray) -> Gathered:
        """These held rows, through the views and without the marks of slices."""
        reader, plan = self._view_reader, Plan(ids)
        if reader.trails.is_needed:  # with randomness of its own, since a sampler may be calling
            randomness = Randomness()
            plan = reader.trails.follow(
                plan, self._new_rows(randomness), randomness.for_views(0, 0, 0)
            )
        if self._interleaving is not None:
            self._interleaving.look()
        return reader.gather(plan, reuse=False)

    def is_tuned(self, window: int) -> bool:
        alpha = self._prioritized.alpha if self._prioritized is not None else 0.0
        return self.tree is None or self.tree.is_tuned(alpha, window)

    def tune(self, window: int) -> None:
        """Weigh every row for this slice length and the sampler's present alpha."""
        if self.tree is not None:
            self.tree.tune(self._prioritized.alpha if self._prioritized else 0.0, window)

    def complete(self, plan: Plan, request: Request) -> Plan:
        """Widen the anchors into slices, and follow the views' taps."""
        if self._slices is not None:
            plan = self._slice(plan.ids, plan.weights, request)
        elif self._config.token_budget is not None:
            plan = token_budget.trimmed(self.table, plan, request, self._config.token_budget)
        if self._interleaving is not None:
            self._interleaving.look()
        return (
            self.follow(plan, request) if self.reader.trails.is_needed and len(plan.ids) else plan
        )

    def follow(self, plan: Plan, request: Request) -> Plan:
        trails = self.reader.trails
        if not trails.is_needed:
            return plan
        if not trails.is_random:
            return trails.follow(plan, self.rows, None)
        self.rows.slice_len = request.window
        rng = self._randomness.for_views(request.key, request.position, request.start)
        return trails.follow(plan, self.rows, rng)

    def _slice(self, anchors: np.ndarray, weights: np.ndarray | None, request: Request) -> Plan:
        assert self._slices is not None
        window, unchecked = request.window, self._weighing.crossing or self._are_whole
        ids, steps, all_whole = self._timeline.slices(anchors, window, unchecked)
        if all_whole:
            return Plan(ids, steps, weights)
        if not self._slices.strict_length:
            if steps.max() == 1 and request.order is None:
                self._short.look_for_interleaving(window)
            return Plan(ids, steps, weights)
        whole = steps == window
        if request.order is None:
            self._short.explain(window)
            raise ValueError(
                f"{type(self._sampler).__name__}.draw returned row {anchors[~whole][0]}, whose "
                f"episode has no {window} steps from there on. Check with rows.episode(), "
                "or pad with strict_length=False."
            )
        return self._slice(anchors[whole], None, request)  # update_rows has split a window
