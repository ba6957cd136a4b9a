"""An argument, an assignment or an override takes effect or raises."""

import inspect
import pickle
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import rbpipe
from rbpipe import (
    FrameStack,
    LazyMemmapStorage,
    LazyTensorStorage,
    Mixture,
    NStep,
    RateLimiter,
    ReplayBuffer,
    ReplayLoader,
    SamplerWithoutReplacement,
    SliceSampler,
    Stage,
)
from tests.support import (
    batches_of,
    epochs_of,
    eventually,
    filled,
    flat,
    numbered,
    plain,
    transitions,
)


def summing(view, **keywords):
    return filled(transitions(40, episode=20), views=view, batch_size=16, **keywords)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(("n", "gamma"), [(10, 0.5), (1, 0.97), (3, 0.97), (15, 0.9)])
def test_nstep_is_annealed_from_the_next_planned_batch(n, gamma, prefetch):
    view = NStep(10, 0.97)
    buffer, before, after = (
        summing(each, prefetch=prefetch) for each in (view, NStep(10, 0.97), NStep(n, gamma))
    )
    for each in (buffer, before, after):
        each.sample()
    view.n, view.gamma = n, gamma
    for step in range(4):
        old, new = before.sample(), after.sample()
        assert plain(buffer.sample()) == plain(old if step < prefetch else new)


def test_a_checkpoint_resumes_annealed_settings_and_the_batches_planned_before():
    def make():
        view = NStep(10, 0.97)
        return view, Mixture([summing(view), summing(view)], [1, 1], 8, prefetch=2, seed=0)

    (view, mixture), (restored_view, restored) = make(), make()
    mixture.sample()
    view.n, view.gamma, mixture.weights = 2, 0.5, [1, 3]
    restored.load_state_dict(mixture.state_dict())
    assert (restored_view.n, restored_view.gamma, restored.weights) == (2, 0.5, (1, 3))
    for _ in range(4):
        assert plain(restored.sample()) == plain(mixture.sample())


@pytest.mark.parametrize("order", [1, -1])
def test_a_view_of_two_buffers_takes_their_locks_in_the_order_that_a_mixture_does(order):
    view, taken = NStep(10, 0.97), []
    stores = [buffer._store for buffer in [summing(view), summing(view)]]
    for number, store in enumerate(stores):
        store.identity = order * number
        store.changing = lambda *_, store=store: nullcontext(taken.append(store.identity))
    view.n = 2
    assert taken == sorted(store.identity for store in stores)


@pytest.mark.parametrize(("first", "shares"), [([1, 1], [4, 4]), ([1, 0], [8, 0])])
def test_a_mixtures_weights_hold_from_the_next_planned_batch(first, shares):
    mixture = Mixture([epochs_of(9, 1), epochs_of(9, 1)], first, 8, prefetch=1)
    mixture.sample()
    mixture.weights = [1, 7]
    counts = [mixture.sample()["buffer_id"].bincount(minlength=2).tolist() for _ in range(3)]
    assert counts == [shares, [1, 7], [1, 7]]
    for bad in ([1], [1, 99], [0, 0]):
        with pytest.raises(ValueError, match=r"weight|ratio"):
            mixture.weights = bad
    with pytest.raises(TypeError):
        mixture.weights[0] = 3
    with pytest.raises(TypeError, match="fixed"):
        mixture.buffers.append(epochs_of(9, 1))


def test_a_new_order_holds_from_the_next_epoch():
    buffer = epochs_of(20, 4)
    batches = iter(buffer)
    seen = flat([next(batches)])
    buffer.sampler.shuffle = False
    seen += flat(batches)
    assert seen != sorted(seen) == list(range(20))
    assert flat(buffer) == list(range(20))


@pytest.mark.parametrize("kind", [SliceSampler, rbpipe.PrioritizedSliceSampler])
def test_a_slice_sampler_takes_a_new_length_or_count(kind):
    sampler = kind(slice_len=2, output_layout="batch_time")
    buffer = filled(transitions(20), sampler=sampler, batch_size=12)
    sampler.slice_len = 4
    assert buffer.sample().shape == (3, 4)
    sampler.num_slices = 4
    assert buffer.sample().shape == (4, 3)


