"""States that earlier releases saved. ``tests/released`` has whole checkpoints."""

from functools import partial

import torch

from rbpipe import GymCollector
from rbpipe.recipes.evaluation import Evaluation
from tests.gym.games import Walk, through_a_file

FORMAT_1 = {"seed": 3, "steps": 8, "steps_owed": 0.0, "episodes": 2, "recent": [(1.0, 1), (3.0, 3)]}


def joined(*logs):
    actions = torch.tensor([action for log in logs for action in log])
    sizes = torch.full((len(actions),), 8, dtype=torch.int32)
    return {"counts": list(map(len, logs)), "sizes": sizes, "bytes": actions.view(torch.uint8)}


# As format 2 has it after four steps of each of walkers()'s environments.
UNFINISHED = {
    "origin": {"rank": 0, "steps": 0, "streams": ()},
    "numbers": [1, 1],
    "checksums": [2632034797, 523932971],
    "actions": joined([0, 1, 2], [0]),
    "spare_actions": joined([0], [0, 1, 2]),
    "recurrent_state": torch.tensor([[3.0], [1.0]]),
    "info_layout": {},
    "written": None,
}


def walkers(**keywords):
    def policy(observation, state):
        return observation[:, 1].long() % 3, state + 1

    env = partial(Walk, is_strict=False)
    return GymCollector(env, num_envs=2, state_shape=[1], policy=policy, **keywords)


def test_a_collector_goes_on_counting_from_format_1():
    collector = walkers()
    collector.load_state_dict(FORMAT_1)
    expected = {"env_steps": 8, "episodes": 2, "episode_return": 2, "episode_length": 2}
    assert collector.stats() == expected
    assert collector.rollout(1)["observation"][:, 0, 1].tolist() == [0, 0]


def test_unfinished_episodes_of_format_2_go_on_and_can_be_saved_again():
    first, second = walkers(exact_resume=True), walkers(exact_resume=True)
    first.load_state_dict(FORMAT_1 | {"dropped_steps": 0, "unfinished": UNFINISHED})
    second.load_state_dict(through_a_file(first.state_dict()))
    unbroken = walkers(seed=3).rollout(12)[:, 4:]
    assert unbroken["observation"][:, 0, 1].tolist() == [3, 1]
    for collector in (first, second):
        assert (collector.rollout(8) == unbroken).all()


def test_an_evaluation_keeps_its_curve_from_format_1():
    evaluation = Evaluation("CartPole-v1")
    evaluation.load_state_dict({"batches": 4, "curve": [(2, [9.0]), (4, [11.0])]})
    assert evaluation.state_dict()["curve"] == [(2, [9.0]), (4, [11.0])]
