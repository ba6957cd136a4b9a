"""What a view can say with taps, beyond what the built-in ones do."""

import ast
import inspect

import numpy as np
import pytest
import torch

import rbpipe
from rbpipe import FrameStack, LazyTensorStorage, ReplayLoader, SliceSampler, Tap, View
from tests.support import TorchStorage, filled, plain, transitions


class Tapping(View):
    def __init__(self, taps):
        self.make_taps = taps

    def taps(self, fields):
        return self.make_taps(fields)


class Later(View):
    """Another step of the episode, from this one on, and how far off it is."""

    def choose(self, rows, ids, rng):
        steps = rng.integers(0, (rows.episode(ids)[1] - ids) // rows.streams + 1)
        return {"steps": steps, "ids": ids + steps * rows.streams}

    def taps(self, fields):
        later = fields["observation"].at(self.choose, "ids")
        return {"later": later, "steps": Tap.computed(self.choose, "steps")}


def read(taps, storage=LazyTensorStorage):
    """Of episodes of five steps, the rows from 2 to 8. The ring has wrapped."""
    buffer = filled(transitions(5), storage=storage(7), views=Tapping(taps))
    buffer.extend(transitions(4, 5))
    return buffer.read(torch.arange(2, 9))


@pytest.mark.parametrize("storage", [LazyTensorStorage, TorchStorage])
@pytest.mark.parametrize(
    ("steps", "pad", "expected"),
    [
        (-1, "edge", [1, 2, 3, 5, 5, 6, 7]),
        (-1, "zero", [1, 2, 3, 0, 5, 6, 7]),
        (2, "edge", [4, 4, 4, 7, 8, 8, 8]),
        (2, "zero", [4, 0, 0, 7, 8, 0, 0]),
    ],
)
def test_a_shift_stops_at_the_episodes_ends_and_the_head(steps, pad, expected, storage):
    batch = read(lambda fields: {("new", "x"): fields["x"].shifted(steps, pad)}, storage)
    assert batch["new", "x"].tolist() == expected


def test_stacks_take_offsets_in_any_order_and_say_where_they_fell_short():
    def taps(fields):
        offsets = 2, -1, 0, 1
        shifted = Tap.stack([fields["x"].shifted(offset) for offset in offsets])
        return {"x": shifted, "pad": Tap.stack([Tap.padding(offset) for offset in offsets])}

    batch = read(taps)
    assert batch["x"][[1, 3]].tolist() == [[4, 2, 3, 4], [7, 5, 5, 6]]
    assert batch["pad"][[1, 3]].int().tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]


def test_reach_counts_the_steps_of_its_own_shift_alone():
    ahead, back = Tap.by_distance(2, [10, 11, 12]), Tap.by_distance(-1, [20, 21])
    taps = {
        "ahead": ahead,
        "back": back,
        "later": ahead.shifted(1),
        "or 0": ahead.shifted(1, "zero"),
    }
    batch = read(lambda fields: taps)
    assert batch["ahead"].tolist() == [12, 11, 10, 12, 12, 11, 10]
    assert batch["back"].tolist() == [21, 21, 21, 20, 21, 21, 21]
    assert batch["later"].tolist() == [11, 10, 10, 12, 11, 10, 10]
    assert batch["or 0"].tolist() == [11, 10, 0, 12, 11, 10, 0]


def test_combined_values_shift_and_stack_with_one_call_and_fixed_ones_stay():
    calls = []

    def plus_anchor(x, anchor):
        calls.append(len(x))
        return x + 100 * anchor

    def taps(fields):
        both = Tap.combine(plus_anchor, fields["x"], fields["x"].fixed())
        return {"y": Tap.stack([both.shifted(step, "zero") for step in range(2)])}

    assert read(taps)["y"][1:4].tolist() == [[303, 304], [404, 0], [505, 506]]
    assert calls == [14]