def test_a_lower_min_size_wakes_a_sampler_that_waits():
    limiter, batches = RateLimiter(min_size=9), []
    buffer = filled(numbered(3), 9, limiter=limiter, batch_size=2)
    waiting = threading.Thread(target=lambda: batches.append(buffer.sample()))
    waiting.start()
    eventually(lambda: buffer._store.waiters.calls)
    limiter.min_size = 3
    waiting.join()
    assert len(batches) == 1


def test_a_stage_takes_a_new_function_of_either_kind():
    async def negated(batch):
        return batch.set("x", -batch["x"])

    stage = Stage(lambda batch: batch)
    buffer = filled(numbered(1, 5), transform=stage, batch_size=1, prefetch=2)
    assert buffer.sample()["x"] == 5
    stage.fn = negated
    assert buffer.sample()["x"] == -5
    stage.concurrency = 9
    with pytest.raises(ValueError, match="concurrency=9"):
        buffer.sample()


def test_a_copy_in_a_worker_that_missed_an_assignment_raises():
    view = NStep(3, 0.9)
    with batches_of(DataLoader(summing(view), batch_size=None, num_workers=1)) as batches:
        next(batches)
        view.gamma = 0.5
        with pytest.raises(RuntimeError, match="stale"):
            for _ in range(9):
                next(batches)


def test_what_lays_out_the_rows_is_set_until_the_first_write():
    storage, stack = LazyTensorStorage(9), FrameStack("x", 2)
    sampler = SliceSampler(slice_len=2, end_key="x")
    buffer = ReplayBuffer(storage=storage, sampler=sampler, views=stack, batch_size=2)
    storage.max_size, stack.key, stack.n, sampler.end_key = 20, "observation", 3, None
    buffer.extend(transitions(30))
    assert (len(buffer), len(buffer.episodes())) == (20, 4)
    assert buffer.sample()["observation"].shape == (2, 3, 1)


LIVE = {"alpha", "beta", "n", "gamma", "num_slices", "slice_len", "weights"}
OTHER_VALUES = {
    "output_layout": "batch_time",
    "device": "meta",
    "scratch_dir": "elsewhere",
    **dict.fromkeys(("key", "traj_key", "end_key", "truncated_key", "init_key"), "other"),
    **dict.fromkeys(("discount_key", "reward_key", "next_keys"), "other"),
    **dict.fromkeys(("terminated_key", "done_key"), "other"),
    "max_fraction": 0.5,
    **{name: ["other"] for name in ("compress", "ragged")},
}


def in_use():
    """Samplers, storages and views in buffers that hold rows, those buffers, and a mixture."""
    samplers = [rbpipe.RandomSampler(), SamplerWithoutReplacement(), rbpipe.PrioritizedSampler()]
    kinds = SliceSampler, rbpipe.SliceSamplerWithoutReplacement, rbpipe.PrioritizedSliceSampler
    samplers += [kind(slice_len=2) for kind in kinds]
    storages = [LazyTensorStorage(9), LazyMemmapStorage(9), rbpipe.ListStorage(9)]
    views = [NStep(2, 0.5), FrameStack("observation", 2)]
    buffers = [filled(transitions(9), sampler=sampler) for sampler in samplers]
    buffers += [filled(transitions(9), storage=storage) for storage in storages]
    buffers.append(filled(transitions(9), views=views))
    buffers.append(rbpipe.TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(9)))
    return [*samplers, *storages, *views, *buffers, Mixture(buffers[:2], [1, 1], 2)]


