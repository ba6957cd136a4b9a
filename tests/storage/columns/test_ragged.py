import itertools
import multiprocessing

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import rbpipe
from rbpipe import Jagged, LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, ReplayLoader
from tests.ranks import on_two_ranks
from tests.support import filled, flat, transitions

TOKENS = [[1, 2, 3], [], [4], [5, 6]]


def ragged(size=8, kind=LazyTensorStorage, keys=("tokens",), **options):
    return kind(size, ragged=list(keys), **options)


def tensors(rows=TOKENS):
    return [torch.tensor(row, dtype=torch.int64) for row in rows]


def unpadded(batch, key="tokens"):
    return [row[~pad].tolist() for row, pad in zip(batch[key], batch[f"{key}_is_pad"], strict=True)]


WRITES = {
    "tensors": lambda: {"tokens": tensors()},
    "lists": lambda: {"tokens": TOKENS},
    "arrays": lambda: {"tokens": [np.array(row, np.int64) for row in TOKENS]},
    "rows": lambda: [{"tokens": row} for row in tensors()],
    "a lazy stack": lambda: lazy_stack([TensorDict(tokens=row) for row in tensors()]),
    "jagged": lambda: {"tokens": torch.nested.nested_tensor(tensors(), layout=torch.jagged)},
    "a batch": lambda: filled({"tokens": TOKENS}, storage=ragged())[:],
}


@pytest.mark.parametrize("write", WRITES)
def test_a_batch_is_padded_with_zeros_to_its_longest_row(write):
    buffer = filled(WRITES[write](), storage=ragged())
    buffer.add({"tokens": [7, 8]})
    assert buffer[:]["tokens"].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 6, 0], [7, 8, 0]]
    assert unpadded(buffer[:]) == [*TOKENS, [7, 8]]
    assert buffer[2]["tokens"].tolist() == [4]
    assert buffer[1:2]["tokens"].shape == (1, 0)
    assert "'tokens': int64[ragged]" in repr(buffer)


def test_items_have_a_shape_and_a_type_and_a_node_names_its_fields():
    rows = {
        "answer": {
            "logits": [torch.ones(n, 2, dtype=torch.bfloat16) for n in (1, 3)],
            "ids": [[1], [2, 3]],
        }
    }
    batch = filled(rows, storage=ragged(keys=["answer"]), dtypes={"answer.ids": "int16"})[:]
    assert (batch["answer", "logits"].shape, batch["answer", "logits"].sum()) == ((2, 3, 2), 8)
    assert batch["answer", "logits_is_pad"].tolist() == [[False, True, True], [False] * 3]
    assert batch["answer", "ids"].dtype is torch.int16


def test_streams_slices_and_goals_take_ragged_rows():
    rows = torch.stack([transitions(4), transitions(4, 10)]).to_dict() | {
        "tokens": [TOKENS, TOKENS[::-1]]
    }
    sampler = rbpipe.SliceSampler(slice_len=4, output_layout="batch_time")
    views = rbpipe.Goal("tokens", "goal", future=0, current=1)
    batch = filled(rows, storage=ragged(ndim=2), sampler=sampler, views=views).sample(40)
    for one in batch:
        assert (
            unpadded(one) == unpadded(one, "goal") == (TOKENS if one["x"][0] == 0 else TOKENS[::-1])
        )


