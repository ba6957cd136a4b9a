import errno
import multiprocessing
import os
import signal

import numpy as np
import pytest

from rbpipe import load_dataset
from rbpipe.datasets.cache import cached

fork = multiprocessing.get_context("fork")


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "source").write_text("first")
    return path


@pytest.fixture
def copy_of(tmp_path, source):
    """Gives a cached copy of the source. `during` runs in the middle of building one."""

    def copy_of(during=lambda: None):
        def build(folder):
            (folder / "copy").write_text(source.read_text())
            during()

        return cached(tmp_path / "cache" / "rbpipe", source, tmp_path, [], build).path / "copy"

    return copy_of


def in_processes(count, job):
    processes = [fork.Process(target=job) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_ranks_that_start_together_build_once(copy_of, tmp_path, cache_entries):
    start, builds = fork.Barrier(4), fork.Value("i", 0)
    rival = fork.Event()

    def count_build():
        with builds.get_lock():
            builds.value += 1
            if builds.value > 1:
                rival.set()
        rival.wait(0.3)  # leaves the others room to begin a build of their own

    def rank():
        start.wait()
        assert copy_of(count_build).read_text() == "first"

    assert in_processes(4, rank) == [0] * 4
    assert builds.value == len(cache_entries()) == 1


def test_ranks_that_start_together_all_get_the_dataset(episodes_file, cache_entries):
    start, expected = fork.Barrier(3), np.load(episodes_file)["observations"].tolist()

    def rank():
        start.wait()
        assert load_dataset(episodes_file)[:]["observation"].tolist() == expected

    assert in_processes(3, rank) == [0] * 3
    assert len(cache_entries()) == 1


def test_a_killed_builder_blocks_nobody_and_its_remains_go(copy_of, cache_entries):
    def killed_midway():
        copy_of(lambda: os.kill(os.getpid(), signal.SIGKILL))

    assert in_processes(1, killed_midway) == [-signal.SIGKILL]
    copy = copy_of()
    assert copy.read_text() == "first" and cache_entries() == [copy.parent]


def test_ctrl_c_leaves_nothing(copy_of, cache_entries):
    with pytest.raises(KeyboardInterrupt):
        copy_of(lambda: signal.raise_signal(signal.SIGINT))
    assert cache_entries() == []


def test_a_full_disk_points_to_cache_dir(copy_of, cache_entries):
    def fill_the_disk():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"does not fit.*cache_dir"):
        copy_of(fill_the_disk)
    assert cache_entries() == []


def test_a_source_that_changes_during_the_build_is_refused(copy_of, source, cache_entries):
    with pytest.raises(ValueError, match="changed while it was read"):
        copy_of(lambda: source.write_text("second"))
    assert cache_entries() == []


def test_a_change_that_keeps_size_and_date_rebuilds(copy_of, source, cache_entries):
    copy_of()
    before = source.stat()
    source.write_text("other")
    while source.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        source.touch()
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert copy_of().read_text() == "other"
    assert len(cache_entries()) == 1


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 2)])
def test_a_damaged_entry_is_rebuilt(copy_of, damage):
    damage(copy_of())
    assert copy_of().read_text() == "first"


def test_an_open_buffer_keeps_its_rows_when_the_cache_is_rebuilt(episodes_file):
    old, arrays = load_dataset(episodes_file), dict(np.load(episodes_file))
    np.savez(episodes_file, **{name: values[2:] for name, values in arrays.items()})
    assert (
        load_dataset(episodes_file)[:]["observation"].tolist()
        == arrays["observations"][2:].tolist()
    )
    assert old[:]["observation"].tolist() == arrays["observations"].tolist()


def test_cache_dir_holds_the_cache(episodes_file, tmp_path, monkeypatch, cache_entries):
    monkeypatch.setenv("HOME", str(tmp_path))
    load_dataset(episodes_file, cache_dir="~/my [cache]")
    assert len([path for path in (tmp_path / "my [cache]").iterdir() if path.is_dir()]) == 1
    assert cache_entries() == []
