"""The GRPO example under a real trainer."""

import csv
import json
import multiprocessing
import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

EXAMPLE = Path(__file__).parents[2] / "examples" / "async_grpo.py"
KILLED_AT, SAVED_AT = 17, 15


class Witness(Callback):
    """Notes the groups that each step trains on, and kills the run after a step."""

    def __init__(self, folder, kill_at):
        self.folder, self.kill_at = folder, kill_at

    def on_train_batch_start(self, trainer, module, batch, _):
        lag = trainer.global_step - batch["policy_version"].min().item()
        with (self.folder / "trained.jsonl").open("a") as file:
            print(json.dumps([trainer.global_step, lag, batch["group"][:, 0].tolist()]), file=file)
        if trainer.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, trainer, module, *_):
        while trainer.global_step == SAVED_AT and module.buffer.stats()["queue_depth"] < 256:
            pass  # so that the checkpoint has groups to lose


def train(folder, kill_at):
    main = runpy.run_path(str(EXAMPLE))["main"]
    main(["--brief", "--out", str(folder)], [Witness(folder, kill_at)])


def run(folder, kill_at=None):
    process = multiprocessing.get_context("forkserver").Process(
        target=train, args=(folder, kill_at)
    )
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if kill_at else 0)
    trained = list(map(json.loads, (folder / "trained.jsonl").read_text().splitlines()))
    (folder / "trained.jsonl").unlink()
    return trained


def test_a_killed_run_loses_no_group_that_its_checkpoint_held_and_repeats_none(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    before = run(tmp_path, KILLED_AT)
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == SAVED_AT
    (manifest,) = (tmp_path / "last.ckpt.replay").rglob("rbpipe.json")
    (saved := example["new_buffer"]()).loads(manifest.parent)
    saved.finish()
    held = [batch for batch in saved]  # noqa: C416
    after = run(tmp_path)

    assert [step for step, _, _ in after] == list(range(SAVED_AT, 30))
    trained = [group for _, _, groups in before[:SAVED_AT] + after for group in groups]
    assert len(trained) == len(set(trained)) == 30 * 32
    assert held
    for step, batch in enumerate(held, SAVED_AT):
        is_fresh = step - batch["policy_version"][:, 0] <= example["MOST_LAG"]
        assert set(batch["group"][is_fresh, 0].tolist()) <= set(trained)
    assert max(lag for _, lag, _ in before + after) <= example["MOST_LAG"]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_logs_give_the_depth_the_lag_and_what_was_dropped(tmp_path):
    class Often(Callback):
        def setup(self, trainer, *_, **__):
            trainer.log_every_n_steps = 5

    runpy.run_path(str(EXAMPLE))["main"](["--brief", "--out", str(tmp_path)], [Often()])
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        last = [line for line in csv.DictReader(file) if line["replay/rows"]][-1]
    assert 0 <= float(last["replay/lag_mean"]) <= float(last["replay/lag_max"]) <= 4
    assert 0 <= float(last["replay/queue_depth"]) <= float(last["replay/rows"])
    assert float(last["replay/dropped/MaxStaleness"]) % 4 == 0
