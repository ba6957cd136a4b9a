"""Queues, groups and rules beside a slow, obvious model: a Python list of rows, oldest first."""

import copy
import tempfile
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rbpipe
from rbpipe import LazyMemmapStorage, LazyTensorStorage, NothingToSample

BATCH, GROUP, USES, LAG, BUDGET = 4, 2, 2, 1, 8
SAMPLERS = {
    "queue": rbpipe.QueueSampler,
    "group queue": lambda: rbpipe.GroupSampler("group", GROUP, queue=True),
    "groups": lambda: rbpipe.GroupSampler("group", GROUP),
    "uniform": rbpipe.RandomSampler,
    "prioritized": lambda: rbpipe.PrioritizedSampler(alpha=1, beta=1, eps=0),
    "epochs": rbpipe.SamplerWithoutReplacement,
}
RULES = {
    "uses": lambda: rbpipe.MaxUses(USES),
    "stale": lambda: rbpipe.MaxStaleness(LAG),
    "best": lambda: rbpipe.KeepBest("score"),
}
STORAGES = {
    "ram": LazyTensorStorage,
    "shared on disk": lambda *a, **k: LazyMemmapStorage(*a, shared=True, **k),
}


@dataclass
class Row:
    serial: int
    group: int
    score: int
    policy_version: int
    length: int
    used: int = 0

    @property
    def tokens(self):
        return [self.serial] * self.length

    def fields(self):
        names = ("serial", "group", "score", "policy_version")
        tokens = torch.tensor(self.tokens, dtype=torch.int64)
        return {name: getattr(self, name) for name in names} | {"tokens": tokens}


NEW_ROW = st.tuples(
    st.integers(0, 3), st.integers(0, 4), st.sampled_from([0, 0, 1, 2]), st.integers(0, 4)
)