@pytest.mark.parametrize("workers", [0, 1])
def test_jagged_fields_have_no_padding_and_combine(workers, tmp_path):
    def make():
        storage, sampler = (
            ragged(4, keys=["tokens", "logp"]),
            rbpipe.SamplerWithoutReplacement(shuffle=False),
        )
        return ReplayBuffer(
            storage=storage,
            sampler=sampler,
            views=Jagged(["tokens", "logp"]),
            batch_size=2,
            prefetch=2,
        )

    rows, buffer = {"tokens": TOKENS, "logp": [-row.float() for row in tensors()]}, make()
    buffer.extend(rows)
    first, second = ReplayLoader(buffer, num_workers=workers)
    assert [row.tolist() for batch in (first, second) for row in batch["tokens"].unbind()] == TOKENS
    assert "tokens_is_pad" not in first.keys()  # noqa: SIM118
    assert not (second["tokens"] + second["logp"]).values().any()
    buffer.sample()
    buffer.update_rows(second.set("tokens", 2 * second["tokens"]), "tokens")
    buffer.dumps(tmp_path)
    (resumed := make()).loads(tmp_path)
    assert resumed.sample()["tokens"].values().tolist() == [4, 5, 6]
    assert unpadded(resumed[2:]) == [[8], [10, 12]]


def test_update_rows_takes_a_padded_batch_or_rows_of_other_lengths():
    buffer = filled({"tokens": TOKENS}, storage=ragged())
    batch = buffer[:2]
    buffer.update_rows(batch.set("tokens", batch["tokens"] + 10), "tokens")
    buffer.update_rows({"row_id": [3, 2], "tokens": [[], [9] * 5]}, "tokens")
    assert unpadded(buffer[:]) == [[11, 12, 13], [], [9] * 5, []]


def write_rows(buffer):
    for n in range(300):
        buffer.add({"tokens": torch.full((n,), n)})


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
def test_rows_from_another_process_are_saved_and_open_in_every_way(kind, tmp_path):
    buffer, expected = (
        ReplayBuffer(storage=ragged(kind=kind, shared=True)),
        [[n] * n for n in range(292, 300)],
    )
    (
        writer := multiprocessing.get_context("fork").Process(target=write_rows, args=(buffer,))
    ).start()
    writer.join()
    buffer.dumps(tmp_path / "saved")
    loaded, listed = ReplayBuffer(storage=ragged()), ReplayBuffer(storage=rbpipe.ListStorage(8))
    loaded.loads(tmp_path / "saved")
    listed.loads(tmp_path / "saved")
    assert (
        sorted(unpadded(loaded[:]))
        == unpadded(rbpipe.load_dataset(tmp_path / "saved")[:])
        == expected
    )
    assert sorted(row["tokens"].tolist() for row in listed[:]) == expected
    (again := ReplayBuffer(storage=ragged())).load_state_dict(listed.state_dict())
    assert sorted(unpadded(again[:])) == expected
    with pytest.raises(ValueError, match="whether 'tokens' is ragged"):
        ReplayBuffer(storage=LazyTensorStorage(8)).loads(tmp_path / "saved")


@pytest.mark.parametrize("retention", [None, rbpipe.Reservoir()])
def test_memory_follows_the_tokens_held(retention):
    buffer, rng = ReplayBuffer(storage=ragged(500), retention=retention), np.random.default_rng(0)
    for turn in range(10):
        for lengths in rng.integers(16, 2048, (20, 25)):
            buffer.extend({"tokens": [torch.ones(n, dtype=torch.int32) for n in lengths]})
        assert not turn or buffer.stats()["bytes"] < 1.3 * 4 * buffer[:]["tokens"].sum()


