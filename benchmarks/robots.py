"""LeRobot datasets: windows against lerobot's own, video against PyAV, and the cost of opening."""

import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from torch.utils.data import DataLoader

import rbpipe
from benchmarks.measure import extra_heap, in_new_process, in_turns, seconds
from benchmarks.results import Result, speedups
from tests.datasets.robots import CAMERA, videos_of, write_lerobot

FPS, BATCH, FRAMES = 30, 64, 16
OFFSETS = {"observation.state": [-1, 0], "action": list(range(-1, 15))}


def run() -> list[Result]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "SVT_LOG": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = os.environ["HF_HOME"] = str(Path(scratch, "cache"))
        folders = [Path(scratch, name) for name in ("windows", "video", "few", "many")]
        for folder, episodes in zip(folders[2:], (100, 1000), strict=True):
            write_lerobot(folder, "v2.1", [50] * episodes, frames=_stills)
        opening = in_new_process(_opening, *folders[2:], Path(scratch, "imports"))
        return [*_windows(folders[0]), *_video(folders[1]), *opening]


def _stills(episode: int, length: int) -> np.ndarray:
    return np.zeros((length, 32, 32, 3), np.uint8)


def _scene(episode: int, length: int) -> np.ndarray:
    """A camera that pans over a smooth texture with some grain."""
    rng = torch.Generator().manual_seed(episode)
    coarse = torch.rand(1, 3, 24, 48, generator=rng)
    wide = torch.nn.functional.interpolate(coarse, (480, 640 + 2 * length), mode="bicubic")[0]
    wide = (220 * wide + 24 * torch.rand(wide.shape[1:], generator=rng)).clamp(0, 255)
    pixels = wide.movedim(0, -1).to(torch.uint8).numpy()
    return np.stack([pixels[:, 2 * step : 2 * step + 640] for step in range(length)])


def _windows(folder: Path) -> list[Result]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    write_lerobot(folder, lengths=[300] * 100, camera=None, per_file=100, fps=FPS)
    stamps = {key: [offset / FPS for offset in own] for key, own in OFFSETS.items()}
    peer = LeRobotDataset("local/windows", root=folder, delta_timestamps=stamps)
    ours = rbpipe.load_dataset(folder, views=rbpipe.Window(OFFSETS), batch_size=BATCH)
    loaders = {
        "rbpipe": DataLoader(ours, None),
        "LeRobotDataset": DataLoader(peer, BATCH, shuffle=True),
    }
    jobs = {
        name: itertools.chain.from_iterable(itertools.repeat(loader)).__next__
        for name, loader in loaders.items()
    }
    return speedups(
        "State and action windows in a DataLoader", in_turns(jobs, 11), {"LeRobotDataset": 50}
    )


def _opened_and_sought(path: Path, number: int, threads: int) -> np.ndarray:
    """With 0 threads, FFmpeg chooses how many to start, as it does by default."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = threads
        stamp = round(number / FPS / stream.time_base)
        container.seek(stamp, stream=stream)
        frame = next(frame for frame in container.decode(stream) if frame.pts >= stamp)
        return frame.reformat(format="rgb24", threads=threads).to_ndarray()


def _video(folder: Path) -> Iterator[Result]:
    write_lerobot(folder, "v2.1", [120] * 2, codec="av1", fps=FPS, frames=_scene)
    options = {"fields": [CAMERA], "sampler": None, "batch_size": FRAMES}
    source = rbpipe.load_dataset(folder, **options)
    jpeg = rbpipe.load_dataset(folder, images="jpeg", resize=(224, 224), **options)
    rng, videos = np.random.default_rng(0), videos_of(folder)

    def with_pyav(threads: int) -> np.ndarray:
        picks = rng.integers((len(videos), 120), size=(FRAMES, 2))
        return np.stack(
            [_opened_and_sought(videos[video], number, threads) for video, number in picks]
        )

    def on_threads(threads: int) -> None:
        torch.set_num_threads(threads)
        source.sample()
        torch.set_num_threads(1)

    jobs = {"source": source.sample, "2 threads": partial(on_threads, 2), "jpeg": jpeg.sample}
    peers = {"PyAV": partial(with_pyav, 0), "PyAV held to one thread": partial(with_pyav, 1)}
    times = in_turns(jobs | peers, rounds=15, turn=0.1)
    yield from speedups(
        "16 frames from their video", times, dict.fromkeys(peers, 1.8), ours="source"
    )
    yield from speedups("The same with 2 threads", times, {"source": 1}, ours="2 threads")
    yield from speedups("16 frames as 224 x 224 JPEG", times, dict.fromkeys(peers, 15), ours="jpeg")


def _opening(few: Path, many: Path, cache: Path) -> list[Result]:
    def again(folder: Path) -> float:
        return seconds(lambda: rbpipe.load_dataset(folder, cache_dir=cache).close())

    def first(folder: Path) -> float:
        shutil.rmtree(cache, ignore_errors=True)
        return again(folder)

    first(few)  # loads the packages and the compiled kernels
    heap = extra_heap(lambda: first(many))
    results = [
        (
            "Opening 1,000 episodes with video, extra heap",
            f"{heap / 1e6:.0f} MB",
            "< 300 MB",
            heap < 300e6,
        )
    ]
    turns = [(first(few), again(few), first(many), again(many)) for _ in range(3)]
    times = list(map(statistics.median, zip(*turns, strict=True)))
    for what, small, large in (("at first", *times[0::2]), ("again", *times[1::2])):
        measured = f"{large / small:.1f}x ({large:.2f} s, {small:.2f} s)"
        results.append(
            (f"Opening 1,000 episodes {what}, against 100", measured, "<= 12x", large <= 12 * small)
        )
    return results
