"""Buffers as a release's users set them up, by public names only. Their saves are the fixtures.

Never change a scenario that has a fixture: add another.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from tensordict import TensorDict
from torchdata.nodes import Loader
from torchdata.stateful_dataloader import StatefulDataLoader

import rbpipe
from rbpipe import FrameStack, LazyMemmapStorage, LazyTensorStorage, ListStorage, NStep

BATCH, CAPACITY = 12, 96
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


def with_text(start, count):
    return steps(start, count, text=True)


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


def with_tokens(start, count):
    """Ragged rows in groups of three, which arrive interleaved in pairs of groups."""
    step = torch.arange(start, start + count)
    return {
        "step": step,
        "tokens": [torch.arange(n % 5 + 1) + n for n in step.tolist()],
        "prompt": step // 6 * 2 + step % 2,
        "policy_version": step // 30,
        "score": step * 37 % 131,
    }


def with_frames(start, count):
    step = torch.arange(start, start + count + 1)
    frames = (step[:, None] // 20 + torch.arange(300) ** 2 % 251).to(torch.uint8)
    frames[torch.arange(count + 1), step] = 0
    rows = steps(start, count).set("blob", [b"\0" * (n % 9) for n in step[:-1].tolist()])
    return rows.set("observation", frames[:-1]).set(("next", "observation"), frames[1:])


class InTurn(rbpipe.Sampler):
    """Keeps one count in the buffer and one of its own."""

    draws = 0

    def draw(self, rows, count, rng):
        drawn = rows.state("drawn")
        drawn += count
        self.draws += 1
        return rows.ids((drawn + self.draws + np.arange(count)) % len(rows))

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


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
SAMPLERS_OF_FORMAT_2 = {
    "own": InTurn,
    "queue": rbpipe.QueueSampler,
    "groups": lambda: rbpipe.GroupSampler("prompt", 3),
    "queue-of-groups": lambda: rbpipe.GroupSampler("prompt", 3, queue=True),
    "crossing": lambda: rbpipe.SliceSampler(slice_len=3, cross_episodes=True),
    "prioritized-max": lambda: rbpipe.PrioritizedSliceSampler(slice_len=3, max_fraction=0.9),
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
    rules: tuple = ()

    def empty(self, **overrides):
        keywords = {
            "storage": self.storage(CAPACITY, **self.storage_options),
            "sampler": (SAMPLERS | SAMPLERS_OF_FORMAT_2)[self.sampler](),
            "views": [view(*arguments) for view, *arguments in self.views],
            "batch_size": BATCH,
            "prefetch": 2,
            "seed": 7,
        }
        if self.rules:
            keywords["retention"] = [rule(*arguments) for rule, *arguments in self.rules]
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
class Replaced(Single):
    """Its last write replaces every row."""

    last: int = CAPACITY

    def fill(self, buffer):
        self.write(buffer, 0, 33)
        self.write(buffer, 33, self.last)
        return buffer


class Annealed(Single):
    def disturb(self, buffer):
        super().disturb(buffer)
        buffer.sampler.alpha, buffer.sampler.beta = 0.3, 0.9


class Versioned(Single):
    def disturb(self, buffer):
        super().disturb(buffer)
        buffer.version = 4


class Queue(Versioned):
    """Never full. Its last group is incomplete at the save."""

    def fill(self, buffer):
        self.write(buffer, 30, 90)
        return buffer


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
    "text": Single(rows=with_text),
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
TOKENS = {"storage_options": {"ragged": ["tokens"]}, "rows": with_tokens}
STALENESS = (rbpipe.MaxStaleness, 1)
ADDED_IN_FORMAT_2 = {
    "annealed": Annealed("prioritized"),
    "own-sampler": Single("own", options={"prefetch": 0}),
    "crossing": Single("crossing", storage_options=STREAMS),
    "prioritized-max": Single("prioritized-max"),
    "timestep": Single(views=[(rbpipe.Timestep,), (rbpipe.Window, {"observation": [-2, 0, 2]})]),
    "compressed": Single(storage_options=TWINS | {"compress": ["observation"]}, rows=with_frames),
    "ragged": Single(**TOKENS),
    "token-budget": Single(**TOKENS, options={"token_budget": 30}),
    "groups": Single("groups", **TOKENS),
    "keep-best": Single("prioritized", **TOKENS, rules=[(rbpipe.KeepBest, "score")]),
    "reservoir": Single("uniform", **TOKENS, rules=[(rbpipe.Reservoir,)]),
    "max-uses": Single("uniform", **TOKENS, rules=[(rbpipe.MaxUses, 2)]),
    "max-staleness": Versioned("uniform", **TOKENS, rules=[STALENESS]),
    "queue": Queue("queue", **TOKENS),
    "queue-shared": Queue("queue", storage_options={"shared": True}),
    "queue-of-groups": Queue("queue-of-groups", **TOKENS, rules=[(rbpipe.MaxStaleness, 2)]),
}
IN_FOLDERS = (
    *("epochs", "atari", "memmap", "shared", "list", "text", "mixture"),
    *("compressed", "keep-best", "queue", "queue-of-groups"),
)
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


def split(folder, side=0):
    """Its observations are stored once with their twins, and run on from episode to episode."""
    step, path = np.arange(80), folder / "wide.npz"
    seen = np.repeat(step[:, None], 64, axis=1).astype(np.float32)
    flags = {"terminals": step % 20 == 19, "timeouts": step % 20 == 9}
    np.savez(path, obs=seen, next_obs=seen + 1, actions=step, rewards=step / 8, **flags)
    keywords = {"batch_size": BATCH, "seed": 7, "cache_dir": folder / "cache"}
    return rbpipe.split_dataset(path, 0.25, **keywords)[side]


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
    "loader-replaced": (_filled(Replaced()), {}),
    "loader-oversize": (_filled(Replaced(last=250)), {}),
    "loader-oversize-frames": (
        _filled(Replaced(last=250, views=((FrameStack, "observation", 3),), rows=with_text)),
        {},
    ),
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


def in_epochs():
    return WHOLE["epochs"].fill(WHOLE["epochs"].empty())


def _stateful(buffer, workers):
    generator = torch.Generator().manual_seed(3)
    return StatefulDataLoader(buffer, batch_size=None, num_workers=workers, generator=generator)


# Saved by torchdata, whose own state holds rbpipe's.
TORCHDATA = {
    "stateful": lambda buffer: _stateful(buffer, 0),
    "stateful-workers": lambda buffer: _stateful(buffer, 2),
    "node": lambda buffer: Loader(buffer.as_node()),
}
