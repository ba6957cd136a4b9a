"""The same calls on TorchRL and on rbpipe.torchrl, with the same results."""

import collections
import importlib
import inspect
import itertools
import types

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from tensordict import TensorDict, TensorDictBase, is_tensorclass, tensorclass

from rbpipe import torchrl as layer

pytest.importorskip("torchrl", reason="No TorchRL fits this tensordict and torch.")
pytestmark = pytest.mark.filterwarnings("ignore")
needs_their_tree = pytest.mark.interop  # which is compiled for one version of torch
TRUNCATED, DONE = ("next", "truncated"), ("next", "done")


@pytest.fixture
def both():
    """TorchRL's names, and the same with the one import changed."""
    modules = ["torchrl.envs.transforms", "torchrl.data.replay_buffers.scheduler"]
    modules += ["torchrl.data.replay_buffers"]
    theirs = {k: v for name in modules for k, v in vars(importlib.import_module(name)).items()}
    ours = theirs | {name: getattr(layer, name) for name in (*layer.__all__, "LinearScheduler")}
    return types.SimpleNamespace(**theirs), types.SimpleNamespace(**ours)


def described(value, with_values=True):
    """Types, keys, shapes, devices and names; and values, unless they are random."""
    if isinstance(value, TensorDictBase) or is_tensorclass(value):
        items = {key: described(item, with_values) for key, item in value.items()}
        return type(value).__name__, tuple(value.shape), value.device, value.names, items
    if isinstance(value, torch.Tensor):
        values = value.double().round(decimals=4).tolist() if with_values else None
        return value.dtype, tuple(value.shape), values
    if isinstance(value, dict):
        return {key: described(item, with_values) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value).__name__, [described(item, with_values) for item in value]
    return value


def form(value):
    return described(value, with_values=False)


def numbered(count, start=0, **fields):
    return TensorDict(x=torch.arange(start, start + count), batch_size=[count], **fields)


def steps(*lengths, start=0):
    """Episodes that end by termination."""
    rows = numbered(sum(lengths), start, is_init=torch.zeros(sum(lengths), 1, dtype=torch.bool))
    ends = torch.zeros(len(rows), 1, dtype=torch.bool)
    ends[torch.tensor(lengths).cumsum(0) - 1] = True
    flags = {"done": ends, "terminated": ends.clone(), "truncated": torch.zeros_like(ends)}
    return rows.set(
        "next", TensorDict(reward=rows["x"][:, None].float(), batch_size=rows.shape, **flags)
    )


def holding(rl, rows, kind="TensorDictReplayBuffer", size=99, ndim=1, **options):
    options.setdefault("storage", rl.LazyTensorStorage(size, ndim=ndim))
    buffer = getattr(rl, kind)(**options)
    buffer.extend(rows.clone() if hasattr(rows, "clone") else rows)
    return buffer


def assert_alike(both, program, *arguments):
    theirs, ours = ([described(each) for each in program(rl, *arguments)] for rl in both)
    assert theirs
    for number, (expected, found) in enumerate(zip(theirs, ours, strict=True)):
        assert found == expected, f"result {number}"


def assert_same_odds(both, draw):
    torch.manual_seed(0)
    theirs, ours = (collections.Counter(map(str, draw(rl))) for rl in both)
    assert theirs.keys() == ours.keys()
    assert (
        chi2_contingency([[each[key] for key in theirs] for each in (theirs, ours)]).pvalue > 1e-3
    )


NEEDED = {
    "TensorStorage": {"storage": torch.ones(1)},
    "PromptGroupSampler": {"num_groups": 1},
    "HERReplayBuffer": {"storage": lambda: layer.LazyTensorStorage(1)},
    **{name: {"slice_len": 1} for name in layer.__all__ if "Slice" in name},
}


