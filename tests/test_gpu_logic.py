"""Each case on the CPU, with a stand-in or meta tensors, and on a real GPU if there is one."""

import asyncio
import copy
import itertools
import multiprocessing
import subprocess
import sys
import threading
import time
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchdata.nodes import Loader, Prefetcher

from rbpipe import (
    LazyTensorStorage,
    Mixture,
    PrioritizedSampler,
    ReplayDataModule,
    Stage,
)
from rbpipe.cuda import Download, Turns
from rbpipe.integrations.trainer.random_state import RandomState
from rbpipe.pipeline import executor, transfer
from rbpipe.storage import device as device_table
from tests import cuda
from tests.integrations.training import Learner, trainer_for
from tests.support import (
    FRESH_STARTS,
    TorchStorage,
    epochs_of,
    eventually,
    filled,
    flat,
    numbered,
    plain,
    transitions,
)

gpu = pytest.mark.gpu
ON_A_DEVICE = [
    TorchStorage,
    pytest.param(lambda *a, **k: LazyTensorStorage(*a, device="cuda", **k), marks=gpu),
]


@pytest.fixture
def gpus(monkeypatch):
    transfer._side_stream.cache_clear()
    yield cuda.install(monkeypatch)
    transfer._side_stream.cache_clear()


def by_async_for(buffer):
    async def collect():
        return [batch async for batch in buffer]

    return asyncio.run(collect())


def by_prefetcher(buffer):
    return list(Loader(Prefetcher(buffer.as_node(), 2)))


@pytest.mark.parametrize("consume", [list, by_async_for, by_prefetcher])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_are_ready_on_the_consumers_gpu_and_stream_whichever_thread_fetches(
    gpus, consume, prefetch
):
    buffer = epochs_of(6, 2, device="cuda", prefetch=prefetch)
    with torch.cuda.stream(own := torch.cuda.Stream("cuda:1")):
        batches = consume(buffer)
    assert sorted(flat(batches)) == list(range(6))
    assert all(gpus.is_ready_for(batch["x"], own) for batch in batches)


@gpu
@pytest.mark.parametrize("consume", [list, by_async_for, by_prefetcher])
def test_batches_are_right_on_the_last_gpu_and_a_stream_of_the_consumers_own(consume):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    buffer = epochs_of(600, 2, device="cuda", prefetch=2)
    with torch.cuda.device(last), torch.cuda.stream(torch.cuda.Stream(last)):
        batches = consume(buffer)
        assert {batch["x"].device for batch in batches} == {last}
        assert sorted(flat(batches)) == list(range(600))


@pytest.mark.parametrize("consume", [list, by_async_for, by_prefetcher])
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("is_named", [False, True])
def test_work_for_another_gpu_opens_no_context_on_the_first(gpus, is_named, prefetch, consume):
    if not is_named:
        torch.cuda.set_device(1)
    buffer = epochs_of(6, 2, device="cuda:1" if is_named else "cuda", prefetch=prefetch)
    assert len(consume(buffer)) == 3
    assert gpus.contexts == {1}


