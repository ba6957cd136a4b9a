import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import jsonargparse
import pytest
import torch
import yaml
from lightning.pytorch import Callback

from rbpipe.cli import main

COMMAND = Path(sys.executable).with_name("rbpipe")
DEMO = Path(__file__).parents[2] / "configs" / "dqn_cartpole.yaml"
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


def printed(capsys, *options, config=CONFIG):
    with pytest.raises(SystemExit, match="0"):
        fit(*options, "--print_config", config=config)
    return yaml.safe_load(capsys.readouterr().out)


def test_only_a_whole_number_with_an_exponent_becomes_an_integer(capsys):
    written = {
        "1e6": 1_000_000,
        "2.5E+3": 2500,
        "1.0e+23": 10**23,
        "1.25e1": 12.5,
        "3e-4": 0.0003,
        "-2e-1": -0.2,
        "1e0": 1.0,
        "2.0": 2.0,
        "2026-01-31": "2026-01-31",
        "'{epoch}'": "{epoch}",
    }
    entries = ", ".join(f"k{number}: {text}" for number, text in enumerate(written))
    config = CONFIG.replace("warmup_steps: 20", f"env_kwargs: {{{entries}}}")
    values = printed(capsys, config=config)["data"]["collector"]["init_args"]["env_kwargs"]
    assert list(map(repr, values.values())) == list(map(repr, written.values()))


def test_options_take_counts_and_templates(capsys):
    options = ["--data.buffer.storage.max_size=2e5", "--trainer.default_root_dir", "{epoch}"]
    config = printed(capsys, *options, "--model.network.hidden=[1e2]")
    assert config["data"]["buffer"]["init_args"]["storage"]["init_args"]["max_size"] == 200_000
    assert config["model"]["init_args"]["network"]["init_args"]["hidden"] == [100]
    assert config["trainer"]["default_root_dir"] == "{epoch}"


def test_a_key_may_override_one_that_is_merged_in(capsys):
    config = CONFIG.replace("{env: CartPole-v1, warmup", "{<<: &task {env: Acrobot-v1}, warmup")
    config = config.replace("{env: CartPole-v1, every", "{<<: *task, env: CartPole-v1, every")
    settings = printed(capsys, config=config)
    assert settings["data"]["collector"]["init_args"]["env"] == "Acrobot-v1"
    assert settings["trainer"]["callbacks"][0]["init_args"]["env"] == "CartPole-v1"


def test_the_programs_own_yaml_is_read_as_before(capsys):
    printed(capsys)
    assert yaml.safe_load("{a: 0, a: 1e6, b: 2026-01-31}") == {"a": "1e6", "b": date(2026, 1, 31)}
    assert repr(jsonargparse.get_loader("yaml")("1e6")) == "1000000.0"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("batch_size", "batch_sise", "batch_sise"),
        ("max_size: 1000", "max_size: many", "max_size"),
        ("max_size: 1000", "max_size: 1.25e1", "max_size"),
        ("LazyTensorStorage", "LazyTensorStorag", "LazyTensorStorag"),
        ("rbpipe.recipes.dqn.DQN", "my_project.DQN", "No module named 'my_project'"),
        ("max_epochs: 1", "max_epochs: 1\n  max_epochs: 2", "line 24 and again on line 25"),
        ("inputs: 4", "inputs: 4, 'inputs': 5", "'inputs' is on line 21 and again"),
        ("  max_epochs", "\tmax_epochs", "line 24"),
    ],
)
def test_a_config_that_does_not_parse_gets_a_message(right, wrong, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        fit(config=CONFIG.replace(right, wrong))
    output = capsys.readouterr().err
    assert message in output.partition("error: ")[2]
    assert len(output.splitlines()) < 20


@pytest.mark.parametrize(
    ("right", "wrong", "error", "message"),
    [
        ("max_size: 1000", "max_size: 0", ValueError, "max_size"),
        ("max_size: 1000", "max_size: 1e13", MemoryError, "TB"),
        ("inputs: 4", "inputs: 5", ValueError, "inputs=5"),
    ],
)
def test_an_error_before_the_first_batch_keeps_its_traceback(right, wrong, error, message):
    with pytest.raises(error, match=message):
        fit(config=CONFIG.replace(right, wrong))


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


def test_a_config_may_have_text_and_paths_beyond_ascii():
    fit(config=f"# Größe\n{CONFIG}  default_root_dir: läufe\n")
    saved = next(Path("läufe").rglob("config.yaml"))
    assert yaml.safe_load(saved.read_bytes())["trainer"]["default_root_dir"] == "läufe"
