import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback

from rbpipe.cli import main

COMMAND = Path(sys.executable).with_name("rbpipe")
DEMO = Path(__file__).parents[1] / "configs" / "dqn_cartpole.yaml"
CONFIG = """\
seed_everything: 0
data:
  buffer:
    class_path: rbpipe.ReplayBuffer
    init_args:
      storage:
        class_path: rbpipe.LazyTensorStorage
        init_args:
          max_size: 1000
      batch_size: 8
  collector:
    class_path: rbpipe.GymCollector
    init_args: {env: CartPole-v1, warmup_steps: 20}
  batches_per_epoch: 5
model:
  class_path: rbpipe.recipes.dqn.DQN
  init_args:
    learning_rate: 0.001
    network:
      class_path: rbpipe.recipes.networks.MLP
      init_args: {inputs: 4, outputs: 2, hidden: [8]}
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args: {env: CartPole-v1, every_n_batches: 5, episodes: 1, final_episodes: 1}
"""


class Watcher(Callback):
    """Lets a test see the live objects behind a command."""

    rows_at_start = None

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if trainer.global_step == 5:
            Watcher.rows_at_start = len(trainer.datamodule.buffer)
        if trainer.global_step == 12:
            raise ZeroDivisionError("a bug in training")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def fit(*options, config=CONFIG):
    Path("my config.yaml").write_bytes(config.encode())
    main(["fit", "--config", "~/my config.yaml", *options])


def last_checkpoint():
    return max(Path().rglob("*.ckpt"))


def weights():
    state = torch.load(last_checkpoint(), weights_only=True)["state_dict"]
    return {name: tensor.tolist() for name, tensor in state.items()}


def test_the_demo_reports_its_return_and_saves_a_curve(capsys):
    main(["demo", "--trainer.max_epochs=1", "--data.batches_per_epoch", "2e1"])
    *_, curve, result = capsys.readouterr().out.rstrip().splitlines()
    assert Path(curve.removeprefix("Learning curve: ")).read_bytes().startswith(b"\x89PNG")
    assert re.fullmatch(r"Evaluation return: \d+\.\d+ .*100 new episodes\)", result)
    assert last_checkpoint().name == "epoch=0-step=20.ckpt"


def test_the_demo_config_in_configs_is_the_one_in_the_package():
    assert DEMO.samefile(Path(sys.modules["rbpipe.cli"].__file__).with_name("demo.yaml"))


def test_a_config_as_people_save_it_trains_the_same_weights_and_another_seed_does_not():
    fit()
    clean = weights()
    typed = CONFIG.replace("1000", "1e3").replace("0.001", "1e-3").replace("20}", "2_0}")
    fit(config="\ufeff# Größe\n" + typed.replace("\n", "\r\n"))
    assert weights() == clean
    fit("--seed_everything=1")
    assert weights() != clean


def test_the_saved_config_repeats_the_run():
    fit("--model.learning_rate=0.1")
    first, saved = weights(), next(Path().rglob("config.yaml"))
    assert yaml.safe_load(saved.read_text())["model"]["init_args"]["learning_rate"] == 0.1
    main(["fit", "--config", str(saved)])
    assert "version_1" in last_checkpoint().parts
    assert weights() == first


