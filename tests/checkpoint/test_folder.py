import itertools
import json
import multiprocessing
import random
import resource
import shutil
import signal
import time

import pytest
import torch

from rbpipe import CheckpointError, LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from tests.support import eventually, filled, numbered, plain, transitions


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def wide(count, counter):
    return {"a": torch.full((count, 256), counter), "b": torch.full((count,), counter)}


def save_for_ever(folder, saves):
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    buffer.loads(folder)
    for counter in itertools.count(int(buffer[0]["b"]) + 1):
        buffer.extend(wide(1000, counter))
        saves.value = counter
        buffer.dumps(folder)


@pytest.mark.parametrize("kills", [15, pytest.param(400, marks=pytest.mark.soak)])
def test_a_killed_save_leaves_the_old_state_or_the_new(tmp_path, kills):
    context, pause, interrupted = multiprocessing.get_context("fork"), random.Random(0), 0
    buffer = filled(wide(1000, 0), capacity=1000)
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    while kills > 0 or not interrupted:
        saving = context.RawValue("q", 0)
        saver = context.Process(target=save_for_ever, args=(tmp_path, saving))
        saver.start()
        eventually(lambda saving=saving: saving.value)
        time.sleep(pause.uniform(0, 0.04))
        saver.kill()
        saver.join()
        kills -= 1
        buffer.loads(tmp_path)
        rows = buffer[:]
        assert len(rows) == 1000
        assert rows["b"][0] in (saving.value - 1, saving.value)
        assert rows["a"].eq(rows["b"][0]).all()
        assert rows["b"].eq(rows["b"][0]).all()
        listed = len(json.loads((tmp_path / "rbpipe.json").read_text())["parts"]) + 1
        interrupted += len(files(tmp_path)) > listed
        buffer.dumps(tmp_path)
        assert (
            len(files(tmp_path))
            == len(json.loads((tmp_path / "rbpipe.json").read_text())["parts"]) + 1
        )


def alter(at):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[int(at * (len(content) - 1))] ^= 1
        path.write_bytes(content)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda p: p.write_bytes(p.read_bytes()[:-1]),
        lambda p: p.write_bytes(b""),
        lambda p: p.unlink(),
        *map(alter, (0, 0.1, 0.5, 1)),
    ],
)
def test_damage_to_any_file_is_an_error_that_names_it(tmp_path, damage):
    saved = filled(transitions(20), sampler=PrioritizedSampler())
    saved.dumps(tmp_path / "good")
    buffer = filled(transitions(3, start=50), capacity=20)
    before = plain(buffer[:])
    assert len(files(tmp_path / "good")) == 5
    for number, file in enumerate(files(tmp_path / "good")):
        folder = shutil.copytree(tmp_path / "good", tmp_path / str(number))
        damage(folder / file.relative_to(tmp_path / "good"))
        with pytest.raises(CheckpointError, match=file.name):
            buffer.loads(folder)
        assert plain(buffer[:]) == before


def test_saving_again_mends_a_damaged_part(tmp_path):
    buffer = filled(numbered(9))
    buffer.dumps(tmp_path)
    for file in files(tmp_path):
        alter(0.5)(file)
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert len(buffer) == 9


def edit_manifest(folder, **changes):
    path = folder / "rbpipe.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "Upgrade rbpipe"),
        ({"format": "other"}, "not an rbpipe checkpoint"),
        ({"parts": {"position": "../../outside"}}, "no part of its folder"),
        ({"parts": None}, "damaged"),
    ],
)
def test_a_newer_foreign_or_escaping_manifest_is_refused(tmp_path, changes, message):
    buffer = filled(numbered(9))
    buffer.dumps(tmp_path)
    edit_manifest(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        buffer.loads(tmp_path)


def test_a_newer_checkpoint_and_other_files_are_not_overwritten(tmp_path):
    buffer, folder = filled(numbered(9)), tmp_path / "my [run] *"
    (folder / "parts").mkdir(parents=True)
    (folder / "parts" / "model.safetensors").write_text("mine")
    buffer.dumps(folder)
    assert (folder / "parts" / "model.safetensors").read_text() == "mine"
    edit_manifest(folder, version=3)
    with pytest.raises(CheckpointError, match="Upgrade rbpipe"):
        buffer.dumps(folder)


def test_a_disk_that_fills_or_cannot_be_written_leaves_the_old_checkpoint(tmp_path):
    buffer = filled(wide(1, 1), capacity=1000)
    buffer.dumps(tmp_path)
    before = files(tmp_path)
    buffer.extend(wide(999, 2))
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Could not save.*intact"):
            buffer.dumps(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    with pytest.raises(OSError, match="Could not save"):
        buffer.dumps(tmp_path / "rbpipe.json" / "inside")
    assert (len(buffer), files(tmp_path)) == (1000, before)
    buffer.loads(tmp_path)
    assert len(buffer) == 1


@pytest.mark.parametrize("streams", [1, 50])
def test_size_follows_the_rows_held_and_a_second_save_writes_what_changed(tmp_path, streams):
    def write(count):
        buffer.extend({"x": torch.rand(streams, count // streams, 250)})

    def sizes():
        return {(path, path.stat().st_ino): path.stat().st_size for path in files(tmp_path)}

    buffer = ReplayBuffer(storage=LazyTensorStorage(50_000, ndim=2))
    write(500)
    buffer.dumps(tmp_path)
    assert 500_000 < sum(sizes().values()) < 520_000
    write(49_800)
    buffer.dumps(tmp_path)
    before = sizes()
    write(500)
    buffer.dumps(tmp_path)
    assert 500_000 < sum(size for file, size in sizes().items() if file not in before) < 2_500_000
