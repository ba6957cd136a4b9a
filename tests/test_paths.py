from pathlib import Path

import pytest

from rbpipe.paths import local_path


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "url", ["memory://bucket/run", "s3://bucket", "file:///run", "simplecache::gs://bucket/run"]
)
def test_a_url_is_refused_with_the_arguments_name_and_the_mend(url, kind):
    with pytest.raises(ValueError, match=r"scratch_dir must be a local path.*is a URL\. Mount"):
        local_path("scratch_dir", kind(url))


@pytest.mark.parametrize("text", ["run", "run-12:30/rows", "C:/runs", "/data/memory:/bucket"])
def test_a_local_path_may_hold_a_colon(text):
    assert local_path("path", text) == Path(text)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert local_path("path", "~/my runs") == tmp_path / "my runs"


def test_what_is_no_path_is_refused_with_the_arguments_name():
    with pytest.raises(TypeError, match="cache_dir must be a path, not 3"):
        local_path("cache_dir", 3)