def test_every_class_takes_every_argument_of_its_namesake_with_the_same_default(both):
    def defaults(kind):
        found = {}
        for base in reversed(kind.__mro__[:-1]):
            is_of_library = base.__module__.split(".")[:2] == kind.__module__.split(".")[:2]
            if is_of_library and "__init__" in vars(base):
                found |= inspect.signature(base.__init__).parameters
        return {name: own.default for name, own in found.items() if own.kind.name[:3] != "VAR"}

    for name in set(layer.__all__) - {"HindsightStrategy"}:
        theirs, ours = (getattr(rl, name) for rl in both)
        own = inspect.signature(theirs.__init__).parameters.keys()
        expected = {key: value for key, value in defaults(theirs).items() if key in own}
        named = {key: value for key, value in defaults(ours).items() if key in expected}
        assert named == {key: expected[key] for key in named}, name
        unnamed = {key: expected[key] for key in expected.keys() - named.keys()}
        assert inspect.Parameter.empty not in unnamed.values(), name
        required = {key for key in named if named[key] is inspect.Parameter.empty} - {"self"}
        required = dict.fromkeys(required, 1) | NEEDED.get(name, {})
        ours(**required, **unnamed)
        with pytest.raises(TypeError, match="misspelt"):
            ours(**required, misspelt=1)


