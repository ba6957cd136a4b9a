import copy
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rbpipe
from rbpipe import FrameStack, LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from rbpipe.storage.columns import compressed as zstd
from tests.support import FRESH_STARTS, filled, plain, transitions

SIDE = 48


def screens(count, start=0, level=0):
    """A ball moves over a background of noise, which only a dictionary can shrink."""
    background = np.random.default_rng(level).integers(256, size=(SIDE, SIDE), dtype=np.uint8)
    frames, steps = np.tile(background, (count, 1, 1)), np.arange(start, start + count)
    frames[np.arange(count), steps % SIDE, steps // SIDE % SIDE] ^= 255
    return torch.from_numpy(frames)


def play(count, start=0, level=0):
    rows, frames = transitions(count, start, episode=50), screens(count + 1, start, level)
    rows["observation"], rows["next", "observation"] = frames[:-1], frames[1:]
    return rows


def compressed(size, kind=LazyTensorStorage, **options):
    return kind(size, compress=["observation"], **options)


def ratio(buffer):
    return len(buffer) * SIDE**2 / buffer.stats()["bytes"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (1,), (3, 70)])
def test_every_bit_comes_back(dtype, shape):
    raw = torch.randint(2 if dtype is torch.bool else 256, (40, *shape, dtype.itemsize))
    raw[10:30] = 0
    raw = raw.to(torch.uint8)
    buffer = filled({"observation": raw.view(dtype)[..., 0]}, storage=compressed(40))
    found = buffer[:]["observation"]
    assert (found.dtype, found.shape) == (dtype, (40, *shape))
    assert found[..., None].view(torch.uint8).equal(raw)


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("share_next", [False, True])
def test_batches_equal_those_of_a_plain_storage(kind, shared, share_next):
    def batches(storage):
        views = [FrameStack("observation", 4), rbpipe.NStep(3, 0.5)]
        buffer = ReplayBuffer(storage=storage, views=views, batch_size=16, prefetch=2, seed=0)
        for start in range(0, 300, 30):
            buffer.extend(play(29, start, level=start // 100))
            buffer.add(play(1, start + 29, level=start // 100)[0])
            yield buffer.sample()

    ours = batches(compressed(70, kind, shared=shared, share_next=share_next))
    for batch, expected in zip(ours, batches(LazyTensorStorage(70)), strict=True):
        assert (batch == expected).all()


def test_a_node_names_all_its_numbers_and_their_twins():
    pixels = {"left": screens(500), "right": screens(500, level=1), "name": ["a"] * 500}
    rows = TensorDict({"observation": pixels, "next": {"observation": pixels}}, [500])
    buffer = filled(rows, storage=compressed(500))
    assert buffer.stats()["bytes"] < 4 * 500 * SIDE**2 / 8
    assert plain(buffer[490:].exclude("index", "row_id")) == plain(rows[490:])


def test_the_dictionary_follows_the_game():
    buffer = ReplayBuffer(storage=compressed(6000, share_next=True))
    for level in range(6):
        for start in range(0, 2000, 100):
            buffer.extend(play(100, start, level))
    assert ratio(buffer) > 12  # with the first level's dictionary alone, it would be 1


@pytest.mark.parametrize("shared", [False, True])
def test_memory_stays_flat_over_ten_turns_of_the_ring(shared):
    buffer, sizes = ReplayBuffer(storage=compressed(3000, share_next=True, shared=shared)), []
    for turn in range(17):
        for start in range(0, 3000, 100):
            buffer.extend(play(100, start, turn))
        sizes.append(buffer.stats()["bytes"])
    assert max(sizes[7:]) <= 1.01 * sizes[6]  # by then, all its dictionaries have their full size


def test_noise_costs_little_more_than_its_size():
    buffer = ReplayBuffer(storage=compressed(1000))
    for _ in range(150):
        buffer.extend({"observation": torch.randint(256, (20, 84, 84), dtype=torch.uint8)})
    assert 1 < buffer.stats()["bytes"] / (1000 * 84 * 84) <= 1.05


def test_emptying_gives_the_memory_back():
    noise = torch.randint(256, (1000, 84, 84), dtype=torch.uint8)
    buffer = filled({"observation": noise}, storage=compressed(1000))
    buffer.empty()
    assert buffer.stats()["bytes"] < 100_000
    buffer.extend({"observation": noise[:3]})
    assert buffer[:]["observation"].equal(noise[:3])


def test_each_distinct_frame_is_decoded_once_and_outside_the_lock(monkeypatch):
    storage = compressed(40, share_next=True)
    buffer = filled(play(40), storage=storage, views=FrameStack("observation", 4))
    buffer.read([0])  # the first batch also looks at whether the rows are of one environment
    decoded, decompress = [], zstd.decompress

    def counted(packed, size, targets, start, stop):
        writer = threading.Thread(target=buffer.end_episodes)
        writer.start()
        writer.join(60)
        decoded.append((stop - start, writer.is_alive()))
        decompress(packed, size, targets, start, stop)

    monkeypatch.setattr(zstd, "decompress", counted)
    buffer.read([10, 11, 11, 30])
    assert decoded == [(6 + 5, False)]


def test_a_large_batch_is_decoded_alike_on_several_threads():
    buffer = filled(play(2000), storage=compressed(2000))
    torch.set_num_threads(3)
    try:
        assert buffer[:]["observation"].equal(screens(2000))
    finally:
        torch.set_num_threads(1)


def test_update_rows_replaces_a_compressed_value_and_frees_the_old():
    buffer = filled({"observation": screens(20)}, storage=compressed(20))
    for _ in range(200):
        batch = buffer[:10]
        batch["observation"] = torch.randint(256, (10, SIDE, SIDE), dtype=torch.uint8)
        buffer.update_rows(batch, "observation")
    assert buffer[:]["observation"].equal(torch.cat([batch["observation"], screens(10, 10)]))
    assert buffer.stats()["bytes"] < 400_000


def act(buffer, stream):
    for start in range(0, 600, 20):
        buffer.extend(play(20, start, level=start // 200 + stream), stream=stream)


@pytest.mark.parametrize("method", ["fork", *FRESH_STARTS])
def test_actors_in_two_processes_share_one_heap(method):
    storage = compressed(400, ndim=2, streams=2, shared=True, share_next=True)
    buffer, context = ReplayBuffer(storage=storage), multiprocessing.get_context(method)
    actor = context.Process(target=act, args=(buffer, 1))
    actor.start()
    act(buffer, 0)
    actor.join()
    expected = torch.cat([play(200, 400, level) for level in (2, 3)])
    assert (buffer[:].exclude("index", "row_id") == expected).all()


def test_a_checkpoint_keeps_the_compressed_bytes_and_a_second_save_writes_what_changed(tmp_path):
    def sizes():
        return {path: path.stat().st_size for path in tmp_path.rglob("*.safetensors")}

    buffer = filled(play(20_000), storage=compressed(20_000, share_next=True))
    buffer.dumps(tmp_path)
    before = sizes()
    assert sum(before.values()) < 20_000 * SIDE**2 / 12
    buffer.extend(play(100, 20_000))
    buffer.dumps(tmp_path)
    assert sum(size for path, size in sizes().items() if path not in before) < 400_000


@pytest.mark.parametrize("saver", [{}, {"share_next": True}], ids=["apart", "twins"])
@pytest.mark.parametrize("loader", [{}, {"share_next": True}], ids=["apart", "twins"])
def test_rows_move_between_compressed_and_plain_storages(saver, loader):
    first = filled(play(130), storage=compressed(100, **saver))
    chain = [compressed(100, **loader), LazyTensorStorage(100, **loader), compressed(100, **saver)]
    previous = first
    for buffer in (ReplayBuffer(storage=storage) for storage in chain):
        buffer.load_state_dict(previous.state_dict())
        assert (buffer[:] == first[:]).all()
        previous = buffer
    assert (copy.deepcopy(previous)[:] == first[:]).all()


def test_a_loaders_position_fits_the_same_rows_however_they_were_written():
    whole = filled(play(300), storage=compressed(300), batch_size=8)
    in_parts = ReplayBuffer(storage=compressed(300), batch_size=8)
    for rows in play(300).split(7):
        in_parts.extend(rows)
    rbpipe.ReplayLoader(in_parts).load_state_dict(rbpipe.ReplayLoader(whole).state_dict())
    other = filled(play(300, level=1), storage=compressed(300), batch_size=8)
    with pytest.raises(rbpipe.CheckpointError, match="not those"):
        rbpipe.ReplayLoader(other).load_state_dict(rbpipe.ReplayLoader(whole).state_dict())


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["observatoin"], "name one of: 'observation'"),
        (["word"], "holds no numbers"),
        (["next"], "says where episodes end"),
    ],
)
def test_what_cannot_be_compressed_is_refused_with_nothing_written(keys, reason):
    buffer = ReplayBuffer(storage=LazyTensorStorage(9, compress=keys))
    with pytest.raises(ValueError, match=reason):
        buffer.extend(play(2).set("word", ["a", "b"]))
    assert len(buffer) == 0


def test_compress_takes_keys_and_no_flag():
    with pytest.raises(TypeError, match="a list of keys"):
        LazyTensorStorage(9, compress=True)
