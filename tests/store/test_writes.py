import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

from rbpipe import (
    LazyMemmapStorage,
    LazyTensorStorage,
    NothingToSample,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    load_dataset,
)
from tests.support import filled, numbered, plain, transitions


def fresh(capacity=10, **keywords):
    return ReplayBuffer(storage=LazyTensorStorage(capacity), **keywords)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_nested_batch_sizes_survive_add_and_extend(storage):
    inner = TensorDict({"b": torch.rand(3, 4, 5, 2)}, [3, 4, 5])
    data = TensorDict({"a": torch.rand(3, 4), "inner": inner}, [3, 4])
    added, extended = (ReplayBuffer(storage=storage(1000)) for _ in range(2))
    added.add(data)
    extended.extend(data)
    assert (len(added), len(extended)) == (1, 3)
    assert added[0].batch_size == (3, 4)
    assert added.sample(2)["inner"].batch_size == (2, 3, 4, 5)
    assert extended[1].batch_size == (4,)
    assert extended[1]["inner"].batch_size == (4, 5)
    assert plain(added[0].exclude("index", "row_id")) == plain(data)
    assert plain(extended[:].exclude("index", "row_id")) == plain(data)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_write_with_a_wrong_last_field_changes_nothing(width):
    buffer = filled(TensorDict({"a": torch.arange(4.0), "z": torch.ones(4, 3)}, [4]), capacity=5)
    before = plain(buffer[:])
    with pytest.raises(ValueError, match=r"'z' has shape"):
        buffer.extend({"a": torch.zeros(3), "z": torch.zeros(3, width)})
    assert plain(buffer[:]) == before
    assert buffer.add({"a": 1.0, "z": torch.zeros(3)}) == 4


def test_a_fraction_is_refused_by_an_integer_column_unless_its_type_was_declared():
    buffer = fresh()
    buffer.add({"next": {"reward": 0}})
    with pytest.raises(ValueError, match=r"\('next', 'reward'\) holds 0.9.*dtypes="):
        buffer.add({"next": {"reward": 0.9}})
    assert len(buffer) == 1
    for key in [("next", "reward"), "next.reward"]:
        buffer = fresh(dtypes={key: "float32"})
        buffer.add({"next": {"reward": 0}})
        buffer.add({"next": {"reward": 0.9}})
        assert buffer[:]["next", "reward"].tolist() == [0, np.float32(0.9)]


def test_more_rows_than_fit_go_where_they_would_one_by_one():
    buffer = fresh()
    assert buffer.extend(numbered(25)).tolist() == [x % 10 for x in range(25)]
    assert buffer[:]["x"].tolist() == [*range(20, 25), *range(15, 20)]
    assert buffer.add({"x": 25}) == 5


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_capacity_beyond_the_machine_is_refused_with_its_size(tmp_path, on_disk, shared):
    kind = (lambda *a, **k: LazyMemmapStorage(*a, scratch_dir=tmp_path, **k)) if on_disk else None
    buffer = ReplayBuffer(storage=(kind or LazyTensorStorage)(10**11, shared=shared))
    with pytest.raises((MemoryError, OSError), match=r"needs 400 TB.*Lower max_size"):
        buffer.add({"x": torch.zeros(1000)})
    assert len(buffer) == 0
    assert not list(tmp_path.iterdir())


