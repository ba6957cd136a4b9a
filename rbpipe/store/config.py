"""What a buffer is created with, and all that follows from it without any rows."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rbpipe.arguments import MOST_AT_ONCE, Key, KeyLike, as_key, count, optional_count, spell
from rbpipe.retention.policy import Policy
from rbpipe.rows.episodes import EpisodeRule
from rbpipe.rows.schema import Schema, declared_dtypes, spellings
from rbpipe.sampling import samplers
from rbpipe.sampling.samplers import PrioritizedSampler, RandomSampler, Sampler, slicing
from rbpipe.settings import Settable, owners_of
from rbpipe.storage import storages
from rbpipe.storage.layout import describe, kept_apart
from rbpipe.storage.share_next import twin_keys
from rbpipe.storage.storages import Storage
from rbpipe.storage.timeline import Geometry
from rbpipe.store.limiter import RateLimiter, check_capacity
from rbpipe.views import Jagged, NStep
from rbpipe.views.taps import history
from rbpipe.views.view import Tapped, View, settings_of, signature


class Config:
    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None,
        views: Sequence[View] | View | None,
        limiter: RateLimiter | None,
        dtypes: Mapping[Any, Any] | None,
        text: str,
        priority_key: KeyLike,
        retention: Any = None,
        token_budget: int | None = None,
    ) -> None:
        given = [views] if isinstance(views, View) else list(views or ())
        self.storage, self.sampler, self.limiter = storage, sampler or RandomSampler(), limiter
        expected = ("storage", storage, Storage), ("sampler", self.sampler, Sampler)
        for name, value, kind in (*expected, *(("view", view, View) for view in given)):
            if not isinstance(value, kind):
                raise TypeError(
                    f"The {name} must be an instance of one of rbpipe's, not {value!r}."
                )
        if text not in ("str", "ids"):
            raise ValueError(f"text is 'str' or 'ids', not {text!r}.")
        if storage.holds_objects and (dtypes or text != "str"):
            raise ValueError("dtypes and text set up columns, and ListStorage has none.")
        self._given_views, self.views = given, sorted(given, key=lambda view: view.precedence)
        self.dtypes: dict[Key, torch.dtype] = declared_dtypes(dtypes)
        self.decodes, self.priority_key = text == "str", as_key(priority_key)
        self.slices = slicing(self.sampler)
        self.prioritized = self.sampler if isinstance(self.sampler, PrioritizedSampler) else None
        self._priority_keys = spellings(self.priority_key) if self.prioritized else ()
        self.needs_episodes = bool(self.slices) or any(view.needs_episodes for view in given)
        self.token_budget = optional_count("token_budget", token_budget)
        in_order = self.is_in_order or storage.ndim == 2
        self.policy = Policy(self.sampler, retention, in_order, self.token_budget)
        self.note_views()
        self.check()

    @property
    def is_in_order(self) -> bool:
        return self.needs_episodes or bool(self.storage.share_next)

    @property
    def settables(self) -> list[Settable]:
        return [
            self.storage,
            self.sampler,
            *self.views,
            *filter(None, [self.limiter]),
            *self.policy.rules,
        ]

    def note_views(self) -> None:
        """Their first settings are what a position depends on: later they may anneal."""
        self._first_views = copy.deepcopy(list(map(signature, self._given_views)))
        self.first_settings = copy.deepcopy(list(map(settings_of, self.views)))

    def note_setting(self, view: View, name: str) -> None:
        """One that cannot anneal has changed, before the first write."""
        first = self._first_views[self._given_views.index(view)]
        first.pop(name, None)
        first |= {key: value for key, value in signature(view).items() if key == name}
        self.first_settings[self.views.index(view)] |= {name: settings_of(view).get(name)}

    def _meet_views(self, saved: Any) -> None:
        """A checkpoint whose views began as ours are now is of the same views."""
        if saved != self._first_views and saved == list(map(signature, self._given_views)):
            self.note_views()

    def restore_settings(self, header: Any) -> Callable[[], None]:
        """A call that takes on those that a run anneals."""
        self._meet_views(header["signature"]["views"])
        # Asked now, since in a mixture another buffer's load may set a view that both have.
        same_views = header["signature"]["views"] == self._first_views
        changes_views = same_views and header["views"] != self.annealed()

        def commit() -> None:
            if self.prioritized and "exponents" in header:
                exponents = self.prioritized.exponents
                exponents[0], exponents[1] = header["exponents"]
            if not changes_views:
                return
            saved = zip(self.views, self.first_settings, header["views"], strict=True)
            for view, first, annealed in saved:
                for name, value in copy.deepcopy(first | annealed).items():
                    object.__setattr__(view, name, value)
                for owner in owners_of(view):  # other buffers may have the same view
                    owner.note_changed_views()

        return commit

    def annealed(self) -> list[dict[str, Any]]:
        """For each view, the settings that have changed since then."""
        return [
            {name: now for name, now in settings_of(view).items() if first.get(name, ...) != now}
            for view, first in zip(self.views, self.first_settings, strict=True)
        ]

    def signature(self) -> dict[str, Any]:
        signature = {"sampler": samplers.signature(self.sampler), "views": self._first_views}
        signature |= {"terms": self.policy.signature()} if self.policy.applies else {}
        return signature | ({"token_budget": self.token_budget} if self.token_budget else {})

    def window(self, batch_size: int | None) -> int:
        """The length of a slice, or 1."""
        return samplers.slice_length(self.slices, batch_size) if self.slices and batch_size else 1

    def check(self) -> None:
        storage = self.storage
        storages.check(storage)
        samplers.check(self.sampler, draws=not self.policy.is_queue)
        check_capacity(self.limiter, storage.max_size)
        if storage.holds_objects and (self.slices or self.views):
            raise ValueError(
                "Slices and views read fields of neighbouring rows, and ListStorage knows no "
                "fields. Use LazyTensorStorage, or store each whole episode as one row."
            )
        nsteps = sum(isinstance(view, NStep) for view in self.views)
        if nsteps > 1:
            raise ValueError("A buffer takes one NStep, since each would replace the reward.")
        if nsteps and self.slices:
            raise ValueError(
                "NStep does not go with slices: a slice already holds the following rewards, which "
                "would be counted twice. Drop one of the two."
            )
        for view in self.views:
            count(f"{type(view).__name__}.skip_last", view.skip_last, 0, MOST_AT_ONCE)
        slices = self.slices
        is_loose = slices and (slices.cross_episodes or not slices.strict_length)
        if is_loose and any(view.skip_last for view in self.views):
            raise ValueError(
                "skip_last keeps batches away from the ends of episodes, which padded and crossing "
                "slices are there to reach. Drop one of the two."
            )
        if self.token_budget and (slices or not storage.ragged or self.sampler.drop_last):
            raise ValueError(
                "token_budget counts the items of ragged fields, and makes batches of any size. It "
                "needs ragged= on the storage, and goes with neither slices nor drop_last."
            )
        if self.policy.is_unordered and storage.share_next:
            raise ValueError("Set share_next before you create a buffer with retention rules.")
        if self.policy.size > storage.max_size:
            raise ValueError(
                f"A group of {self.policy.size} rows can never be whole, since "
                f"max_size={storage.max_size}. Raise that."
            )
        capacity = self.prioritized.max_capacity if self.prioritized else None
        if capacity is not None and capacity < storage.max_size:
            raise ValueError(
                f"max_capacity={capacity} is less than max_size={storage.max_size}. Leave it out: "
                "the sampler takes its size from the storage."
            )

    def check_batch_size(self, rows: int) -> None:
        if rows % self.policy.size:
            raise ValueError(
                f"The batch size counts rows, so GroupSampler's size={self.policy.size} must "
                f"divide it, and it is {rows}."
            )
        if self.policy.is_queue and rows > self.storage.max_size:
            raise ValueError(
                f"A queue with max_size={self.storage.max_size} can never give a batch of {rows} "
                "rows. Raise max_size."
            )

    def check_joinable(self, what: str, mend: str) -> None:
        is_jagged = any(isinstance(view, Jagged) for view in self.views)
        if self.policy.watches_batches or self.policy.groups or self.token_budget or is_jagged:
            raise ValueError(
                f"{what} of set sizes, so it goes with no queue, groups, token budget, Jagged or "
                f"rule that acts at hand-out. KeepBest and Reservoir work. {mend}."
            )

    def priority_field(self, schema: Schema) -> Key | None:
        """The field that gives written rows their priorities."""
        for key in self._priority_keys:
            if key in schema.fields:
                return key
        return None

    def check_prioritized(self) -> None:
        if self.prioritized is None:
            raise TypeError(
                f"{type(self.sampler).__name__} has no priorities. Use PrioritizedSampler or "
                "PrioritizedSliceSampler."
            )

    def rule_for(self, schema: Schema) -> EpisodeRule:
        if self.policy.is_unordered:
            return EpisodeRule()
        if self.storage.device is not None and not self.needs_episodes:
            return EpisodeRule()  # reading the flags back would make every write wait for the GPU
        keys = (self.slices.traj_key, self.slices.end_key) if self.slices else (None, None)
        own = self.slices.episode_keys(schema.fields.keys()) if self.slices else None
        rule = EpisodeRule.resolve(schema, *keys) if own is None else EpisodeRule.of(schema, *own)
        named = [schema.field(k, type(v).__name__).key for v in self.views for k in v.end_keys]
        rule = EpisodeRule(tuple(dict.fromkeys((*rule.ends, *named))), rule.trajectory)
        if self.needs_episodes and not rule.keys:
            raise ValueError(
                "Slices and views need to know where episodes end, and the rows have no "
                "trajectory key or end flag. Write ('next', 'done') or 'episode' with each row, or "
                "name your own field with the slice sampler's traj_key= or end_key=."
            )
        return rule

    def lay_out(self, schema: Schema, streams: int, least_history: int) -> Any:
        """The description of a table for such rows."""
        self.check()
        streams = self.storage.max_size if self.policy.is_unordered else streams
        length = self.storage.max_size // streams
        if not length:
            raise ValueError(f"max_size={self.storage.max_size} is less than {streams} streams.")
        check_capacity(self.limiter, length * streams)
        twins, rule = twin_keys(schema, self.storage.share_next), self.rule_for(schema)
        earlier = max(map(history, Tapped(schema, self.views).taps.values()), default=0)
        # A new row is compared with the one before it, which must not lie in the same cell.
        cells = max(length + max(earlier, least_history), 1 + self.needs_episodes)
        geometry = Geometry(streams, length, cells)
        apart = kept_apart(schema, self.storage.compress, rule)
        named = schema.fields_under(list(self.storage.ragged), "ragged")
        if unlike := set(named).symmetric_difference(schema.ragged):
            raise ValueError(
                f"These rows and the storage differ on whether {spell(min(unlike))} is ragged. "
                "Give ragged= the same fields as where they were saved."
            )
        return describe(geometry, schema, twins, rule, apart, self.policy.is_unordered)