KINDS = ["ReplayBuffer", "TensorDictReplayBuffer"]
STORAGES = {
    "tensor": lambda rl: rl.LazyTensorStorage(5, compilable=False, shared_init=False),
    "memmap": lambda rl: rl.LazyMemmapStorage(5, device="cpu", existsok=True),
    "list": lambda rl: rl.ListStorage(5),
    "lazy stack": lambda rl: rl.LazyStackStorage(5),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("storage", STORAGES)
def test_writes_and_reads_give_the_same_slots_rows_and_counts(both, kind, storage):
    def program(rl):
        buffer = getattr(rl, kind)(storage=STORAGES[storage](rl), batch_size=2)
        yield (
            buffer.extend(numbered(3)),
            buffer.add(numbered(1, 3)[0]),
            buffer.extend(numbered(3, 4)),
        )
        yield len(buffer), len(buffer.storage), len(buffer._storage), buffer.write_count
        yield buffer["x"], buffer[1]["x"], buffer[torch.tensor([4, 0])]["x"], buffer[1:3]["x"]
        yield buffer.storage[0]["x"], buffer.storage.max_size, buffer.batch_size
        batch, info = buffer.sample(return_info=True)
        yield set(batch.keys()), batch.shape, batch.device, form(info), form(batch["x"])
        yield buffer[info["index"]]["x"].equal(batch["x"])
        yield (
            isinstance(buffer, both[0].ReplayBuffer),
            isinstance(buffer, both[0].TensorDictReplayBuffer),
        )
        yield buffer.update_priority(info["index"], torch.ones(2))
        if storage == "tensor":
            yield buffer[:], buffer[0], form(buffer.sample(3))
        buffer.empty(empty_write_count=False)
        yield len(buffer), buffer.write_count
        buffer.empty()
        yield buffer.write_count, buffer.extend(numbered(2)), buffer.write_count

    assert_alike(both, program)


@tensorclass
class Picture:
    pixels: torch.Tensor
    label: torch.Tensor


Pair = collections.namedtuple("Pair", "left right")
ROWS = {
    "tensor": lambda: torch.ones(3, 2),
    "tuple": lambda: (torch.ones(3, 2), {"k": [torch.zeros(3)], "index": torch.ones(3)}),
    "dict": lambda: {"a": torch.ones(3), "b": {"c": torch.ones(3, 1)}},
    "namedtuple": lambda: Pair(torch.ones(3), torch.zeros(3, 2)),
    "tensorclass": lambda: Picture(torch.ones(3, 2), torch.zeros(3), batch_size=[3]),
    "list": lambda: [torch.ones(2), torch.ones(2)],
    "own index": lambda: TensorDict(index=torch.ones(3), batch_size=[3]),
    "agents": lambda: TensorDict(x=torch.ones(3, 2, 4), batch_size=[3, 2]),
    "tensorclass with time": lambda: Picture(torch.ones(3, 2), torch.ones(3, 2), batch_size=[3, 2]),
    "nested tensorclass": lambda: TensorDict(a={"b": ROWS["tensorclass"]()}, batch_size=[3]),
}


@pytest.mark.parametrize("rows", ROWS)
def test_rows_come_back_as_the_kind_that_was_written(both, rows):
    def program(rl):
        buffer = holding(rl, ROWS[rows](), "ReplayBuffer")
        yield buffer.sample(4), buffer[0], buffer[:2]
        buffer.add(buffer[0])
        yield len(buffer), buffer.sample(2)

    assert_alike(both, program)


def test_the_default_storage_a_collate_fn_and_a_tensor_storage_give_the_same_rows(both):
    def program(rl):
        buffer = rl.ReplayBuffer()
        buffer.extend(torch.ones(3, 2))
        yield buffer.storage.max_size, buffer.sample(2)
        buffer = rl.ReplayBuffer(storage=rl.ListStorage(), collate_fn=lambda rows: rows)
        yield buffer.extend(["a", "a"]), buffer.sample(3), buffer[0], buffer[:1]
        yield holding(rl, torch.ones(2), "ReplayBuffer", collate_fn=lambda t: [t]).sample(2)
        yield rl.ReplayBuffer(storage=rl.TensorStorage(numbered(4)))[1:]["x"]

    assert_alike(both, program)


def test_batches_join_fresh_rows_and_can_be_written_again(both):
    def program(rl):
        plain = holding(rl, steps(2), "ReplayBuffer")
        yield form(torch.cat([plain.sample(2), steps(3).to("cpu")]))
        buffer = holding(rl, numbered(1))
        yield buffer.extend(buffer.sample(2)), buffer[:]
        buffer[1] = numbered(1, 7)[0]
        buffer.set_at_("x", torch.tensor([4]), [2])
        yield buffer["x"]

    assert_alike(both, program)


@pytest.mark.parametrize("kind", KINDS)
def test_two_axes_have_coordinates(both, kind):
    def program(rl):
        buffer = getattr(rl, kind)(storage=rl.LazyTensorStorage(7, ndim=2))
        yield buffer.extend(numbered(6).view(2, 3)), buffer.extend(numbered(4, 6).view(2, 2))
        yield len(buffer), buffer.write_count, buffer.storage.shape, buffer[:], buffer[1, 2]["x"]
        batch, info = buffer.sample(5, return_info=True)
        yield form(batch), form(info), buffer.storage[info["index"]]["x"].equal(batch["x"])

    assert_alike(both, program)


@needs_their_tree
def test_rows_with_axes_of_their_own_have_the_same_batches_and_priorities(both):
    def program(rl):
        buffer = holding(
            rl, numbered(4).view(2, 2), "TensorDictPrioritizedReplayBuffer", alpha=1, beta=1
        )
        batch, info = buffer.sample(3, return_info=True)
        yield form(batch), form(info)
        batch = buffer[:].set("td_error", torch.tensor([[1.0, 2], [8, 3]]))
        buffer.update_tensordict_priority(batch)
        yield weights_by_row(buffer)

    assert_alike(both, program)


def weights_by_row(buffer):
    batch, info = buffer.sample(3000, return_info=True)
    pairs = zip(
        batch["x"].view(3000, -1)[:, 0].tolist(), info["priority_weight"].tolist(), strict=True
    )
    return {row: round(weight, 3) for row, weight in pairs}


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "median"])
@needs_their_tree
def test_writes_and_updates_give_the_same_priorities(both, reduction):
    def program(rl):
        options = {"alpha": 0.7, "beta": 0.5, "reduction": reduction, "sync": True}
        buffer = holding(rl, numbered(3), "TensorDictPrioritizedReplayBuffer", **options)
        yield form(buffer.sample(2, return_info=True)), weights_by_row(buffer)
        errors = torch.tensor([[8.0, 2, 3], [1, 1, 4], [2, 2, 2]])
        buffer.update_tensordict_priority(buffer[:].set("td_error", errors))
        yield weights_by_row(buffer)
        buffer.update_priority(torch.tensor([0, 1]), torch.tensor([0.5, 0.25]))
        buffer.extend(numbered(1, 3))  # it gets the highest priority so far
        yield weights_by_row(buffer)
        buffer.update_tensordict_priority(buffer[:1])
        yield weights_by_row(buffer)

    assert_alike(both, program)


