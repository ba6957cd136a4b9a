import uuid

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from rbpipe import CheckpointError, LazyTensorStorage, ReplayBuffer, load_dataset
from tests.integrations.training import each_step, fit
from tests.stores import Bucket
from tests.support import filled, numbered, plain, transitions

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(params=["memory", "flaky"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"memory://{uuid.uuid4().hex}" if request.param == "memory" else Bucket().url
    assert not list(tmp_path.glob("*:"))


def wide(count, value):
    return {"x": torch.arange(count * 1000).view(count, 1000) + value}


def loaded_from(url):
    buffer = ReplayBuffer(storage=LazyTensorStorage(500), batch_size=4)
    buffer.loads(url)
    return buffer


def test_a_buffer_comes_back_from_a_url_with_its_position(url):
    buffer = filled(transitions(20), 500, batch_size=4)
    buffer.sample()
    buffer.dumps(f"{url}/my [run] *")
    assert plain(loaded_from(f"{url}/my [run] *").sample()) == plain(buffer.sample())
    with pytest.raises(CheckpointError, match="no checkpoint folder"):
        buffer.loads(f"{url}/other")


def test_a_folder_is_the_same_at_a_url_and_on_a_disk(tmp_path):
    buffer, bucket = filled(wide(500, 0), 500), Bucket()
    buffer.dumps(bucket.url)
    buffer.dumps(f"file://{tmp_path}")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    on_disk = {f"{bucket.name}/{path.relative_to(tmp_path)}": path.read_bytes() for path in files}
    assert bucket.files == on_disk


def test_a_second_save_sends_what_changed_fetches_no_part_and_deletes_the_old_ones():
    buffer, bucket = filled(wide(500, 0), 500), Bucket()
    buffer.dumps(bucket.url)
    whole, files = bucket.sent, len(bucket.files)
    buffer.extend(wide(10, 7))
    buffer.dumps(bucket.url)
    assert bucket.sent - whole < 0.15 * whole
    assert bucket.fetched < 0.01 * whole
    assert len(bucket.files) == files


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_a_store_that_fails_at_random_always_holds_the_last_good_save_or_a_later_one(rate):
    bucket, buffer = Bucket(), filled(wide(3, 0), 500, batch_size=4)
    buffer.dumps(bucket.url)
    held, outcomes = 0, set()
    for value in range(1, 300):
        buffer.empty()
        buffer.extend(wide(3, value))
        bucket.failure_rate = rate
        try:
            buffer.dumps(bucket.url)
            allowed = {value}
        except OSError:
            allowed = {held, value}
        bucket.failure_rate = 0
        rows = loaded_from(bucket.url)[:]["x"]
        held = int(rows[0, 0])
        assert held in allowed and rows.equal(wide(3, held)["x"])
        outcomes.add((len(allowed), held == value))
    assert outcomes == {(1, True), (2, True), (2, False)}
    buffer.dumps(bucket.url)
    assert len(bucket.files) == 4


def test_a_load_that_the_store_fails_changes_nothing():
    bucket, buffer, failures = Bucket(), filled(numbered(3), 500), 0
    filled(numbered(9), 500).dumps(bucket.url)
    bucket.failure_rate = 0.1
    for _ in range(40):
        try:
            buffer.loads(bucket.url)
            assert buffer[:]["x"].tolist() == list(range(9))
            buffer = filled(numbered(3), 500)
        except OSError:
            failures += 1
            assert buffer[:]["x"].tolist() == [0, 1, 2]
    assert 0 < failures < 40


def test_a_protocol_that_is_not_installed_is_refused_at_the_call():
    with pytest.raises(ValueError, match=r"fsspec cannot open.*nowhere"):
        filled(numbered(3)).dumps("nowhere://bucket/run", wait=False)


# Lightning


def tokens_at(url):
    names = fsspec.core.url_to_fs(url)[0].find(url)
    return {tuple(name.split("/")[-4:-2]) for name in names if name.endswith("rbpipe.json")}


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]])
def test_a_live_run_resumes_from_a_url_and_leaves_only_the_rows_that_are_needed(url, plugins):
    unbroken = fit(".", "live", max_steps=8)
    keywords = {"callbacks": [each_step(url, save_top_k=0)], "plugins": plugins()}
    fit(".", "live", max_steps=5, **keywords)
    assert [folder for folder, _ in tokens_at(url)] == ["last.ckpt.replay"]
    resumed = fit(".", "live", max_steps=8, resume=f"{url}/last.ckpt")
    assert resumed == (unbroken[0][5:], unbroken[1])


def test_the_rows_of_a_deleted_checkpoint_go_and_unchanged_parts_are_not_sent_again(tmp_path):
    bucket = Bucket()
    fit(tmp_path, "live", max_steps=3, callbacks=[each_step(bucket.url)])
    assert {name.partition("/")[0] for name in bucket.names()} == {
        *("last.ckpt", "last.ckpt.replay", "step=3.ckpt", "step=3.ckpt.replay")
    }
    # Each step's second checkpoint has the rows of its first.
    assert bucket.copied >= 3 * 3


