"""Real kills of a fit that saves a live buffer at every step."""

import collections
import multiprocessing
import random
import shutil
import tempfile
import time

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from tests.integrations.training import fit, rows_needed, rows_on_disk
from tests.support import eventually

pytestmark = [pytest.mark.soak, pytest.mark.filterwarnings("ignore:::lightning")]

KILLS, STEPS = 50, 200


class SlowDisk(TorchCheckpointIO):
    """Stands for a large model, whose checkpoint arrives long after its rows."""

    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.03)
        super().save_checkpoint(*args, **kwargs)


def saver(folder):
    return ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_last=True, enable_version_counter=False
    )


def train_until_killed(folder, in_background):
    tempfile.tempdir = str(folder.parent)  # Lightning renames a checkpoint into place from there
    plugin = AsyncCheckpointIO(SlowDisk()) if in_background else SlowDisk()
    wait = LambdaCallback(on_train_end=lambda *_: time.sleep(600))
    fit(folder, "live", max_steps=STEPS, callbacks=[wait, saver(folder)], plugins=[plugin])


def kill_a_fit(folder, in_background, delay):
    child = multiprocessing.get_context("fork").Process(
        target=train_until_killed, args=(folder, in_background)
    )
    child.start()
    try:
        eventually((folder / "last.ckpt").exists)
        time.sleep(delay)
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("in_background", [False, True])
def test_after_any_kill_every_checkpoint_resumes_and_no_orphan_stays(tmp_path, in_background):
    unbroken, _ = fit(tmp_path, "live", max_steps=STEPS + 2)
    delays, counts = random.Random(0), collections.Counter()
    for _ in range(KILLS):
        folder = tmp_path / "run"
        kill_a_fit(folder, in_background, delays.uniform(0, 0.6))
        assert rows_needed(folder) <= rows_on_disk(folder)
        orphans = {name.removesuffix(".lock") for name in rows_on_disk(folder)} - rows_needed(
            folder
        )
        counts.update(
            {"kills": 1, "kills that left orphans": bool(orphans), "orphans": len(orphans)}
        )
        for saved in sorted(folder.glob("*.ckpt"), key=lambda path: path.name == "last.ckpt"):
            step = torch.load(saved)["global_step"]
            saving = {"callbacks": [saver(folder)]} if saved.name == "last.ckpt" else {}
            resumed, _ = fit(folder, "live", seed=1, max_steps=step + 2, resume=saved, **saving)
            assert resumed == unbroken[step : step + 2]
            counts["checkpoints resumed"] += 1
        assert rows_on_disk(folder) == rows_needed(folder)
        shutil.rmtree(folder)
    print(f"\nin_background={in_background}: {dict(counts)}; no orphan stayed")
    assert counts["orphans"] > 0