@pytest.mark.parametrize("kind", ["PrioritizedReplayBuffer", "TensorDictPrioritizedReplayBuffer"])
@needs_their_tree
def test_only_a_tensordict_buffer_reads_td_error(both, kind):
    def program(rl):
        rows = numbered(3, td_error=torch.tensor([0.1, 0.2, 0.4]))
        buffer = holding(rl, rows, kind, alpha=1, beta=1)
        yield form(buffer.sample(2, return_info=True)), weights_by_row(buffer)
        options = {"update_priority": False} if "TensorDict" in kind else {}
        buffer.extend(numbered(1, 3, td_error=torch.tensor([0.3])), **options)
        yield weights_by_row(buffer)
        scheduler = rl.LinearScheduler(buffer, "beta", 0.0, 2)
        scheduler.step()
        yield buffer.sampler.beta, weights_by_row(buffer)

    assert_alike(both, program)


@needs_their_tree
def test_priorities_reach_the_same_rows_of_a_storage_with_two_axes(both):
    def program(rl):
        options = {"alpha": 1, "beta": 1, "size": 4, "ndim": 2}
        buffer = holding(rl, numbered(4).view(2, 2), "TensorDictPrioritizedReplayBuffer", **options)
        batch = buffer.sample(100)
        buffer.update_tensordict_priority(batch.set("td_error", batch["x"] + 1.0))
        yield weights_by_row(buffer)

    assert_alike(both, program)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (3, {}),
        (3, {"cache_values": True, "use_gpu": False, "truncated_key": None, "init_key": None}),
        (3, {"output_layout": "batch_time"}),
        (2, {"strict_length": False}),
        (2, {"strict_length": False, "pad_output": True}),
        (2, {"strict_length": False, "output_layout": "batch_time"}),
    ],
)
@pytest.mark.parametrize("size", [{"slice_len": 3}, {"num_slices": 2}])
def test_slices_have_the_same_marks_padding_and_index(both, kind, length, options, size):
    def program(rl):
        sampler = rl.SliceSampler(**size, **options)
        buffer = holding(rl, steps(length), kind, sampler=sampler)
        yield buffer.sample(6, return_info=True), buffer.sample(6)
        yield isinstance(sampler, both[0].SliceSampler)

    assert_alike(both, program)


def test_slices_of_streams_have_coordinates(both):
    def program(rl):
        rows = torch.stack([steps(1, 1, 1), steps(3, start=10)])
        yield holding(rl, rows, ndim=2, sampler=rl.SliceSampler(slice_len=3)).sample(3, True)

    assert_alike(both, program)


EPISODE = torch.tensor([0] * 9 + [1] * 5)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({}, {"strict_length": False, "pad_output": True}),
        ({"episode": EPISODE}, {}),
        ({"episode": EPISODE}, {"end_key": DONE}),
        ({"run": EPISODE}, {"traj_key": "run"}),
        ({"cut": (torch.arange(14) == 9)[:, None]}, {"end_keys": [DONE, "cut", "absent"]}),
    ],
)
def test_slices_are_drawn_by_episode_and_then_by_place(both, fields, options):
    def draw(rl):
        sampler = rl.SliceSampler(slice_len=3, **options)
        return (
            holding(rl, steps(4, 2, 8).update(fields), sampler=sampler)
            .sample(9000)["x"]
            .view(-1, 3)
            .tolist()
        )

    assert_same_odds(both, draw)