@pytest.mark.filterwarnings("ignore:Rows that no checkpoint needs")
def test_a_checkpoint_in_a_store_that_fails_at_random_never_lacks_its_rows(tmp_path):
    unbroken, resumed = fit(tmp_path, "live", max_steps=6), 0
    for seed in range(12):
        bucket = Bucket()
        bucket.dice.seed(seed)

        def only_rbpipes_writes_fail(path, bucket=bucket):
            bucket.failure_rate = 0.004 * (".replay/" in path)

        bucket.before_write = only_rbpipes_writes_fail
        try:
            fit(tmp_path, "live", max_steps=5, callbacks=[each_step(bucket.url, save_top_k=0)])
        except OSError:
            bucket.failure_rate = 0
            if "last.ckpt" in bucket.names():
                seen, weights = fit(tmp_path, "live", max_steps=6, resume=f"{bucket.url}/last.ckpt")
                assert (seen, weights) == (unbroken[0][-len(seen) :], unbroken[1])
                resumed += 1
    assert resumed


@pytest.mark.parametrize("folder", ["flaky://no-such-bucket/run", "file/inside"])
def test_a_folder_that_cannot_work_is_refused_before_the_first_step(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    late = ModelCheckpoint(folder, every_n_train_steps=1000)
    with pytest.raises(ValueError, match=r"cannot be saved to .*another dirpath"):
        fit(tmp_path, "live", max_steps=1, callbacks=[late])


# Datasets


def put_episode(url, first, steps=3):
    numbers = np.arange(first, first + steps, dtype=np.float32)[:, None]
    with fsspec.open(url, "wb") as file:
        np.savez(
            file, observations=numbers, actions=numbers, terminals=np.arange(steps) == steps - 1
        )


def actions(source, **options):
    return load_dataset(source, **options)[:]["action"].flatten().tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_a_folder_a_glob_and_a_list_load_from_urls_in_natural_order(url):
    names = [f"{url}/data/episode_{number}.npz" for number in (10, 2, 1)]
    for name, first in zip(names, (10, 2, 1), strict=True):
        put_episode(name, 10 * first, steps=2)
    whole = [10, 11, 20, 21, 100, 101]
    assert actions(f"{url}/data") == actions(names) == whole
    assert actions(f"{url}/data/episode_1*.npz") == [10, 11, 100, 101]
    assert actions(names[1]) == [20, 21]
    with pytest.raises(FileNotFoundError, match="no file at"):
        load_dataset(f"{url}/nothing")


def test_a_saved_buffer_at_a_url_is_a_dataset(url):
    filled(transitions(10)).dumps(f"{url}/run [1]")
    for download in (True, False):
        assert load_dataset(f"{url}/run [1]", download=download)[:]["x"].tolist() == list(range(10))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_changed_files_are_fetched_again_and_deleted_ones_go():
    bucket = Bucket()
    for number in range(3):
        put_episode(f"{bucket.url}/{number}.npz", 10 * number, steps=2)
    with pytest.raises(FileNotFoundError, match="download=True"):
        load_dataset(bucket.url, download=False)
    assert actions(bucket.url) == actions(bucket.url) == [0, 1, 10, 11, 20, 21]
    assert bucket.fetched == bucket.sent
    put_episode(f"{bucket.url}/1.npz", 50, steps=2)
    del bucket.files[f"{bucket.name}/2.npz"]
    assert actions(bucket.url) == [0, 1, 50, 51]
    assert bucket.fetched == bucket.sent
    bucket.failure_rate = 1
    assert actions(bucket.url, download=False) == [0, 1, 50, 51]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("ending", ["", "/*/*.npz"])
def test_a_download_that_fails_at_random_gives_all_rows_or_an_error_and_goes_on(ending):
    bucket, failures = Bucket(), 0
    for number in range(8):
        put_episode(f"{bucket.url}/{f'{number}/' * bool(ending)}{number}.npz", 2 * number, steps=2)
    for _ in range(20):
        bucket.failure_rate = 0.1
        try:
            assert actions(bucket.url + ending) == list(range(16))
        except OSError:
            failures += 1
    bucket.failure_rate = 0
    assert actions(bucket.url + ending) == list(range(16))
    assert failures and bucket.fetched == bucket.sent


def test_a_name_in_a_store_never_leads_outside_the_cache(tmp_path):
    bucket = Bucket()
    bucket.put(f"{bucket.name}/data/../../../../escaped.npz", b"x")
    with pytest.raises(ValueError, match="leads outside"):
        load_dataset(f"{bucket.url}/data", cache_dir=tmp_path / "a" / "cache")
    assert not list(tmp_path.rglob("escaped.npz"))
