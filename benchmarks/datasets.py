"""Importing a Minari dataset, against only reading or writing it, and opening the cache."""

import os
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from benchmarks.measure import extra_heap, in_new_process, seconds
from rbpipe import load_dataset

# The sizes of MuJoCo's Humanoid, for which 690 episodes of 1,000 steps make 2 GB.
OBSERVATION, ACTION = Box(-1, 1, (348,), np.float64), Box(-1, 1, (17,), np.float32)
ROUNDS = 3


def run() -> list[tuple[str, str, str, bool]]:
    results = []
    for data_format in ("hdf5", "arrow"):
        # A new process, so that memory freed by earlier work cannot hide the import's own.
        results += in_new_process(_measure, data_format)
    return [(what, measured, target, bool(met)) for what, measured, target, met in results]


def _measure(data_format: str) -> list[tuple[str, str, str, bool]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn")) as maker,
    ):
        cache = Path(scratch, "cache")
        few, many, large = (
            maker.submit(
                _record, Path(scratch, str(episodes)), data_format, episodes, steps
            ).result()
            for episodes, steps in [(100, 20), (1000, 20), (690, 1000)]
        )
        os.sync()

        def importing(folder: Path) -> float:
            shutil.rmtree(cache, ignore_errors=True)
            return opening(folder)

        def opening(folder: Path) -> float:
            return seconds(lambda: load_dataset(folder, cache_dir=cache).close())

        importing(few)  # loads the back end and the compiled kernels
        heap = extra_heap(lambda: importing(large))
        size = sum(file.stat().st_size for file in cache.rglob("*"))
        turns = [
            (seconds(lambda: _read(large)), _synced_write(Path(scratch), size), importing(large))
            for _ in range(ROUNDS)
        ]
        read, written, imported = map(statistics.median, zip(*turns, strict=True))
        open_large = statistics.median(opening(large) for _ in range(9))
        growth = statistics.median(importing(many) / importing(few) for _ in range(ROUNDS))
        open_many = statistics.median(opening(many) for _ in range(9))

    ratio = imported / max(read, written)
    rows = [
        ("importing 2 GB, extra heap", f"{heap / 1e6:.0f} MB", "< 300 MB", heap < 300e6),
        (
            "importing 2 GB, against the slower of a read and a synced write",
            f"{ratio:.2f}x (import {imported:.1f} s, read {read:.1f} s, write {written:.1f} s)",
            "<= 1.2x",
            ratio <= 1.2,
        ),
        ("importing 1,000 episodes, against 100", f"{growth:.1f}x", "<= 12x", growth <= 12),
        ("opening the cache of 2 GB", f"{open_large * 1e3:.1f} ms", "< 100 ms", open_large < 0.1),
        (
            "opening that of 1,000 episodes",
            f"{open_many * 1e3:.1f} ms",
            "< 100 ms",
            open_many < 0.1,
        ),
    ]
    return [(f"Minari {data_format}: {what}", *rest) for what, *rest in rows]


def _record(folder: Path, data_format: str, episodes: int, steps: int) -> Path:
    rng = np.random.default_rng(0)
    storage = MinariStorage.new(folder, OBSERVATION, ACTION, data_format=data_format)
    storage.update_metadata({"dataset_id": "bench-v0", "minari_version": minari.__version__})
    storage.update_episodes(
        EpisodeBuffer(
            id=number,
            observations=rng.random((steps + 1, *OBSERVATION.shape)),
            actions=rng.random((steps, *ACTION.shape), np.float32),
            rewards=rng.random(steps),
            terminations=np.zeros(steps, bool),
            truncations=np.arange(steps) == steps - 1,
        )
        for number in range(episodes)
    )
    return folder


def _synced_write(folder: Path, size: int) -> float:
    block = np.random.default_rng(0).bytes(size // 1000)

    def write() -> None:
        with open(folder / "plain", "wb", buffering=0) as file:
            for _ in range(1000):
                file.write(block)
            os.fsync(file.fileno())

    elapsed = seconds(write)
    (folder / "plain").unlink()
    return elapsed


def _read(folder: Path) -> None:
    for _ in minari.MinariDataset(folder).iterate_episodes():
        pass
