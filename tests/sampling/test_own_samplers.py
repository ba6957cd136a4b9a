"""The examples of docs/extending.md, and what any sampler of a user's can rely on."""

import itertools
import multiprocessing
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from scipy.stats import chisquare

import rbpipe
from rbpipe import LazyTensorStorage, NothingToSample, NStep, ReplayBuffer, ReplayLoader, Sampler
from tests.ranks import on_two_ranks
from tests.support import episodes_of, filled, flat, numbered, plain, transitions

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
page = sys.modules["extending"] = types.ModuleType("extending")
exec("\n".join(EXAMPLES), vars(page))


def drawing(draw, base=Sampler, **keywords):
    return type("Mine", (base,), {"draw": lambda self, *args: draw(*args)})(**keywords)


def seen_by(buffer_with, look):
    """What ``look(rows)`` returns inside a draw."""
    seen = []

    def draw(rows, count, rng):
        seen.append(look(rows))
        return rows.random_ids(count)

    buffer_with(drawing(draw)).sample(1)
    return seen[0]


def test_each_example_has_at_most_twenty_lines_and_imports_only_public_names():
    assert len(EXAMPLES) == 5
    for example in EXAMPLES:
        assert len(example.splitlines()) <= 20
        assert set(re.findall(r"rbpipe\.(\w+)", example)) <= set(rbpipe.__all__)


def test_recent_is_uniform_over_the_newest_rows_of_a_wrapped_ring():
    buffer = filled(numbered(25), 30, sampler=page.Recent(10))
    buffer.extend(numbered(12, 25))
    counts = buffer.sample(20_000)["x"].bincount()
    assert len(counts) == 37 and not counts[:27].any()
    assert chisquare(counts[27:]).pvalue > 0.001


@pytest.mark.parametrize("workers", [0, 1])
def test_the_previous_action_is_right_for_every_row_and_leaves_the_draw_uniform(workers):
    rows = transitions(23).set("action", torch.arange(23) + 100)
    views = [page.PreviousAction(), rbpipe.Window({"previous_action": [0, 1]})]
    buffer = filled(rows, 11, views=views, batch_size=11_000, prefetch=1)
    batch = next(iter(ReplayLoader(buffer, num_workers=workers)))
    x, (previous, following) = batch["x"], batch["previous_action"].T
    assert previous.equal(torch.where(x % 5 == 0, 0, x + 99))
    assert following.equal(torch.where((x % 5 == 4) | (x == 22), previous, x + 100))
    assert chisquare(x.bincount()[12:]).pvalue > 0.001


def test_by_rank_follows_the_power_law_and_weighs_against_it():
    buffer = filled(numbered(8), sampler=page.ByRank(alpha=0.7, beta=0.5))
    buffer.update_priority(torch.arange(8), 10.0 ** -torch.arange(8.0))
    batch, odds = buffer.sample(20_000), np.arange(1, 9) ** -0.7
    assert chisquare(batch["x"].bincount(), 20_000 * odds / odds.sum()).pvalue > 0.001
    expected = ((batch["x"] + 1) / 8) ** 0.35
    torch.testing.assert_close(batch["priority_weight"], expected)


def test_fresh_first_serves_each_new_slice_once_and_then_all_alike():
    buffer = filled(transitions(14, episode=7), 40, sampler=page.FreshFirst(slice_len=3))
    assert buffer.sample(12)["x"][::3].tolist() == [0, 3, 7, 10]
    buffer.extend(transitions(7, 14, episode=7))
    firsts = buffer.sample(30_006)["x"][::3]
    assert firsts[:2].tolist() == [14, 17]
    counts = firsts[2:].bincount()
    assert counts.nonzero().flatten().tolist() == [t for t in range(21) if t % 7 < 5]
    assert chisquare(counts[counts > 0]).pvalue > 0.001


SAMPLERS = {
    "recent": lambda: {"sampler": page.Recent(9), "views": NStep(2, 0.5)},
    "rank": lambda: {"sampler": page.ByRank()},
    "fresh": lambda: {"sampler": page.FreshFirst(slice_len=2)},
}


def made(name, shared=False, **keywords):
    storage = LazyTensorStorage(32, ndim=2, streams=2, shared=shared)
    return ReplayBuffer(storage=storage, batch_size=4, seed=0, **SAMPLERS[name](), **keywords)


