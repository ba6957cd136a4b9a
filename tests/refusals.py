"""For each row of docs/combinations.md, calls that it rules out and what their errors must say.

The calls run in an empty folder.
"""

# ruff: noqa: E501  # the keys quote the page

import itertools
import multiprocessing
import socket
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorWrapper
from lightning.pytorch.strategies import DDPStrategy
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import DataLoader

import rbpipe
from rbpipe import (
    FrameStack,
    GroupSampler,
    GymCollector,
    Jagged,
    KeepBest,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    MaxStaleness,
    MaxUses,
    Mixture,
    NStep,
    PrioritizedSampler,
    QueueSampler,
    ReplayDataModule,
    ReplayLoader,
    Reservoir,
    SamplerWithoutReplacement,
    SliceSampler,
    Window,
    load_dataset,
)
from tests import cuda
from tests.gym.games import Game, games, walks
from tests.integrations.on_policy import make_buffer, make_data, train
from tests.integrations.training import StartedElsewhere, each_step, fit
from tests.ranks import on_two_ranks
from tests.support import batches_of, filled, first_batch, numbered, transitions

ram = partial(LazyTensorStorage, 12)
slices = partial(SliceSampler, slice_len=2)
hindsight = partial(rbpipe.Hindsight, torch.sub, achieved="observation", desired="observation")
AHEAD = [0, 1]


def steps(storage=None, rows=None, **keywords):
    """A buffer of rows that have a field for every feature."""
    fields = {
        "word": ["w"] * 10,
        "blob": [b"b"] * 10,
        "tokens": torch.ones(10, 3),
        "policy_version": [0] * 10,
    }
    fields = transitions(10).to_dict() | fields | (rows or {})
    return filled(fields, storage=ram() if storage is None else storage, batch_size=2, **keywords)


def drawn(*arguments, **keywords):
    return steps(*arguments, **keywords).sample()


def ragged(**keywords):
    return ram(ragged=["tokens"], **keywords)


def exporting_tokens():
    rows = {"observation": torch.ones(2), "action": torch.ones(2), "tokens": torch.ones(2, 3)}
    rbpipe.export_minari(filled(rows, storage=ragged()), "tokens-v0", root=".")


def listed(row=None, **keywords):
    return filled([row or {"x": 1}], storage=ListStorage(1), **keywords)


def assigned(storage, options):
    for name, value in options.items():
        setattr(storage, name, value)
    return rbpipe.ReplayBuffer(storage=storage)


def in_a_node(leaf):
    """As ``("agents", "value")``, in a node with a batch dimension of its own."""
    return {"agents": TensorDict({"value": leaf}, [10, 2])}


def with_own_draw(kind, *arguments):
    return type("Mine", (kind,), {"draw": lambda *_: None})(*arguments)


def written_back(key, **keywords):
    buffer = steps(**keywords)
    buffer.update_rows(buffer.sample(), [key])


def mixed(*buffers):
    return Mixture(buffers, [1] * len(buffers), 4 * len(buffers))


def stock(buffer):
    return DataLoader(buffer, batch_size=None, num_workers=1)


def pinned_in_a_worker():
    with pytest.MonkeyPatch.context() as patching:
        cuda.install(patching)
        first_batch(stock(filled(numbered(1), batch_size=1, pin_memory=True)))


def meanwhile(
    loader, buffer, change=lambda buffer: buffer.extend(buffer[:1].exclude("index", "row_id"))
):
    with batches_of(loader(buffer)) as batches:
        for _ in itertools.islice(batches, 20):
            change(buffer)


def by_two_stock_workers(buffer):
    return DataLoader(buffer, batch_size=None, num_workers=2, prefetch_factor=1)


def written_by_a_fork(buffer):
    def write():
        try:
            buffer.add({"x": 1})
        except Exception as error:
            errors.put(error)

    context = multiprocessing.get_context("fork")
    errors, child = context.SimpleQueue(), context.Process(target=write)
    child.start()
    child.join()
    if not errors.empty():
        raise errors.get()


def dataset(**keywords):
    column = np.arange(6.0)[:, None]
    np.savez("data.npz", observations=column, actions=column, terminals=column[:, 0] == 5)
    return load_dataset("data.npz", **{"cache_dir": "cache", "batch_size": 2} | keywords)


def collected(env, policy=lambda observation: observation[:, 0] * 0, **keywords):
    GymCollector(env, **keywords).collect(rbpipe.ReplayBuffer(storage=ram()), 12, policy)