@pytest.mark.parametrize("storage", [LazyTensorStorage, TorchStorage])
def test_no_row_reads_zeros_or_another_tap(storage):
    def newest_for_even(rows, ids, rng):
        return np.where(ids % 2, -1, rows.ids(-1))

    def taps(fields):
        x = fields["x"]
        picked, negated = x.at(newest_for_even), Tap.combine(lambda x: 1 - x, x)
        return {
            "zeros": picked,
            "own": picked.or_else(x),
            "later": picked.or_else(x).shifted(1, "zero"),
            "combined": negated.at(newest_for_even),
            "behind zeros": picked.shifted(1, "zero"),
            "first": x.shifted(-1, "zero").or_else(x.shifted(2)),
        }

    batch = read(taps, storage)
    assert batch["zeros"].tolist() == [8, 0, 8, 0, 8, 0, 8]
    assert batch["own"].tolist() == [8, 3, 8, 5, 8, 7, 8]
    assert batch["later"].tolist() == [3, 8, 0, 8, 7, 8, 0]
    assert batch["combined"].tolist() == [-7, 0, -7, 0, -7, 0, -7]
    assert batch["behind zeros"].tolist() == [0, 8, 0, 8, 0, 8, 0]
    assert batch["first"].tolist() == [1, 2, 3, 7, 5, 6, 7]


def test_values_over_episodes_are_computed_once_until_the_episode_or_the_field_changes():
    seen = []

    def doubled(values, steps_left):
        seen.append(values.tolist())
        return 2 * values + steps_left

    view = Tapping(lambda fields: {"y": fields["x"].over_episodes(doubled)})
    buffer = filled(transitions(7), 20, views=view)
    assert [buffer.read([3, 6])["y"].tolist() for _ in range(2)] == [[7, 12]] * 2
    buffer.add(transitions(1, 7)[0])
    assert buffer.read([3, 6])["y"].tolist() == [7, 13]
    buffer.update_rows({"row_id": [3], "x": [50]}, "x")
    assert buffer.read([3])["y"].tolist() == [101]
    assert seen == [[0, 1, 2, 3, 4, 5, 6], [5, 6, 7], [0, 1, 2, 50, 4]]


def test_taps_of_different_making_stack_too():
    def taps(fields):
        doubled = Tap.combine(lambda x: 2 * x, fields["x"], like=fields["x"])
        return {"y": Tap.stack([fields["x"], doubled.shifted(-1, "zero"), doubled]).shifted(1)}

    assert read(taps)["y"][[0, 3]].tolist() == [[3, 4, 6], [6, 10, 12]]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_view_that_assigns_its_own_settings_in_a_draw_is_told_not_to(prefetch):
    class Growing(View):
        steps = 1

        def grow(self, rows, ids, rng):
            self.steps += 500
            return ids

        def taps(self, fields):
            x = fields["x"].at(self.grow)
            return {"y": Tap.stack([x.shifted(step) for step in range(self.steps)])}

    with pytest.raises(RuntimeError, match="Growing's settings cannot change in the middle"):
        filled(transitions(5), views=Growing(), batch_size=64, prefetch=prefetch).sample()


def test_a_skip_is_checked_and_fixed_however_a_class_gives_it():
    with pytest.raises(ValueError, match=r"Mine.skip_last must be a whole number"):
        filled(transitions(5), views=type("Mine", (View,), {"skip_last": -2})())
    view = type("Mine", (View,), {"skip_last": property(lambda self: self.n), "n": 1})()
    buffer = filled(transitions(5), views=view)
    view.n = 2
    with pytest.raises(ValueError, match="skip_last has changed"):
        buffer.sample(1)


class Scaled(rbpipe.NStep):
    def __init__(self):
        super().__init__(2, 0.5)
        self.scale = 1.0


