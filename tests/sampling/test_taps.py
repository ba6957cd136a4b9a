"""What a view can say with taps, beyond what NStep and FrameStack do."""

import pytest
import torch

from rbpipe import FrameStack, LazyTensorStorage, ReplayLoader, SliceSampler
from rbpipe.sampling.taps import Tap, View
from tests.support import TorchStorage, filled, plain, transitions


class Tapping(View):
    def __init__(self, taps):
        self.make_taps = taps

    def taps(self, fields):
        return self.make_taps(fields)


class Later(View):
    """Another step of the episode, from this one on, and how far off it is."""

    def steps(self, rows, ids, rng):
        return rng.integers(0, (rows.episode(ids)[1] - ids) // rows.streams + 1)

    def pick(self, rows, ids, rng):
        return ids + self.steps(rows, ids, rng) * rows.streams

    def taps(self, fields):
        later = fields["observation"].at(self.pick)
        return {"later": later, (self, "steps"): Tap.computed(self.steps)}

    def finish(self, batch):
        batch["steps"] = batch[self, "steps"]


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


def test_stacks_take_offsets_in_any_order_and_say_how_far_they_went():
    def window(tap):
        return Tap.stack([tap.shifted(offset) for offset in (2, -1, 0, 1)])

    batch = read(lambda fields: {"x": window(fields["x"]), "went": window(Tap.distance())})
    assert batch["x"][[1, 3]].tolist() == [[4, 2, 3, 4], [7, 5, 5, 6]]
    assert batch["went"][[1, 3]].tolist() == [[1, -1, 0, 1], [2, 0, 0, 1]]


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
    ],
)
def test_a_bad_tap_is_an_error_that_names_the_cause(taps, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        read(taps)
