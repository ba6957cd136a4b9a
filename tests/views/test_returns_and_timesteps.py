import numpy as np
import pytest
import torch

import rbpipe
from rbpipe import LazyTensorStorage, NStep, ReplayBuffer, ReturnToGo, Timestep, Window
from tests.support import TorchStorage, episodes_of, everything, filled, transitions


def returns(rewards, gamma):
    rows = {"next": {"reward": rewards, "terminated": np.arange(len(rewards)) == len(rewards) - 1}}
    return everything(filled(rows, len(rewards), views=ReturnToGo(gamma)))["return_to_go"]


def test_returns_are_discounted_sums_shaped_like_the_reward():
    assert returns([1.0, 2.0, 4.0], 0.5).tolist() == [3, 4, 4]
    assert returns(torch.tensor([[1, 10], [1, 20]]), 0.5).tolist() == [[1.5, 20], [1, 20]]
    assert returns([1.0, float("inf")], 0).tolist() == [1, float("inf")]


@pytest.mark.parametrize("gamma", [1, 0.99])
def test_a_long_episode_loses_no_precision(gamma):
    rewards, expected = np.random.default_rng(0).normal(size=3001), [0.0]
    for reward in rewards[::-1]:
        expected.append(reward + gamma * expected[-1])
    assert returns(rewards, gamma).tolist() == pytest.approx(expected[:0:-1], abs=1e-10)


def test_a_dotted_name_for_the_output_is_nested():
    assert filled(transitions(2), views=Timestep("info.t")).read([1])["info", "t"] == 1


def test_no_rows_have_no_returns():
    assert filled(transitions(2), views=ReturnToGo()).read([])["return_to_go"].shape == (0, 1)


def test_returns_follow_new_rows_updates_and_a_new_gamma():
    buffer = filled(transitions(2), 9, views=[view := ReturnToGo(), NStep(2, 1)])

    def now():
        return everything(buffer)["return_to_go"].flatten().tolist()

    assert now() == [3, 2]
    buffer.add(transitions(1, 2)[0])
    assert now() == [6, 5, 3]
    buffer.update_rows({"row_id": [2], "next": {"reward": [[8.0]]}}, "next.reward")
    assert now() == [11, 10, 8]
    view.gamma = 0.5
    assert now() == [4, 6, 8]
    buffer.update_rows({"row_id": [0], "next": {"done": [[True]]}}, "next.done")
    assert now() == [1, 6, 8]


@pytest.mark.parametrize("kind", [LazyTensorStorage, TorchStorage])
@pytest.mark.parametrize("capacity", [1, 4])
@pytest.mark.parametrize("piece", [1, 3, 4, 9, 36])
@pytest.mark.parametrize("ends", ["flags", "names"])
def test_a_timestep_counts_the_rows_that_were_overwritten(kind, capacity, piece, ends):
    rows = episodes_of(7, 2, 27)
    if ends == "names":
        rows = rows.select("x").set("episode", (rows["x"] >= 7).int() + (rows["x"] >= 9))
    buffer, expected = ReplayBuffer(storage=kind(capacity), views=Timestep()), [*range(7), 0, 1]
    for part in rows.split(piece):
        buffer.add(part[0]) if piece == 1 else buffer.extend(part)
        batch = everything(buffer)
        assert batch["timestep"].tolist() == [[*expected, *range(27)][x] for x in batch["x"]]


@pytest.mark.parametrize("capacity", [4, 9])
def test_timesteps_survive_a_load_even_from_a_buffer_without_the_view(capacity):
    saved = filled(transitions(30, episode=99), 4)
    loaded = ReplayBuffer(storage=LazyTensorStorage(capacity), views=Timestep("t"))
    loaded.load_state_dict(saved.state_dict())
    loaded.add(transitions(1, 30, episode=99)[0])
    assert everything(loaded)["t"].equal(everything(loaded)["x"])
    loaded.end_episodes()
    loaded.extend(transitions(capacity + 2, episode=99))
    assert everything(loaded)["t"].equal(everything(loaded)["x"])


@pytest.mark.filterwarnings("ignore:.*no time-outs")
def test_a_decision_transformer_batch_from_a_dataset(tmp_path):
    steps = np.arange(7, dtype=np.float32)
    arrays = {"observations": steps, "next_observations": steps + 1, "actions": steps}
    np.savez(tmp_path / "d.npz", **arrays, rewards=np.ones(7), terminals=np.isin(steps, (3, 6)))
    context = dict.fromkeys(["action", "return_to_go", "timestep"], range(-2, 1))
    views = [Window(context, pad="zero"), ReturnToGo(), Timestep()]
    dataset = rbpipe.load_dataset(tmp_path / "d.npz", cache_dir=tmp_path / "cache", views=views)
    batch = dataset.read([3, 5])
    assert batch["action"].squeeze().tolist() == [[1, 2, 3], [0, 4, 5]]
    assert batch["return_to_go"].squeeze().tolist() == [[3, 2, 1], [0, 3, 2]]
    assert batch["timestep"].tolist() == [[1, 2, 3], [0, 0, 1]]
    assert batch["action_is_pad"].tolist() == [[False] * 3, [True, False, False]]


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda: ReturnToGo(1.5), "from 0 to 1"),
        (lambda: ReturnToGo(out="x"), r"ReturnToGo\(out="),
        (lambda: ReturnToGo(reward_key="rewards"), "ReturnToGo names the field 'rewards'"),
        (lambda: Timestep("next.reward"), r"Timestep\(out="),
        (lambda: Timestep("index"), r"Timestep\(out="),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(view, message):
    with pytest.raises(ValueError, match=message):
        filled(transitions(3), views=view())
