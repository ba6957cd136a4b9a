"""Minari's own download, from a small imitation of the Hugging Face Hub on the loopback."""

import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from rbpipe import load_dataset

pytestmark = pytest.mark.parametrize("data_format", ["hdf5"])
COMMIT, REPOSITORY = "c" * 40, "someone/tests"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        body = None
        if path == "/api/datasets":
            body = json.dumps([{"id": REPOSITORY}]).encode()
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        elif "/revision/" in path:
            body = json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode()
        elif "/resolve/" in path and not path.endswith(self.server.broken):
            body = files.get(path.split("/resolve/")[1].split("/", 1)[1])
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", digest(body or b""))
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(make_minari, tmp_path, monkeypatch):
    """Serves tests/data-v0, which is not local. No other address can be reached meanwhile."""
    make_minari({}, {})
    served = (tmp_path / "minari").rename(tmp_path / "served") / "tests"
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {str(f.relative_to(served)): f.read_bytes() for f in served.rglob("*.*")}
    server.files["namespace_metadata.json"] = b'{"datasets": ["tests/data-v0"]}'
    server.broken = ()
    look_up = socket.getaddrinfo

    def look_up_the_hub_alone(host, port, *arguments, **keywords):
        assert (host, port) == server.server_address
        return look_up(host, port, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_the_hub_alone)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("MINARI_REMOTE", "hf://someone")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def contents(root):
    return [path.name for path in root.iterdir() if path.suffix != ".lock"]


def test_an_id_that_is_not_local_is_downloaded_into_root_once(hub, tmp_path):
    buffer = load_dataset("tests/data-v0", root=tmp_path / "root")
    assert buffer[:]["observation"][:, 0].tolist() == [0, 1, 2, 100, 101, 102]
    assert contents(tmp_path / "root") == ["tests"]
    assert os.environ["MINARI_DATASETS_PATH"] == str(tmp_path / "minari")
    hub.files = {}
    assert len(load_dataset("tests/data-v0", root=tmp_path / "root")) == 6


def test_an_unknown_id_is_named(hub, tmp_path, cache_entries):
    with pytest.raises(FileNotFoundError, match=r"'tests/dota-v0' is not in .*Check the id"):
        load_dataset("tests/dota-v0")
    assert contents(tmp_path / "minari") == cache_entries() == []


def test_a_download_that_fails_midway_leaves_nothing_and_can_be_repeated(hub, tmp_path):
    hub.broken = ("main_data.hdf5",)
    with pytest.raises(FileNotFoundError, match="downloading it failed"):
        load_dataset("tests/data-v0")
    assert contents(tmp_path / "minari") == []
    hub.broken = ()
    (tmp_path / "minari" / ".download-of-a-killed-process").mkdir()
    assert len(load_dataset("tests/data-v0")) == 6
    assert contents(tmp_path / "minari") == ["tests"]


def test_download_can_be_forbidden(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="download=True"):
        load_dataset("tests/data-v0", download=False)
    assert not (tmp_path / "minari").exists()