def test_batches_of_several_lengths_are_joined():
    short, long = (filled({"tokens": [row]}, storage=ragged()) for row in ([1], [2, 3, 4]))
    assert unpadded(rbpipe.Mixture([short, long], [1, 1], 2).sample()) == [[1], [2, 3, 4]]
    stacked = filled({"tokens": TOKENS}, storage=ragged()).sample((30, 1))
    assert {tuple(row) for row in unpadded(stacked[:, 0])} == set(map(tuple, TOKENS))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda b: b.add({"tokens": 3}), "needs numbers with an axis"),
        (lambda b: b.extend({"tokens": [[1], [[1, 2]]]}), "Only the first axis"),
        (lambda b: b.add({"tokens": [[1, 2]]}), r"items shaped \[2\]"),
        (lambda b: b.extend({"tokens": [[1], [0.5]]}), "holds 0.5"),
        (lambda b: b.add({"tokens": [1, 2], "tokens_is_pad": [False]}), "Change the two together"),
        (lambda b: b.add({"tokens": [0] * 7}), "7 tokens.*token_budget=6"),
        (lambda b: b.update_rows({"row_id": [0], "tokens": [[0] * 7]}, "tokens"), "7 tokens"),
        (lambda b: filled({"x": [1]}, storage=ragged()), "ragged names the field 'tokens'"),
        (lambda b: filled({"tokens": TOKENS}), "ragged="),
        (lambda b: filled({"x": [1]}, views=Jagged("x")), "'x' is not ragged"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(act, message):
    buffer = filled({"tokens": TOKENS}, storage=ragged(), token_budget=6)
    with pytest.raises((ValueError, TypeError), match=message):
        act(buffer)
    assert unpadded(buffer[:]) == TOKENS


def budgeted(rows=203, **keywords):
    lengths = np.random.default_rng(0).integers(1, 100, rows)
    fields = {"x": np.arange(rows), "tokens": [torch.ones(n) for n in lengths]}
    return filled(fields, storage=ragged(rows), **{"token_budget": 300, "batch_size": 8} | keywords)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_under_a_budget_has_each_row_once_and_the_length_that_it_says(shuffle):
    def make():
        return budgeted(sampler=rbpipe.SamplerWithoutReplacement(shuffle=shuffle), prefetch=2)

    loader = ReplayLoader(make())
    epochs = [list(loader) for _ in range(3)]
    for batches in epochs:
        assert len(batches) == len(loader)
        assert sorted(flat(batches)) == list(range(203))
        tokens = [batch["tokens"].sum() for batch in batches]
        assert max(tokens) <= 300 and max(map(len, batches)) <= 8 and np.mean(tokens) > 240
    together = [{frozenset(batch["x"].tolist()) for batch in batches} for batches in epochs]
    assert len(together[0] & together[1]) < 3 if shuffle else flat(epochs[0]) == list(range(203))
    batches = iter(loader)
    next(batches)
    (resumed := ReplayLoader(make())).load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)


def test_a_random_batch_is_the_start_of_the_one_without_a_budget():
    ours, plain = (
        budgeted(sampler=rbpipe.PrioritizedSampler(), token_budget=n) for n in (300, None)
    )
    for batch, whole in itertools.islice(zip(ours, plain, strict=True), 30):
        fitting = int((whole["tokens"].sum(1).cumsum(0) <= 300).sum())
        assert batch["x"].equal(whole["x"][:fitting]) and len(batch["priority_weight"]) == fitting


def budgeted_epochs(rank):
    loaders = [
        ReplayLoader(budgeted(n, sampler=rbpipe.SamplerWithoutReplacement()))
        for n in range(190, 204)
    ]
    return [(len(loader), [batch["x"].tolist() for batch in loader]) for loader in loaders]


def test_under_a_budget_every_rank_takes_as_many_batches():
    for rows, *ranks in zip(range(190, 204), *on_two_ranks(budgeted_epochs), strict=True):
        assert len({n for length, batches in ranks for n in (length, len(batches))}) == 1
        assert sorted(x for _, batches in ranks for batch in batches for x in batch) == list(
            range(rows)
        )


def test_a_group_that_could_fit_no_batch_is_refused():
    sampler = rbpipe.GroupSampler("g", 2, queue=True)
    buffer = filled(
        {"tokens": [[1] * 4], "g": [0]}, storage=ragged(), sampler=sampler, token_budget=6
    )
    with pytest.raises(ValueError, match="group would have 7 tokens"):
        buffer.add({"tokens": [1] * 3, "g": 0})


