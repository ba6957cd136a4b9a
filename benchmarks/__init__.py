"""rbpipe's benchmarks. Each group is a module whose ``run()`` returns rows of the results table."""

import importlib

import torch

from benchmarks.results import Result

GROUPS = (
    "sampling",
    "kinds",
    "layer",
    "views",
    "writing",
    "tails",
    "pixels",
    "disk",
    "atari",
    "pipeline",
    "coroutines",
    "trainer",
    "text",
    "tokens",
    "scale",
    "streams",
    "processes",
    "checkpoints",
    "saving",
    "startup",
    "training",
    "datasets",
    "robots",
    "cluster",
)


def run_group(name: str) -> list[Result]:
    torch.manual_seed(0)
    return importlib.import_module(f"benchmarks.{name}").run()
