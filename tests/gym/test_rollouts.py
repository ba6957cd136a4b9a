"""``GymCollector.rollout``."""

from contextlib import closing
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer
from tests.gym.games import Game, games, legal_action, wrapped_games

LOSSLESS = {
    "single": Game,
    **{mode.name: partial(games, mode) for mode in AutoresetMode},
    **{f"{mode.name} async": partial(games, mode, AsyncVectorEnv) for mode in AutoresetMode},
    "SAME_STEP wrapped": partial(wrapped_games, mode=AutoresetMode.SAME_STEP),
}
DROPPING = {
    "wrapped": wrapped_games,
    "async without shared memory": partial(games, kind=AsyncVectorEnv, shared_memory=False),
}


def four_rollouts(build, steps=7, **keywords):
    """Joined in time. Each was made by a policy that signs its steps."""

    def policy(observation, number):
        signature = torch.full((len(observation),), number)
        return {"action": legal_action(observation), "policy": signature}

    with closing(build()) as envs:
        collector = GymCollector(envs, **keywords)
        rollouts = [collector.rollout(steps, partial(policy, number=n)) for n in range(4)]
    for number, rollout in enumerate(rollouts):
        assert rollout.shape == (getattr(envs, "num_envs", 1), steps)
        assert rollout["policy"].unique().tolist() == [number]
    rows = torch.cat(rollouts, dim=1)
    length, episode, step = rows["observation"].unbind(-1)
    assert torch.equal(rows["next", "observation"], rows["observation"] + torch.tensor([0, 0, 1]))
    assert torch.equal(rows["action"], step % 3)
    assert torch.equal(rows["next", "reward"][..., 0], step + 1.0)
    assert torch.equal(
        rows["next", "terminated"][..., 0], (step + 1 == length) & (episode % 2 == 0)
    )
    assert torch.equal(rows["next", "done"], rows["next", "terminated"] | rows["next", "truncated"])
    return rows, collector.stats()


@pytest.mark.parametrize("build", LOSSLESS.values(), ids=LOSSLESS)
def test_rollouts_hold_every_step_once_and_in_order(build):
    rows, stats = four_rollouts(build)
    length, episode, step = rows["observation"].unbind(-1)
    assert (episode * length + step == torch.arange(28)).all()
    assert torch.equal(rows["next", "done"][..., 0], step + 1 == length)
    assert stats["env_steps"] == rows.numel()
    assert stats["episodes"] == rows["next", "done"].sum()
    assert "dropped_steps" not in stats


@pytest.mark.parametrize("build", DROPPING.values(), ids=DROPPING)
def test_where_resets_cost_a_step_each_gap_is_marked_and_counted(build):
    rows, stats = four_rollouts(build)
    length, episode, step = rows["observation"].unbind(-1)
    skipped = (episode * length + step).diff() - 1
    gaps, done = skipped > 0, rows["next", "done"][:, :-1, 0]
    assert (gaps.nonzero()[:, 1] % 7 == 6).all()
    true_ends = (step + 1 == length)[:, :-1]
    assert (gaps & ~true_ends).any()
    assert torch.equal(done, true_ends | gaps)
    with closing(build()) as envs:
        three = GymCollector(envs, policy=legal_action)
        for _ in range(3):
            three.rollout(7)
    assert three.stats()["dropped_steps"] == skipped.sum()
    assert stats["env_steps"] == rows.numel()


def test_rollouts_from_an_id_drop_no_steps():
    with GymCollector("CartPole-v1", num_envs=4, seed=0) as collector:
        rollouts = [collector.rollout(32, lambda _: [0, 1, 0, 1]) for _ in range(5)]
    rows = torch.cat(rollouts, dim=1)
    assert "dropped_steps" not in collector.stats()
    assert not rows["next", "truncated"].any()
    assert collector.stats()["episodes"] == rows["next", "terminated"].sum() > 40


def test_a_tensor_that_the_policy_reuses_is_stored_as_it_was_at_each_step():
    calls = torch.zeros(1)
    rollout = GymCollector(Game).rollout(3, lambda _: {"action": [0], "calls": calls.add_(1)})
    assert rollout["calls"].tolist() == [[1, 2, 3]]