@pytest.mark.parametrize("same_buffer", [False, True])
@pytest.mark.parametrize(
    ("make", "name", "value", "kept"),
    [
        (rbpipe.ReturnToGo, "gamma", np.float64(0.5), 0.5),
        (rbpipe.ReturnToGo, "gamma", torch.tensor(0.5), 0.5),
        (lambda: rbpipe.Window({"x": [-3]}), "offsets", {"x": range(-2, 0)}, (("x", (-2, -1)),)),
        (Scaled, "scale", 5.0, 5.0),
    ],
)
def test_a_load_brings_back_an_annealed_setting(make, name, value, kept, same_buffer):
    buffer = filled(transitions(20), 9, views=(view := make()), batch_size=4)
    setattr(view, name, value)
    state, expected = buffer.state_dict(), plain(buffer.sample())
    if same_buffer:
        setattr(view, name, {"x": [0]} if name == "offsets" else 0.25)
    else:
        buffer = filled(transitions(1), 9, views=(view := make()), batch_size=4)
    buffer.load_state_dict(state)
    assert getattr(view, name) == kept
    assert plain(buffer.sample()) == expected


def test_a_load_leaves_a_setting_that_the_saved_run_never_changed():
    (view := Scaled()).scale = 7.0
    state = filled(transitions(5), views=Scaled()).state_dict()
    filled(transitions(5), views=view).load_state_dict(state)
    assert view.scale == 7


def test_a_load_never_puts_none_in_place_of_a_function():
    goals = {"achieved": "observation", "desired": "observation"}
    saved = filled(transitions(5), views=rbpipe.Hindsight(torch.sub, **goals))
    view = rbpipe.Hindsight(torch.sub, terminated=torch.eq, **goals)
    filled(transitions(5), views=view).load_state_dict(saved.state_dict())
    assert view.terminated is torch.eq


def test_finish_gets_the_whole_batch_and_must_return_one():
    class Renaming(View):
        needs_episodes = False

        def finish(self, batch):
            return batch.set("sum", batch["next", "reward"].squeeze(1) + batch["row_id"])

    class Forgetful(View):
        def finish(self, batch):
            batch["y"] = batch["x"]

    assert filled(transitions(2), views=Renaming()).read([0, 1])["sum"].tolist() == [1, 3]
    with pytest.raises(TypeError, match=r"Forgetful.finish must return the batch"):
        filled(transitions(2), views=Forgetful()).sample(1)


def test_a_checkpoint_keeps_the_plain_attributes_of_a_view(tmp_path):
    class Ahead(View):
        def __init__(self):
            self.steps = 1

        def taps(self, fields):
            return {"y": fields["x"].shifted(self.steps)}

    view = Ahead()
    first, second = (
        filled(transitions(50, episode=50), views=each, batch_size=4, prefetch=1)
        for each in (Ahead(), view)
    )
    view.steps = 3
    second.sample()
    second.dumps(tmp_path)
    first.loads(tmp_path)
    assert [plain(first.sample()) for _ in range(4)] == [plain(second.sample()) for _ in range(4)]
    assert first.read([0])["y"] == 3


def test_computed_values_shift_like_stored_ones():
    tens = Tap.computed(lambda rows, ids, rng: 10 * ids)
    batch = read(lambda fields: {"tens": Tap.stack([tens, tens.shifted(1, "zero")])})
    assert batch["tens"][1:4].tolist() == [[30, 40], [40, 0], [50, 60]]


def test_a_field_can_be_left_out():
    batch = read(lambda fields: dict.fromkeys(["observation", *fields.under("next")]))
    assert set(batch.keys(True)) == {"x", "index", "row_id"}


