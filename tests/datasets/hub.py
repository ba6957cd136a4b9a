"""A small imitation of the Hugging Face Hub on the loopback."""

import contextlib
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download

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
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
        elif "/resolve/" in path and not path.endswith(self.server.broken):
            body = files.get(name := path.split("/resolve/")[1].split("/", 1)[1])
            self.server.asked.add(name)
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


@contextlib.contextmanager
def serving(folder, monkeypatch, tmp_path):
    """No other address can be reached meanwhile."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    files = (file for file in folder.rglob("*") if file.is_file())
    server.files = {str(file.relative_to(folder)): file.read_bytes() for file in files}
    server.broken, server.asked = (), set()
    look_up = socket.getaddrinfo

    def look_up_the_hub_alone(host, port, *arguments, **keywords):
        assert (host, port) == server.server_address
        return look_up(host, port, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_the_hub_alone)
    monkeypatch.setenv("no_proxy", "*")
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
        monkeypatch.setattr(file_download, name, value, raising=False)  # its own copy before 1.0
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()