def collecting(buffer):
    return ReplayDataModule(buffer, collector=GymCollector(games))


def exactly(env):
    return GymCollector(env, exact_resume=True).count_envs()


def rolling(buffer=None, **keywords):
    train(Path(), make_data(buffer, **keywords))


def share_unlike_rows(rank):
    first_batch(ReplayLoader(filled(numbered(4, rank), batch_size=2)))


def read_as_one_rank(_, settings):
    first_batch(ReplayLoader(steps(ram(shared=True), **settings()), rank=0, world_size=1))


def resume_as_rank(_, checkpoint):
    strategy = DDPStrategy(cluster_environment=StartedElsewhere())
    fit(Path(), "live", resume=checkpoint, max_steps=4, strategy=strategy, devices=2)


def resume_on_two_ranks():
    fit(Path(), "live", max_steps=2, callbacks=[each_step("run")])
    on_two_ranks(resume_as_rank, Path("run/last.ckpt").resolve())


def without_file_locks():
    with patch("rbpipe.storage.shared_memory.HAS_FILE_LOCKS", False):
        steps(ram(shared=True))


def without_passing_files():
    with patch("rbpipe.pipeline.workers.socket", wraps=socket, socket=object):
        first_batch(ReplayLoader(steps(), num_workers=1))


class Either(rbpipe.View):
    def taps(self, fields):
        taps = [fields[key] for key in ("observation", "tokens")]
        return {"either": rbpipe.Tap.stack(taps)}


class Talking(Game):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"remark": "good", "thing": object()}


class Forgetful(VectorWrapper):
    def step(self, actions):
        *outcome, info = self.env.step(actions)
        return *outcome, {key: value for key, value in info.items() if key != "final_info"}


# Settings, made anew for each buffer.
def queue():
    return {"sampler": QueueSampler()}


def groups():
    return {"sampler": GroupSampler("x", 1)}


def uses():
    return {"retention": MaxUses(2)}


def staleness():
    return {"retention": MaxStaleness(2)}


def best():
    return {"retention": KeepBest("x")}


def reservoir():
    return {"retention": Reservoir()}


def budget():
    return {"storage": ragged(), "token_budget": 9}


def jagged():
    return {"storage": ragged(), "views": Jagged("tokens")}


def each(cause, combine, *choices):
    """A case for each way to take one of every list of choices."""
    return [(cause, partial(combine, *chosen)) for chosen in itertools.product(*choices)]


def both(one, other):
    return drawn(**one(), **other())


IN_RAM = [{"shared": True}, {"share_next": True}, {"compress": ["x"]}, {"ragged": ["tokens"]}]
ANY_SIZE = [queue, groups, uses, staleness, budget, jagged]
NEIGHBOURS = [
    lambda: {"views": NStep(2, 0.5)},
    lambda: {"storage": ram(share_next=True)},
    lambda: {"storage": ram(ndim=2)},
]