@pytest.mark.parametrize("prefetch", [0, 4])
@pytest.mark.parametrize("grouped", [False, True])
def test_writers_wait_for_a_batch_that_the_budget_closes(grouped, prefetch):
    buffer = ReplayBuffer(
        storage=ragged(),
        sampler=rbpipe.GroupSampler("g", 2, queue=True) if grouped else rbpipe.QueueSampler(),
        batch_size=8,
        token_budget=10,
        prefetch=prefetch,
    )
    buffer.extend({"tokens": [[1] * 5] * 7, "g": [0, 0, 1, 1, 2, 2, 3]})
    for rows, first in ((2, 0), (4, 1)):
        with pytest.raises(TimeoutError, match="room in the queue"):
            buffer.extend({"tokens": [[1]] * rows, "g": torch.arange(rows) + 4}, timeout=0.01)
        assert buffer.sample()["g"].flatten().tolist() == [first] * 2


def test_an_update_cannot_lengthen_a_group_beyond_the_budget():
    buffer = filled(
        {"tokens": [[1] * 4] * 2, "other": [[1] * 5, [1]], "g": [0, 0]},
        storage=ragged(keys=("tokens", "other")),
        sampler=rbpipe.GroupSampler("g", 2, queue=True),
        token_budget=10,
    )
    ids = buffer[:]["row_id"]
    with pytest.raises(ValueError, match="group would have 11 tokens"):
        buffer.update_rows({"row_id": ids, "tokens": [[2], [2] * 6]}, "tokens")
    assert unpadded(buffer[:]) == [[1] * 4] * 2
    assert buffer.update_rows({"row_id": ids[1:], "tokens": [[2] * 5]}, "tokens") == 1
    assert buffer.sample(2).shape == (1, 2)
    assert buffer.update_rows({"row_id": ids, "tokens": [[2] * 9] * 2}, "tokens") == 0


@pytest.mark.parametrize(
    ("sampler", "budget", "message"),
    [
        (rbpipe.QueueSampler, 3, "row of 4 tokens"),
        (lambda: rbpipe.GroupSampler("g", 2, queue=True), 6, "group of 7 tokens"),
    ],
)
def test_a_queue_refuses_a_checkpoint_whose_rows_fit_no_batch(sampler, budget, message):
    saved = filled({"tokens": [[1] * 4, [1] * 3], "g": [0, 0]}, storage=ragged(), sampler=sampler())
    buffer = ReplayBuffer(storage=ragged(), sampler=sampler(), token_budget=budget)
    with pytest.raises(rbpipe.CheckpointError, match=message):
        buffer.load_state_dict(saved.state_dict())
    assert len(buffer) == 0


def test_a_first_row_of_whole_numbers_does_not_refuse_the_fractions_beside_it():
    buffer = filled({"tokens": [[0, 0], [0.5]]}, storage=ragged())
    assert (unpadded(buffer[:]), buffer[:]["tokens"].dtype) == ([[0, 0], [0.5]], torch.float32)


def test_empty_lists_fix_no_type_and_padding_is_never_stored_as_values():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9, ragged=["t"]))
    for write, rows in ((buffer.add, []), (buffer.extend, [[], []])):
        with pytest.raises(ValueError, match=r"only empty lists.*dtypes="):
            write({"t": rows})
    buffer.extend({"t": [[1, 2], []]})
    buffer.add({"t": []})
    assert buffer[:]["t"].dtype is torch.int64
    with pytest.raises(ValueError, match="lost 't_is_pad'"):
        buffer.update_rows(buffer[:].select("t", "row_id"), "t")


def test_a_field_that_is_added_to_a_ragged_node_is_empty_in_the_rows_held():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9, ragged=["answer"]))
    buffer.add({"answer": {"tokens": torch.ones(3)}})
    buffer.add_fields({"answer": {"log_probs": torch.ones(3)}})
    buffer.add({"answer": {"tokens": torch.ones(2), "log_probs": torch.full((2,), 5.0)}})
    answers = buffer[:]["answer"]
    assert answers["tokens"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert answers["log_probs"].tolist() == [[0, 0], [5, 5]]
    assert answers["log_probs_is_pad"].tolist() == [[True, True], [False, False]]