@needs_their_tree
def test_prioritized_slices_have_the_same_odds(both):
    def draw(rl):
        sampler = rl.PrioritizedSliceSampler(99, 1, 1, slice_len=2)
        buffer = holding(rl, steps(4, 3).set("td_error", torch.arange(1.0, 8)), sampler=sampler)
        assert buffer.sample(4)["index"].shape == (4, 1)
        return buffer.sample(8000)["x"][::2].tolist()

    assert_same_odds(both, draw)


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_of_slices_has_one_of_each_episode(both, drop_last):
    def program(rl):
        sampler = rl.SliceSampler(replacement=False, slice_len=2, drop_last=drop_last)
        buffer = holding(rl, steps(4, 4, 4), sampler=sampler, batch_size=4)
        for _ in range(2):
            batches = list(buffer)
            yield form(batches), len({x // 4 for batch in batches for x in batch["x"].tolist()})

    assert_alike(both, program)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("storage", ["LazyTensorStorage", "ListStorage"])
def test_epochs_go_on_after_a_sample_and_begin_again_when_the_count_changes(
    both, drop_last, storage
):
    def program(rl):
        sampler = rl.SamplerWithoutReplacement(drop_last=drop_last, shuffle=False)
        options = {"sampler": sampler, "batch_size": 2, "storage": getattr(rl, storage)(7)}
        buffer = holding(rl, numbered(5), **options)
        yield buffer.sample(), list(buffer), list(buffer), buffer.sample()
        for start in (10, 20):  # first it grows, and then rows are overwritten
            buffer.extend(numbered(2, start))
            yield [buffer.sample() for _ in range(5)], sampler.ran_out
        yield isinstance(sampler, both[0].SamplerWithoutReplacement)

    assert_alike(both, program)


@pytest.mark.parametrize("drop_last", [False, True])
def test_only_drop_last_needs_a_whole_batch_before_it_can_sample(both, drop_last):
    for rl in both:
        sampler = rl.SamplerWithoutReplacement(drop_last=drop_last)
        buffer = holding(rl, numbered(4), sampler=sampler, batch_size=5)
        assert buffer.can_sample(4)
        assert buffer.can_sample(5) == buffer.can_sample() == (not drop_last)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("RandomSampler", {}),
        ("ConsumingSampler", {}),
        ("SamplerWithoutReplacement", {"drop_last": True}),
        ("SliceSampler", {"slice_len": 4, "traj_key": "episode"}),
        ("SliceSampler", {"num_slices": 2, "traj_key": "episode"}),
        ("SliceSampler", {"slice_len": 4, "traj_key": "episode", "strict_length": False}),
    ],
)
def test_a_wait_ends_as_soon_as_the_sampler_can_draw(both, name, keywords):
    def answers(rl):
        sampler, storage = getattr(rl, name)(**keywords), rl.LazyTensorStorage(50)
        buffer = rl.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=8)
        for episode in (0, 1, 2, 2):
            buffer.extend(numbered(3).set("episode", torch.full([3], episode)))
            yield buffer.can_sample(), buffer.wait_until_sampleable(timeout=0.01)
            yield buffer.wait_until_sampleable(4, timeout=0.01)

    theirs, ours = (list(answers(rl)) for rl in both)
    assert ours == theirs


@pytest.mark.parametrize("name", ["SliceSampler", "SliceSamplerWithoutReplacement"])
def test_waiting_for_slices_lists_episodes_only_while_none_is_long_enough(both, name, monkeypatch):
    _, ours = both
    sampler, storage = getattr(ours, name)(slice_len=4, traj_key="e"), ours.LazyTensorStorage(50)
    buffer = ours.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=4)
    for _ in range(2):  # empty, and then too short
        with pytest.raises(TimeoutError):
            buffer.sample(wait=True, timeout=0.01)
        buffer.extend(numbered(3).set("e", torch.zeros(3)))
    monkeypatch.delattr("rbpipe.ReplayBuffer.episodes")
    assert len(buffer.sample(wait=True)) == 4


def test_prioritized_slices_refuse_to_draw_without_replacement(both):
    for rl in both:
        with pytest.raises(TypeError, match="replacement=False"):
            rl.PrioritizedSliceSampler(9, 1, 1, slice_len=2, replacement=False)


def test_a_tensordict_prioritized_buffer_refuses_a_sampler_that_would_override_its_alpha(both):
    for rl in both:
        with pytest.raises(TypeError, match="sampler"):
            rl.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, sampler=rl.RandomSampler())


def test_a_nested_field_can_be_assigned(both):
    _, ours = both  # TorchRL assigns to a copy
    buffer = holding(ours, steps(3))
    buffer["next", "reward"] = torch.full((3, 1), 7.0)
    assert buffer["next", "reward"].tolist() == [[7]] * 3


def test_shuffled_epochs_have_each_row_once_in_a_new_order(both):
    def draw(rl):
        buffer = holding(rl, numbered(3), sampler=rl.SamplerWithoutReplacement(), batch_size=2)
        return [torch.cat(list(buffer))["x"].tolist() for _ in range(300)]

    assert_same_odds(both, draw)