@pytest.mark.parametrize("prefetch", [0, 4])
def test_picked_rows_stay_those_of_the_plan_beside_writes(prefetch):
    def batches():
        views = [Later(), FrameStack("observation", 2)]
        buffer = filled(transitions(12), 15, views=views, batch_size=20, prefetch=prefetch)
        for step in range(12, 40):
            buffer.add(transitions(1, step)[0])
            yield buffer.sample()

    for batch in (first := list(batches())):
        goal = batch["x"] + batch["steps"]
        assert (goal // 5).equal(batch["x"] // 5)
        assert batch["later"][:, :, 0].tolist() == [
            [max(g - 1, g - g % 5), g] for g in goal.tolist()
        ]
    assert any(batch["steps"].any() for batch in first)
    assert list(map(plain, first)) == list(map(plain, batches()))


def test_taps_go_with_slices_by_time():
    view = Tapping(lambda fields: {"before": fields["x"].shifted(-1, "zero")})
    sampler = SliceSampler(slice_len=5, output_layout="batch_time")
    batch = filled(transitions(5), views=view, sampler=sampler).sample(10)
    assert batch["before"].tolist() == [[0, 0, 1, 2, 3]] * 2


def test_a_changed_attribute_reaches_batches_that_workers_gather():
    view = Tapping(lambda fields: {"y": fields["x"]})
    buffer = filled(transitions(50, episode=50), views=view, batch_size=8, prefetch=1)
    batches = iter(ReplayLoader(buffer, num_workers=1))
    next(batches)
    view.make_taps = lambda fields: {"y": fields["x"].shifted(99)}
    planned_before, planned_after = next(batches), next(batches)
    assert planned_before["y"].equal(planned_before["x"])
    assert planned_after["y"].eq(49).all()


@pytest.mark.parametrize(
    ("taps", "message"),
    [
        (lambda fields: {"y": fields["nothing"]}, "Tapping names the field 'nothing'"),
        (lambda fields: {"y": 1}, "Tapping.taps must give a Tap"),
        (lambda fields: {"y": fields["x"].shifted(10**9)}, "up to 65,536"),
        (lambda fields: {"y": fields["x"].shifted(1, "wrap")}, "'edge' or 'zero'"),
        (lambda fields: {"y": Tap.stack([fields["x"], fields["observation"]])}, "one type"),
        (lambda fields: {"y": fields["x"].at(lambda rows, ids, rng: ids + 99)}, "not held"),
        (lambda fields: {"y": Tap.computed(lambda rows, ids, rng: ids[:1])}, "one value for each"),
        (lambda fields: {"y": Tap.computed(lambda rows, ids, rng: {"a": ids})}, "return an array"),
        (lambda fields: {"y": Tap.computed(lambda rows, ids, rng: ids, "a")}, "an entry 'a'"),
        (lambda fields: {"y": Tap.combine(torch.sum, fields["x"])}, "one value for each of 7"),
        (lambda fields: {"y": Tap.combine(torch.sin, fields["x"], like=fields["x"])}, "with int64"),
        (lambda fields: {"y": fields["x"].or_else(fields["observation"])}, "one type and shape"),
        (
            lambda fields: {"y": fields["x"].at(lambda rows, ids, rng: ids / 1)},
            "one row id for each",
        ),
        (lambda fields: {"y": Tap.by_distance(2, [0, 1])}, "each count from 0 to 2"),
        (lambda fields: {"y": fields["x"].shifted(1).over_episodes(min)}, "as it is stored"),
        (lambda fields: {"y": fields["x"].over_episodes(lambda x, _: x[:1])}, "one value for each"),
        (lambda fields: {"row_id": fields["x"]}, "another name"),
        (lambda fields: {("x", "y"): fields["x"]}, "another name"),
        (lambda fields: {"y": fields["x"], ("y", "z"): fields["x"]}, "another name"),
        (
            lambda fields: {"y": fields["x"].at(lambda r, ids, _: ids[:, None] * [1, 1])},
            "one row id",
        ),
        (lambda fields: None, "must return a dict"),
    ],
)
def test_a_bad_tap_is_an_error_that_names_the_cause(taps, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        read(taps)


@pytest.mark.parametrize(
    "view", ["Select", "Window", "Goal", "Hindsight", "ReturnToGo", "Timestep"]
)
def test_the_built_in_views_import_only_public_names(view):
    tree = ast.parse(inspect.getsource(inspect.getmodule(getattr(rbpipe, view))))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = {name.name for node in imports if "rbpipe" in node.module for name in node.names}
    assert "View" in ours and ours <= set(rbpipe.__all__)
