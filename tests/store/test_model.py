"""The buffer beside a slow, obvious model: a Python list of rows for each stream."""

import copy
import tempfile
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
from rbpipe import FrameStack, LazyMemmapStorage, LazyTensorStorage, NothingToSample, NStep
from tests.support import TorchStorage

WINDOW, BATCH, GAMMA, FRAMES, ALPHA, BETA = 3, 6, 0.5, 3, 0.7, 0.5
PRIORITIES = {"alpha": ALPHA, "beta": BETA, "eps": 0.0}
SLICES = {"slice_len": WINDOW, "truncated_key": None}
PADDED, CROSSING = {**SLICES, "strict_length": False}, {**SLICES, "cross_episodes": True}
MIXED = {**PRIORITIES, "max_fraction": 0.75}
SAMPLERS = {
    "uniform": lambda: rbpipe.RandomSampler(),
    "epochs": lambda: rbpipe.SamplerWithoutReplacement(),
    "prioritized": lambda: rbpipe.PrioritizedSampler(**PRIORITIES),
    "slices": lambda: rbpipe.SliceSampler(**SLICES),
    "padded": lambda: rbpipe.SliceSampler(**PADDED),
    "slice epochs": lambda: rbpipe.SliceSamplerWithoutReplacement(**SLICES),
    "tiles": lambda: rbpipe.SliceSamplerWithoutReplacement(overlap=False, **PADDED),
    "prioritized slices": lambda: rbpipe.PrioritizedSliceSampler(**PRIORITIES, **SLICES),
    "prioritized padded": lambda: rbpipe.PrioritizedSliceSampler(**PRIORITIES, **PADDED),
    "crossing epochs": lambda: rbpipe.SliceSamplerWithoutReplacement(**CROSSING),
    "prioritized mixed crossing": lambda: rbpipe.PrioritizedSliceSampler(**MIXED, **CROSSING),
    "prioritized mixed padded": lambda: rbpipe.PrioritizedSliceSampler(**MIXED, **PADDED),
}
OFFSETS, SKIP, NO_GOAL = (1, -2, 0, 3), 2, -1


def hits(achieved, desired):
    return 64.0 * (achieved == desired)


def timed(skip_last):
    offsets = dict.fromkeys(["action", "timestep", "return_to_go"], OFFSETS)
    window = rbpipe.Window(offsets, pad="zero" if skip_last else "edge", skip_last=skip_last)
    return [window, rbpipe.Timestep(), rbpipe.ReturnToGo(GAMMA)]


def with_goals():
    return [
        rbpipe.Hindsight(hits, achieved="achieved", desired="desired", fraction=0.7),
        rbpipe.Goal("action", "goal", future=0.5, current=0.2, random=0.3),
        rbpipe.Select(["serial", "observation", "desired", "next"]),
    ]


STORAGES = {
    "ram": LazyTensorStorage,
    "twins": lambda *a, **k: LazyTensorStorage(*a, share_next=True, **k),
    "disk": LazyMemmapStorage,
    "shared": lambda *a, **k: LazyTensorStorage(*a, shared=True, share_next=True, **k),
    "compressed": lambda *a, **k: LazyTensorStorage(*a, compress=["observation", "action"], **k),
    "compressed twins": lambda *a, **k: LazyMemmapStorage(
        *a, shared=True, share_next=True, compress=["observation"], **k
    ),
    "torch": TorchStorage,
}


@dataclass
class Row:
    serial: int
    observation: int
    following: int
    end: str
    cut: bool
    reward: float
    text: str
    episode: int | None
    priority: float = 1.0


def as_fields(row):
    following = {
        "observation": row.following,
        "achieved": row.serial,
        "reward": row.reward,
        "terminated": row.end == "terminated",
        "truncated": row.end == "truncated",
    }
    fields = {"serial": row.serial, "observation": row.observation, "text": row.text}
    fields |= {"action": row.serial, "desired": NO_GOAL}
    return fields | {"next": following} | ({} if row.episode is None else {"episode": row.episode})