# A key is its row's first two cells.
REFUSALS = {
    "`ListStorage` | Slices, views, `update_rows`, `add_fields`, `dtypes`, `text`, `Mixture`": [
        ("knows no fields", lambda: listed(sampler=slices())),
        ("knows no fields", lambda: listed(views=NStep(2, 0.5))),
        ("knows no fields", lambda: listed().update_rows(listed()[:], "x")),
        ("ListStorage has none", lambda: listed().add_fields({"y": 1})),
        ("ListStorage has none", lambda: listed(dtypes={"x": torch.int8})),
        ("ListStorage has none", lambda: listed(text="ids")),
        ("tensor or memmap", lambda: mixed(listed())),
    ],
    "`ListStorage` | `ndim=2`, `shared`, `share_next`, `compress`, `ragged`": each(
        "need fields", lambda option: assigned(ListStorage(2), option), [{"ndim": 2}, *IN_RAM]
    ),
    "`ListStorage` of arbitrary objects | `dumps`, `state_dict`": [
        ("without pickle", lambda: listed(object()).dumps("saved")),
        ("without pickle", lambda: listed(object()).state_dict()),
    ],
    "`NStep` | Slices, or another `NStep`": [
        ("counted twice", lambda: drawn(views=NStep(2, 1), sampler=slices())),
        ("one NStep", lambda: drawn(views=[NStep(2, 1), NStep(3, 1)])),
    ],
    "A sampler with epochs, a queue, groups | A `draw` of your own": [
        (
            "Mine.draw would never be called",
            lambda: drawn(sampler=with_own_draw(SamplerWithoutReplacement)),
        ),
        ("Mine cannot have a draw", lambda: drawn(sampler=with_own_draw(QueueSampler))),
        ("Mine cannot have a draw", lambda: drawn(sampler=with_own_draw(GroupSampler, "x", 1))),
    ],
    "`FrameStack` | Text, or a key under `next`": each(
        "cannot stack",
        lambda key: drawn(views=FrameStack(key, 2)),
        ["word", ("next", "reward"), ("next", "observation")],
    ),
    "`Hindsight` | `ReturnToGo`": [
        ("sums the stored rewards", lambda: drawn(views=[rbpipe.ReturnToGo(), hindsight()]))
    ],
    "`Hindsight` | Another on the same goal": [
        ("no other view", lambda: drawn(views=[hindsight(), hindsight()]))
    ],
    "`skip_last` | Padded or crossing slices": each(
        "padded and crossing",
        lambda option: drawn(views=Window({"x": AHEAD}, skip_last=1), sampler=slices(**option)),
        [{"strict_length": False}, {"cross_episodes": True}],
    ),
    "A `Window` of end flags or `is_init` | Slices that mark them": each(
        "Slices mark their ends",
        lambda key: drawn(
            rows={"is_init": [False] * 10}, views=Window({key: AHEAD}), sampler=slices()
        ),
        [("next", "truncated"), "is_init"],
    ),
    'A `Window` of text | `pad="zero"`': [
        ("no zero", lambda: drawn(views=Window({"word": AHEAD}, pad="zero")))
    ],
    "A `Window` of text | A node with batch dimensions of its own": [
        (
            "batch dimensions",
            lambda: drawn(
                rows=in_a_node(NonTensorStack.from_list([["v", "w"]] * 10)),
                views=Window({"agents": AHEAD}),
            ),
        )
    ],
    "Slices, views | Rows with no end flag or trajectory key": [
        ("where episodes end", lambda: filled(numbered(4), sampler=slices())),
        ("where episodes end", lambda: filled(numbered(4), views=FrameStack("x", 2))),
    ],
    "`share_next` | `update_rows` on a shared field": [
        ("change the neighbour", lambda: written_back("observation", storage=ram(share_next=True)))
    ],
    "`update_rows` | A field that a view has replaced, or in which slices mark their ends": [
        ("NStep has put other values", lambda: written_back(("next", "reward"), views=NStep(2, 1))),
        ("cut episodes", lambda: written_back(("next", "truncated"), sampler=slices())),
    ],
    "`update_rows` | The key of a group or a rule": each(
        "placed the rows by 'x'", lambda settings: written_back("x", **settings()), [groups, best]
    ),
    "A storage on a device | `shared`, `share_next`, `compress`, `ragged`, workers": [
        *each("rows in RAM", lambda option: ram(device="meta", **option), IN_RAM),
        (
            "storage on a device",
            lambda: ReplayLoader(
                filled(numbered(2), storage=ram(device="meta"), batch_size=1), num_workers=1
            ),
        ),
    ],
    "`compress` | Text, bytes, end flags or a trajectory key": [
        *each("holds no numbers", lambda key: steps(ram(compress=[key])), ["word", "blob"]),
        ("says where episodes end", lambda: steps(ram(compress=[("next", "done")]))),
        (
            "says where episodes end",
            lambda: steps(ram(compress=["episode"]), {"episode": [0] * 10}),
        ),
    ],
    "`compress` on one of two fields | A view that mixes them in one field": [
        (
            "not stored alike",
            lambda: drawn(ram(compress=["tokens"]), {"tokens": torch.ones(10, 1)}, views=Either()),
        )
    ],
    "Workers | Writes during the pass, to a storage that is not shared": each(
        r"stale.*shared=True",
        lambda loader: meanwhile(loader, steps()),
        [stock, partial(ReplayLoader, num_workers=1)],
    ),
    "A stock DataLoader's workers | Priority updates, to a storage that is not shared": [
        (
            r"stale.*shared=True",
            lambda: meanwhile(
                stock,
                steps(sampler=PrioritizedSampler()),
                lambda buffer: buffer.update_priority([0], [9.0]),
            ),
        )
    ],
    "A stock DataLoader's workers | Epochs of a shared buffer that is being written": [
        (
            "cannot agree on an epoch",
            lambda: meanwhile(
                by_two_stock_workers,
                filled(
                    numbered(12),
                    storage=ram(shared=True),
                    sampler=SamplerWithoutReplacement(),
                    batch_size=1,
                ),
            ),
        )
    ],
    "A stock DataLoader's workers | The buffer's `pin_memory` or `device`": [
        ("cannot pin batches", pinned_in_a_worker),
        (
            "put them on a device",
            lambda: first_batch(stock(filled(numbered(1), batch_size=1, device="meta"))),
        ),
    ],
    "A storage that is not shared | Writes from another process": [
        (
            "only a copy",
            lambda: written_by_a_fork(filled(numbered(1), storage=LazyMemmapStorage(2))),
        ),
        ("only a copy", lambda: written_by_a_fork(filled(numbered(1)))),
    ],
    "A stage's `concurrency` | A `prefetch` below `concurrency - 1`": [
        (
            "concurrency=3, but prefetch=1",
            lambda: drawn(transform=rbpipe.Stage(torch.clone, concurrency=3), prefetch=1),
        )
    ],
    "A buffer in a `Mixture` | Concurrent stages": [
        ("stages to the Mixture", lambda: mixed(steps(transform=rbpipe.Stage(torch.clone, 2)))),
    ],
    "A buffer in a `Mixture` | Others that differ in `NStep`, in a field's `Window`, or in the length or crossing of their slices": [
        ("differ in NStep", lambda: mixed(steps(), steps(views=NStep(2, 0.5)))),
        (
            "windows of .* differ",
            lambda: mixed(*(steps(views=Window({"x": [0, n]})) for n in (1, 2))),
        ),
        ("slice length", lambda: mixed(*(steps(sampler=slices(slice_len=n)) for n in (1, 2)))),
        (
            "crossing",
            lambda: mixed(steps(sampler=slices()), steps(sampler=slices(cross_episodes=True))),
        ),
    ],
    "A queue, groups, or a rule other than `MaxStaleness` | Slices, views that read other rows, `share_next`, `ndim=2`": [
        *each("out of order", both, [queue, groups, uses, best, reservoir], NEIGHBOURS),
        *each("out of order", both, [uses, best, reservoir], [lambda: {"sampler": slices()}]),
    ],
    "A queue | `MaxUses`, `KeepBest`, `Reservoir`": each(
        "no say", both, [queue], [uses, best, reservoir]
    ),
    "Groups | `KeepBest`, `Reservoir`": each(
        "break up the groups", both, [groups], [best, reservoir]
    ),
    "A rule | Another that sets the same thing, as `KeepBest` and `Reservoir` do": [
        (
            "KeepBest and Reservoir would each set",
            lambda: steps(retention=[KeepBest("x"), Reservoir()]),
        )
    ],
    "Groups; slices by time | `Jagged`": each(
        "one axis of rows",
        both,
        [groups, lambda: {"sampler": slices(output_layout="batch_time")}],
        [jagged],
    ),
    "A queue, `MaxUses`, `MaxStaleness` | A stock DataLoader's workers; any workers without `shared=True`": [
        *each(
            "long before they are used",
            lambda settings: first_batch(stock(steps(ram(shared=True), **settings()))),
            [queue, uses, staleness],
        ),
        *each(
            "workers need shared=True",
            lambda settings: ReplayLoader(steps(**settings()), num_workers=1),
            [queue, uses, staleness],
        ),
    ],
    "A queue, `MaxUses` | `shard=True` under DDP": each(
        "use up its own copy",
        lambda settings: first_batch(ReplayLoader(steps(**settings()), rank=0, world_size=2)),
        [queue, uses],
    ),
    "A queue, groups, `MaxUses`, `MaxStaleness`, `token_budget`, `Jagged` | A `Mixture`, `sample((groups, size))`": [
        *each(
            "A Mixture joins shares of set sizes",
            lambda settings: mixed(steps(**settings())),
            ANY_SIZE,
        ),
        *each(
            "stacks batches of set sizes",
            lambda settings: steps(**settings()).sample((2, 2)),
            ANY_SIZE,
        ),
    ],
    "A ragged field | `compress`, a `Window`, `FrameStack`, a node with batch dimensions": [
        ("cannot also be compressed", lambda: drawn(ragged(compress=["tokens"]))),
        (
            "ragged rows, which cannot be stacked",
            lambda: drawn(ragged(), views=Window({"tokens": AHEAD})),
        ),
        (
            "ragged rows, which cannot be stacked",
            lambda: drawn(ragged(), views=FrameStack("tokens", 2)),
        ),
        (
            "ragged, so its node",
            lambda: drawn(ram(ragged=["agents"]), in_a_node(torch.ones(10, 2, 3))),
        ),
    ],
    "A ragged field | `field_stats`, `observation_stats`, `Normalize`, `export_minari`": [
        ("not ragged", lambda: rbpipe.field_stats(steps(ragged()), ["tokens"])),
        ("not ragged", lambda: rbpipe.observation_stats(steps(ram(ragged=["observation"])))),
        ("not ragged", lambda: rbpipe.Normalize({"tokens": "min_max"}).fit(steps(ragged()))),
        ("no place for ragged", exporting_tokens),
    ],
    "`token_budget` | Slices, `drop_last`, or no ragged field": [
        ("neither slices", lambda: drawn(sampler=slices(), **budget())),
        ("nor drop_last", lambda: drawn(sampler=SamplerWithoutReplacement(True), **budget())),
        ("needs ragged=", lambda: drawn(token_budget=9)),
    ],
    "`sample(out=)` | A batch of another shape, as ragged fields give": [
        (
            "out= does not fit: 'tokens",
            lambda: steps(ragged()).sample(out=drawn(ragged(), {"tokens": torch.ones(10, 2)})),
        )
    ],
    "A dataset | Writes, a collector, queues, groups, retention": [
        ("read-only dataset", lambda: dataset().add({"x": 1})),
        (
            "cannot write to a dataset",
            lambda: ReplayDataModule(
                dataset="data.npz", batch_size=2, collector=GymCollector(games)
            ),
        ),
        *each("rows never leave", lambda settings: dataset(**settings()), [queue, groups, uses]),
    ],
    "A collector | A limiter or a queue": each(
        "wait for itself",
        lambda settings: collecting(steps(**settings())),
        [queue, lambda: {"limiter": rbpipe.RateLimiter()}],
    ),
    "`shard=True` under DDP | Ranks with different rows": [
        ("differ in their contents", lambda: on_two_ranks(share_unlike_rows))
    ],
    "`rollout_steps` | Whatever would mix in other rows, or leave some out": [
        ("not a Mixture", lambda: rolling(mixed(make_buffer()))),
        ("Leave batches_per_epoch out", lambda: rolling(batches_per_epoch=3)),
    ],
    "A policy that adds fields | `warmup_steps`": [
        (
            "warm-up cannot have",
            lambda: collected(
                games, lambda seen: {"action": seen[:, 0] * 0, "value": seen[:, 0]}, warmup_steps=2
            ),
        )
    ],
    "`info_keys` | Text or objects, or `SAME_STEP` with no `final_info`": [
        *each(
            "must be a number",
            lambda key: collected(games(env=Talking), info_keys={key: 0.0}),
            ["remark", "thing"],
        ),
        (
            "no final_info",
            lambda: collected(Forgetful(games(AutoresetMode.SAME_STEP)), info_keys=["action_mask"]),
        ),
    ],
    "`exact_resume` | A vector wrapper, or an environment's own vector implementation": [
        (
            "exact_resume.*a VectorWrapper is not known",
            lambda: exactly(lambda: VectorWrapper(walks())),
        ),
        (
            "exact_resume.*a CartPoleVectorEnv is not known",
            lambda: exactly(lambda: gymnasium.make_vec("CartPole-v1", 2)),
        ),
    ],
    "`exact_resume` | `AsyncVectorEnv` with `NEXT_STEP` and no shared memory": [
        (
            "exact_resume.*AutoresetMode.DISABLED",
            lambda: exactly(partial(walks, kind=AsyncVectorEnv, shared_memory=False)),
        )
    ],
    "Tensor-parallel ranks | A shared queue, or shared `MaxUses`": each(
        "to only one", partial(on_two_ranks, read_as_one_rank), [queue, uses]
    ),
    "A resume with another number of ranks | A buffer that was written during training": [
        (r"live buffers of 1 rank\(s\), and this run has 2", resume_on_two_ranks)
    ],
    "`priority_lag` | A sampler without priorities": [
        ("priority_lag needs", lambda: steps(priority_lag=1))
    ],
    "A URL | `scratch_dir`, `cache_dir`": [
        (
            "scratch_dir must be a local path",
            lambda: LazyMemmapStorage(2, scratch_dir="memory://a"),
        ),
        ("cache_dir must be a local path", lambda: dataset(cache_dir="memory://a")),
    ],
    "`shared=True`, workers | Microsoft Windows": [
        ("shared=True needs Linux or macOS", without_file_locks),
        ("Workers need Linux or macOS", without_passing_files),
    ],
}