def test_a_resume_keeps_the_rows_and_the_curve_and_is_repeatable():
    fit()
    resume = ["--ckpt_path", f"~/{last_checkpoint()}", "--trainer.max_epochs=2"]
    fit(*resume, f"--trainer.callbacks+={__name__}.Watcher")
    assert Watcher.rows_at_start == 20 + 5 + 1
    checkpoint = torch.load(last_checkpoint(), weights_only=True)
    assert checkpoint["global_step"] == 10
    assert [batches for batches, _ in checkpoint["callbacks"]["Evaluation"]["curve"]] == [5, 10]
    first = weights()
    fit(*resume)
    assert weights() == first


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("batch_size", "batch_sise", "batch_sise"),
        ("max_size: 1000", "max_size: many", "max_size"),
        ("max_size: 1000", "max_size: 0", "max_size"),
        ("max_size: 1000", "max_size: 1e13", "TB"),
        ("LazyTensorStorage", "LazyTensorStorag", "LazyTensorStorag"),
        ("rbpipe.recipes.dqn.DQN", "my_project.DQN", "add its folder to PYTHONPATH"),
        (" rbpipe.recipes.dqn.DQN", "", "class_path on line 16 is empty"),
        ("CartPole-v1, warmup", "CartPol-v1, warmup", "CartPol"),
        ("inputs: 4", "inputs: 5", "inputs=5"),
        ("max_epochs: 1", "max_epochs: 1\n  max_epochs: 2", "line 24 and again on line 25"),
        ("  max_epochs", "\tmax_epochs", "line 24"),
        ("everything: 0", "everything:\xa00", "Line 1 has a no-break space"),
        ("  max_epochs", "\xa0\xa0max_epochs", "Line 24 has a no-break space"),
        pytest.param(CONFIG, "", "holds no settings", id="empty"),
    ],
)
def test_a_bad_config_gets_a_short_message(right, wrong, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        fit(config=CONFIG.replace(right, wrong))
    assert exit_info.value.code == 2
    report = capsys.readouterr().err.partition("rbpipe: error: ")[2]
    assert message in report
    assert len(report.splitlines()) <= 6


def test_inspect_gives_the_flags_for_the_keywords_that_its_advice_names(capsys):
    np.savez("steps.npz", obs=np.arange(6), actions=np.arange(6), rewards=np.ones(6))
    with pytest.raises(SystemExit):
        main(["inspect", "steps.npz", "--drop-unobserved"])
    flags = "keys= is --key ROLE=ARRAY, max_episode_steps= is --max-episode-steps N"
    assert capsys.readouterr().err.endswith(f"\nFor this command, {flags}.\n")
    main(["inspect", "steps.npz", "--max-episode-steps", "3"])
    assert "alignment= is --alignment NAME" in capsys.readouterr().out.splitlines()[-1]


def test_the_traceback_of_a_bad_config_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("RBPIPE_TRACEBACK", "1")
    with pytest.raises(ValueError, match="inputs=5"):
        fit("--model.network.inputs=5")


def test_an_error_during_training_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        fit("--trainer.max_epochs=3", f"--trainer.callbacks+={__name__}.Watcher")


def test_the_installed_command_exits_without_a_traceback():
    result = subprocess.run([COMMAND, "fit", "--config=absent.yaml"], capture_output=True)
    assert result.returncode == 2
    assert b"absent.yaml" in result.stderr
    assert b"Traceback" not in result.stderr


def test_a_path_that_ends_like_a_count_is_left_alone():
    fit("--trainer.default_root_dir", "steps=1e6")
    fit("--trainer.default_root_dir=rows=1e6")
    assert {path.parts[0] for path in Path().rglob("*.ckpt")} == {"steps=1e6", "rows=1e6"}


def test_a_config_with_non_ascii_text_and_paths_works_under_an_ascii_locale():
    config = f"# Größe\n{CONFIG}  default_root_dir: läufe\n"
    Path("größe.yaml").write_bytes(config.encode())
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(
        [COMMAND, "fit", "--config=größe.yaml"], env=os.environ | ascii_locale, check=True
    )
    saved = next(Path("läufe").rglob("config.yaml"))
    assert yaml.safe_load(saved.read_bytes())["trainer"]["default_root_dir"] == "läufe"


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        ("inspect steps.npz", ""),
        pytest.param("inspect steps.npz", "1", marks=pytest.mark.soak),
        pytest.param("demo --print_config", "", marks=pytest.mark.soak),
    ],
)
def test_a_reader_that_leaves_early_is_no_error(arguments, unbuffered):
    np.savez("steps.npz", obs=[0, 1], actions=[0, 1])
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with open(writing_end, "wb") as pipe:
        result = subprocess.run(
            [COMMAND, *arguments.split()],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert result.returncode == 0
    assert b"BrokenPipeError" not in result.stderr