def test_types_and_bits_are_kept():
    row = {
        "frames": torch.randint(256, (2, 3, 3), dtype=torch.uint8),
        "half": torch.tensor([0.1, float("nan"), -0.0], dtype=torch.bfloat16),
        "big": torch.tensor(2**53 + 1),
        "complex": torch.tensor([1 + 2j]),
        "none": torch.zeros(0, 2),
    }
    buffer = fresh()
    buffer.add(row)
    buffer.add({**row, "big": 2**53 + 1})
    for read in buffer[:]:
        for key, value in row.items():
            assert (read[key].dtype, read[key].shape) == (value.dtype, value.shape)
        assert read["big"].item() == 2**53 + 1
        assert read["half"].view(torch.int16).equal(row["half"].view(torch.int16))
        assert read["frames"].equal(row["frames"])
        assert read["complex"].equal(row["complex"])


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (1, 2.7),
        (np.uint8(1), 300),
        (np.uint8(1), np.int8(-1)),
        (1.0, 1e300),
        (1.0, np.float64(1e300)),
        (1.0, 2**24 + 1),
        (np.float64(1), 2**53 + 1),
        (True, 2),
        (1, float("nan")),
        (1, float("inf")),
        (1, np.uint64(2**63)),
        (np.float16(1), 0.1),
        (1.0, 1j),
    ],
)
def test_a_value_that_its_column_cannot_hold_is_refused(first, later):
    buffer = fresh()
    buffer.add({"v": first})
    with pytest.raises(ValueError, match="'v'"):
        buffer.add({"v": later})
    assert buffer[:]["v"].tolist() == [first]


@pytest.mark.parametrize(
    ("first", "later", "stored"),
    [
        (1, 2.0, 2),
        (1.0, 3, 3.0),
        (True, 0, False),
        (np.float32(1), np.float64(0.1), float(np.float32(0.1))),
        (np.float64(1), 0.1, 0.1),
        (1.0, float("inf"), float("inf")),
        (np.zeros(3), np.arange(3.0)[::-1], [2, 1, 0]),
        (np.zeros(2), np.arange(2, dtype=">f8"), [0, 1]),
        (np.zeros(2), np.broadcast_to(7.0, 2), [7, 7]),
        (torch.zeros(2, 2), torch.arange(4.0).view(2, 2).T, [[0, 2], [1, 3]]),
        (torch.zeros(2), [1, 2.5], [1, 2.5]),
    ],
)
def test_a_value_that_fits_is_converted(first, later, stored):
    buffer = fresh()
    buffer.add({"v": first})
    buffer.add({"v": later})
    assert buffer[1]["v"].tolist() == stored


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"a": 1}, r"lacks \('n', 'b'\)"),
        ({"a": 1, "n": {"b": 1, "c": 1}}, r"extra \('n', 'c'\)"),
        ({"a": 1, "n": {"c": 1}}, r"lacks \('n', 'b'\) and has the extra"),
        ({"a": 1, "n": 1}, r"extra 'n'"),
        ({"a": "one", "n": {"b": 1}}, r"'a' holds strings"),
        ({"a": None, "n": {"b": 1}}, r"'a' is a NoneType.*ListStorage"),
        ({"a": [[1], [1, 2]], "n": {"b": 1}}, r"'a' is a list.*ListStorage"),
        ({"a": 2**70, "n": {"b": 1}}, r"'a' is a"),
        ({"a": 1, 2: 1}, r"Keys must be strings"),
        ({}, r"at least one field"),
        ((1, 2), r"list of rows, or a dict"),
    ],
)
def test_a_row_of_another_form_is_refused_by_name(row, message):
    buffer = fresh()
    buffer.add({"a": 1, "n": {"b": 1}})
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.add(row)
    assert len(buffer) == 1


def test_fields_with_unequal_row_counts_are_refused():
    with pytest.raises(ValueError, match=r"'b' begins with \[3\] but 'a' with \[2\]"):
        fresh().extend({"a": torch.zeros(2), "b": torch.zeros(3)})


def test_rows_may_be_32_deep_and_4096_wide_but_no_more():
    def nested(depth):
        return {"k": nested(depth - 1)} if depth else 1

    fresh().add(nested(32))
    fresh().add(dict.fromkeys(map(str, range(4096)), 1))
    loop = {}
    loop["k"] = loop
    for row in (nested(33), loop):
        with pytest.raises(ValueError, match="32 deep"):
            fresh().add(row)
    with pytest.raises(ValueError, match="4096 fields"):
        fresh().add(dict.fromkeys(map(str, range(4097)), 1))