@pytest.mark.parametrize("reduction", ["sum", "max", "min", "mean", "median"])
def test_a_max_value_writer_keeps_the_same_rows(both, reduction):
    def program(rl):
        scores = torch.rand(12, 3, generator=torch.Generator().manual_seed(0))
        writer = rl.TensorDictMaxValueWriter(rank_key="score", reduction=reduction)
        buffer = holding(rl, numbered(12, score=scores)[:8], size=4, writer=writer)
        buffer.extend(numbered(12, score=scores)[8:])
        yield sorted(buffer[:]["x"].tolist()), form(buffer.sample(2))
        yield buffer.add(numbered(1, score=torch.zeros(1, 3))[0])

    assert_alike(both, program)


@pytest.mark.parametrize("uses", [1, 2])
def test_rows_are_consumed(both, uses):
    def program(rl):
        buffer = holding(rl, numbered(5), consume_after_n_samples=uses, batch_size=2)
        batches = [batch["x"].tolist() for batch in buffer]
        yield (
            sorted(itertools.chain(*batches)),
            all(len(set(x)) == len(x) for x in batches),
            len(buffer),
        )
        buffer = holding(rl, numbered(3), sampler=rl.ConsumingSampler(uses))
        yield sorted(buffer.sample(9)["x"].tolist()), len(buffer)

    assert_alike(both, program)


@pytest.mark.parametrize("strategy", ["random", "recency", "reward", "variance"])
@pytest.mark.parametrize("storage", ["LazyTensorStorage", "LazyStackStorage"])
def test_prompt_groups_have_the_same_odds(both, strategy, storage):
    def draw(rl):
        rows = steps(8).set("query", torch.tensor([0, 1, 0, 1, 0, 2, 2, 0]))
        rows["next", "reward"] = torch.tensor([3.0, 1, 9, 2, 4, 5, 6, 5])[:, None]
        sampler = rl.PromptGroupSampler(num_groups=2, strategy=strategy)
        buffer = holding(rl, rows, sampler=sampler, storage=getattr(rl, storage)(9))
        return [buffer.sample(4)["x"].view(2, 2).sort().values.tolist() for _ in range(400)]

    assert_same_odds(both, draw)


@pytest.mark.parametrize(
    "options", [{}, {"max_staleness": 2, "staleness_weight_fn": lambda s: s + 1.0}]
)
def test_staleness_has_the_same_odds(both, options):
    def draw(rl):
        rows = numbered(5, policy_version=torch.arange(5))
        buffer = holding(rl, rows, sampler=rl.StalenessAwareSampler(**options))
        buffer.sampler.consumer_version = 3
        buffer.sampler.increment_consumer_version()
        batch = buffer.sample(3000)
        return zip(batch["x"].tolist(), batch["staleness"].tolist(), strict=True)

    assert_same_odds(both, draw)


@pytest.mark.parametrize("strategy", ["future", "final", "episode", "random"])
def test_hindsight_goals_and_rewards_have_the_same_odds(both, strategy):
    def reward(rows):
        return (rows["desired_goal"] - rows["x"])[:, None].float()

    def draw(rl):
        rows = steps(3, 2)
        for node, step in ((rows, 10), (rows["next"], 11)):
            node.update({"achieved_goal": rows["x"] + step, "desired_goal": -torch.ones(5).long()})
        buffer = rl.HERReplayBuffer(
            reward, her_ratio=0.7, strategy=strategy, storage=rl.LazyTensorStorage(9)
        )
        buffer.extend(rows)
        batch = buffer.sample(3001)
        keys = "x", "desired_goal", ("next", "desired_goal"), ("next", "reward")
        changed = int((batch["desired_goal"] >= 0).sum())
        return [
            (changed, len(batch.keys()), *each)
            for each in zip(*(batch[key].tolist() for key in keys), strict=True)
        ]

    assert_same_odds(both, draw)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_transforms_act_on_reads_and_writes(both, prefetch):
    def program(rl):
        scaling = lambda: rl.RewardScaling(1, 2, in_keys=[("next", "reward")])  # noqa: E731
        options = {"storage": rl.LazyTensorStorage(1), "batch_size": 2, "prefetch": prefetch}
        buffer = rl.TensorDictReplayBuffer(transform_factory=scaling, **options)
        buffer.append_transform(lambda rows: rows.set("twice", 2 * rows["x"]), invert=True)
        buffer.insert_transform(0, rl.ExcludeTransform("index", "is_init"))
        rows = steps(1, start=3)
        buffer.extend(rows)
        yield (
            set(rows.keys()),
            buffer.sample(),
            buffer[:],
            buffer["twice"],
            buffer.storage[:]["twice"],
        )
        yield len(buffer.transform), buffer.transform.training, type(buffer.transform).__name__
        yield holding(rl, torch.ones(2), "ReplayBuffer", transform=lambda t: t + 1).sample(2)

    assert_alike(both, program)


