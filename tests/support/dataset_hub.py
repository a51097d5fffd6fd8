"""A loopback Hub that serves one data set, with byte ranges, to the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"


@contextmanager
def serve_dataset(repo, files, monkeypatch, home):
    """Yields the server. Its `downloads` lists the files asked for; `failing` refuses them.
    `statuses` are the HTTP errors that the next requests get, and `requests` counts all."""
    import datasets
    import huggingface_hub.hf_api
    from huggingface_hub import HfFileSystem, close_session, constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.repo, server.files, server.downloads, server.failing = repo, files, [], False
    server.statuses, server.requests = [], 0
    url = f"http://127.0.0.1:{server.server_port}"
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_TOKEN_PATH": str(home / "no-token"),
        "HF_HUB_CACHE": str(home / "hub-cache"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    # The viewer's exported copies live on another host.
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    close_session()
    HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        close_session()
        HfFileSystem.clear_instance_cache()


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url, repo, files = urlsplit(self.path), self.server.repo, self.server.files
        path, api = unquote(url.path), f"/api/datasets/{repo}"
        self.server.requests += 1
        if self.server.statuses:
            self._send(self.server.statuses.pop(0), b"{}", {})
        elif re.fullmatch(f"{api}(/revision/.+)?", path):
            siblings = [{"rfilename": name} for name in files]
            self._send_json({"id": repo, "sha": COMMIT, "siblings": siblings})
        elif found := re.fullmatch(f"{api}/tree/[^/]+/?(.*)", path):
            self._list(found[1], "recursive=true" in url.query.lower())
        elif path.startswith(f"{api}/paths-info/"):
            asked = json.loads(body) if body.startswith("{") else parse_qs(body)
            self._send_json([e for e in self._entries() if e["path"] in asked["paths"]])
        elif found := re.fullmatch(f"/datasets/{repo}/resolve/[^/]+/(.+)", path):
            self._download(found[1])
        else:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    def _entries(self):
        files = self.server.files
        folders = {name.rpartition("/")[0] for name in files} - {""}
        return [{"type": "directory", "path": name, "oid": COMMIT} for name in folders] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]

    def _list(self, folder, recursive):
        inside = re.compile(re.escape(folder and folder + "/") + (".+" if recursive else "[^/]+"))
        if entries := [entry for entry in self._entries() if inside.fullmatch(entry["path"])]:
            self._send_json(entries)
        else:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    def _download(self, name):
        data = self.server.files.get(name)
        if data is None:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if self.server.failing and name.endswith(".parquet"):
            return self._send(403, b"{}", {})
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.command == "GET":
            self.server.downloads.append(name)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, data[int(span[1]) : int(span[2]) + 1], headers)
        self._send(200, data, headers)

    def _send_json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *_):
        pass
