"""A Hugging Face hub that a test serves itself."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

MAIN, OLDER = "a" * 40, "b" * 40


@pytest.fixture
def hub(tiny_checkpoint, tmp_path, monkeypatch):
    """Serves any model's name from `folders`, by commit. Like some mirrors, it answers with a plain 404."""
    state = SimpleNamespace(status=200, cache=tmp_path / "hub")
    state.folders = {c: Path(shutil.copytree(tiny_checkpoint, tmp_path / c)) for c in (MAIN, OLDER)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/api/"):
                return self.list_files()
            revision, _, file = self.path.partition("/resolve/")[2].partition("/")
            commit = revision if revision in state.folders else MAIN
            path = state.folders[commit] / file
            status = 404 if state.status == 200 and not path.is_file() else state.status
            content = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            if status == 200:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        def list_files(self):
            folder = state.folders[MAIN]
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            hub_id = urlsplit(self.path).path.removeprefix("/api/models/")
            listing = {"id": hub_id, "sha": MAIN, "siblings": [{"rfilename": name} for name in names]}
            status = state.status if hub_id.count("/") == 1 else 404
            content = json.dumps(listing if status == 200 else {"error": "refused"})
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content.encode())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.stop = lambda: (server.shutdown(), server.server_close())
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield state
        state.stop()