def test_a_write_of_no_rows_or_a_failed_one_fixes_no_schema():
    buffer = fresh(dtypes={"x": torch.uint8})
    assert buffer.extend({"other": torch.zeros(0)}).tolist() == []
    assert buffer.extend([]).tolist() == []
    with pytest.raises(ValueError, match="dtypes names the field 'x'"):
        buffer.add({"other": 1})
    with pytest.raises(ValueError, match="holds 300"):
        buffer.add({"x": 300, "other": 1})
    buffer.add({"x": 3})
    assert buffer[0]["x"].dtype == torch.uint8


def test_a_bare_tensor_comes_back_bare():
    buffer = filled(torch.arange(6.0).view(3, 2))
    buffer.add(torch.tensor([6.0, 7.0]))
    batch, info = buffer.sample(5, return_info=True)
    assert batch.equal(buffer[info["index"]])
    assert buffer[:].tolist() == [[6, 7], [2, 3], [4, 5]]


def test_tensorclasses_and_lists_of_rows_are_rows():
    @tensorclass
    class Step:
        x: torch.Tensor

    buffer = fresh()
    buffer.extend(Step(x=torch.arange(2), batch_size=[2]))
    buffer.add(Step(x=torch.tensor(2), batch_size=[]))
    buffer.extend([{"x": 3}, TensorDict({"x": 4})])
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3, 4]


def test_values_are_detached_and_alias_neither_the_input_nor_the_storage():
    source = torch.ones(4, 2, requires_grad=True)
    buffer = filled({"x": source}, capacity=4)
    source.data.zero_()
    buffer[:]["x"].zero_()
    buffer[0]["x"].zero_()
    batch = buffer.sample(4)
    assert not batch["x"].requires_grad
    assert batch["x"].is_contiguous()
    buffer.extend({"x": torch.zeros(4, 2)})
    assert batch["x"].eq(1).all()


def test_row_ids_are_never_reused_even_after_empty():
    buffer, seen = fresh(4), []
    for count in (3, 4, 9, 2):
        buffer.extend(numbered(count))
        assert buffer[:]["index"].tolist() == list(range(min(count, 4)))
        seen += buffer[:]["row_id"].tolist()
        buffer.empty()
        assert len(buffer) == 0
    assert len(set(seen)) == len(seen) == 13


def test_a_sampled_batch_can_be_written_to_another_buffer():
    batch = filled(transitions(10)).sample(4)
    other = fresh()
    other.extend(torch.cat([batch, batch.clone()]))
    other.add(batch[0])
    assert other[:]["index"].tolist() == list(range(9))
    assert other[:4]["x"].equal(batch["x"])


@pytest.mark.parametrize("name", ["index", "row_id", "priority_weight", "buffer_id"])
def test_a_users_field_is_not_replaced_by_bookkeeping(name):
    with pytest.raises(ValueError, match=f"field '{name}'.*Rename"):
        fresh().add(TensorDict({"x": 1, name: 5}))


def test_each_stream_has_its_own_head():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9, ndim=2))
    assert buffer.extend({"x": torch.tensor([[0], [10], [20]])}).tolist() == [[0], [3], [6]]
    assert buffer.add({"x": [1, 11, 21]}, mask=[True, False, True]).tolist() == [1, 7]
    assert buffer.add({"x": 2}, stream=0) == 2
    assert buffer.add({"x": [22, 3]}, stream=[2, 0]).tolist() == [8, 0]
    assert buffer.add({"x": [0, 0, 0]}, mask=np.zeros(3, bool)).tolist() == []
    assert buffer[:]["x"].tolist() == [3, 1, 2, 10, 20, 21, 22]
    assert buffer[:]["index"].tolist() == [0, 1, 2, 3, 6, 7, 8]
    assert set(buffer.sample(500)["x"].tolist()) == {3, 1, 2, 10, 20, 21, 22}
    with pytest.raises(IndexError, match="Slot 4 holds no row"):
        buffer[4]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda b: b.add({"x": 1}, stream=2), "no stream 2"),
        (lambda b: b.add({"x": 1}, stream=-1), "no stream -1"),
        (lambda b: b.add({"x": [1, 2]}, stream=[1, 1]), "twice"),
        (lambda b: b.add({"x": [1, 2, 3]}), "3 streams"),
        (lambda b: b.add({"x": 1}), "must begin with"),
        (lambda b: b.add({"x": [1, 2]}, mask=[0, 1]), "2 booleans"),
    ],
)
def test_a_write_to_the_wrong_streams_is_refused(write, message):
    buffer = ReplayBuffer(storage=LazyTensorStorage(8, ndim=2, streams=2))
    buffer.add({"x": [0, 0]})
    with pytest.raises((ValueError, IndexError), match=message):
        write(buffer)
    assert len(buffer) == 2