def test_cartpoles_own_vector_environment_gives_unbroken_or_truncated_episodes():
    collector = GymCollector(gymnasium.make_vec("CartPole-v1", 4), seed=0)
    swaying = lambda observation: (observation[:, 2] > 0).long()  # noqa: E731
    rows = torch.cat([collector.rollout(50, swaying) for _ in range(3)], dim=1)
    assert rows["next", "reward"].eq(1).all()  # a step that is spent on a reset pays nothing
    continues = (rows["observation"][:, 1:] == rows["next", "observation"][:, :-1]).all(-1)
    assert torch.equal(continues, ~rows["next", "done"][:, :-1, 0])
    resumed = GymCollector("CartPole-v1")
    resumed.load_state_dict(collector.state_dict())
    assert resumed.stats()["dropped_steps"] == collector.stats()["dropped_steps"] > 0


@pytest.mark.parametrize("build", [games, wrapped_games, LOSSLESS["SAME_STEP"]])
def test_rollouts_hold_the_stacks_and_the_state_that_the_policy_saw(build):
    def policy(stacks, state):
        return {"action": legal_action(stacks[:, -1]), "seen": stacks}, state + 1

    collector = GymCollector(build(), policy=policy, frame_stack=3, state_shape=[1])
    rows = torch.cat([collector.rollout(4) for _ in range(4)], dim=1)
    step = rows["observation"][..., -1:, 2]
    assert torch.equal(rows["observation"], rows["seen"])
    assert torch.equal(rows["observation"][..., 2], (step + torch.tensor([-2, -1, 0])).clamp(min=0))
    following = (step + torch.tensor([-1, 0, 1])).clamp(min=0)
    assert torch.equal(rows["next", "observation"][..., 2], following)
    assert torch.equal(rows["recurrent_state"], step.float())


def test_text_and_nested_observations_are_laid_out_and_can_be_written():
    class Errand(Game):
        observation_space = spaces.Dict(mission=spaces.Text(9), place=Game.observation_space)

        def observe(self):
            return {"mission": f"step{self.time}", "place": super().observe()}

    collector = GymCollector(games(env=Errand), policy=lambda seen: legal_action(seen["place"]))
    rollout = collector.rollout(3)
    missions = [["step0", "step1", "step0"], ["step0", "step1", "step2"]]
    assert rollout["observation"].get("mission").tolist() == missions
    for ndim, rows in ((2, rollout), (1, rollout.reshape(-1))):
        buffer = ReplayBuffer(storage=LazyTensorStorage(6, ndim=ndim))
        buffer.extend(rows)
        assert list(buffer[:]["observation", "mission"]) == missions[0] + missions[1]


def test_a_rollout_goes_on_from_collect_and_the_buffer_never_bridges_it():
    buffer = ReplayBuffer(storage=LazyTensorStorage(20, ndim=2))
    collector = GymCollector(games(lengths=(2, 9)), policy=legal_action)
    collector.collect(buffer, 4)
    assert collector.rollout(1)["observation"][:, 0].tolist() == [[2, 1, 0], [9, 0, 2]]
    collector.collect(buffer, 2)
    assert [len(slots) for slots in buffer.episodes()] == [2, 1, 2, 1]


def test_new_episodes_begin_after_a_rollout_that_failed():
    collector = GymCollector(Game(9))
    with pytest.raises(ZeroDivisionError):
        collector.rollout(5, lambda observation: [0 // int(2 - observation[0, 2])])
    assert collector.rollout(1, legal_action)["observation"].tolist() == [[[9, 1, 0]]]
    assert collector.stats()["env_steps"] == 1


def changing(observation):
    return {"action": [0], "value": torch.zeros(1, 1 + int(observation[0, 2]))}


@pytest.mark.parametrize(
    ("steps", "keywords", "message"),
    [
        (0, {}, "steps must be a whole number of at least 1"),
        (2, {"policy": None}, "no policy"),
        (2, {"warmup_steps": 1}, "warm-up is not over"),
        (2, {"policy": changing}, r"'value' was float32\[1\].*now float32\[2\]"),
    ],
)
def test_a_rollout_that_cannot_be_made_says_why(steps, keywords, message):
    with pytest.raises(ValueError, match=message):
        GymCollector(Game, **{"policy": legal_action} | keywords).rollout(steps)


def test_workers_that_were_left_about_to_reset_give_no_filler_to_the_next_collector():
    with closing(DROPPING["async without shared memory"]()) as envs:
        for _ in range(2):
            with GymCollector(envs) as collector:
                rows = collector.rollout(2, legal_action)
            assert (rows["next", "observation"] - rows["observation"])[..., 2].eq(1).all()