@pytest.mark.parametrize(
    "make",
    [
        lambda rl: rl.MultiStepTransform(2, 0.5),
        lambda rl: rl.Reward2GoTransform(gamma=0.5, out_keys=["to_go"]),
        lambda rl: rl.ExcludeTransform("is_init", inverse=True),
    ],
)
def test_torchrls_transforms_that_act_on_a_write(both, make):
    def program(rl):
        buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(99), transform=make(rl))
        for rows in (steps(2), steps(3, 2, start=2)):
            buffer.extend(rows.set("done", torch.zeros_like(rows[DONE])))
            yield len(buffer)
        yield buffer[:]

    assert_alike(both, program)


def test_compressed_rows_come_back_and_take_less_room(both):
    def program(rl):
        rows = numbered(400, pixels=torch.ones(400, 84, 84))
        buffer = holding(rl, rows, storage=rl.CompressedListStorage(400, compression_level=5))
        batch = buffer.sample(2)
        yield (
            set(batch.keys()),
            batch["pixels"],
            buffer[3]["x"],
            buffer.storage.bytes() < rows.bytes() / 2,
        )

    assert_alike(both, program)


@pytest.mark.parametrize("by_folder", [False, True])
@needs_their_tree
def test_a_saved_buffer_comes_back_with_its_count_and_priorities(both, by_folder, tmp_path):
    def program(rl):
        def make():
            return rl.TensorDictPrioritizedReplayBuffer(
                alpha=1, beta=1, storage=rl.LazyTensorStorage(4)
            )

        saved, loaded = make(), make()
        saved.extend(numbered(3))
        saved.update_priority(torch.arange(3), torch.tensor([1.0, 2, 4]))
        if by_folder:
            saved.dumps(folder := tmp_path / str(id(rl)))
            loaded.loads(folder)
        else:
            loaded.load_state_dict(saved.state_dict())
        yield loaded["x"], loaded.write_count, loaded.extend(numbered(1, 3)), weights_by_row(loaded)

    assert_alike(both, program)


@needs_their_tree
def test_priorities_and_indices_may_be_numpy_arrays_numbers_or_masks(both):
    def program(rl):
        buffer = holding(rl, numbered(3), "PrioritizedReplayBuffer", alpha=1, beta=1)
        buffer.update_priority(np.array([0, 2]), np.array([2, 4], np.float32))
        buffer.update_priority(1, 3.0)
        yield (
            weights_by_row(buffer),
            buffer[np.array([2, 1])],
            buffer[torch.tensor([True, False, True])],
        )

    assert_alike(both, program)


def test_the_cursor_and_max_size_are_the_same(both):
    def program(rl):
        buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(10, ndim=2))
        for steps in (3, 2, 4, 1):
            buffer.extend(numbered(3 * steps).view(3, steps))
            yield buffer._writer._cursor, buffer.storage.max_size, len(buffer)

    assert_alike(both, program)


@pytest.mark.parametrize("ndim", [1, 2])
def test_columns_and_the_rows_own_axes_are_indexed_alike(both, ndim):
    def program(rl):
        buffer = holding(rl, numbered(12).view(2, 3, 2), "ReplayBuffer", size=6, ndim=ndim)
        yield buffer["x"], buffer.storage["x"], buffer[:, 0], buffer[1, 2, 0]
        buffer[0] = buffer[1].clone()
        yield buffer["x"]

    assert_alike(both, program)
