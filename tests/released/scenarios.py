"""Programs written against a release, using public names only. Their results are the fixtures.

Never change a scenario that has a fixture: add another.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash
from tensordict import TensorDict, TensorDictBase, is_non_tensor

import rbpipe
from rbpipe import FrameStack, LazyMemmapStorage, LazyTensorStorage, ListStorage, NStep

BATCH, CAPACITY, BEFORE, AFTER = 12, 96, 2, 10
_ENDS = np.cumsum([7, 2, 11, 1, 9, 5])  # the episodes' lengths, which repeat


def steps(start, count, text=False):
    """Rows whose every value follows from the step's number."""
    step = torch.arange(start, start + count)
    done = torch.from_numpy(np.isin(step.numpy() % _ENDS[-1] + 1, _ENDS))[:, None]
    observation = torch.stack([step, -step], dim=1).float()
    rows = {
        "step": step,
        "observation": observation,
        "is_init": torch.zeros_like(done),
        "next": {
            "observation": observation + torch.tensor([1.0, -1.0]) + 0.5 * done,
            "reward": (step[:, None] % 7 + 1) / 10,
            "terminated": done & (step[:, None] % 2 == 0),
            "truncated": done & (step[:, None] % 2 == 1),
            "done": done,
        },
    }
    rows = TensorDict(rows, [count])
    if text:
        rows["mission"] = [f"é{number % 5}" for number in range(start, start + count)]
    return rows