def test_indexing_takes_slots_slices_and_tensors():
    buffer = filled(numbered(6), capacity=10)
    assert buffer[-1]["x"] == 5
    assert buffer[1:100:2]["x"].tolist() == [1, 3, 5]
    assert buffer[3:3].batch_size == (0,)
    assert buffer[torch.tensor([[0, 5], [2, 2]])]["x"].tolist() == [[0, 5], [2, 2]]
    with pytest.raises(IndexError, match="Slot 6"):
        buffer[6]
    with pytest.raises(TypeError, match="integers"):
        buffer["x"]


def test_update_rows_writes_back_by_id_and_skips_overwritten_rows():
    buffer = filled(transitions(4))
    batch = buffer[:]
    buffer.extend(transitions(1, start=4))
    batch["next", "reward"] = torch.full((4, 1), -1.0)
    batch["x"] = batch["x"] + 100
    assert buffer.update_rows(batch, ("next", "reward")) == 3
    assert buffer[:]["next", "reward"].flatten().tolist() == [5, -1, -1, -1]
    assert buffer[:]["x"].tolist() == [4, 1, 2, 3]
    batch["observation"] = torch.zeros(4, 2)
    with pytest.raises(ValueError, match="'observation' has shape"):
        buffer.update_rows(batch, ["x", "observation"])
    assert buffer[:]["x"].tolist() == [4, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fresh(batch_size=2).sample(), "buffer is empty"),
        (lambda: next(iter(fresh(batch_size=2, prefetch=2))), "buffer is empty"),
        (lambda: filled(numbered(3)).sample(), "No batch size"),
        (lambda: next(iter(filled(numbered(3)))), "No batch size"),
        (lambda: filled(numbered(3)).sample(0), "at least 1"),
        (lambda: fresh(batch_size=2.5), "whole number"),
        (lambda: fresh(0), "max_size"),
        (lambda: fresh(seed=1, generator=torch.Generator()), "not both"),
        (lambda: fresh(collate_fn=list), "collate_fn"),
        (lambda: fresh(sampler="random"), "sampler must be"),
        (lambda: LazyTensorStorage(4, streams=2), "ndim=2"),
        (lambda: fresh().add({"x": 1}, stream=0), "ndim=2"),
        (lambda: ReplayBuffer(storage=fresh().storage), "another buffer"),
    ],
)
def test_misuse_names_its_cause(make, message):
    with pytest.raises((ValueError, TypeError, NothingToSample), match=message):
        make()


def test_a_closed_buffer_says_so():
    with filled(numbered(3), batch_size=2) as buffer:
        buffer.sample()
    for use in (buffer.sample, lambda: buffer.add({"x": 1}), lambda: buffer[0], buffer.state_dict):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_a_second_close_leaves_the_storage_to_the_buffer_that_has_it_now():
    storage = LazyTensorStorage(9)
    with ReplayBuffer(storage=storage) as first:
        first.add({"x": 1})
    with ReplayBuffer(storage=storage):
        first.close()
        with pytest.raises(ValueError, match="another buffer"):
            ReplayBuffer(storage=storage)