def test_every_other_argument_and_attribute_refuses_an_assignment():
    refused = 0
    for target in (targets := in_use()):
        names = {name for name in dir(target) if not callable(getattr(target, name))}
        for kind in type(target).__mro__[:-1]:
            parameters = inspect.signature(vars(kind).get("__init__", lambda: 0)).parameters
            names |= {name for name, p in parameters.items() if p.kind != p.VAR_KEYWORD}
        live = LIVE - {"n"} if isinstance(target, FrameStack) else LIVE
        live = live | ({"shuffle", "drop_last"} if getattr(target, "exhausts", False) else set())
        if isinstance(target, rbpipe.SliceSamplerWithoutReplacement):
            live = live | {"overlap"}
        if isinstance(target, ReplayBuffer):
            live = live | {"version"}
        for name in names - live - {"self", "args", "in_use", "runner", "internals", "exponents"}:
            if name[0] != "_":
                old = getattr(target, name, None)
                other = OTHER_VALUES.get(name, not old if isinstance(old, bool) else 7)
                with pytest.raises(AttributeError, match=name):
                    setattr(target, name, other)
                refused += 1
    assert refused > 3 * len(targets)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda: NStep(3, 0.9), "gamma", 2),
        (lambda: NStep(3, 0.9), "n", 0),
        (lambda: RateLimiter(), "samples_per_insert", 0),
        (lambda: SamplerWithoutReplacement(), "shuffle", "false"),
        (lambda: Stage(abs), "fn", None),
    ],
)
def test_an_assignment_is_checked_like_the_argument(make, name, value):
    target = make()
    before = getattr(target, name)
    with pytest.raises((ValueError, TypeError)):
        setattr(target, name, value)
    assert getattr(target, name) == before


def test_a_subclass_keeps_its_own_use_of_a_name():
    class Mine(ReplayBuffer):
        def __init__(self):
            super().__init__(storage=LazyTensorStorage(9))
            self.device = "mine"

    assert Mine().device == "mine"


@pytest.mark.parametrize(
    "make",
    [
        lambda: NStep(10**9, 0.9),
        lambda: FrameStack("x", n=10**7),
        lambda: ReplayBuffer(storage=LazyTensorStorage(9), prefetch=10**9),
    ],
)
def test_a_huge_depth_is_refused_at_once(make):
    with pytest.raises(ValueError, match="at most 65,536"):
        make()


def test_a_sampler_that_overrides_sample_is_pointed_to_draw():
    class Newest(rbpipe.RandomSampler):
        def sample(self, storage, batch_size):
            raise NotImplementedError

    with pytest.raises(TypeError, match=r"Newest.sample.*draw"):
        ReplayBuffer(storage=LazyTensorStorage(9), sampler=Newest())


def test_a_storage_that_overrides_get_is_refused():
    class Decoding(LazyTensorStorage):
        def get(self, index):
            raise NotImplementedError

    with pytest.raises(TypeError, match=r"Decoding.get would never be called"):
        Decoding(9)


class Counting(ReplayBuffer):
    def state_dict(self):
        return {"buffer": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["buffer"])


def counting():
    buffer = Counting(storage=LazyTensorStorage(10_000), batch_size=2)
    buffer.extend({"x": torch.zeros(10_000, 10)})
    return buffer


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_subclasss_state_under_torchdata_holds_no_rows():
    loader, resumed = (StatefulDataLoader(counting(), batch_size=None) for _ in "ab")
    next(batches := iter(loader))
    resumed.load_state_dict(state := loader.state_dict())
    assert len(pickle.dumps(state)) < 5000 < 400_000 < len(pickle.dumps(counting().state_dict()))
    assert next(iter(resumed))["index"].equal(next(batches)["index"])


@pytest.mark.parametrize(
    "use",
    [
        lambda url: filled(numbered(3)).dumps(Path(url)),
        lambda url: filled(numbered(3)).loads(Path(url)),
        lambda url: LazyMemmapStorage(9, scratch_dir=url),
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="a URL"):
        use("memory://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_load_that_anneals_a_view_reaches_planned_batches_and_other_buffers():
    saved_view, view = NStep(2, 0.9), NStep(2, 0.9)
    saved = ReplayLoader(summing(saved_view))
    saved_view.n = 8
    buffer, other = summing(view, prefetch=2), summing(view)
    batches = iter(buffer)
    next(batches), other.sample()
    ReplayLoader(buffer).load_state_dict(saved.state_dict())
    assert other.sample()["steps_to_next_obs"].max() == 8
    for batch in (next(batches) for _ in range(4)):
        steps = batch["steps_to_next_obs"]
        rewards = (batch["x"][:, None] + 1 + torch.arange(8)) * 0.9 ** torch.arange(8)
        expected = (rewards * (torch.arange(8) < steps)).sum(1, keepdim=True)
        torch.testing.assert_close(batch["next", "reward"], expected)
    assert steps.max() == 8