def with_trajectory_ids(start, count):
    rows = steps(start, count).exclude(("next", "done"), ("next", "truncated"))
    return rows.set("episode", rows["step"] // 8)


def with_agents(start, count):
    """Two agents, of which the first terminates before the team is done."""
    step = torch.arange(start, start + count)
    terminated = torch.stack([step % 10 >= 4, step % 10 == 9], dim=1)
    return {"step": step, "next": {"terminated": terminated, "done": (step % 10 == 9)[:, None]}}


def with_dotted_flag(start, count):
    step = torch.arange(start, start + count)
    return {"step": step, "next.done": step % 10 == 9}


def with_row_dimensions(start, count):
    return torch.stack([steps(start, count), steps(start + 35, count)], dim=1)


def objects(start, count):
    return [{"step": n, "tokens": torch.arange(n % 4)} for n in range(start, start + count)]


def add_noise(batch, generator):
    return batch.set("noise", torch.randint(1000, batch.shape, generator=generator))


SAMPLERS = {
    "uniform": rbpipe.RandomSampler,
    "epochs": rbpipe.SamplerWithoutReplacement,
    "epochs-in-order": lambda: rbpipe.SamplerWithoutReplacement(drop_last=True, shuffle=False),
    "prioritized": lambda: rbpipe.PrioritizedSampler(alpha=0.7, beta=0.5),
    "slices": lambda: rbpipe.SliceSampler(slice_len=3),
    "slices-by-count": lambda: rbpipe.SliceSampler(num_slices=3, output_layout="batch_time"),
    "slices-padded": lambda: rbpipe.SliceSampler(slice_len=3, strict_length=False),
    "slice-epochs": lambda: rbpipe.SliceSamplerWithoutReplacement(slice_len=3),
    "slice-tiles": lambda: rbpipe.SliceSamplerWithoutReplacement(
        slice_len=3, overlap=False, strict_length=False
    ),
    "prioritized-slices": lambda: rbpipe.PrioritizedSliceSampler(slice_len=3),
    "prioritized-padded": lambda: rbpipe.PrioritizedSliceSampler(slice_len=3, strict_length=False),
}


@dataclass
class Single:
    """One buffer whose ring has wrapped, and which is written again while batches are planned."""

    sampler: str = "epochs"
    storage: type = LazyTensorStorage
    storage_options: dict = field(default_factory=dict)
    views: tuple = ()
    rows: object = steps
    options: dict = field(default_factory=dict)
    shards: int = 0

    def empty(self, **overrides):
        keywords = {
            "storage": self.storage(CAPACITY, **self.storage_options),
            "sampler": SAMPLERS[self.sampler](),
            "views": [view(*arguments) for view, *arguments in self.views],
            "batch_size": BATCH,
            "prefetch": 2,
            "seed": 7,
        }
        keywords |= self.options | overrides
        if self.shards:
            return rbpipe.RayReplayBuffer(self.shards, **keywords)
        return rbpipe.ReplayBuffer(**keywords)

    def write(self, buffer, start, count):
        streams = self.storage_options.get("streams")
        if streams is None:
            buffer.extend(self.rows(start, count))
            return
        for stream in range(streams):  # of unequal lengths
            first, last = (at // streams * (stream + 1) // 2 for at in (start, start + count))
            buffer.extend(self.rows(1000 * stream + first, last - first), stream=stream)

    def fill(self, buffer):
        self.write(buffer, 0, 60)
        buffer.end_episodes()
        self.write(buffer, 60, 60)
        if "prioritized" in self.sampler:
            batch = buffer.sample(4 * BATCH)
            buffer.update_priority(batch, batch["row_id"] % 9 + 0.5)
        return buffer

    def disturb(self, buffer):
        self.write(buffer, 120, 9)


@dataclass
class Mixed:
    members: tuple
    weights: tuple = (1, 3)

    def empty(self):
        buffers = [member.empty(prefetch=None) for member in self.members]
        return rbpipe.Mixture(buffers, self.weights, BATCH, prefetch=2, seed=11)

    def fill(self, mixture):
        for member, buffer in zip(self.members, mixture.buffers, strict=True):
            member.fill(buffer)
        return mixture

    def disturb(self, mixture):
        self.members[-1].disturb(mixture.buffers[-1])


STREAMS, TWINS = {"ndim": 2, "streams": 3}, {"share_next": True}
NSTEP, FRAMES = (NStep, 3, 0.9), (FrameStack, "observation", 3)
NOISY = {"transform": rbpipe.Stage(add_noise, rng=True)}

# Saved whole, to a folder or as a state dict.
WHOLE = {
    **{name: Single(name) for name in SAMPLERS},
    **{f"streams-{name}": Single(name, storage_options=STREAMS) for name in SAMPLERS},
    "nstep": Single(views=[NSTEP]),
    "nstep-long": Single("prioritized", views=[(NStep, 7, 0.97)]),
    "frames": Single(views=[FRAMES]),
    "frames-slices": Single("slices-padded", storage_options=TWINS, views=[FRAMES]),
    "share-next": Single(storage_options=TWINS),
    "atari": Single("prioritized", storage_options=STREAMS | TWINS, views=[NSTEP, FRAMES]),
    "memmap": Single(storage=LazyMemmapStorage),
    "shared": Single("prioritized", storage_options={"shared": True}),
    "list": Single(storage=ListStorage, rows=objects),
    "list-prioritized": Single("prioritized", storage=ListStorage, rows=objects),
    "text": Single(rows=lambda *span: steps(*span, text=True)),
    "text-ids": Single("slices", rows=lambda *span: steps(*span, True), options={"text": "ids"}),
    "bare": Single(rows=lambda start, count: torch.arange(start, start + count).bfloat16()),
    "trajectory-ids": Single("slice-epochs", rows=with_trajectory_ids),
    "row-dimensions": Single("prioritized", rows=with_row_dimensions),
    "stage": Single(options=NOISY),
    "no-prefetch": Single(options={"prefetch": 0}),
    "limiter": Single("uniform", options={"limiter": rbpipe.RateLimiter(min_size=8)}),
    "mixture": Mixed((Single(options=NOISY), Single("prioritized", options=NOISY))),
    "mixture-nstep": Mixed((Single(views=[NSTEP]), Single("uniform", views=[NSTEP])), (1, 1)),
    "mixture-slices": Mixed((Single("slice-epochs"), Single("slices", storage_options=STREAMS))),
}
IN_FOLDERS = ("epochs", "atari", "memmap", "shared", "list", "text", "mixture")
ON_RAY = {
    "ray-epochs": Single(shards=2),
    "ray-prioritized": Single("prioritized", storage_options=STREAMS, views=[NSTEP], shards=2),
    "ray-slice-epochs": Single("slice-epochs", storage_options=STREAMS, shards=2),
}


@dataclass
class FromFile:
    """An npz of eight episodes. With ``jumps``, only the observations show where four end."""

    jumps: bool = False
    width: int = 2

    def open(self, folder, **options):
        step = np.arange(80)
        gaps = 50 * (step // 10) * self.jumps
        observations = np.repeat((step + gaps)[:, None], self.width, axis=1).astype(np.float32)
        path = folder / "steps.npz"
        np.savez(
            path,
            observations=observations,
            next_observations=observations + 1,
            actions=step % 3,
            rewards=step / 8,
            terminals=step % 20 == 19,
            timeouts=(step % 20 == 9) & (not self.jumps),
        )
        keywords = {"batch_size": BATCH, "prefetch": 2, "seed": 7, "cache_dir": folder / "cache"}
        return rbpipe.load_dataset(path, **keywords, **options)


def _filled(scenario):
    return lambda folder: scenario.fill(scenario.empty())


# Saved by a loader, as a position with a fingerprint of the rows: (buffer, loader's keywords).
POSITIONS = {
    **{
        f"loader-{name}": (_filled(WHOLE[name]), {})
        for name in ("epochs", "streams-slice-epochs", "share-next", "frames", "text", "list")
    },
    "loader-cycling": (_filled(WHOLE["epochs"]), {"batches_per_epoch": 5}),
    "loader-prioritized": (_filled(WHOLE["atari"]), {"batches_per_epoch": 5}),
    "loader-mixture": (_filled(WHOLE["mixture"]), {"batches_per_epoch": 5}),
    "loader-workers": (_filled(WHOLE["stage"]), {"num_workers": 2}),
    "loader-agents": (_filled(Single(rows=with_agents)), {}),
    "loader-dotted-flag": (_filled(Single(rows=with_dotted_flag)), {}),
    "loader-dataset": (FromFile().open, {}),
    "loader-dataset-wide": (FromFile(width=64).open, {}),
    "loader-dataset-jumps": (FromFile(jumps=True).open, {}),
}
ON_TWO_RANKS = {
    "ranks-epochs": (_filled(WHOLE["epochs"]), {}),
    "ranks-slice-epochs": (_filled(WHOLE["slice-epochs"]), {}),
    "ranks-prioritized": (_filled(WHOLE["prioritized"]), {"batches_per_epoch": 5}),
    "ranks-unsharded": (_filled(WHOLE["epochs"]), {"shard": False}),
    "ranks-mixture": (_filled(WHOLE["mixture"]), {"batches_per_epoch": 5}),
}


def _contents(value):
    if is_non_tensor(value):
        return value.tolist()
    if isinstance(value, TensorDictBase):
        return [list(value.batch_size), value.names, _contents(dict(value.items()))]
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), value.tolist()]
    if isinstance(value, dict):
        return {name: _contents(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [[_contents(row) for row in value], _contents(value.info)]
    return value


def summary(batch):
    """The first rows' ids, to read, and a hash of every key, type, shape and value."""
    ids = batch if isinstance(batch, torch.Tensor) else batch["row_id"]
    digest = xxhash.xxh3_64_hexdigest(repr(_contents(batch)).encode())
    return f"{ids.flatten()[:4].long().tolist()} {digest}"


def take(batches, count):
    return [summary(batch) for batch in itertools.islice(batches, count)]


def epochs(source):
    while True:
        yield from source


def samples(source):
    while True:
        yield source.sample()


def run_whole(scenario, save):
    """The batches before ``save(buffer)`` and after it, of a pass and of ``sample()``."""
    with scenario.fill(scenario.empty()) as buffer:
        batches = epochs(buffer)
        before = take(batches, BEFORE) + take(samples(buffer), BEFORE)
        scenario.disturb(buffer)
        save(buffer)
        return {"before": before, "after": take(batches, AFTER) + take(samples(buffer), AFTER)}


def resume_whole(scenario, load):
    with scenario.empty() as buffer:
        load(buffer)
        return take(epochs(buffer), AFTER) + take(samples(buffer), AFTER)


def run_loader(buffer, keywords, save):
    loader = rbpipe.ReplayLoader(buffer, **keywords)
    with buffer:
        batches = epochs(loader)
        before = take(batches, BEFORE)
        save(loader.state_dict())
        return {"before": before, "after": take(batches, AFTER)}


def resume_loader(buffer, keywords, state):
    loader = rbpipe.ReplayLoader(buffer, **keywords)
    with buffer:
        loader.load_state_dict(state)
        return take(epochs(loader), AFTER)


def _stateful(buffer, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    generator = torch.Generator().manual_seed(3)
    return StatefulDataLoader(buffer, batch_size=None, num_workers=workers, generator=generator)


def _node(buffer):
    from torchdata.nodes import Loader

    return Loader(buffer.as_node())


# Saved by torchdata, whose own state holds rbpipe's.
TORCHDATA = {
    "stateful": lambda buffer: _stateful(buffer, 0),
    "stateful-workers": lambda buffer: _stateful(buffer, 2),
    "node": _node,
}


def run_torchdata(wrap, save):
    with _filled(WHOLE["epochs"])(None) as buffer:
        loader = wrap(buffer)
        batches = iter(loader)
        before = take(batches, BEFORE)
        save(loader.state_dict())
        return {"before": before, "after": take(batches, AFTER)}


def resume_torchdata(wrap, state):
    with _filled(WHOLE["epochs"])(None) as buffer:
        loader = wrap(buffer)
        loader.load_state_dict(state)
        return take(iter(loader), AFTER)
