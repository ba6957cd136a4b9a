"""Who can read the cache, and what leaves it."""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import stat

import fsspec
import numpy as np
import pytest

from rbpipe import load_dataset, split_dataset
from tests.datasets.robots import write_lerobot
from tests.stores import Bucket, FlakyFileSystem

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
fork = multiprocessing.get_context("fork")


def save(path, first=0):
    """Two episodes of two steps."""
    steps = np.arange(first, first + 4)
    with fsspec.open(str(path), "wb") as file:
        np.savez(file, obs=steps, next_obs=steps + 1, actions=steps, terminals=steps % 2)
    return path


def actions(buffer):
    return buffer[:]["action"].flatten().tolist()


def modes_in(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}


@pytest.fixture
def imports_left(episodes_file, cache_entries):
    """How many there are of other sources, once an unrelated dataset has been loaded."""

    def imports_left():
        gc.collect()
        load_dataset(episodes_file)
        return len(cache_entries()) - 1

    return imports_left


@pytest.fixture
def no_umask():
    usual = os.umask(0)
    yield
    os.umask(usual)


@pytest.mark.parametrize("has_cache_dir", [False, True])
def test_the_cache_is_private_whatever_the_umask(tmp_path, no_umask, has_cache_dir):
    bucket, options = Bucket(), {"cache_dir": tmp_path / "cache"} if has_cache_dir else {}
    save(f"{bucket.url}/deep/down/0.npz")
    load_dataset(f"{bucket.url}/*/*/*.npz", **options)
    load_dataset(write_lerobot(tmp_path / "robot"), images="jpeg", **options)
    assert modes_in(tmp_path / "cache") == {(True, 0o700), (False, 0o600)}
    assert len(list((tmp_path / "cache").rglob("0.npz"))) == 1


def test_a_cache_that_others_could_read_is_closed(episodes_file, tmp_path, no_umask):
    (cache := tmp_path / "cache" / "rbpipe").mkdir(parents=True)
    load_dataset(episodes_file)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_users_who_share_a_cache_dir_keep_apart(episodes_file, tmp_path, no_umask, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    for user in (1000, 1001):
        monkeypatch.setattr(os, "getuid", lambda user=user: user)
        load_dataset(episodes_file, cache_dir=shared)
    assert [stat.S_IMODE(own.stat().st_mode) for own in shared.iterdir()] == [0o700] * 2
    assert stat.S_IMODE(shared.stat().st_mode) == 0o777


def test_the_import_of_a_deleted_file_is_swept(tmp_path, imports_left):
    load_dataset(path := save(tmp_path / "steps.npz"))
    assert imports_left() == 1
    path.unlink()
    assert imports_left() == 0


@pytest.mark.parametrize("data_format", ["hdf5"])
def test_the_imports_of_deleted_folders_are_swept(tmp_path, make_minari, imports_left):
    minari_id = make_minari({}).id
    save(tmp_path / "files" / "0.npz")
    for source in (minari_id, write_lerobot(tmp_path / "robot"), tmp_path / "files"):
        load_dataset(source)
    assert imports_left() == 3
    for folder in (tmp_path / "minari" / minari_id, tmp_path / "robot", tmp_path / "files"):
        shutil.rmtree(folder)
    assert imports_left() == 0


@pytest.mark.parametrize("name", ["0.npz", "*.npz"])
def test_an_import_is_swept_only_while_its_sources_folder_is_there(tmp_path, imports_left, name):
    save((disk := tmp_path / "disk") / "0.npz")
    load_dataset(disk / name)
    shutil.rmtree(disk)
    assert imports_left() == 1
    disk.mkdir()
    assert imports_left() == 0


def test_the_empty_folder_of_an_unmounted_disk_sweeps_nothing(tmp_path, imports_left, monkeypatch):
    path, is_mount = save(tmp_path / "disk" / "0.npz"), os.path.ismount
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda at: str(at) == str(path.parent) or is_mount(at))
        load_dataset(path)
    path.unlink()
    assert imports_left() == 1


@pytest.mark.parametrize("change", [os.remove, lambda path: load_dataset(save(path, 10))])
def test_an_import_in_use_stays_until_it_is_let_go(tmp_path, imports_left, change):
    train, val = split_dataset(path := save(tmp_path / "steps.npz"), 0.5)
    change(path)
    imports_left()
    # A process that is spawned opens the files again, as a copy does.
    copies = [pickle.loads(pickle.dumps(side)) for side in (train, val)]
    del train, val
    imports_left()
    assert sorted(actions(pickle.loads(pickle.dumps(c)))[0] for c in copies) == [0, 2]
    del copies
    path.unlink(missing_ok=True)
    assert imports_left() == 0


def test_an_import_stays_while_another_process_uses_it(tmp_path, imports_left):
    path, (ours, theirs) = save(tmp_path / "steps.npz"), fork.Pipe()

    def use():
        with load_dataset(path):
            theirs.send("loaded")
            theirs.recv()

    (user := fork.Process(target=use)).start()
    try:
        ours.recv()
        path.unlink()
        assert imports_left() == 1
    finally:
        user.kill()
        user.join()
    assert imports_left() == 0


def test_an_import_that_was_killed_is_swept_and_one_under_way_is_not(tmp_path, imports_left):
    path, (ours, theirs) = save(tmp_path / "steps.npz"), fork.Pipe()

    def stop_at_the_first_sync():
        os.fsync = lambda _: (theirs.send("written"), theirs.recv())
        load_dataset(path)

    (builder := fork.Process(target=stop_at_the_first_sync)).start()
    try:
        ours.recv()
        assert imports_left() == 1
    finally:
        builder.kill()
        builder.join()
    assert imports_left() == 0


def test_a_killed_download_leaves_no_copy_that_passes_for_whole():
    url = save(f"{Bucket().url}/steps.npz")
    assert actions(load_dataset(url)) == [0, 1, 2, 3]
    save(url, 10)

    def fetch_half(_, __, target, **___):
        with open(target, "wb") as file:
            file.write(b"PK")
        os.kill(os.getpid(), signal.SIGKILL)

    def download():
        FlakyFileSystem.get_file = fetch_half
        load_dataset(url)

    (downloader := fork.Process(target=download)).start()
    downloader.join()
    assert downloader.exitcode == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="no whole copy"):
        load_dataset(url, download=False)
    assert actions(load_dataset(url)) == [10, 11, 12, 13]