def test_a_masked_add_of_a_datasets_rows_keeps_each_rows_own_start(tmp_path):
    seen, path = np.arange(6.0)[:, None], tmp_path / "steps.npz"
    ends = {"terminals": np.zeros(6, bool), "timeouts": np.zeros(6, bool)}
    np.savez(path, obs=seen, next_obs=seen + 1, actions=seen, rewards=np.ones(6), **ends)
    dataset = load_dataset(path, cache_dir=tmp_path / "cache")
    buffer = ReplayBuffer(storage=LazyTensorStorage(30, ndim=2, streams=3))
    buffer.add(dataset[torch.tensor([2, 2, 2])])
    slots = buffer.add(dataset[torch.tensor([3, 3, 0])], mask=[False, True, True])
    assert slots.tolist() == [11, 21]
    assert [run.tolist() for run in buffer.episodes()] == [[0], [10, 11], [20], [21]]


def test_repr_and_stats_show_fields_fill_and_use():
    buffer = filled(transitions(10), capacity=1000, batch_size=5, transform=torch.clone)
    batch = [buffer.sample() for _ in range(4)][-1]
    assert "10 of 1,000 rows" in repr(buffer)
    assert "('next', 'reward'): float32[1]" in repr(buffer)
    assert "25.1 kB" in repr(buffer)
    stats = buffer.stats()
    assert (stats["fill"], stats["replay_ratio"], stats["sampled"]) == (0.01, 2, 20)
    assert stats["sample_age"] == pytest.approx((9 - batch["x"].double()).mean())
    assert stats["samples_per_second"] == pytest.approx(2 * stats["writes_per_second"])
    assert stats["wait_seconds"] > stats["stage_seconds/clone"] > 0


@pytest.mark.parametrize("options", [{}, {"shared": True, "share_next": True, "compress": ["x"]}])
def test_added_fields_are_zeros_in_the_rows_held_whose_places_and_priorities_stay(options):
    def make():
        sampler, storage = PrioritizedSliceSampler(slice_len=2), LazyTensorStorage(8, **options)
        buffer = filled(transitions(6), storage=storage, sampler=sampler)
        buffer.extend(transitions(5, 6))
        buffer.update_priority([5], [100.0])
        return buffer

    buffer, twin = make(), make()
    row = transitions(1, 11).update({"note": ["new"], "next": {"value": torch.ones(1, 2)}})[0]
    with pytest.raises(ValueError, match="both a field and a node"):
        buffer.add_fields({"x": {"inner": 1}})
    buffer.add_fields(row)
    assert plain(buffer[:].exclude("note", ("next", "value"))) == plain(twin[:])
    assert buffer.stats()["priority_max"] == 100
    assert [each.tolist() for each in buffer.episodes()] == [[3, 4], [5, 6, 7, 0, 1], [2]]
    slot = buffer.add(row)
    assert buffer[:]["note"] == ["new" * (n == slot) for n in range(8)]
    assert buffer[:]["next", "value"].sum() == 2


@pytest.mark.parametrize("as_arrays", [False, True])
def test_small_writes_of_the_stored_types_are_stored_as_those_that_need_converting(as_arrays):
    def written(dtype):
        storage = LazyTensorStorage(21, ndim=2, streams=3)
        buffer = ReplayBuffer(storage=storage, sampler=PrioritizedSampler(), seed=0)
        rows = torch.stack([transitions(40, 100 * stream) for stream in range(3)])
        buffer.extend(rows[:, :1])
        rows["x"], slots = rows["x"].to(dtype), []

        def given(part):
            return part.numpy() if as_arrays else part

        for at in range(1, 33, 8):
            slots.append(buffer.add(given(rows[:, at])))
            slots.append(buffer.extend(given(rows[:, at + 1 : at + 4])))
            slots.append(buffer.extend(given(rows[1, at + 4 : at + 8]), stream=1))
        episodes = [each.tolist() for each in buffer.episodes()]
        return [each.tolist() for each in slots], episodes, plain(buffer.sample(200))

    assert written(torch.int64) == written(torch.int32)
