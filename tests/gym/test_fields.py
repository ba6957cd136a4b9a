"""What rows hold beyond the transition: the policy's own fields, and chosen keys of the info."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from packaging.version import Version
from tensordict import TensorDict

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer
from rbpipe.gym.evaluation import evaluate
from tests.gym.games import TAXI, Game, games, legal_action, wrapped_games
from tests.support import plain

KEYS = {"action_mask": None, "game.score": None, "success": False}


def collected(env, policy, steps=30, **keywords):
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    GymCollector(env, **keywords).collect(buffer, steps, policy)
    return buffer[:]


def rolled_out(env, policy, steps=15, **keywords):
    return GymCollector(env, **keywords).rollout(steps, policy).reshape(-1)


def by_mask(observation, info):
    return torch.multinomial(info["action_mask"].float(), 1)[:, 0]  # fails if none is allowed


def reporting(report):
    """A game whose steps have the info ``report(step)``."""

    class Reporting(Game):
        def step(self, action):
            return *super().step(action)[:4], report(self.time)

    return Reporting


@pytest.mark.parametrize("gather", [collected, rolled_out])
@pytest.mark.parametrize("container", [dict, TensorDict])
def test_fields_that_the_policy_adds_are_stored_with_their_step(gather, container):
    def policy(observation):
        critic = {"value": observation[:, 1:].bfloat16()}
        fields = {"log_prob": -observation[:, 2].float(), "critic": critic}
        return container({"action": legal_action(observation), **fields})

    rows = gather(games(), policy)
    observation = rows["observation"]
    assert torch.equal(rows["action"], legal_action(observation))
    assert torch.equal(rows["log_prob"], -observation[:, 2].float())
    assert torch.equal(rows["critic", "value"], observation[:, 1:].float())


def test_a_recurrent_policy_can_add_fields_and_read_the_info():
    def policy(observation, state, info):
        return {"action": by_mask(observation, info), "memory": state[:, 0]}, state + 1

    rows = collected(games(), policy, state_shape=[1], info_keys="action_mask")
    assert torch.equal(rows["memory"], rows["observation"][:, 2].float())
    assert torch.equal(rows["action"], legal_action(rows["observation"]))


def test_a_dict_space_with_an_action_of_its_own_keeps_its_meaning():
    class Nested(Game):
        action_space = spaces.Dict(action=spaces.Discrete(3))

    bare = collected(Nested, lambda _: {"action": [2], "unused": [0.5]})
    assert bare["action", "action"].unique().tolist() == [2]
    assert "unused" not in bare
    added = collected(Nested, lambda _: {"action": {"action": [1]}, "value": [0.5]})
    assert added["action", "action"].unique().tolist() == [1]
    assert added["value"].unique().tolist() == [0.5]


@pytest.mark.parametrize("gather", [collected, rolled_out])
@pytest.mark.parametrize(
    "build",
    [Game, wrapped_games, *(lambda mode=mode: games(mode) for mode in AutoresetMode)],
    ids=["single", "wrapped", *(mode.name for mode in AutoresetMode)],
)
def test_the_info_belongs_to_its_observation_also_at_an_episodes_ends(gather, build):
    rows = gather(build(), by_mask, info_keys=KEYS)
    assert torch.equal(rows["action"], legal_action(rows["observation"]))
    for part in (rows, rows["next"]):
        length, episode, step = part["observation"].unbind(-1)
        allowed = (torch.arange(3) == step[:, None] % 3) & (step < length)[:, None]
        assert torch.equal(part["info", "action_mask"], allowed)
        assert torch.equal(part["info", "game", "score"], step.double() / 2)
        assert torch.equal(part["info", "success"], (step == length) & (episode % 2 == 0))
    assert rows["next", "info", "success"].any()


class Totals(VectorWrapper):
    """Reports as ``RecordEpisodeStatistics`` does, which miscounts under SAME_STEP before 1.4."""

    def reset(self, **keywords):
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return super().reset(**keywords)

    def step(self, actions):
        *outcome, info = super().step(actions)
        returns, lengths, done = self.returns + outcome[1], self.lengths + 1, np.any(outcome[2:], 0)
        self.returns, self.lengths = returns * ~done, lengths * ~done
        return *outcome, info | {"episode": {"r": returns, "l": lengths}, "_episode": done}


def recorded_games(mode):
    miscounts = mode is AutoresetMode.SAME_STEP and Version(gymnasium.__version__) < Version("1.4")
    return (Totals if miscounts else RecordEpisodeStatistics)(games(mode))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("info_keys", [(), KEYS], ids=["no keys", "keys"])
def test_an_info_that_is_a_list_gives_the_rows_of_one_that_is_a_dict(mode, info_keys):
    as_list, as_dict = (
        collected(wrap(games(mode)), legal_action, info_keys=info_keys)
        for wrap in (DictInfoToList, VectorWrapper)
    )
    assert plain(as_list) == plain(as_dict)
    assert (as_list["next", "observation"] - as_list["observation"])[:, 2].eq(1).all()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vector_wrappers_report_goes_to_the_step_that_ended(mode):
    rows = collected(recorded_games(mode), legal_action, info_keys={("episode", "l"): -1})
    lengths = torch.where(rows["next", "done"][:, 0], rows["observation"][:, 0], -1)
    assert torch.equal(rows["next", "info", "episode", "l"], lengths)
    assert rows["info", "episode", "l"].unique().tolist() == [-1]


def test_only_a_policy_that_names_info_gets_it_and_only_with_info_keys():
    class Network(torch.nn.Module):
        def forward(self, observation, info=None):
            return torch.tensor([int(info is not None)])

    assert collected(Game, Network(), info_keys=["action_mask"])["action"].all()
    assert not collected(Game, Network())["action"].any()
    assert "info" not in collected(Game, legal_action)
    assert "info" in collected(Game, legal_action, info_keys=["action_mask"])


def test_taxis_mask_keeps_an_evaluation_from_illegal_moves():
    def policy(observation, info):
        return (info["action_mask"] * torch.arange(1, 7)).argmax(-1)  # the last that is allowed

    limit = {"env_kwargs": {"max_episode_steps": 5}}
    assert evaluate(policy, TAXI, 3, info_keys=["action_mask"], **limit).min() >= -5
    assert evaluate(lambda _: [5], TAXI, 3, **limit).max() == -50


@pytest.mark.parametrize(
    ("policy", "keywords", "message"),
    [
        (lambda _: {"move": [0]}, {}, r"keys \['move'\].*as \"action\""),
        (lambda _: ([0], {"value": [0.0]}), {}, "tuple.*return a dict"),
        (lambda _: {"action": [0], "value": 0.5}, {}, r"'value' of shape \[\]"),
        (lambda _: {"action": [0], "note": ["hm"]}, {}, "'note' as list"),
        (lambda _: {"action": [0], "next": [1]}, {}, "'next', which the collector"),
        (lambda *_: {"action": [0], "value": [0]}, {"state_shape": [1]}, "return a pair"),
        (lambda _: {"action": [0], "value": [0]}, {"warmup_steps": 1}, "warmup_steps=0"),
        (by_mask, {}, "needs info. Choose it with info_keys="),
        (legal_action, {"info_keys": ["mask"]}, "no 'mask' so far, only: 'action_mask'"),
        (legal_action, {"info_keys": ["success"]}, "info_keys={'success': "),
        (lambda _, info: info["mask"], {"info_keys": ["mask"]}, "no 'mask' so far"),
        (legal_action, {"info_keys": ["game"]}, r"name its parts: \('game', 'score'\)"),
        (legal_action, {"info_keys": {"game.score": 0}}, "int64.*cannot hold these float64"),
        (legal_action, {"info_keys": {"action_mask": True}}, r"values of shape \[3\]"),
        (legal_action, {"info_keys": {"success": "no"}}, "must be a number"),
        (legal_action, {"info_keys": [3]}, "A key is a string"),
    ],
)
def test_bad_fields_are_named(policy, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        collected(Game, policy, **keywords)


def test_an_info_of_text_is_refused():
    with pytest.raises(ValueError, match="'level' must be a number"):
        collected(reporting(lambda _: {"level": "one"}), legal_action, info_keys=["level"])


def test_no_row_spans_a_step_whose_info_was_refused():
    env = reporting(lambda step: {"x": np.zeros(1 + (step == 2))})(5)
    buffer = ReplayBuffer(storage=LazyTensorStorage(10))
    collector = GymCollector(env, policy=legal_action, info_keys=["x"])
    with pytest.raises(ValueError, match="cannot hold"):
        collector.collect(buffer, 3)
    collector.collect(buffer, 1)
    assert buffer[:]["next", "observation"][:, 1:].tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_wrappers_statistics_outlast_the_reset_of_another_environment(mode):
    rows = collected(recorded_games(mode), legal_action, info_keys={"episode.r": 0.0})
    ends = rows[rows["next", "done"][:, 0]]
    pairs = zip(ends["observation"][:, 0], ends["next", "info", "episode", "r"], strict=True)
    assert {(int(length), int(total)) for length, total in pairs} == {(2, 3), (5, 15)}


class Levels(Game):
    def reset(self, **keywords):
        observation, _ = super().reset(**keywords)
        return observation, {"level": self.episode} if self.episode else {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_what_only_later_resets_report_goes_to_their_episodes(mode):
    envs = games(mode, lengths=[2], env=Levels)
    rows = rolled_out(envs, legal_action, 5, info_keys={"level": -1})
    assert rows["info", "level"].tolist() == [-1, -1, 1, -1, 2]
    assert rows["next", "info", "level"].eq(-1).all()


def test_a_policy_cannot_reach_the_collectors_fields_by_a_nested_key():
    def policy(observation):
        return {"action": legal_action(observation), ("next", "reward"): torch.zeros(1, 1)}

    with pytest.raises(TypeError, match="Name its fields by strings"):
        rolled_out(Game, policy)