def written(buffer, start=0, count=12):
    buffer.extend(torch.stack([transitions(count, start), transitions(count, start + 100)]))
    return buffer


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_batches_are_the_same_with_prefetch_workers_and_shared_memory(name):
    def batches(workers=0, **keywords):
        loader = ReplayLoader(
            written(made(name, **keywords)), batches_per_epoch=9, num_workers=workers
        )
        return list(map(plain, loader))

    assert batches() == batches(prefetch=3) == batches(workers=2) == batches(shared=True)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_run_that_writes_resumes_exactly(name, tmp_path):
    def run(buffer, steps):
        return [plain(written(buffer, 12 + 3 * step, 3).sample()) for step in steps]

    unbroken, resumed = written(made(name, prefetch=2)), made(name, prefetch=2)
    run(unbroken, range(3))
    unbroken.dumps(tmp_path)
    resumed.loads(tmp_path)
    assert run(resumed, range(3, 12)) == run(unbroken, range(3, 12))


def first_batches(rank):
    buffer = filled(numbered(1000), sampler=page.Recent(), batch_size=8, seed=rank)
    return flat(ReplayLoader(buffer, batches_per_epoch=2))


def test_two_ranks_share_the_batches_that_one_would_get():
    one = filled(numbered(1000), sampler=page.Recent(), batch_size=8)
    whole = torch.tensor(flat(ReplayLoader(one, batches_per_epoch=4))).reshape(2, 2, 8)
    assert on_two_ranks(first_batches) == [whole[:, rank].flatten().tolist() for rank in (0, 1)]


def test_a_config_names_a_users_sampler():
    parser = ArgumentParser()
    parser.add_class_arguments(ReplayBuffer, "buffer")
    text = """buffer:
      storage: {class_path: rbpipe.LazyTensorStorage, init_args: {max_size: 9}}
      sampler: {class_path: extending.Recent, init_args: {newest: 1}}"""
    buffer = parser.instantiate(parser.parse_string(text)).buffer
    buffer.extend(numbered(5))
    assert buffer.sample(3)["x"].tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (
            lambda rows, count, rng: np.arange(count),
            "Mine.draw gave the row id 0, which is not held",
        ),
        (lambda rows, count, rng: np.full(count, -1), "Mine.draw gave the row id -1"),
        (lambda rows, count, rng: rows.random_ids(1), "Mine.draw returned 1 row ids, where 2"),
        (lambda rows, count, rng: rng.random(count), "Mine.draw must be integers"),
        (lambda rows, count, rng: None, "Mine.draw must be integers"),
        (lambda rows, count, rng: (rows.random_ids(2), [1.0]), "Mine.draw must return one finite"),
        (lambda rows, count, rng: rows.ids([0, 5]), "ranks go from -5 to 4"),
        (lambda rows, count, rng: rows.priorities(rows.ids([0])), "subclass of PrioritizedSampler"),
    ],
)
def test_a_bad_draw_is_an_error_that_names_the_cause(draw, message):
    buffer = filled(numbered(5), 5, sampler=drawing(draw))
    buffer.extend(numbered(2))
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        buffer.sample(2)


def test_a_first_step_with_no_whole_slice_after_it_is_an_error():
    sampler = drawing(lambda rows, count, rng: rows.ids([3]), rbpipe.SliceSampler, slice_len=3)
    with pytest.raises(ValueError, match=r"Mine.draw returned row 3.*no 3 steps"):
        filled(transitions(10), sampler=sampler).sample(3)


def test_a_sampler_without_a_draw_is_refused():
    with pytest.raises(TypeError, match="needs a method draw"):
        filled(numbered(1), sampler=Sampler())


def test_an_empty_buffer_is_not_drawn_from():
    with pytest.raises(NothingToSample, match="empty"):
        ReplayBuffer(storage=LazyTensorStorage(1), sampler=drawing(None)).sample(1)


def test_ranks_go_by_age_in_streams_of_any_lengths():
    def uneven(sampler):
        buffer = ReplayBuffer(storage=LazyTensorStorage(16, ndim=2, streams=4), sampler=sampler)
        for stream, count in ((0, 2), (1, 7), (3, 3)):
            buffer.extend({"age": torch.arange(count).flip(0)}, stream=stream)
        return buffer

    ids, backwards, ages = seen_by(
        uneven,
        lambda rows: (
            ids := rows.ids(np.arange(9)),
            rows.ids(np.arange(-9, 0)),
            rows.read("age", ids),
        ),
    )
    assert ages.tolist() == [3, 2, 2, 1, 1, 1, 0, 0, 0]
    assert len(set(ids)) == 9 and ids.tolist() == backwards.tolist()


