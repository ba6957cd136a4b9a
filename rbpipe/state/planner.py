"""A sampler and its views over one table: from anchors to all the rows that a batch reads."""

import functools
from collections.abc import Callable

import numpy as np

from rbpipe.arguments import Key, as_key, spell
from rbpipe.keeping.keeper import Keeper
from rbpipe.keeping.leases import EVERY_LEASE
from rbpipe.sampling import budget, windows
from rbpipe.sampling.dice import Dice
from rbpipe.sampling.draw import Draw, Gathered
from rbpipe.sampling.interleaving import Interleaving
from rbpipe.sampling.orders import Picker
from rbpipe.sampling.plans import Plan, Request
from rbpipe.sampling.retention import keys_of
from rbpipe.sampling.rows import Rows
from rbpipe.sampling.samplers import is_own_code
from rbpipe.sampling.shortage import ShortEpisodes
from rbpipe.sampling.tree import Tree, Weighing
from rbpipe.schema import lookup
from rbpipe.state.setup import Setup
from rbpipe.state.writes import compile_packer
from rbpipe.storage.table import Table


class Planner:
    """A table, with all that a buffer's settings build on it. The caller holds the lock."""

    def __init__(self, table: Table, setup: Setup, wake: Callable[[], None]) -> None:
        sampler, views, slices, terms = setup.sampler, setup.views, setup.slices, setup.terms
        self.table, self._timeline, self._setup = table, table.timeline, setup
        self._sampler, self._views, self._slices = sampler, views, slices
        self._prioritized, self._group = setup.prioritized, terms.size if terms.groups else None
        self._weighing = weighing = Weighing(
            eps=self._prioritized.eps if self._prioritized else None,
            padded=slices is not None and not slices.strict_length,
            crossing=slices is not None and slices.cross_episodes,
            skip_last=max((view.skip_last for view in views), default=0),
            max_fraction=getattr(slices and self._prioritized, "max_fraction", None),
            slices=slices is not None,
        )
        self._skips_rows = bool(weighing.skip_last) or (terms.are_loose and not terms.is_queue)
        self.tree: Tree | None = None
        if self._prioritized or ((slices or self._skips_rows) and not sampler.exhausts):
            self.tree = Tree(table.directory, table.timeline, weighing)
        # The tree gives only anchors of whole slices, so their edges need no second look.
        self._are_whole = not (sampler.exhausts or weighing.padded or is_own_code(sampler, "draw"))
        self._dice, self._short = Dice(), ShortEpisodes(table, weighing)
        self.rows = self._new_rows(self._dice)
        self.picker = Picker(table, sampler, weighing, self.rows, self._dice, self._short)
        self.keeper = Keeper(table, self.tree, self.picker, terms, wake) if terms.apply else None
        # Whether a batch is just its anchors.
        self.is_plain = not (slices or views or setup.token_budget or self._group)
        reads_on = weighing.crossing or any(view.needs_episodes for view in views)
        self._interleaving = Interleaving(table) if reads_on else None
        self.plain_draw = Draw(table, decode=setup.decodes)
        self.pack = None if table.is_frozen else compile_packer(setup, table)

    def _new_rows(self, dice: Dice) -> Rows:
        return Rows(self.table, self.tree, dice, self._short.explain_nothing, self._skips_rows)

    def check_updatable(self, keys: list[Key]) -> None:
        terms, twins = self._setup.terms, self.table.twins
        for key in keys:
            if twins and (key in twins.keys or key not in self.table.offsets):
                raise ValueError(
                    f"{spell(key)} is stored once for two rows (share_next), so updating it would "
                    "change the neighbour too. Name only the other fields in share_next=[...]."
                )
        judges = [(type(rule), key) for rule in terms.rules for key in keys_of(rule)]
        for judge, key in judges + (
            [(type(terms.groups), terms.groups.key)] if terms.groups else []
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
    def draw(self) -> Draw:
        if self.is_plain:
            return self.plain_draw
        if max((view.skip_last for view in self._views), default=0) != self._weighing.skip_last:
            raise ValueError("A view's skip_last has changed. Set that before the first write.")
        return Draw(self.table, self._views, self._slices, self._setup.decodes, self._group)

    @functools.cached_property
    def _view_draw(self) -> Draw:
        return (
            Draw(self.table, self._views, None, self._setup.decodes)
            if self._slices or self._group
            else self.draw
        )

    def forget_draws(self) -> None:
        """A view's settings are about to change."""
        for name in ("draw", "_view_draw"):
            vars(self).pop(name, None)

    def read(self, ids: np.ndarray) -> Gathered:
        """These held rows, through the views and without the marks of slices."""
        draw, plan = self._view_draw, Plan(ids)
        if draw.trails.is_needed:  # with dice of its own, since a sampler may be calling
            dice = Dice()
            plan = draw.trails.follow(plan, self._new_rows(dice), dice.for_views(0, 0, 0))
        if self._interleaving is not None:
            self._interleaving.look()
        return draw.gather(plan, reuse=False)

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
        elif self._setup.token_budget is not None:
            plan = budget.trimmed(self.table, plan, request, self._setup.token_budget)
        if self._interleaving is not None:
            self._interleaving.look()
        return self.follow(plan, request) if self.draw.trails.is_needed and len(plan.ids) else plan

    def follow(self, plan: Plan, request: Request) -> Plan:
        trails = self.draw.trails
        if not trails.is_needed:
            return plan
        if not trails.is_random:
            return trails.follow(plan, self.rows, None)
        self.rows.slice_len = request.window
        rng = self._dice.for_views(request.key, request.position, request.start)
        return trails.follow(plan, self.rows, rng)

    def _slice(self, anchors: np.ndarray, weights: np.ndarray | None, request: Request) -> Plan:
        assert self._slices is not None
        window, unchecked = request.window, self._weighing.crossing or self._are_whole
        ids, steps, all_whole = windows.slices(self._timeline, anchors, window, unchecked)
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
