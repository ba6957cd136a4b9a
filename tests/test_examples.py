"""Runs the examples and configs briefly."""

import math
import re
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from rbpipe import cli

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    """CartPole episodes of a linear controller that balances for all 500 steps."""
    env, steps = gymnasium.make("CartPole-v1"), []
    for seed in range(50):
        observation, _ = env.reset(seed=seed, options={"low": -0.1, "high": 0.1})
        for time in range(500):
            action = int(observation @ (0.1, 0.3, 3, 1) > 0)
            steps.append((observation, [action], 1.0, time == 0))
            observation, _, terminated, _, _ = env.step(action)
            assert not terminated
    names = ["obs", "actions", "rewards", "episode_starts"]
    path = tmp_path_factory.mktemp("data") / "an expert.npz"
    np.savez(path, **dict(zip(names, zip(*steps, strict=True), strict=True)))
    return str(path)


def run_example(name, *arguments):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](list(arguments))


def run_config(command, name, *options):
    cli.main([command, "--config", str(ROOT / "configs" / f"{name}.yaml"), *options])


def reported(capsys, label="Evaluation return"):
    return float(re.search(rf"{label}: ([^ ,]+)", capsys.readouterr().out)[1])


def test_the_expert_is_cloned_in_a_plain_loop(expert, capsys):
    run_example("clone_expert", expert)
    assert reported(capsys) >= 450


@pytest.mark.parametrize(
    ("name", "label", "lowest", "highest"),
    [
        ("recurrent_dqn", "Evaluation return", 8, 500),
        ("sac_pendulum", "Evaluation return", -200 * (math.pi**2 + 6.5), 0),
        ("world_model", "Squared error on new episodes", 0, 1),
    ],
)
def test_an_example_runs_briefly(name, label, lowest, highest, capsys):
    run_example(name, "--brief")
    assert lowest <= reported(capsys, label) <= highest


def test_a_robot_policy_is_trained_from_video_by_the_example_and_by_the_config(capsys):
    run_example("record_lerobot", "--brief")
    run_example("robot_policy", "runs/reach", "--brief")
    assert 0 < reported(capsys, "Absolute error on new episodes") < 0.2
    run_config("fit", "chunking_lerobot", "--trainer.max_epochs=2")
    [checkpoint] = Path("runs/chunking_lerobot").rglob("*.ckpt")
    run_config("fit", "chunking_lerobot", "--trainer.max_epochs=3", f"--ckpt_path={checkpoint}")
    saved = [
        torch.load(path, weights_only=True)
        for path in Path("runs/chunking_lerobot").rglob("*.ckpt")
    ]
    assert max(each["global_step"] for each in saved) == 9


def test_the_expert_is_cloned_from_a_config_and_validated(expert, capsys):
    run_config("fit", "bc_cartpole", "--data.dataset", expert)
    score = reported(capsys)
    assert score >= 450
    [checkpoint] = Path().rglob("*.ckpt")
    run_config("validate", "bc_cartpole", "--data.dataset", expert, f"--ckpt_path={checkpoint}")
    assert reported(capsys) == score


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn_prioritized_nstep", []),
        (
            "dqn_atari",
            [
                "--data.buffer.storage.max_size=1000",
                "--trainer.callbacks.final_episodes=1",
                "--trainer.callbacks.env_kwargs.max_num_frames_per_episode=200",
            ],
        ),
    ],
)
def test_an_online_config_runs_briefly(name, options, capsys):
    brief = ["--data.collector.warmup_steps=100", "--data.batches_per_epoch=3"]
    run_config("fit", name, "--trainer.max_epochs=1", *brief, *options)
    assert math.isfinite(reported(capsys))
    [checkpoint] = Path().rglob("*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 3


def test_the_reward_servers_client_keeps_its_connections_across_epochs(capsys):
    run_example("reward_server", "--epochs", "3", "--batches", "16")
    printed = capsys.readouterr().out
    assert float(re.findall(r"loss (\S+)", printed)[-1]) < 1e-4
    assert 1 <= int(re.search(r"48 requests over (\d+) connections", printed)[1]) <= 8