@gpu
def test_a_real_second_gpu_is_used_without_the_first():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    program = """
from tests.test_gpu_logic import *
for consume in (list, by_async_for, by_prefetcher):
    consume(epochs_of(6, 2, device="cuda:1", prefetch=2))
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_after_a_sample_into_tensors_no_other_thread_is_still_at_work(gpus):
    done = []

    def slow(batch):
        time.sleep(0.005)
        done.append(1)
        return batch

    with filled(numbered(9), batch_size=2, prefetch=3, device="cuda", transform=slow) as buffer:
        out = buffer.sample()
        for taken in (2, 3):
            buffer.sample(out=out)
            assert len(done) == taken + 3


@gpu
def test_a_graph_can_be_captured_right_after_a_sample_into_tensors():
    rows = {"x": torch.rand(64, 1 << 16)}
    with filled(rows, 64, batch_size=32, prefetch=8, device="cuda") as buffer:
        out = buffer.sample()
        for _ in range(20):
            buffer.sample(out=out)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                doubled = out["x"] * 2
            graph.replay()
            assert doubled.equal(out["x"] * 2)


@pytest.mark.parametrize("consume", [list, by_async_for])
def test_only_the_consumers_thread_copies_to_a_device_that_is_not_cuda(consume, monkeypatch):
    threads, real = set(), torch.Tensor.to

    def to(tensor, *args, **options):
        if torch.device("meta") in args:
            threads.add(threading.current_thread())
        return real(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", to)
    assert all(each["x"].is_meta for each in consume(epochs_of(6, 2, device="meta", prefetch=2)))
    assert threads == {threading.current_thread()}


def test_a_resume_restores_the_generator_of_apples_gpu(monkeypatch):
    restored = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: torch.tensor([7]))
    monkeypatch.setattr(torch.mps, "set_rng_state", restored.append)
    RandomState(**RandomState.now().saved()).restore()
    assert restored == [7]


def expanded(batch):
    return batch.set("wide", batch["x"][:, None].expand(-1, 3))


@pytest.mark.parametrize("place", [{"pin_memory": True}, {"device": "cuda"}])
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=gpu)])
def test_a_stages_expanded_tensor_can_be_pinned(place, is_real, request):
    if not is_real:
        request.getfixturevalue("gpus")
    batch = filled(numbered(9), transform=expanded, **place).sample(4)
    assert batch["wide"].tolist() == [[x] * 3 for x in batch["x"].tolist()]


def test_a_planned_batchs_copy_is_read_after_the_stream_that_made_it(gpus):
    fetched = []
    options = {"prefetch": 2, "transform": lambda batch: fetched.append(1) or batch}
    buffer = filled(numbered(4), storage=TorchStorage(4), batch_size=2, **options)
    buffer._store.table.turns = Turns(torch.device("cuda:0"))
    buffer.sample()
    eventually(lambda: len(fetched) >= 3)  # or the pipeline might take its turn before `copied`
    with torch.cuda.stream(writers := torch.cuda.Stream("cuda:0")):
        buffer.extend(numbered(4, 50))
        copied = writers.enqueue()
    ticket = buffer.internals.sampling.progress.pending[0].planned
    assert ticket.fetch()["x"].lt(4).all()
    assert torch.cuda.current_stream().comes_after(copied)
    assert gpus.recorded_on[ticket.copy["x"]] == [torch.cuda.current_stream()]


@gpu
def test_a_planned_batch_keeps_its_rows_when_a_slow_stream_overwrites_them():
    storage = LazyTensorStorage(4, device="cuda")
    buffer = filled(numbered(4, 1), storage=storage, batch_size=2, prefetch=2)
    buffer.sample()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        buffer.extend(numbered(4, 50))
    assert set(flat(buffer.sample() for _ in range(2))) <= {1, 2, 3, 4}


def write_and_read(buffer, results):
    buffer = copy.deepcopy(buffer)
    buffer.extend(numbered(2, 50))
    results.put(buffer[:]["x"].tolist())


@pytest.mark.parametrize("storage", ON_A_DEVICE)
@pytest.mark.parametrize("method", FRESH_STARTS)
def test_a_new_process_gets_a_copy_of_a_device_storage(storage, method):
    buffer, context = filled(numbered(4), storage=storage(4)), multiprocessing.get_context(method)
    child = context.Process(target=write_and_read, args=(buffer, results := context.SimpleQueue()))
    child.start()
    child.join()
    assert child.exitcode == 0 and results.get() == [50, 51, 2, 3]
    copy.deepcopy(buffer).extend(numbered(4, 70))
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_mixture_of_ram_and_a_device_gives_batches_on_the_device(device, prefetch):
    there = filled(numbered(4, 50), storage=LazyTensorStorage(4, device=device))
    mixture = Mixture([filled(numbered(4)), there], [1, 1], 4, prefetch=prefetch)
    batch, info = mixture.sample(return_info=True)
    assert {leaf.device.type for leaf in (*batch.values(), *info.values())} == {device}
    if device == "cuda":
        assert batch["x"].ge(50).tolist() == [False, False, True, True]


class Watching(TorchFunctionMode):
    """Notes the largest new tensor, and refuses to index what CUDA may not."""

    largest = 0

    def __torch_function__(self, function, _, args=(), options=None):
        name, result = function.__name__, function(*args, **options or {})
        is_gather = name == "index_select" or (
            name == "__getitem__" and not isinstance(args[1], int | slice | tuple)
        )
        assert not (is_gather and args[0].dtype in (torch.uint16, torch.uint32, torch.uint64))
        # With deterministic algorithms, CUDA would first copy the whole of a strided target.
        assert name != "index_copy_" or args[0].is_contiguous()
        if name in ("cat", "empty", "to", "index_select"):
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("storage", ON_A_DEVICE)
@pytest.mark.parametrize("steps", [300, 700])
def test_a_large_write_goes_through_a_small_block(storage, steps, monkeypatch):
    monkeypatch.setattr(device_table, "BYTES_AT_ONCE", 1000)
    first, rows = (torch.stack([transitions(n), transitions(n, 5000)]) for n in (350, steps))
    buffer, in_ram = (
        filled(first, storage=kind(1000, ndim=2)) for kind in (storage, LazyTensorStorage)
    )
    with Watching() as watching:
        buffer.extend(rows)
    in_ram.extend(rows)
    assert plain(buffer[:]) == plain(in_ram[:])
    assert steps > 500 or watching.largest <= 1000


@gpu
def test_a_large_write_needs_little_room_on_the_gpu():
    rows = {"x": torch.ones(1 << 17, 1 << 10)}
    buffer = filled({"x": rows["x"][:1]}, storage=LazyTensorStorage(1 << 17, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    buffer.extend(rows)
    assert torch.cuda.max_memory_allocated() - before < rows["x"].nbytes / 4


@gpu
def test_with_deterministic_algorithms_an_update_copies_no_column():
    rows = {"x": torch.ones(1 << 16, 1 << 10), "y": torch.ones(1 << 16)}
    buffer = filled(rows, storage=LazyTensorStorage(1 << 16, device="cuda"))
    batch, before = buffer.sample(8), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.use_deterministic_algorithms(True)
    try:
        buffer.update_rows(batch.set("x", batch["x"] * 2), "x")
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.cuda.max_memory_allocated() - before < rows["x"].nbytes / 4
    assert buffer[batch["index"].cpu()]["x"].eq(2).all()


@pytest.mark.parametrize("storage", ON_A_DEVICE)
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_wide_unsigned_fields_are_updated_without_being_indexed(storage, dtype):
    buffer = filled({"depth": torch.arange(4).to(dtype)}, storage=storage(4))
    batch = buffer[1:3]
    batch["depth"] = torch.tensor([60_000, 7]).to(dtype).to(batch.device)
    with Watching():
        buffer.update_rows(batch, "depth")
    assert buffer[:]["depth"].tolist() == [0, 60_000, 7, 3]


def test_rows_on_an_unnumbered_device_follow_the_trainers(gpus, monkeypatch):
    buffer = filled(numbered(4), storage=TorchStorage(4), batch_size=2)
    monkeypatch.setitem(vars(buffer.storage), "device", torch.device("cuda"))
    strategy = types.SimpleNamespace(root_device=torch.device("cuda:1"))
    data = ReplayDataModule(buffer)
    vars(data)["trainer"] = types.SimpleNamespace(strategy=strategy)
    data.test_buffer = buffer
    data.test_dataloader()
    assert gpus.filled_by[buffer._store.table.records].stream.device == strategy.root_device
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]


@gpu
def test_rows_written_before_a_fit_move_to_its_gpu(tmp_path):
    last = torch.cuda.device_count() - 1
    buffer = epochs_of(4, 2, storage=LazyTensorStorage(4, device="cuda"))
    trainer = trainer_for(tmp_path, accelerator="cuda", devices=[last], max_epochs=1)
    with torch.cuda.device(0):
        trainer.fit(Learner(), datamodule=ReplayDataModule(buffer))
    assert buffer[:]["x"].device.index == last


def test_a_stages_generator_is_made_for_the_batchs_device(monkeypatch):
    made, real = [], torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: (made.append(str(device)), real())[1])
    step = executor.Step.of(Stage(lambda batch, _: batch, rng=True), 1)
    for device in ("cuda:1", "meta", "cpu"):
        step.call(types.SimpleNamespace(device=torch.device(device)), 0)
    assert made == ["cuda:1", "cpu", "cpu"]


@gpu
def test_a_stage_can_add_noise_on_the_gpu():
    def noisy(batch, generator):
        return batch.set("noise", torch.randn(batch.shape, generator=generator, device="cuda"))

    def noise():
        storage = LazyTensorStorage(4, device="cuda")
        return filled(numbered(4), storage=storage, transform=Stage(noisy, rng=True)).sample(2)

    assert noise()["noise"].equal(noise()["noise"])


# Priorities that the host does not wait for.


def lagging(lag, storage=LazyTensorStorage, **keywords):
    options = {"sampler": PrioritizedSampler(alpha=1), "priority_lag": lag, "batch_size": 4}
    return filled(numbered(9), storage=storage(9), **options, **keywords)


@pytest.mark.parametrize("lag", [1, 3])
def test_an_update_takes_effect_so_many_updates_later_and_only_then_is_awaited(lag, monkeypatch):
    buffer, at_once, updates, awaited = lagging(lag), lagging(0), [], []
    values = Download.values
    monkeypatch.setattr(Download, "values", lambda own: awaited.append(values(own)) or awaited[-1])
    for step in range(10):
        batch, errors = buffer.sample(), torch.full((4,), step + 2.0)
        assert plain(batch) == plain(at_once.sample())
        updates.append((batch.clone(), errors.clone()))
        buffer.update_priority(batch, errors)
        errors.zero_(), batch["row_id"].zero_()
        if step >= lag:
            at_once.update_priority(*updates[step - lag])
        assert [each[0] for each in awaited[1::2]] == list(range(2, step + 3 - lag))


@pytest.mark.parametrize("lag", [2, 0])
def test_a_checkpoint_holds_the_updates_that_have_yet_to_take_effect(lag):
    buffer, resumed = lagging(2), lagging(lag)
    buffer.update_priority([1], [1000.0])
    buffer.update_priority(buffer[2:3], torch.tensor([500.0], dtype=torch.bfloat16))
    resumed.load_state_dict(buffer.state_dict())
    assert resumed.stats()["priority_max"] == 1
    buffer = copy.deepcopy(buffer)
    for each, _ in itertools.product((buffer, resumed), range(2)):
        each.update_priority([0], [1.0])
    assert resumed.stats()["priority_max"] == 1000
    assert plain(resumed.sample(50)) == plain(buffer.sample(50))


def test_a_wrong_shape_is_refused_at_once_and_a_bad_value_when_it_arrives():
    buffer = lagging(1)
    with pytest.raises(ValueError, match="shape"):
        buffer.update_priority(buffer.sample(), torch.ones(3))
    buffer.update_priority([1], [float("nan")])
    with pytest.raises(ValueError, match=r"(?s)is nan.*an earlier update"):
        buffer.update_priority([2], [9.0])
    buffer.update_priority([3], [1.0])
    assert buffer.stats()["priority_max"] == 9


def test_a_prioritized_draw_reads_no_value_back_from_the_device():
    batch = lagging(1, lambda size: LazyTensorStorage(size, device="meta")).sample()
    assert batch["priority_weight"].is_meta


@gpu
def test_with_a_lag_prioritized_steps_on_the_gpu_never_synchronize_a_stream():
    on_gpu, in_ram = lagging(1, lambda size: LazyTensorStorage(size, device="cuda")), lagging(1)

    def steps(buffer):
        for _ in range(10):
            batch = buffer.sample()
            buffer.update_priority(batch, batch["x"] + 1.0)
        return batch

    torch.cuda.set_sync_debug_mode("error")
    try:
        last = steps(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert plain(last) == plain(steps(in_ram))
