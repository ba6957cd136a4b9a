import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rbpipe
from rbpipe import (
    FrameStack,
    LazyTensorStorage,
    NothingToSample,
    NStep,
    SamplerWithoutReplacement,
    Select,
    Window,
)
from rbpipe.storage.columns.text import Text
from tests.support import TorchStorage, episodes_of, everything, filled, flat, plain, transitions


@pytest.mark.parametrize("storage", [LazyTensorStorage, TorchStorage])
@pytest.mark.parametrize(
    ("pad", "first", "fourth"),
    [("edge", [10, 10, 11, 12], [12, 13, 14, 14]), ("zero", [0, 10, 11, 12], [12, 13, 14, 0])],
)
def test_offsets_that_leave_the_episode_are_padded_and_marked(pad, first, fourth, storage):
    view = Window({"x": [-1, 0, 1, 2]}, pad=pad)
    batch = filled(transitions(15, 5), storage=storage(15), views=view).read([5, 8])
    assert batch["x"].tolist() == [first, fourth]
    assert batch["x_is_pad"].is_contiguous()
    assert batch["x_is_pad"].int().tolist() == [[1, 0, 0, 0], [0, 0, 0, 1]]


def test_each_key_has_its_own_offsets_and_a_node_one_mask():
    rows = transitions(5).set("word", list("abcde"))
    view = Window({"next": {"stop": 2}, "word": np.array([-1, 0]), "x": torch.tensor([3])})
    batch = filled(rows, views=view).read([0, 4])
    assert batch["next"].shape == (2,)
    assert batch["next", "reward"].tolist() == [[[1], [2]], [[5], [5]]]
    assert batch["next_is_pad"].tolist() == [[False, False], [False, True]]
    assert batch["word"] == [["a", "a"], ["d", "e"]]
    assert batch["x"].tolist() == [[3], [4]]


def test_the_oldest_row_has_its_history_and_the_newest_ends_its_episode():
    buffer = filled(transitions(20, episode=99), 4, views=Window({"x": [-3, 1]}))
    batch = everything(buffer)
    assert batch["x"].tolist() == [[13, 17], [14, 18], [15, 19], [16, 19]]
    assert batch["x_is_pad"].sum() == 1


def test_a_window_reads_stacks_and_sums():
    views = [Window({"observation": [0, 1], "next.reward": [0, 1]}), NStep(2, 0.5)]
    batch = filled(transitions(5), views=[*views, FrameStack("observation", 2)]).read([0])
    assert batch["observation"].squeeze().tolist() == [[0, 0], [0, 1]]
    assert batch["next", "reward"].squeeze().tolist() == [2, 3.5]


KEPT = [*range(13), *range(20, 25), *range(32, 55)]


def test_an_epoch_skips_each_episodes_last_rows():
    view = Window({"observation": range(8)}, skip_last=7)
    sampler = SamplerWithoutReplacement()
    buffer = filled(episodes_of(20, 12, 30), views=view, sampler=sampler, batch_size=1)
    assert sorted(flat(buffer)) == KEPT
    assert len(rbpipe.ReplayLoader(buffer)) == 41


class Anywhere(rbpipe.Sampler):
    def draw(self, rows, count, rng):
        ids = rows.ids(rng.integers(len(rows), size=count))
        return ids, ids + 1.0


@pytest.mark.parametrize("sampler", [rbpipe.RandomSampler, rbpipe.PrioritizedSampler, Anywhere])
def test_every_sampler_draws_the_other_rows_equally_often(sampler):
    view = Window({"observation": [0]}, skip_last=7)
    batch = filled(episodes_of(20, 12, 30), views=view, sampler=sampler()).sample(41_000)
    rows, counts = batch["x"].unique(return_counts=True)
    assert rows.tolist() == KEPT
    assert (counts - 1000).abs().max() < 130
    assert sampler is not Anywhere or batch["priority_weight"].equal(batch["x"] + 1.0)


@pytest.mark.parametrize(
    "sampler",
    [rbpipe.RandomSampler, SamplerWithoutReplacement, rbpipe.PrioritizedSampler, Anywhere],
)
def test_a_skip_that_leaves_no_anchor_says_so_until_an_episode_is_long_enough(sampler):
    view = Window({"observation": [0]}, skip_last=5)
    buffer = filled(transitions(10), 20, views=view, sampler=sampler())
    with pytest.raises(NothingToSample, match=r"skip_last=5 .* the longest has 5"):
        buffer.sample(1)
    buffer.extend(transitions(6, 10, episode=99))
    assert buffer.sample(1)["x"] == 10


