"""Other systems and file systems, as far as Linux can stand in for them."""

import errno
import multiprocessing
import os
import stat
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from rbpipe import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    ReplayLoader,
    load_dataset,
    system,
)
from tests.integrations.training import each_step, fit
from tests.support import epochs_of, filled, flat, numbered

# The libraries that rbpipe uses have ways of their own on each system, so they come first.
WITHOUT = """
import asyncio, mmap, multiprocessing, os, pathlib, socket, sys, tempfile
import filelock, fsspec, gymnasium, lightning.pytorch, numba, psutil, pytest, tensordict, torch
import torchdata.nodes, tqdm.auto

def remove(module, *prefixes):
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)

remove(os, "posix_fa", "POSIX_FADV", "memfd", "sched_", "fdatasync", "O_TMPFILE")
remove(mmap, "MADV_HUGEPAGE", "MADV_REMOVE", "MAP_POPULATE")
tempfile._O_TMPFILE_WORKS = False
is_windows = sys.argv[1] == "windows"
if is_windows:
    remove(os, "fork", "register_at_fork", "O_DIRECTORY", "pread", "pwrite", "killpg")
    remove(mmap, "MADV_", "MAP_", "PROT_")
    sys.modules["fcntl"] = None

def refuse_linux_paths(event, args):
    if event == "open" and str(args[0]).startswith("/dev/shm"):
        raise AssertionError(args)
    if event == "open" and is_windows and isinstance(args[0], (str, pathlib.Path)):
        if os.path.isdir(args[0]) and sys._getframe(1).f_globals["__name__"].startswith("rbpipe"):
            raise PermissionError(13, "Windows does not open folders")

sys.addaudithook(refuse_linux_paths)
is_dir = pathlib.Path.is_dir
pathlib.Path.is_dir = lambda path: str(path) != "/dev/shm" and is_dir(path)

from tests import test_system
test_system.everyday_use(pathlib.Path(sys.argv[2]), with_processes=not is_windows)
"""


def write_more(buffer):
    buffer.extend(numbered(3, 50))


def everyday_use(folder, with_processes=True):
    rows = {"x": torch.arange(600), "wide": torch.zeros(600, 1000)}
    for storage in (LazyTensorStorage(600), LazyMemmapStorage(600, scratch_dir=folder)):
        buffer = filled(rows, storage=storage, batch_size=4, prefetch=2)
        saving = buffer.dumps(folder / "saved", wait=False)
        buffer.empty()
        saving.result()
        buffer.loads(folder / "saved")
        assert buffer[:]["x"].equal(rows["x"]) and len(buffer.sample()) == 4
    steps = np.arange(6.0)[:, None]
    np.savez(folder / "data.npz", observations=steps, actions=steps, terminals=steps[:, 0] == 5)
    with warnings.catch_warnings(action="ignore"):
        assert len(load_dataset(folder / "data.npz", cache_dir=folder / "cache")) == 6
        unbroken = fit(folder, "live", max_steps=4)
        fit(folder, "live", max_steps=2, callbacks=[each_step(folder / "run")])
        assert fit(folder, "live", max_steps=4, resume=folder / "run/last.ckpt")[1] == unbroken[1]
    if not with_processes:
        with pytest.raises(ValueError, match="needs Linux or macOS"):
            filled(numbered(3), storage=LazyTensorStorage(9, shared=True))
        return
    on_disk = LazyMemmapStorage(9, scratch_dir=folder, shared=True)
    for storage in (LazyTensorStorage(9, shared=True), on_disk):
        shared = epochs_of(3, 2, storage=storage)
        shared.load_state_dict(shared.state_dict())
        child = multiprocessing.get_context("fork").Process(target=write_more, args=(shared,))
        child.start()
        child.join()
        assert sorted(flat(ReplayLoader(shared, num_workers=1))) == [0, 1, 2, 50, 51, 52]


@pytest.mark.parametrize("name", ["macos", "windows"])
def test_everyday_use_works_without_the_names_that_another_system_lacks(name, tmp_path):
    command = [sys.executable, "-c", WITHOUT, name, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("no_locks", [errno.ENOSYS, errno.ENOLCK])
def test_everyday_use_works_on_a_clusters_file_system(no_locks, tmp_path, monkeypatch):
    """It has no locks, no fallocate and no sync of folders, and the parent cannot be read."""
    folder = tmp_path / "unreadable" / "mine"
    folder.mkdir(parents=True)

    def refuse(module, name, code, applies=lambda *_: True):
        real = getattr(module, name)

        def call(descriptor, *args, **options):
            number = descriptor.fileno() if hasattr(descriptor, "fileno") else descriptor
            path = os.readlink(f"/proc/self/fd/{number}") if type(number) is int else str(number)
            if path.startswith(str(tmp_path)) and applies(number):
                raise OSError(code, os.strerror(code))
            return real(descriptor, *args, **options)

        monkeypatch.setattr(module, name, call)

    refuse(sys.modules["fcntl"], "flock", no_locks)
    refuse(sys.modules["fcntl"], "lockf", no_locks)
    refuse(os, "posix_fallocate", errno.EOPNOTSUPP)
    refuse(os, "fsync", errno.EINVAL, lambda number: stat.S_ISDIR(os.fstat(number).st_mode))
    refuse(os, "open", errno.EACCES, lambda path: path == folder.parent)
    everyday_use(folder)
    filled(numbered(3)).dumps(folder)


@pytest.mark.parametrize(
    ("own", "root", "names", "prefix", "unlimited"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current"), "", "max"),
        (
            "5:cpu:/other\n4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
            2**63 - 4096,
        ),
    ],
)
def test_a_storage_beyond_a_cgroups_limit_is_refused(
    own, root, names, prefix, unlimited, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(own)
    for level, limit in (("job", 1000 << 20), ("job/step", unlimited)):
        (folder := tmp_path / root / level).mkdir(parents=True)
        for name, value in zip(names, (limit, 900 << 20), strict=True):
            (folder / name).write_text(f"{value}\n")
        (folder / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file {100 << 20}\n")
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    assert len(filled(numbered(1), capacity=150 << 17)) == 1
    for shared in (False, True):
        with pytest.raises(MemoryError, match=r"needs .* 210 MB"):
            filled(numbered(1), storage=LazyTensorStorage(250 << 17, shared=shared))


def test_an_interpreter_without_the_gil_is_refused(monkeypatch):
    monkeypatch.setattr("sys._is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(RuntimeError, match="PYTHON_GIL=1"):
        ReplayBuffer(storage=LazyTensorStorage(1))