def test_rows_reads_any_field_and_knows_the_episodes_of_a_wrapped_ring():
    def wrapped(sampler):
        buffer = ReplayBuffer(storage=LazyTensorStorage(9, share_next=True), sampler=sampler)
        for step in transitions(12):
            buffer.add(step.set("word", str(int(step["x"]))).set("half", step["x"].bfloat16()))
        return buffer

    ids = np.array([[3, 4], [7, 11]])
    keys = ("word", "half", "next.observation")
    (first, last), (words, halves, following) = seen_by(
        wrapped, lambda rows: (rows.episode(ids), [rows.read(key, ids) for key in keys])
    )
    assert (first.tolist(), last.tolist()) == ([[3, 3], [5, 10]], [[4, 4], [9, 11]])
    assert (words.tolist(), halves.tolist()) == ([["3", "4"], ["7", "11"]], ids.tolist())
    assert following.tolist() == [[[4], [-4]], [[8], [12]]]


def test_two_calls_for_random_rows_in_one_draw_differ():
    first, second = seen_by(
        lambda sampler: filled(numbered(1000), sampler=sampler),
        lambda rows: [rows.random_ids(9).tolist() for _ in range(2)],
    )
    assert first != second


class Listing(Sampler):
    def __init__(self):
        self.held = set()

    def added(self, rows, ids):
        assert self.held.isdisjoint(ids.tolist())
        self.held.update(ids.tolist())

    def removed(self, rows, ids):
        assert self.held.issuperset(ids.tolist())
        self.held.difference_update(ids.tolist())

    def draw(self, rows, count, rng):
        return rows.random_ids(count)


@pytest.mark.filterwarnings("ignore:.*(afresh|fork)")
def test_the_hooks_keep_a_sampler_in_step_through_everything():
    buffer = filled(numbered(3), storage=LazyTensorStorage(5, shared=True), sampler=Listing())
    own = buffer.state_dict()

    def in_another_process():
        writer = multiprocessing.get_context("fork").Process(target=buffer.add, args=({"x": 1},))
        writer.start()
        writer.join()

    changes = [
        lambda: buffer.extend(numbered(4)),
        lambda: buffer.extend(numbered(17)),
        in_another_process,
        lambda: (buffer.empty(), buffer.add({"x": 1})),
        lambda: buffer.load_state_dict(filled(numbered(4), 9).state_dict()),
        lambda: buffer.load_state_dict(own),
    ]
    for change, next_change in itertools.permutations(changes, 2):
        change()
        next_change()
        buffer.sample(1)
        assert buffer.sampler.held == set(buffer[:]["row_id"].tolist())


def in_turn(rows, count, rng):
    served = rows.state("served")
    served += count
    return rows.ids(np.arange(served - count, served) % len(rows))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_samplers_arrays_are_shared_between_processes_and_saved():
    def make():
        return ReplayBuffer(storage=LazyTensorStorage(9, shared=True), sampler=drawing(in_turn))

    buffer, restored = make(), make()
    buffer.extend(numbered(9))
    other = multiprocessing.get_context("fork").Process(target=buffer.sample, args=(2,))
    other.start()
    other.join()
    assert buffer.sample(2)["x"].tolist() == [2, 3]
    restored.load_state_dict(buffer.state_dict())
    assert restored.sample(2)["x"].tolist() == [4, 5]


def test_a_sampler_may_have_a_length_and_its_own_use_for_a_name():
    class Queue(page.Recent):
        def __len__(self):
            return 0

    sampler = Queue(1)
    sampler.overlap = 4
    assert filled(numbered(9), sampler=sampler).sample(3)["x"].tolist() == [8, 8, 8]
    assert sampler.overlap == 4


def test_a_method_cannot_be_replaced_behind_the_buffers_back():
    buffer = filled(numbered(9))
    with pytest.raises(AttributeError, match="before you create the buffer"):
        buffer.sampler.draw = in_turn


class LeastUsed(Sampler):
    def added(self, rows, ids):
        rows.state("uses", rows.capacity)[rows.slots(ids)] = 0

    def draw(self, rows, count, rng):
        ids, uses = rows.ids(np.arange(len(rows))), rows.state("uses", rows.capacity)
        ids = ids[np.argsort(uses[rows.slots(ids)], kind="stable")[:count]]
        uses[rows.slots(ids)] += 1
        return ids