def stacked(rows):
    first = rows[0]
    return {k: stacked([r[k] for r in rows]) for k in first} if isinstance(first, dict) else rows


STEP = st.tuples(st.sampled_from(["", "", "", "", "terminated", "truncated"]), st.integers(0, 9))


class Machine(RuleBasedStateMachine):
    sampler = ""

    @initialize(
        length=st.integers(1, 9),
        streams=st.sampled_from([None, 1, 2, 3]),
        storage=st.sampled_from(list(STORAGES)),
        nstep=st.booleans(),
        frames=st.booleans(),
        text=st.booleans(),
        trajectories=st.booleans(),
        prefetch=st.sampled_from([0, 2]),
        views=st.sampled_from(["", "timed", "skipping", "goals"]),
    )
    def start(self, length, streams, storage, nstep, frames, text, trajectories, prefetch, views):
        self.views = views
        self.length, self.streams, self.frames, self.text = length, streams, frames, text
        self.wants_nstep, self.trajectories, self.prefetch = nstep, trajectories, prefetch
        self.history = [[] for _ in range(streams or 1)]
        self.tails, self.closed = [0] * len(self.history), [False] * len(self.history)
        self.serial, self.batches, self.ids = 0, [], {}
        self.planned = []  # for each batch that is planned ahead, the model as it was then
        self.buffer = self.make(storage)

    @property
    def window(self):
        return 1 if self.sampler in ("uniform", "epochs", "prioritized") else WINDOW

    @property
    def nstep(self):
        return self.wants_nstep and self.window == 1

    @property
    def prioritized(self):
        return "prioritized" in self.sampler

    @property
    def padded(self):
        return "padded" in self.sampler or self.sampler == "tiles"

    @property
    def crossing(self):
        return "crossing" in self.sampler

    @property
    def skip(self):
        return SKIP * (self.views == "skipping" and not (self.padded or self.crossing))

    def make(self, storage):
        more = with_goals() if self.views == "goals" else timed(self.skip) if self.views else []
        shape = {"ndim": 2, "streams": self.streams} if self.streams else {}
        return rbpipe.ReplayBuffer(
            storage=STORAGES[storage](self.length * len(self.history), **shape),
            sampler=SAMPLERS[self.sampler](),
            views=[NStep(WINDOW, GAMMA)] * self.nstep
            + [FrameStack("observation", FRAMES)] * self.frames
            + more,
            batch_size=BATCH,
            prefetch=self.prefetch,
            seed=0,
        )

    def held(self):
        """Each held row by its serial number, with its stream's history and its place there."""
        return {
            rows[at].serial: (rows, at)
            for rows, tail in zip(self.history, self.tails, strict=True)
            for at in range(tail, len(rows))
        }

    def rows_held(self):
        return [rows[at] for rows, at in self.held().values()]

    @staticmethod
    def continues(rows, at):
        if not 0 < at < len(rows) or rows[at].episode != rows[at - 1].episode:
            return False
        return not rows[at].cut and not rows[at - 1].end

    def run_from(self, rows, at, most=10**6):
        run = [rows[at]]
        while len(run) < most and self.continues(rows, at + len(run)):
            run.append(rows[at + len(run)])
        return run

    def slice_from(self, rows, at):
        return rows[at : at + WINDOW] if self.crossing else self.run_from(rows, at, self.window)

    def anchors(self):
        """Each with the priority of its slice."""
        found, held = {}, self.held()
        for serial, (rows, at) in held.items():
            into = 0
            while self.continues(rows, at - into) and rows[at - into - 1].serial in held:
                into += 1
            priorities = [row.priority for row in self.slice_from(rows, at)]
            whole = len(priorities) == self.window
            if self.sampler == "tiles":
                legal = into % WINDOW == 0
            elif self.skip:
                legal = len(self.run_from(rows, at)) >= self.window + SKIP
            else:
                legal = whole or (self.padded and not into)
            if legal:
                mixed = 0.75 * max(priorities) + 0.25 * sum(priorities) / len(priorities)
                found[serial] = mixed if "mixed" in self.sampler else priorities[0]
        return found

    def new_row(self, stream, end, twist):
        self.serial += 1
        rows = self.history[stream]
        observation = rows[-1].following if rows and not rows[-1].end and twist else -self.serial
        text = f"é{self.serial}" if twist % 2 else "same"
        cut, episode = self.closed[stream], None
        if self.trajectories:
            episode = rows[-1].episode if rows and not cut and twist != 1 else self.serial
        row = Row(self.serial, observation, self.serial, end, cut, twist / 4, text, episode)
        self.closed[stream] = False
        rows.append(row)
        fields = as_fields(row)
        return fields if self.text else {k: v for k, v in fields.items() if k != "text"}

    def after_write(self, serial_before):
        for stream, rows in enumerate(self.history):
            self.tails[stream] = max(self.tails[stream], len(rows) - self.length)
        old = [row.priority for row in self.rows_held() if row.serial <= serial_before]
        for row in self.rows_held():
            if row.serial > serial_before:
                row.priority = max(old, default=1.0)

    @rule(step=STEP, stream=st.integers(0, 2))
    def add(self, step, stream):
        stream, before = stream % len(self.history), self.serial
        slot = self.buffer.add(self.new_row(stream, *step), stream=stream if self.streams else None)
        assert self.buffer[slot]["serial"] == self.serial
        self.after_write(before)

    @rule(steps=st.lists(STEP, min_size=1, max_size=14), everywhere=st.booleans())
    def extend(self, steps, everywhere):
        before, everywhere = self.serial, everywhere and self.streams
        streams = range(self.streams) if everywhere else [len(self.history) - 1]
        each = [stacked([self.new_row(stream, *step) for step in steps]) for stream in streams]
        if everywhere:
            self.buffer.extend(stacked(each))
        else:
            self.buffer.extend(each[0], stream=streams[0] if self.streams else None)
        self.after_write(before)

    @precondition(lambda self: self.streams)
    @rule(step=STEP, mask=st.lists(st.booleans(), min_size=3, max_size=3))
    def add_masked(self, step, mask):
        mask, before = [True, *mask[1 : self.streams]][::-1], self.serial
        rows = {stream: self.new_row(stream, *step) for stream, on in enumerate(mask) if on}
        filler = rows[self.streams - 1]
        self.buffer.add(stacked([rows.get(s, filler) for s in range(self.streams)]), mask=mask)
        self.after_write(before)

    @precondition(lambda self: self.held())
    @rule()
    def refused_write(self):
        with pytest.raises(ValueError, match="lacks"):
            self.buffer.extend({"serial": [1, 2]}, stream=0 if self.streams else None)

    @rule()
    def end_episodes(self):
        self.buffer.end_episodes()
        self.closed = [True] * len(self.history)

    @precondition(lambda self: self.serial % 3 == 0)
    @rule()
    def empty(self):
        self.buffer.empty()
        self.history, self.tails = [[] for _ in self.history], [0] * len(self.history)
        self.planned = []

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
        if self.anchors() and not old.sampler.exhausts:
            assert self.take_planned()["row_id"].equal(old.sample()["row_id"])
        old.close()

    @rule(
        sampler=st.sampled_from(list(SAMPLERS)),
        storage=st.sampled_from(list(STORAGES)),
        spare=st.integers(0, 4),
    )
    def load_into_another_sampler_and_capacity(self, sampler, storage, spare):
        longest = max(len(rows) - tail for rows, tail in zip(self.history, self.tails, strict=True))
        length = max(longest, 1) + spare
        if not (self.prioritized and "prioritized" in sampler):
            for row in self.rows_held():
                row.priority = 1.0
        self.length = length + ((sampler, length) == (self.sampler, self.length))
        self.sampler, self.batches, self.ids, self.planned = sampler, [], {}, []
        with self.buffer as old:
            self.buffer = self.make(storage)
            self.buffer.load_state_dict(old.state_dict())

    @precondition(lambda self: self.anchors())
    @rule()
    def sample(self):
        self.batches.append(self.take_planned())

    def take_planned(self):
        """A batch shows the rows as they were when it was planned."""
        now = copy.copy(self)
        now.history, now.tails = copy.deepcopy(self.history), list(self.tails)
        self.planned += [now] * (self.prefetch + 1 - len(self.planned))
        then, batch = self.planned.pop(0), self.buffer.sample()
        if not self.buffer.sampler.exhausts:  # an epoch's anchors are those of its own start
            assert set(batch["serial"][:: self.window].tolist()) <= set(then.anchors())
        then.check(batch, then.anchors())
        return batch

    @precondition(lambda self: self.prioritized and self.held())
    @rule()
    def favour_the_oldest_rows(self):
        for stream, (rows, tail) in enumerate(zip(self.history, self.tails, strict=True)):
            for row in rows[tail : tail + 1]:
                row.priority = 10.0 + stream
                self.buffer.update_priority({"row_id": [self.ids[row.serial]]}, row.priority)

    @rule()
    def draw(self):
        anchors = self.anchors()
        if not anchors:
            with pytest.raises(NothingToSample):
                next(iter(self.buffer))
            return
        exhausts = self.buffer.sampler.exhausts
        batches = list(self.buffer) if exhausts else [self.buffer.sample(BATCH * 4)]
        if not exhausts:
            self.planned = []
        drawn = [s for batch in batches for s in batch["serial"][:: self.window].tolist()]
        assert sorted(drawn) == sorted(anchors) if exhausts else set(drawn) <= set(anchors)
        for batch in batches:
            self.check(batch, anchors)
        self.batches.append(batches[0])

    def check(self, batch, anchors):
        held, expected = self.held(), []
        for serial in batch["serial"][:: self.window].tolist():
            rows, at = held[serial]
            real = len(self.slice_from(rows, at))
            for step in range(self.window):
                place, seen = at + min(step, real - 1), batch[len(expected)]
                goal = self.checked_goals(seen, rows, place, at + real - 1)
                fields = self.expected(rows, place, goal)
                fields["row_id"] = self.ids[fields["serial"]] if step < real else -1
                if self.padded:
                    fields["collector", "mask"] = step < real
                if self.crossing:
                    fields["is_init"] = [not step or not self.continues(rows, place)]
                if self.prioritized:
                    weight = (min(anchors.values()) / anchors[serial]) ** (ALPHA * BETA)
                    fields["priority_weight"] = pytest.approx(weight, rel=1e-5)
                expected.append(fields)
        for key in expected[0]:
            assert batch.get(key).tolist() == [fields[key] for fields in expected], key

    def checked_goals(self, seen, rows, at, slice_end):
        """The views chose them, so the model says only what they may be. Returns Hindsight's."""
        if self.views != "goals":
            return NO_GOAL
        assert "action" not in seen.keys() and "text" not in seen.keys()  # noqa: SIM118
        future = [row.serial for row in self.run_from(rows, at)]
        goal, steps, desired = (seen[key].item() for key in ("goal", "goal_steps", "desired"))
        assert goal in self.held() if steps == -1 else goal == future[steps]
        assert desired in (NO_GOAL, *future[min(slice_end - at, len(future) - 1) :])
        return desired

    def expected(self, rows, at, goal):
        run = self.run_from(rows, at, WINDOW if self.nstep else 1)
        last = run[-1]
        rewards = [row.reward if goal == NO_GOAL else hits(row.serial, goal) for row in run]

        def frames(at):
            stack = [rows[at].observation]
            while len(stack) < FRAMES:
                at -= self.continues(rows, at)
                stack.insert(0, rows[at].observation)
            return stack

        fields = {
            "serial": rows[at].serial,
            "observation": frames(at) if self.frames else rows[at].observation,
            ("next", "observation"): (
                [*frames(at + len(run) - 1)[1:], last.following] if self.frames else last.following
            ),
            ("next", "reward"): sum(reward * GAMMA**k for k, reward in enumerate(rewards)),
            ("next", "terminated"): last.end == "terminated",
            ("next", "truncated"): last.end == "truncated",
        }
        if self.text and self.views != "goals":
            fields["text"] = rows[at].text
        if self.nstep:
            fields["steps_to_next_obs"] = len(run)
            fields["discount"] = 0 if last.end == "terminated" else GAMMA ** len(run)
        return fields | (self.windows(rows, at) if self.views in ("timed", "skipping") else {})

    def windows(self, rows, at):
        first = at
        while self.continues(rows, first):
            first -= 1
        episode = self.run_from(rows, first)
        wanted = [at - first + offset for offset in OFFSETS]
        steps = [min(max(step, 0), len(episode) - 1) for step in wanted]
        is_pad = [step != wish for step, wish in zip(steps, wanted, strict=True)]
        sums = [sum(row.reward * GAMMA**k for k, row in enumerate(episode[t:])) for t in steps]
        values = {"action": [episode[t].serial for t in steps], "timestep": steps}
        fields = {}
        for key, window in (values | {"return_to_go": sums}).items():
            shown = [0 if pad and self.skip else v for v, pad in zip(window, is_pad, strict=True)]
            fields |= {key: pytest.approx(shown), f"{key}_is_pad": is_pad}
        return fields

    def still_held(self, batch):
        held = self.held()
        pairs = zip(batch["serial"].tolist(), batch["row_id"].tolist(), strict=True)
        places = [held.get(serial) if row_id >= 0 else None for serial, row_id in pairs]
        return [(i, place[0][place[1]]) for i, place in enumerate(places) if place]

    @precondition(lambda self: self.batches and self.prioritized)
    @rule(data=st.data())
    def update_priority(self, data):
        batch = data.draw(st.sampled_from(self.batches))
        priorities = (torch.arange(len(batch)) * data.draw(st.integers(1, 9)) % 7 + 1) / 2
        self.buffer.update_priority(batch, priorities)
        for i, row in self.still_held(batch):
            row.priority = priorities[i].item()

    @precondition(lambda self: self.batches)
    @rule(data=st.data(), end=st.sampled_from([None, "", "truncated"]))
    def update_rows(self, data, end):
        batch = data.draw(st.sampled_from(self.batches))[:2].clone()
        batch["next", "reward"] = torch.tensor([8.0, 16.0])[: len(batch)]
        keys = [("next", "reward")]
        if end == "truncated":
            batch["next", "truncated"] = torch.ones(len(batch), dtype=torch.bool)
            batch["next", "terminated"] = torch.zeros(len(batch), dtype=torch.bool)
            keys += [("next", "truncated"), ("next", "terminated")]
        if self.views == "goals":
            with pytest.raises(ValueError, match="Hindsight"):
                self.buffer.update_rows(batch, keys)
            return
        if self.nstep:
            with pytest.raises(ValueError, match="NStep"):
                self.buffer.update_rows(batch, keys)
            batch = batch.exclude("steps_to_next_obs", "discount")
        self.buffer.update_rows(batch, keys)
        for i, row in self.still_held(batch):
            row.reward, row.end = 8.0 * (i + 1), end or row.end

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()

    @invariant()
    def holds_the_same_rows(self):
        rows = sorted(self.rows_held(), key=lambda row: row.serial)
        assert len(self.buffer) == len(rows)
        if not rows:
            return
        stored = self.buffer[:]
        order = stored["serial"].argsort().tolist()
        for key in stored.exclude("index", "row_id", "text").keys(True, True):
            wanted = [
                as_fields(r)[key] if isinstance(key, str) else as_fields(r)["next"][key[1]]
                for r in rows
            ]
            assert stored[key][order].tolist() == wanted, key
        for serial, row_id in zip(
            stored["serial"].tolist(), stored["row_id"].tolist(), strict=True
        ):
            assert self.ids.setdefault(serial, row_id) == row_id
        assert len(set(self.ids.values())) == len(self.ids)


@pytest.mark.filterwarnings(
    "error:These rows seem", "ignore:share_next", "ignore:.*sampling begins afresh"
)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("examples", [30, pytest.param(600, marks=pytest.mark.soak)])
def test_the_buffer_behaves_like_a_list_of_rows(sampler, examples):
    machine = type("Machine", (Machine,), {"sampler": sampler})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )
