"""An assignment, an override or a write acts as it does in TorchRL, or raises."""

import copy
import multiprocessing
import threading

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack, tensorclass

import rbpipe
from rbpipe import torchrl as rl
from tests.support import eventually, numbered


def plain(size=9, **options):
    return rl.ReplayBuffer(storage=rl.LazyTensorStorage(size), **options)


def prioritized(kind=rl.TensorDictPrioritizedReplayBuffer):
    buffer = kind(alpha=1, beta=0.5, storage=rl.LazyTensorStorage(9), batch_size=200)
    buffer.extend(numbered(2).set("td_error", torch.tensor([1.0, 4.0])))
    return buffer


def weights(buffer):
    batch = buffer.sample(500)
    pairs = zip(batch["x"].tolist(), batch["priority_weight"].tolist(), strict=True)
    return {row: round(weight, 3) for row, weight in pairs}


def test_beta_is_annealed_through_its_private_name():
    buffer = prioritized()
    buffer._sampler._beta = 1.0
    assert weights(buffer) == {0: 1, 1: 0.25}
    assert buffer.sampler.beta == 1


@pytest.mark.parametrize(
    ("part", "name"),
    [
        *(("sampler", name) for name in ("_alpha", "_eps", "_max_priority", "_anything", "span")),
        *(("storage", name) for name in ("_len", "_storage", "ndim", "device", "_beta")),
        *(("writer", name) for name in ("_cursor", "_write_count", "track_generations")),
        *(("", name) for name in ("_sampler", "_storage", "_prefetch", "_rng", "shared")),
    ],
)
def test_an_assignment_that_would_not_act_is_refused(part, name):
    buffer = prioritized()
    with pytest.raises(AttributeError, match=f"Assigning .*{name} would not act"):
        setattr(getattr(buffer, part, buffer), name, 1)
    assert weights(buffer) == {0: 1, 1: 0.5}


def test_settings_act_and_a_programs_own_attributes_stay_free():
    class Counting(rl.TensorDictPrioritizedReplayBuffer):
        def __init__(self, **options):
            super().__init__(**options)
            self._writes = 0

        def extend(self, rows):
            self._writes += 1
            return super().extend(rows)

    buffer = copy.deepcopy(prioritized(Counting))
    buffer.extend(numbered(1))
    buffer._batch_size, buffer._collate_fn = 3, lambda rows: rows["x"]
    buffer.storage.label = buffer.storage.label = "online"
    assert (buffer._writes, buffer.storage.label, buffer.sample().shape) == (2, "online", (3,))
    with pytest.raises(AttributeError, match="_sampler would not act"):
        buffer._sampler = rl.RandomSampler()


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        (rl.RoundRobinWriter, "extend"),
        (rl.TensorDictMaxValueWriter, "add"),
        *((rl.LazyTensorStorage, hook) for hook in ("get", "set", "__getitem__", "state_dict")),
        *((rl.PrioritizedSampler, hook) for hook in ("sample", "update_priority", "mark_update")),
        *((rl.ReplayBuffer, hook) for hook in ("_sample", "_extend", "_add", "mark_update")),
    ],
)
def test_an_override_that_would_never_be_called_is_refused(kind, hook):
    with pytest.raises(TypeError, match=rf"never use Mine\.{hook}"):
        type("Mine", (kind,), {hook: lambda *_: None})
    with pytest.raises(TypeError, match=rf"never use Mixin\.{hook}"):
        type("Mine", (type("Mixin", (), {hook: lambda *_: None}), kind), {})


def test_every_other_name_of_torchrls_is_guarded_where_it_is_installed():
    pytest.importorskip("torchrl", reason="No TorchRL fits this tensordict and torch.")
    with pytest.raises(TypeError, match=r"never use Mine\._get_stop_and_length"):
        type("Mine", (rl.SliceSampler,), {"_get_stop_and_length": print})
    with pytest.raises(AttributeError, match="_sum_tree would not act"):
        type("Mine", (rl.PrioritizedSampler,), {})(9, 1, 1)._sum_tree = None
    with pytest.raises(AttributeError, match="end_key would not act"):
        rl.HERReplayBuffer(print, storage=rl.LazyTensorStorage(9)).end_key = "done"


def test_a_buffers_overrides_are_called_where_torchrl_calls_them(tmp_path):
    class Mine(rl.TensorDictPrioritizedReplayBuffer):
        def update_priority(self, index, priority):
            super().update_priority(index, priority**2)

        def update_tensordict_priority(self, rows):
            super().update_tensordict_priority(rows.set("td_error", rows["x"].float()))

        def dumps(self, path):
            path.write_text("mine")

    buffer = prioritized(Mine)
    buffer.add(numbered(1, 2).set("td_error", torch.ones(1))[0])
    assert weights(buffer) == {0: 1, 1: 0.25, 2: 0.5}
    buffer.save(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def agents(second):
    first = TensorDict(obs=torch.ones(4, 2), goal=torch.ones(4), batch_size=4)
    return TensorDict(team={"agents": lazy_stack([first, second(first)], 1)}, batch_size=4)


@pytest.mark.parametrize(
    ("rows", "key"),
    [
        (agents(lambda first: first.exclude("goal")), "goal"),
        (agents(lambda first: first.clone().set("obs", torch.ones(4, 3))), "obs"),
        ([numbered(1)[0], numbered(1).set("late", torch.ones(1))[0]], "late"),
    ],
)
def test_a_field_that_stacked_agents_or_rows_do_not_share_is_refused(rows, key):
    buffer = plain()
    with pytest.raises(ValueError, match=f"do not all have {{'{key}'}}"):
        buffer.extend(rows)
    assert len(buffer) == 0


def test_stacked_agents_that_are_alike_are_stored():
    buffer = plain()
    buffer.extend(agents(lambda first: first * 2))
    assert buffer["team", "agents", "goal"].tolist() == [[1, 2]] * 4


@tensorclass
class State:
    x: torch.Tensor


def test_a_tensorclass_comes_back_as_one_when_nested_or_with_an_axis_of_its_own():
    buffer = plain()
    buffer.extend(TensorDict(state=State(torch.ones(3), batch_size=[3]), batch_size=3))
    for rows in (buffer.sample(3), buffer[:]):
        assert isinstance(rows["state"], State) and rows["state"].x.tolist() == [1] * 3
    buffer = plain()
    buffer.extend(State(torch.ones(3, 4), batch_size=[3, 4]))
    assert isinstance(batch := buffer.sample(2), State) and batch.shape == (2, 4)


@tensorclass
class Step:
    state: State
    name: str


def test_a_tensorclass_within_a_tensorclass_comes_back_as_one():
    buffer = plain()
    buffer.add(Step(State(torch.ones(2), batch_size=[]), "first", batch_size=[]))
    assert isinstance(buffer[0].state, State) and buffer[0].name == "first"


def test_a_key_that_is_no_string_is_refused():
    with pytest.raises(TypeError, match=r"must be strings, not \[7\]"):
        plain().add({"a": {7: torch.zeros(2)}})


@pytest.mark.parametrize("one_row", [{"obs": torch.zeros(5), "action": torch.zeros(5)}, "text"])
def test_a_list_storage_does_not_take_one_rows_parts_for_rows(one_row):
    buffer = rl.ReplayBuffer()
    with pytest.raises(TypeError, match=r"one row .* add\(\)"):
        buffer.extend(one_row)
    assert len(buffer) == 0


def test_a_misspelt_key_is_refused():
    buffer = plain()
    buffer.extend(numbered(2).set("reward", torch.ones(2)))
    with pytest.raises(ValueError, match=r"lacks \['reward'\] and has the new \['rewrd'\]"):
        buffer.extend(numbered(2).set("rewrd", torch.ones(2)))
    with pytest.raises(ValueError, match="'rewrd', which the rows do not have"):
        buffer.set_("rewrd", torch.ones(2))
    assert buffer[:].to_dict().keys() == {"x", "reward"} and len(buffer) == 2


def test_max_size_grows_to_what_the_streams_hold():
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(10, ndim=2))
    buffer.extend(numbered(12).view(3, 4))
    assert len(buffer) == buffer.storage.max_size == 12
    assert buffer.stats()["utilization"] == 1


def test_the_cursor_is_the_slot_that_the_next_row_takes():
    buffer = plain(5)
    assert buffer._writer._cursor == 0
    for count in (3, 4, 13, 5):
        buffer.extend(numbered(count))
        assert buffer._writer._cursor == copy.deepcopy(buffer).add(numbered(1)[0])
    buffer.empty(empty_write_count=False)
    assert buffer._writer._cursor == 0


@pytest.mark.parametrize(
    "call",
    [lambda b: b.extend(numbered(1)), lambda b: b.sample(1), lambda b: b[0], lambda b: b["x"]],
)
def test_the_replay_lock_holds_other_threads_back(call):
    buffer = plain()
    buffer.extend(numbered(3))
    other = threading.Thread(target=call, args=(buffer,))
    with buffer._replay_lock:
        call(buffer)
        other.start()
        other.join(0.1)
        assert other.is_alive()
    eventually(lambda: not other.is_alive())


def test_a_queues_writer_and_learner_do_not_lock_each_other_out():
    buffer = plain(2, sampler=rbpipe.QueueSampler())
    writer = threading.Thread(target=lambda: [buffer.extend(numbered(2, at)) for at in (0, 2, 4)])
    writer.start()
    assert [buffer.sample(2)["x"].tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    writer.join()
    with pytest.raises(NotImplementedError, match="no lock"):
        buffer._replay_lock.acquire()


def test_a_process_forked_while_another_thread_has_the_replay_lock_can_write():
    buffer = plain(shared=True)
    holder = threading.Thread(target=buffer._replay_lock.acquire)
    holder.start()
    holder.join()
    actor = multiprocessing.get_context("fork").Process(target=buffer.extend, args=(numbered(2),))
    actor.start()
    actor.join(60)
    actor.kill()
    assert len(buffer) == 2


def test_priorities_may_have_the_shape_of_the_rows_that_were_written():
    storage, sampler = rl.LazyTensorStorage(12, ndim=2), rl.PrioritizedSampler(12, 1, 1, eps=0)
    buffer = rl.ReplayBuffer(storage=storage, sampler=sampler)
    index = buffer.extend(numbered(6).view(2, 3))
    buffer.update_priority(index, torch.tensor([[0.0, 9, 0], [0, 0, 0]]))
    assert buffer.sample(50)["x"].unique().tolist() == [1]


def test_include_info_is_taken():
    buffer = prioritized()
    assert "index" in buffer.sample(2, include_info=True)
    with pytest.raises(NotImplementedError, match="include_info=False"):
        buffer.sample(2, include_info=False)


def test_end_keys_that_the_rows_lack_give_way_to_the_episodes_number():
    buffer = plain(sampler=rl.SliceSampler(slice_len=3, end_keys=[("next", "done")]))
    buffer.extend(numbered(6).set("episode", torch.arange(6) // 3))
    assert buffer.sample(300)["x"][::3].unique().tolist() == [0, 3]


def padded_slices_of_masked_rows():
    buffer = plain(sampler=rl.SliceSampler(slice_len=2, traj_key="x", strict_length=False))
    buffer.extend(numbered(4).set(("collector", "mask"), torch.ones(4, dtype=torch.bool)))
    buffer.sample(4)


def scalar_into_a_column():
    buffer = plain()
    buffer.add(TensorDict(reward=torch.zeros(1)))
    buffer.add(TensorDict(reward=torch.tensor(2.0)))


@pytest.mark.parametrize(
    ("call", "mend"),
    [
        (lambda: rl.LazyTensorStorage(9).set(0, numbered(1)[0]), "has no set. See docs/migrating"),
        (lambda: rl.LazyTensorStorage(9).__setitem__(0, numbered(1)[0]), "through its buffer"),
        (lambda: rl.ReplayBuffer(storage=plain().storage), "set_sampler"),
        (lambda: prioritized().sampler.update_priority, "has no update_priority. See docs"),
        (lambda: rl.PrioritizedSampler(9, 1, 1).load_state_dict({}), "state is in its buffer's"),
        (lambda: plain().add(TensorDict(a=NonTensorData({"level": 3}))), "use ListStorage"),
        (padded_slices_of_masked_rows, "Rename yours"),
        (scalar_into_a_column, "Reshape it"),
    ],
)
def test_what_the_layer_lacks_is_refused_with_the_mend(call, mend):
    with pytest.raises(Exception, match=mend):
        call()
