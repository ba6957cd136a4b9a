"""Timing contenders in turns, and watching memory."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, TypeVar

import psutil

Job = Callable[[], Any]
T = TypeVar("T")


def seconds(job: Job, calls: int = 1, settle: Job = lambda: None) -> float:
    """The time of one call, as the mean of ``calls``. ``settle`` waits for work still under way."""
    start = time.perf_counter()
    for _ in range(calls):
        job()
    settle()
    return (time.perf_counter() - start) / calls


def medians(trials: Mapping[T, Callable[[], float]], rounds: int) -> dict[T, float]:
    """Each trial's median reading. They take turns, so that a slow spell hits them all alike."""
    readings: dict[T, list[float]] = {name: [] for name in trials}
    order = list(trials)
    for _ in range(rounds):
        for name in order:
            readings[name].append(trials[name]())
        order.reverse()  # so that none always inherits the same neighbour's caches
    return {name: statistics.median(values) for name, values in readings.items()}


def in_turns(
    contenders: Mapping[str, Job | list[Job]],
    rounds: int = 31,
    turn: float = 0.015,
    settle: Job = lambda: None,
    lead_in: int = 0,
) -> dict[str, float]:
    """Seconds a call, from turns of about ``turn`` seconds each.

    A contender may bring a list of settings, and its fastest counts. Each turn begins with
    ``lead_in`` untimed calls, which use up whatever was prefetched during the others' turns.
    """

    def take_turn(job: Job, calls: int) -> float:
        for _ in range(lead_in):
            job()
        return seconds(job, calls, settle)

    trials = {}
    for name, settings in contenders.items():
        for number, job in enumerate(settings if isinstance(settings, list) else [settings]):
            trials[name, number] = partial(take_turn, job, _calls_in(turn, partial(take_turn, job)))
    times = medians(trials, rounds)
    return {name: min(t for (of, _), t in times.items() if of == name) for name in contenders}


def _calls_in(turn: float, time_each: Callable[[int], float]) -> int:
    time_each(1)  # the first call compiles and allocates
    calls = 1
    while (each := time_each(calls)) * calls < turn / 2:
        calls *= 2
    return max(round(turn / each), 1)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def resident_growth(build: Callable[[], T]) -> tuple[T, int]:
    """What ``build`` returns, and the resident memory that keeping it takes."""
    process = psutil.Process()
    before = process.memory_info().rss
    built = build()
    return built, process.memory_info().rss - before


def extra_heap(job: Job) -> int:
    """The peak growth of resident memory that no file backs, whichever library allocated it."""
    process, finished = psutil.Process(), threading.Event()

    def heap() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not finished.wait(0.005):
            readings.append(heap())

    readings, watcher = [heap()], threading.Thread(target=watch)
    watcher.start()
    try:
        job()
    finally:
        finished.set()
        watcher.join()
    return max(readings) - readings[0]