@pytest.mark.parametrize(
    "offsets",
    [[], {"end": 3}, None, 3, [0.5], "01", [10**9], range(10**12), range(10**30), [[0, 1]]],
)
def test_empty_or_absurd_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="The offsets of 'x' must be"):
        Window({"x": offsets})


def skipping(**slices):
    view = Window({"x": [0]}, skip_last=1)
    return {"views": view, "sampler": rbpipe.SliceSampler(slice_len=2, **slices)}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"views": Window({})}, "offsets by key"),
        (lambda: {"views": Window({"x": [0]}, pad="wrap")}, "'edge' or 'zero'"),
        (lambda: {"views": Window({"x": [0]}, skip_last=-1)}, "skip_last must be"),
        (lambda: {"views": Window({"action": [0]})}, "Window names the field 'action'"),
        (lambda: {"views": Window({"next": [0], "next.done": [1]})}, "two lists"),
        (lambda: {"views": [Window({"x": [0]}), Window({"x": [1]})]}, "one Window"),
        (lambda: {"views": Window({"word": [1]}, pad="zero")}, "no zero to pad with"),
        (lambda: {"views": [Window({"x": range(999)}), FrameStack("x", 999)]}, "Stack fewer"),
        (lambda: skipping(strict_length=False), "Drop one of the two"),
        (lambda: skipping(cross_episodes=True), "Drop one of the two"),
        (lambda: skipping() | {"views": Window({"next": [0]})}, "truncated_key=None"),
        (lambda: {"views": Select([])}, "one or more keys"),
        (lambda: {"views": Select(["x", "pixels"])}, "Select names the field 'pixels'"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(keywords, message):
    with pytest.raises(ValueError, match=message):
        filled(transitions(5).set("word", list("abcde")), **keywords())


def test_a_mixture_refuses_windows_that_mean_different_things():
    views = Window({"next.reward": [0, 1]}), Window({("next", "reward"): [-1, 0]})
    with pytest.raises(ValueError, match="same offsets"):
        rbpipe.Mixture([filled(transitions(5), views=view) for view in views], [1, 1], 2)


def keys_of(batch):
    return {".".join(key) if isinstance(key, tuple) else key for key in batch.keys(True, True)}


def test_select_keeps_its_fields_what_views_add_and_the_bookkeeping():
    views = [Select(["next.reward"]), NStep(2, 0.5), Window({"x": [1]}), rbpipe.Timestep()]
    buffer = filled(transitions(5), views=views, sampler=rbpipe.PrioritizedSampler())
    assert keys_of(buffer.sample(2)) == {
        *("next.reward", "discount", "steps_to_next_obs", "x", "x_is_pad", "timestep"),
        *("index", "row_id", "priority_weight"),
    }
    assert buffer.read([3])["discount"] == 0
    assert "observation" in keys_of(buffer[:])


def test_a_window_over_a_node_reads_only_what_is_selected_of_it():
    views = [Window({"next": [0, 1]}), Select(("next", "reward"))]
    batch = filled(transitions(5), views=views).sample(1)
    assert keys_of(batch) == {"next.reward", "next_is_pad", "index", "row_id"}


def test_select_needs_no_episodes_and_decodes_no_other_text(monkeypatch):
    buffer = filled({"x": [1, 2], "word": ["a", "b"]}, 2, views=Select("x"))
    monkeypatch.setattr(Text, "fetch", None)
    assert plain(buffer.read([1])) == {"x": [2], "index": [1], "row_id": [1]}


def test_slices_mark_only_the_stored_flags_that_are_selected():
    sampler = rbpipe.SliceSampler(slice_len=2)
    batch = filled(transitions(5), views=Select(["x", "next.done"]), sampler=sampler).sample(2)
    assert keys_of(batch) == {"x", "next.done", "index", "row_id"}
    assert batch["next", "done"].tolist() == [[False], [True]]


def test_the_steps_come_after_the_agents_of_a_node():
    agents = TensorDict({"action": torch.arange(10).view(5, 2, 1)}, [5, 2])
    batch = filled(transitions(5).set("agents", agents), views=Window({"agents.action": [0, 1]}))
    own = batch.read([4])["agents"]
    assert own.shape == (1, 2)
    assert own["action"].tolist() == [[[[8], [8]], [[9], [9]]]]
    assert own["action_is_pad"].tolist() == [[[False, True]] * 2]


def test_a_window_that_is_written_back_is_pointed_to_the_stored_rows():
    buffer = filled(transitions(6), views=rbpipe.Window({"x": range(3)}))
    batch = buffer.sample(2)
    with pytest.raises(ValueError, match=r"several steps in 'x'.*buffer\[batch"):
        buffer.update_rows(batch, "x")
    assert buffer.update_rows(batch.set("x", batch["x"][:, 0]), "x")
