"""Runs of the ``rbpipe`` command that are killed and resumed."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import torch
from lightning.pytorch import Callback

from rbpipe.cli import main


class Killer(Callback):
    """Some seconds after a step, sends SIGKILL to this process from another thread."""

    def __init__(self, step: int, seconds: float):
        self.step, self.seconds = step, seconds

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            threading.Timer(self.seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def on_train_end(self, trainer, module):
        if trainer.global_step > self.step:  # a fast machine must not outrun its kill
            threading.Event().wait()
        torch.save((trainer.global_step, module.state_dict()), "weights.pt")


def _run(folder, arguments):
    os.chdir(folder)
    tempfile.tempdir = str(folder)  # Lightning renames a checkpoint into place from there
    sys.stdout = Path("output.txt").open("a")  # noqa: SIM115
    main(arguments)


def run(folder, arguments, save_every, kill=(10**9, 0.0)):
    """Goes on from the folder's newest checkpoint, if any. Returns the exit code."""
    folder.mkdir(exist_ok=True)
    saved = sorted(folder.glob("saved/*.ckpt"))
    arguments = [
        *arguments,
        "--data.collector.init_args.exact_resume=true",
        "--trainer.enable_progress_bar=false",
        "--trainer.callbacks+=lightning.pytorch.callbacks.ModelCheckpoint",
        "--trainer.callbacks.dirpath=saved",
        "--trainer.callbacks.filename=at-{step:06d}",
        f"--trainer.callbacks.every_n_train_steps={save_every}",
        f"--trainer.callbacks+={__name__}.Killer",
        f"--trainer.callbacks.step={kill[0]}",
        f"--trainer.callbacks.seconds={kill[1]:f}",
        *(f"--ckpt_path={path}" for path in saved[-1:]),
    ]
    child = multiprocessing.get_context("fork").Process(target=_run, args=(folder, arguments))
    child.start()
    try:
        child.join()
    finally:
        child.kill()
    return child.exitcode


def outcome(folder):
    steps, weights = torch.load(folder / "weights.pt")
    report = (folder / "output.txt").read_text().splitlines()[-1]
    return steps, {name: value.numpy().tobytes() for name, value in weights.items()}, report


def assert_survives_three_kills(folder, arguments, save_every, chance):
    """Each kill falls at a random moment of its own third of the run, after the first save."""
    assert run(folder / "unbroken", arguments, save_every) == 0
    steps, _, report = expected = outcome(folder / "unbroken")
    third = (steps - save_every) // 3
    for start in range(save_every, steps - third + 1, third)[:3]:
        kill = chance.randrange(start, start + third * 3 // 4), chance.uniform(0, 0.01)
        assert run(folder / "killed", arguments, save_every, kill) == -signal.SIGKILL
        saved = max(folder.glob("killed/saved/*.ckpt")).name
        print(f"killed {kill[1] * 1000:.1f} ms after step {kill[0]} began; resuming from {saved}")
    assert run(folder / "killed", arguments, save_every) == 0
    assert outcome(folder / "killed") == expected
    print(f"the same weights after {steps} steps. {report}")
