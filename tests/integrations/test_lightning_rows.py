"""Rows beside checkpoints stay while any checkpoint needs them, and no longer."""

import gzip
import shutil
import threading
import uuid

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from rbpipe import ListStorage, ReplayDataModule
from tests.integrations.training import (
    Learner,
    each_step,
    fit,
    rows_needed,
    rows_on_disk,
    trainer_for,
)
from tests.support import filled

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def at_step(step, action):
    def hook(trainer, *_):
        if trainer.global_step == step:
            action()

    return LambdaCallback(on_train_batch_start=hook)


def assert_resumes(checkpoint, step):
    unbroken = fit(checkpoint.parent, "live", max_steps=8)
    resumed = fit(checkpoint.parent, "live", max_steps=8, resume=checkpoint)
    assert resumed == (unbroken[0][step:], unbroken[1])


class SlowDisk(TorchCheckpointIO):
    """Holds back every save after step 2 until ``free`` is set."""

    def __init__(self):
        self.stuck, self.free = threading.Event(), threading.Event()

    def save_checkpoint(self, checkpoint, *args, **kwargs):
        if checkpoint["global_step"] > 2:
            self.stuck.set()
            self.free.wait()
        super().save_checkpoint(checkpoint, *args, **kwargs)


def fit_on_a_slow_disk(folder, while_stuck):
    disk = SlowDisk()

    def meanwhile():
        try:
            disk.stuck.wait()
            while_stuck()
        finally:
            disk.free.set()

    callbacks = [at_step(6, meanwhile), each_step(folder)]
    fit(folder, "live", max_steps=7, plugins=[AsyncCheckpointIO(disk)], callbacks=callbacks)


def copy_while_saving(folder, to):
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("*.tmp"))  # drafts come and go


def test_rows_outlast_a_checkpoint_whose_successors_are_written_in_the_background(tmp_path):
    folder, as_if_killed = tmp_path / "run", tmp_path / "killed"
    fit_on_a_slow_disk(folder, lambda: copy_while_saving(folder, as_if_killed))
    assert_resumes(as_if_killed / "last.ckpt", 2)
    assert_resumes(folder / "last.ckpt", 7)
    assert rows_on_disk(folder) == rows_needed(folder)


def test_a_resume_clears_the_rows_that_a_kill_left(tmp_path):
    folder, killed = tmp_path / "run", tmp_path / "killed"
    fit_on_a_slow_disk(folder, lambda: copy_while_saving(folder, killed))
    assert rows_on_disk(killed) > rows_needed(killed)
    saver = ModelCheckpoint(killed, "other", every_n_train_steps=1)
    fit(killed, "live", max_steps=3, resume=killed / "last.ckpt", callbacks=[saver])
    assert rows_on_disk(killed) == rows_needed(killed)
    assert_resumes(killed / "last.ckpt", 2)


def test_another_job_in_the_same_folder_spares_rows_whose_checkpoint_is_on_its_way(tmp_path):
    def other_job():
        with torch.random.fork_rng():
            fit(tmp_path, "live", max_steps=1, callbacks=[ModelCheckpoint(tmp_path, "other")])

    fit_on_a_slow_disk(tmp_path, other_job)
    assert rows_on_disk(tmp_path) == rows_needed(tmp_path)
    assert_resumes(tmp_path / "step=4.ckpt", 4)


def test_nothing_that_is_not_rbpipes_is_cleared(tmp_path):
    token = uuid.uuid4().hex
    files = ["game.replay", "match.replay/notes.txt", f"gone.ckpt.replay/{token}/notes.txt"]
    files += [f"gone.ckpt.replay/{token}.txt", "elsewhere/rank0/data"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "empty.replay").mkdir()
    (tmp_path / "gone.ckpt.replay" / uuid.uuid4().hex).symlink_to(tmp_path / "elsewhere")
    before = set(tmp_path.rglob("*"))
    fit(tmp_path, "live", max_steps=2, callbacks=[each_step(tmp_path)])
    assert before < set(tmp_path.rglob("*"))