class Machine(RuleBasedStateMachine):
    sampler = ""

    @initialize(
        capacity=st.integers(BATCH, 10),
        rules=st.sets(st.sampled_from(list(RULES))),
        prefetch=st.sampled_from([0, 2]),
        budget=st.sampled_from([None, BUDGET]),
        storage=st.sampled_from(list(STORAGES)),
    )
    def start(self, capacity, rules, prefetch, budget, storage):
        self.is_queue, self.size = "queue" in self.sampler, GROUP if "group" in self.sampler else 1
        refused = {"uses", "best"} if self.is_queue else {"best"} if self.size > 1 else set()
        self.rules = sorted(rules - refused) or ([] if refused else ["best"])
        self.capacity, self.prefetch, self.budget = capacity, prefetch, budget
        self.rows, self.ever, self.ids, self.dropped = [], {}, {}, Counter()
        self.version, self.serial, self.is_finished = 2, 0, False
        self.buffer = self.make(storage)
        self.buffer.version = self.version

    def make(self, storage):
        return rbpipe.ReplayBuffer(
            storage=STORAGES[storage](self.capacity, ragged=["tokens"]),
            sampler=SAMPLERS[self.sampler](),
            retention=[RULES[name]() for name in self.rules],
            batch_size=BATCH,
            prefetch=self.prefetch,
            token_budget=self.budget,
            seed=0,
        )

    def groups(self, rows=None):
        """By their oldest rows."""
        found = {}
        for row in self.rows if rows is None else rows:
            found.setdefault(row.group if self.size > 1 else row.serial, []).append(row)
        return list(found.values())

    def whole(self):
        """In the order in which they became so."""
        groups = [group for group in self.groups() if len(group) == self.size]
        return sorted(groups, key=lambda group: group[-1].serial)

    def drop(self, rows, cause=None):
        self.rows = [row for row in self.rows if row not in rows]
        self.dropped[cause] += len(rows)

    def is_stale(self, row):
        return "stale" in self.rules and self.version - row.policy_version > LAG

    def plan_write(self, new):
        """The error that the write gets, or the rows that leave for it."""
        if any(len(group) > self.size for group in self.groups(self.rows + new)):
            return "would have"
        new = [row for row in new if not self.is_stale(row)]
        if (lacking := len(self.rows) + len(new) - self.capacity) <= 0:
            return []
        if "best" in self.rules:
            return sorted(self.rows + new, key=lambda row: (row.score, -row.serial))[:lacking]
        if not (self.is_queue or self.size > 1):
            return (self.rows + new)[:lacking]
        if len(new) > self.capacity:
            return "never fit"
        if self.is_queue and self.size * len(self.whole()) >= BATCH:
            return "room in the queue"
        leaving, joined = [], {row.group for row in new}
        for group in self.groups():
            is_spared = group[0].group in joined or (self.is_queue and len(group) == self.size)
            leaving += group if len(leaving) < lacking and not is_spared else []
        return leaving if len(leaving) >= lacking else "wait for each other"

    @precondition(lambda self: not self.is_finished)
    @rule(steps=st.lists(NEW_ROW, min_size=1, max_size=6), spread=st.booleans())
    def write(self, steps, spread):
        first, new = self.serial, []
        for number, (group, score, lag, length) in enumerate(steps):
            self.serial += 1
            group = first // 4 + group if spread else 1000 + (first + number) // GROUP
            new.append(Row(self.serial, group, score, self.version - lag, length))
        outcome, fields = self.plan_write(new), [row.fields() for row in new]
        if isinstance(outcome, str):
            with pytest.raises((ValueError, TimeoutError), match=outcome):
                self.buffer.extend(fields, timeout=0)
            return
        slots = self.buffer.extend(fields, timeout=0)
        self.ever |= {row.serial: row for row in new}
        incomplete = [row for group in self.groups() if len(group) < self.size for row in group]
        self.dropped["incomplete"] += sum(row in incomplete for row in outcome)
        self.rows += new
        self.drop([row for row in new if self.is_stale(row)], "MaxStaleness")
        self.drop(outcome, "KeepBest" if "best" in self.rules else None)
        stored = [
            self.buffer[slot]["serial"].item() if slot >= 0 else None for slot in slots.tolist()
        ]
        assert stored == [row.serial if row in self.rows else None for row in new]

    @rule()
    def raise_the_version(self):
        self.version = self.buffer.version = self.version + 1
        for group in self.groups():
            self.drop(group if any(map(self.is_stale, group)) else [], "MaxStaleness")

    @precondition(lambda self: self.is_queue and self.serial > 12)
    @rule()
    def finish(self):
        self.buffer.finish()
        self.is_finished = True

    @precondition(lambda self: self.serial % 5 == 0)
    @rule()
    def empty(self):
        self.buffer.empty()
        self.drop(self.rows)

    def next_in_line(self):
        """None if the queue must wait."""
        rows, groups = [], self.whole()
        for group in groups:
            tokens = sum(row.length for row in rows + group)
            if len(rows) == BATCH or tokens > (self.budget or tokens):
                return rows
            rows += group
        return rows if len(rows) == BATCH or (self.is_finished and rows) else None

    @rule(by_a_loop=st.booleans())
    def take(self, by_a_loop):
        expected = self.next_in_line() if self.is_queue else None
        uses = sum(USES - row.used for group in self.whole() for row in group)
        try:
            is_ready = expected if self.is_queue else False
            batch = (
                next(iter(self.buffer))
                if by_a_loop and is_ready and not self.prefetch
                else self.buffer.sample(timeout=0)
            )
        except (TimeoutError, NothingToSample, rbpipe.BufferFinished):
            lacks_uses = "uses" in self.rules and self.sampler != "epochs" and uses < BATCH
            assert expected is None if self.is_queue else lacks_uses or not self.whole()
            return
        rows = [self.ever[serial] for serial in batch["serial"].flatten().tolist()]
        self.check(batch, rows)
        assert rows == expected or not self.is_queue
        for row in rows:
            row.used += 1
            assert row.used <= (1 if self.is_queue else USES if "uses" in self.rules else row.used)
        if self.is_queue:
            self.drop(rows)
        elif "uses" in self.rules:
            self.drop([row for row in self.rows if row.used == USES], "MaxUses")
        if self.sampler == "prioritized":
            self.buffer.update_priority(batch, batch["score"] + 1.0)

    def check(self, batch, rows):
        assert not any(map(self.is_stale, rows))
        assert self.prefetch or all(row in self.rows for row in rows)
        assert sum(row.length for row in rows) <= (self.budget or 99)
        assert len(rows) == BATCH or self.budget or self.is_finished or self.sampler == "epochs"
        if self.size > 1:
            assert batch.shape == (len(rows) // GROUP, GROUP)
            assert batch["group"].eq(batch["group"][:, :1]).all()
            assert (batch["serial"].diff() > 0).all()
        for seen, row in zip(batch.reshape(-1), rows, strict=True):
            assert seen["tokens"][~seen["tokens_is_pad"]].tolist() == row.tokens
            assert seen["row_id"] == self.ids[row.serial]
        if "stale" in self.rules and not self.prefetch:
            lags = [self.version - row.policy_version for row in rows]
            assert self.buffer.stats()["lag_max"] == max(lags)

    @rule(storage=st.sampled_from(list(STORAGES)), way=st.sampled_from(["disk", "state", "copy"]))
    def save_and_load(self, storage, way):
        old, self.buffer = self.buffer, self.make(storage)
        if way == "disk":
            with tempfile.TemporaryDirectory() as folder:
                old.dumps(folder)
                self.buffer.loads(folder)
        elif way == "copy" and not old.storage.shared:
            self.buffer = copy.deepcopy(old)
        else:
            self.buffer.load_state_dict(old.state_dict())
        twin = self.make("ram")
        twin.load_state_dict(old.state_dict())
        assert self.next_ids(twin) == self.next_ids(old)
        old.close()
        twin.close()

    @staticmethod
    def next_ids(buffer):
        try:
            return [buffer.sample(timeout=0)["row_id"].tolist() for _ in range(2)]
        except (TimeoutError, NothingToSample, rbpipe.BufferFinished):
            return None

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()

    @invariant()
    def holds_the_same_rows(self):
        stats = self.buffer.stats()
        assert (len(self.buffer), self.buffer.version) == (len(self.rows), self.version)
        assert stats.get("queue_depth", 0) == self.is_queue * self.size * len(self.whole())
        for name, count in self.dropped.items():
            assert name is None or stats.get(f"dropped/{name}", 0) == count, name
        if self.rows:
            stored = self.buffer[:]
            stored = stored[stored["row_id"].argsort()]
            assert stored["serial"].tolist() == [row.serial for row in self.rows]
            for row, row_id in zip(self.rows, stored["row_id"].tolist(), strict=True):
                assert self.ids.setdefault(row.serial, row_id) == row_id
            assert len(set(self.ids.values())) == len(self.ids)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("examples", [40, pytest.param(800, marks=pytest.mark.soak)])
def test_the_buffer_keeps_and_hands_out_the_rows_that_a_list_would(sampler, examples):
    machine = type("Machine", (Machine,), {"sampler": sampler})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )
