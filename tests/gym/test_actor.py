"""The random warm-up, and recurrent states."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer
from tests.gym.games import TAXI, Game, games, legal_action


def collected(env, steps, policy=None, **keywords):
    buffer = ReplayBuffer(storage=LazyTensorStorage(steps + 1))
    GymCollector(env, seed=0, **keywords).collect(buffer, steps, policy)
    return buffer[:]


def warmed_up(space, mask):
    class Masked(Game):
        action_space = space

        def mask(self):
            return mask

    return collected(Masked, 300, num_envs=2, warmup_steps=300, info_keys=masks(mask))["action"]


def masks(mask):
    return [f"action_mask.{key}" for key in mask] if isinstance(mask, dict) else ["action_mask"]


def test_the_warm_up_takes_only_actions_that_the_mask_allows():
    rows = collected(TAXI, 1000, num_envs=2, warmup_steps=1000, info_keys=["action_mask"])
    assert rows["info", "action_mask"].gather(1, rows["action"][:, None]).all()
    assert len(rows["action"].unique()) >= 4


def test_the_warm_up_follows_a_mask_in_the_observation():
    class Showing(Game):
        observation_space = spaces.Dict(
            place=Game.observation_space, action_mask=spaces.MultiBinary(3)
        )

        def observe(self):
            return {"place": super().observe(), "action_mask": self.mask()}

    rows = collected(partial(games, env=Showing), 60, warmup_steps=60)
    assert rows["action"].equal(legal_action(rows["observation", "place"]))


def test_allowed_actions_are_equally_likely_and_count_from_the_spaces_start():
    actions = warmed_up(spaces.Discrete(4, start=5), np.array([1, 0, 1, 1]))
    values, counts = actions.unique(return_counts=True)
    assert values.tolist() == [5, 7, 8]
    assert counts.min() > 75


def test_the_warm_up_follows_masks_of_actions_with_several_parts():
    both = warmed_up(spaces.MultiDiscrete([2, 3]), np.array([0, 1, 1, 0, 1]))
    assert set(map(tuple, both.tolist())) == {(1, 0), (1, 2)}
    space = spaces.Dict(move=spaces.Discrete(3), say=spaces.Discrete(2))
    named = warmed_up(space, {"move": np.array([False, False, True])})
    assert (named["move"].unique().tolist(), named["say"].unique().tolist()) == ([2], [0, 1])


def test_a_mask_that_allows_nothing_leaves_the_warm_up_free():
    assert warmed_up(spaces.Discrete(3), np.zeros(3)).unique().tolist() == [0, 1, 2]


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(ValueError, match=r"action_mask has shape \[2\].*Give it 3 flags"):
        warmed_up(spaces.Discrete(3), np.ones(2))


def test_an_lstms_pair_of_states_is_stored_and_restarts_with_each_episode():
    cell = torch.nn.LSTMCell(3, 4)

    def policy(observation, state):
        hidden, memory = cell(observation.float(), state)
        return {"action": legal_action(observation), "output": hidden}, (hidden, memory)

    rows = collected(games(), 30, policy, state_shape=[[4], [4]])
    state = rows["recurrent_state", "0"], rows["recurrent_state", "1"]
    assert torch.allclose(cell(rows["observation"].float(), state)[0], rows["output"], atol=1e-6)
    for part in state:
        assert part.eq(0).all(dim=1).equal(rows["observation"][:, 2] == 0)


def test_a_pair_returned_for_one_state_is_stacked_after_the_environments_axis():
    def policy(observation, state):
        hidden, memory = state.unbind(1)
        return legal_action(observation), (hidden + 1, memory - 1)

    rows = collected(games(lengths=(2, 3, 5)), 30, policy, state_shape=[2, 1])
    step = rows["observation"][:, 2:].float()
    assert rows["recurrent_state"].equal(torch.stack([step, -step], dim=1))


@pytest.mark.parametrize(
    ("shape", "sizes"), [([4], (4, 4)), ([4], (4, 3)), ([[4], [4]], (4,)), ([[4], [4]], (4, 3))]
)
def test_a_tuple_that_does_not_fit_state_shape_is_refused(shape, sizes):
    state = tuple(torch.zeros(1, size) for size in sizes)
    with pytest.raises(ValueError, match=r"Set state_shape.*for a pair"):
        collected(Game, 1, lambda *_: ([0], state), state_shape=shape)