def test_a_copy_of_a_checkpoint_in_its_folder_keeps_its_rows(tmp_path):
    copy = at_step(3, lambda: shutil.copy(tmp_path / "last.ckpt", tmp_path / "kept.ckpt"))
    fit(tmp_path, "live", max_steps=6, callbacks=[copy, each_step(tmp_path)])
    assert_resumes(tmp_path / "kept.ckpt", 3)


def test_a_checkpoint_that_cannot_be_read_keeps_its_rows(tmp_path):
    fit(tmp_path, "live", max_steps=2, callbacks=[each_step(tmp_path, save_top_k=0)])
    before = rows_on_disk(tmp_path)
    (tmp_path / "last.ckpt").write_bytes(b"half of a copy")
    fit(tmp_path, "live", max_steps=1, callbacks=[ModelCheckpoint(tmp_path, "other")])
    assert before < rows_on_disk(tmp_path)


class Compressed(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with gzip.open(path, "wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path, **_):
        with gzip.open(path) as file:
            return torch.load(file)


@pytest.mark.parametrize("plugin", [Compressed, lambda: AsyncCheckpointIO(Compressed())])
def test_checkpoints_in_a_plugins_own_format_keep_just_their_own_rows(tmp_path, plugin):
    saver = each_step(tmp_path, save_top_k=0)
    batches, weights = fit(tmp_path, "live", max_steps=8)
    fit(tmp_path, "live", max_steps=3, callbacks=[saver], plugins=[plugin()])
    assert len(rows_on_disk(tmp_path)) == 1
    saved = tmp_path / "last.ckpt"
    resumed = fit(tmp_path, "live", max_steps=8, resume=saved, plugins=[plugin()])
    assert resumed == (batches[3:], weights)


def test_rows_go_when_weights_alone_overwrite_their_checkpoint(tmp_path):
    for weights_only in (False, True):
        saver = each_step(tmp_path, save_top_k=0, save_weights_only=weights_only)
        fit(tmp_path, "live", max_steps=1, callbacks=[saver])
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_save_that_fails_leaves_no_rows(tmp_path, in_background):
    class Full(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            if checkpoint["global_step"] > 2:
                raise OSError("The disk is full.")
            super().save_checkpoint(checkpoint, *args, **kwargs)

    plugin = AsyncCheckpointIO(Full()) if in_background else Full()
    saver = each_step(tmp_path, save_top_k=0)
    with pytest.raises(OSError, match="disk is full"):
        fit(tmp_path, "live", max_steps=5, callbacks=[saver], plugins=[plugin])
    assert rows_on_disk(tmp_path) == rows_needed(tmp_path)
    assert_resumes(tmp_path / "last.ckpt", 2)


def test_a_resume_that_fails_as_it_starts_gives_its_rows_to_the_next_checkpoint(tmp_path):
    fit(tmp_path, "live", max_steps=3, callbacks=[each_step(tmp_path / "first")])
    saved = tmp_path / "on_exception.ckpt"
    callbacks = [LambdaCallback(on_fit_start=lambda *_: 1 / 0), OnExceptionCheckpoint(tmp_path)]
    for resume in (tmp_path / "first" / "last.ckpt", saved):  # the second overwrites itself
        with pytest.raises(ZeroDivisionError):
            fit(tmp_path, "live", max_steps=8, resume=resume, callbacks=callbacks)
    shutil.rmtree(tmp_path / "first")
    assert_resumes(saved, 3)


def test_rows_that_cannot_be_saved_leave_nothing_behind(tmp_path):
    buffer = filled([{"x": torch.ones(1)}], storage=ListStorage(9), batch_size=1)

    class Unsavable(Learner):
        def training_step(self, batch):
            buffer.add({"x": object()})

    trainer = trainer_for(tmp_path, max_steps=1, callbacks=[each_step(tmp_path)])
    with pytest.raises(TypeError, match="cannot be saved"):
        trainer.fit(Unsavable(), datamodule=ReplayDataModule(buffer))
    assert not list(tmp_path.iterdir())