def test_a_resume_does_not_tell_a_sampler_with_arrays_of_its_rows_again():
    buffer, resumed = (filled(numbered(9), sampler=LeastUsed()) for _ in range(2))
    buffer.sample(4)
    resumed.load_state_dict(buffer.state_dict())
    assert resumed.sample(4)["x"].tolist() == [4, 5, 6, 7]


def test_a_sampler_is_not_given_the_state_of_another_class():
    class Counting(rbpipe.PrioritizedSampler):
        def state_dict(self):
            return {"count": 1}

        def load_state_dict(self, state):
            self.count = state["count"]

    buffer = filled(numbered(9), sampler=Counting())
    buffer.load_state_dict(
        filled(numbered(1, 5), 9, sampler=rbpipe.PrioritizedSampler()).state_dict()
    )
    assert buffer.sample(1)["x"] == 5


def test_reading_or_saving_inside_a_hook_disturbs_nothing():
    class Curious(Listing):
        def added(self, rows, ids):
            buffer.state_dict()
            super().added(rows, ids)

        def draw(self, rows, count, rng):
            buffer.read(rows.ids([0]))
            return rows.random_ids(count)

    buffer, usual = (
        filled(transitions(99), sampler=sampler, views=NStep(2, 0.5))
        for sampler in (Curious(), None)
    )
    assert [plain(buffer.sample(4)) for _ in range(3)] == [plain(usual.sample(4)) for _ in range(3)]


def test_an_out_that_does_not_fit_costs_a_sampler_with_state_no_batch():
    buffer = filled(numbered(9), sampler=LeastUsed(), batch_size=4)
    with pytest.raises(ValueError, match="does not fit"):
        buffer.sample(out=buffer[:2])
    assert buffer.sample()["x"].tolist() == [0, 1, 2, 3]


def test_episode_bounds_are_found_among_very_unequal_episodes():
    lengths = np.random.default_rng(0).geometric(np.linspace(0.01, 1, 300))
    lasts, ids = np.cumsum(lengths) - 1, np.random.default_rng(1).permutation(lengths.sum())
    bounds = seen_by(lambda s: filled(episodes_of(*lengths), sampler=s), lambda r: r.episode(ids))
    assert bounds[0].tolist() == np.repeat(lasts - lengths + 1, lengths)[ids].tolist()
    assert bounds[1].tolist() == np.repeat(lasts, lengths)[ids].tolist()


def test_rows_numbers_the_episodes_of_every_stream_with_history_left_out():
    def buffer_with(sampler):
        storage, views = LazyTensorStorage(16, ndim=2), rbpipe.FrameStack("observation", 4)
        rows = torch.stack([transitions(14), transitions(14, 2)])
        return filled(rows[:, :7], storage=storage, sampler=sampler, views=views), rows[:, 7:]

    def look(rows):
        with pytest.raises(IndexError, match="numbers from 0 to 4"):
            rows.episodes([5])
        bounds = rows.episodes(np.arange(rows.episode_count()))
        return [rows.read("x", ids).tolist() for ids in bounds]

    def wrapped(sampler):
        buffer, more = buffer_with(sampler)
        buffer.extend(more)
        return buffer

    assert seen_by(wrapped, look) == [[6, 10, 8, 10, 15], [9, 13, 9, 14, 15]]


def test_rows_reads_the_fields_of_a_list_storages_rows():
    def buffer_with(sampler):
        return filled(
            [{"a": {"b": 3}}, {"a": {"b": 4}}], storage=rbpipe.ListStorage(2), sampler=sampler
        )

    assert seen_by(buffer_with, lambda rows: rows.read(("a", "b"), [1, 0]).tolist()) == [4, 3]


def test_a_sampler_with_a_state_hears_only_of_new_rows_after_a_load_with_empty_slots():
    class Listing(rbpipe.RandomSampler):
        def __init__(self):
            self.heard = []

        def added(self, rows, ids):
            self.heard += rows.read("x", ids).tolist()

        def state_dict(self):
            return {"heard": self.heard}

        def load_state_dict(self, state):
            self.heard = list(state["heard"])

    saved, loaded = (
        filled(numbered(8), capacity=8, sampler=Listing(), retention=rbpipe.MaxUses(1))
        for _ in range(2)
    )
    saved.sample(2)
    loaded.load_state_dict(saved.state_dict())
    loaded.sample(2)
    loaded.extend({"x": [8, 9]})
    loaded.sample(2)
    assert loaded.sampler.heard == list(range(10))
