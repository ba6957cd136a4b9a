"""The whole cost of a batch through Lightning, with a training step that does nothing."""

import logging
import time
import warnings
from functools import partial
from typing import Any

import lightning

import rbpipe
from benchmarks.measure import medians, seconds
from benchmarks.results import Result, figure, listed
from benchmarks.workloads import full_rbpipe, transitions

STEPS = 1000


class _Idle(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.moments: list[float] = []

    def training_step(self, batch: Any) -> None:
        self.moments.append(time.perf_counter())

    def configure_optimizers(self) -> None:
        return None


def _through_lightning(data: Any) -> float:
    module, off = _Idle(), ("logger", "enable_checkpointing", "enable_progress_bar")
    options = dict.fromkeys((*off, "enable_model_summary"), False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(module, data())
    return (module.moments[-1] - module.moments[0]) / (len(module.moments) - 1)


def run() -> list[Result]:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    buffer = full_rbpipe(transitions())
    ready = [buffer.sample() for _ in range(STEPS)]
    trials = {
        "ReplayDataModule": partial(
            _through_lightning, lambda: rbpipe.ReplayDataModule(buffer, batches_per_epoch=STEPS)
        ),
        "Lightning on ready batches": partial(_through_lightning, lambda: iter(ready)),
        "a bare loop": partial(seconds, iter(buffer).__next__, STEPS),
    }
    times = medians(trials, rounds=7)
    ratio = times["ReplayDataModule"] / times["a bare loop"]
    what = "A batch through Lightning, against a bare loop"
    return [figure(what, f"{ratio:.1f}x as long ({listed(times)})")]
