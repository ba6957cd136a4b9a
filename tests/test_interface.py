"""The public names and signatures. A change to ``interface.txt`` needs an upgrade step."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import rbpipe

RECIPES = [
    "babyai.MissionNetwork",
    "bc.BehaviorCloning",
    *("bit_flipping.BitFlipping", "bit_flipping.GoalNetwork"),
    *("bit_flipping.reward", "bit_flipping.terminated"),
    "chunking.ActionChunking",
    "dqn.DQN",
    "evaluation.Evaluation",
    "evaluation.evaluate",
    "iql.IQL",
    "networks.AtariNetwork",
    "networks.MLP",
    "ppo.PPO",
    "ppo.generalized_advantages",
    *("visuomotor.Keypoints", "visuomotor.VisuomotorChunking"),
]


def signature(function):
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return inspect.Signature(bare)


def is_public(name):
    return not (name.startswith("_") or name == "internals")


def members(kind, name):
    """Those that rbpipe defines, and that no public base class lists already."""
    public = [getattr(rbpipe, other) for other in rbpipe.__all__]
    bases = [base for base in kind.__mro__[1:] if base in public]
    for owner in kind.__mro__:
        if owner.__module__.startswith("rbpipe") and not any(issubclass(b, owner) for b in bases):
            for member, value in vars(owner).items():
                if is_public(member) and value is inspect.getattr_static(kind, member):
                    if inspect.isfunction(value) or isinstance(value, classmethod):
                        yield f"{name}.{member}{signature(getattr(kind, member))}"
                    elif isinstance(value, property) or kind in (rbpipe.View, rbpipe.Rows):
                        yield f"{name}.{member}"


def interface():
    for name in rbpipe.__all__:
        value = getattr(rbpipe, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name} is a {value.__base__.__name__}"
            continue
        if value not in (rbpipe.Rows, rbpipe.Fields, rbpipe.Tap):  # users call no constructor
            yield f"{name}{signature(value.__init__ if isinstance(value, type) else value)}"
        if isinstance(value, type):
            yield from sorted(members(value, name))
    layer = importlib.import_module("rbpipe.torchrl")
    for name in layer.__all__:
        yield f"torchrl.{name}"  # their signatures are TorchRL's, which tests/torchrl compares
    for path in RECIPES:
        module, name = path.split(".")
        value = getattr(importlib.import_module(f"rbpipe.recipes.{module}"), name)
        yield f"recipes.{path}{signature(value)}"


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_importing_loads_no_heavy_library_and_changes_no_global_state():
    program = """
import logging, multiprocessing, os, random, signal, sys, threading, warnings
import numba, numpy, tensordict, torch

def state():
    return (
        torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(),
        torch.get_num_threads(), torch.get_default_dtype(), dict(os.environ), warnings.filters[:],
        multiprocessing.get_start_method(allow_none=True), threading.active_count(),
        signal.getsignal(signal.SIGINT), list(logging.root.handlers), logging.root.level,
        dict(torch.utils.data._utils.collate.default_collate_fn_map),
    )

before = state()
import rbpipe
assert state() == before
heavy = {"lightning", "ray", "minari", "torchdata", "gymnasium", "torchrl"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_kernels_work_where_no_cache_can_be_written():
    # numba looks for a folder only beside a source file, so one with none stands for them all.
    namespace = {}
    exec(
        "from rbpipe.kernels.compiling import kernel\n@kernel\ndef twice(x):\n    return 2 * x",
        namespace,
    )
    assert namespace["twice"](21) == 42
