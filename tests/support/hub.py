"""A loopback Hub that the real client can push to and download from.

with LoopbackHub() as hub:
    subprocess.run(command, env=os.environ | hub.environment(tmp_path))  # or hub.patch(...)
    hub.files("tester/model")
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

USER = "tester"
WRITE_TOKEN = "hf_loopback_write"
READ_TOKEN = "hf_loopback_read"
CHECKPOINTS = "hfgpt2-checkpoints"
_LARGE = (".safetensors", ".gguf")


@dataclass
class Repo:
    private: bool = True
    branches: dict = field(default_factory=lambda: {"main": {}})
    commits: list = field(default_factory=list)  # (branch, its files afterwards)
    squashed: list = field(default_factory=list)


class Refusal(Exception):
    def __init__(self, status, code="", body=None):
        self.status, self.code, self.body = status, code, body or {"error": code or "refused"}


class LoopbackHub:
    def __init__(self):
        self.repos = {}
        self.failing = set()  # Routes, such as "commit", that answer with an error.
        self.statuses = {}  # By route: the HTTP errors that it gives next, each once.
        self.lost_answers = 0  # So many commits land, and then answer with an error.
        self.may_commit = threading.Event()  # Clear it to hold commits up.
        self.may_commit.set()
        self.commit_arrived = threading.Event()
        self._blobs = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.may_commit.set()
        self._server.shutdown()
        self._server.server_close()

    def environment(self, home, token=WRITE_TOKEN):
        """What points another process here, with its login and cache under `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": token,
            "HF_TOKEN_PATH": str(home / "no-token"),
            "HF_HUB_CACHE": str(home / "hub-cache"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def patch(self, monkeypatch, home):
        """Point this process here."""
        _point_client(self.environment(home), monkeypatch)

    def joining(self, home):
        """What points a forked rank here: pass it as `before` to `launch.run`."""
        return partial(_point_client, self.environment(home), pytest.MonkeyPatch())

    def files(self, repo_id, branch="main"):
        return self.repos[repo_id].branches[branch]

    def _branch(self, repo, branch):
        if branch in repo.branches:
            return repo.branches[branch]
        for files in repo.branches.values():
            if _sha(files) == branch:
                return files
        raise Refusal(404, "RevisionNotFound")

    def answer(self, method, path, token, body):
        for route, (methods, pattern) in _ROUTES.items():
            if method in methods.split() and (match := re.fullmatch(pattern, path)):
                parts = {key: unquote(value or "") for key, value in match.groupdict().items()}
                return self._serve(route, parts, token, body)
        raise Refusal(404)

    def _serve(self, route, parts, token, body):
        if self.statuses.get(route):
            raise Refusal(self.statuses[route].pop(0))
        if route in self.failing:
            raise Refusal(400, body={"error": "the stand-in is set to fail"})
        repo = self.repos.get(parts.get("repo"))
        is_known = token in (WRITE_TOKEN, READ_TOKEN)
        if "repo" in parts and (repo is None or (repo.private and not is_known)):
            raise Refusal(404 if is_known else 401, "RepoNotFound")
        if route in _WRITES and token != WRITE_TOKEN:
            raise Refusal(403 if is_known else 401)
        return getattr(self, f"_on_{route}")(repo, body, **parts)

    def _on_create(self, _, body):
        asked = json.loads(body)
        repo_id = f"{asked['organization'] or USER}/{asked['name']}"
        answer = {"url": f"{self.url}/{repo_id}"}
        if not repo_id.startswith(f"{USER}/"):
            raise Refusal(403)
        if repo_id in self.repos:
            raise Refusal(409, body=answer)
        self.repos[repo_id] = Repo(asked.get("private") or asked.get("visibility") == "private")
        return answer

    def _on_validate(self, *_):
        return {"errors": [], "warnings": []}

    def _on_auth(self, found, _, repo):
        if not repo.startswith(f"{USER}/"):
            raise Refusal(403)
        return {}

    def _on_info(self, found, _, repo, branch):
        files = self._branch(found, branch or "main")
        siblings = [{"rfilename": name} for name in files]
        return {"id": repo, "private": found.private, "sha": _sha(files), "siblings": siblings}

    def _on_tree(self, found, _, repo, branch, folder):
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self._branch(found, branch).items()
            if name.startswith(folder.lstrip("/"))
        ]

    def _on_branch(self, found, _, repo, branch):
        if branch in found.branches:
            raise Refusal(409)
        found.branches[branch] = dict(found.branches["main"])
        return {}

    def _on_squash(self, found, _, repo, branch):
        found.squashed.append(branch)
        return {}

    def _on_preupload(self, found, body, repo, branch):
        self._branch(found, branch)
        return {
            "files": [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["path"].endswith(_LARGE) else "regular",
                    "shouldIgnore": False,
                }
                for file in json.loads(body)["files"]
            ]
        }

    def _on_batch(self, found, body, repo):
        objects = json.loads(body)["objects"]
        for blob in objects:
            blob["actions"] = {"upload": {"href": f"{self.url}/lfs/{blob['oid']}"}}
        return {"objects": objects}

    def _on_blob(self, _, body, oid):
        self._blobs[hashlib.sha256(body).hexdigest()] = body
        return {}

    def _on_commit(self, found, body, repo, branch):
        self.commit_arrived.set()
        self.may_commit.wait()
        files = dict(self._branch(found, branch))
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._blobs[value["oid"]]
            elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        found.branches[branch] = files
        found.commits.append((branch, files))
        if self.lost_answers:
            self.lost_answers -= 1
            raise Refusal(504)
        return {"commitUrl": f"{self.url}/{repo}/commit/{_sha(files)}", "commitOid": _sha(files)}

    def _on_resolve(self, found, _, repo, branch, name):
        files = self._branch(found, branch)
        if name not in files:
            raise Refusal(404, "EntryNotFound")
        etag = hashlib.sha1(files[name]).hexdigest()
        return files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": _sha(files)}


_REPO = r"(?P<repo>[^/]+/[^/]+)"
_API, _BRANCH = f"/api/models/{_REPO}", r"(?P<branch>[^/]+)"
_ROUTES = {
    "create": ("POST", "/api/repos/create"),
    "validate": ("POST", "/api/validate-yaml"),
    "auth": ("GET", f"{_API}/auth-check/write"),
    "info": ("GET", f"{_API}(?:/revision/{_BRANCH})?"),
    "tree": ("GET", f"{_API}/tree/{_BRANCH}(?P<folder>/.*)?"),
    "branch": ("POST", f"{_API}/branch/{_BRANCH}"),
    "squash": ("POST", f"{_API}/super-squash/{_BRANCH}"),
    "preupload": ("POST", f"{_API}/preupload/{_BRANCH}"),
    "commit": ("POST", f"{_API}/commit/{_BRANCH}"),
    "batch": ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch"),
    "blob": ("PUT", r"/lfs/(?P<oid>\w+)"),
    "resolve": ("GET HEAD", f"/{_REPO}/resolve/{_BRANCH}/(?P<name>.+)"),
}
_WRITES = {"create", "auth", "branch", "squash", "preupload", "commit", "batch"}


def _point_client(environment, monkeypatch):
    """The client has read its environment already."""
    import huggingface_hub.hf_api
    import transformers.utils.hub
    from huggingface_hub import close_session, constants

    url = environment["HF_ENDPOINT"]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_TOKEN_PATH": environment["HF_TOKEN_PATH"],
        "HF_HUB_CACHE": environment["HF_HUB_CACHE"],
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
    close_session()


def _sha(files):
    return hashlib.sha1(b"".join(name.encode() + files[name] for name in sorted(files))).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, headers = 200, {}
        try:
            answer = self.server.hub.answer(self.command, urlsplit(self.path).path, token, body)
        except Refusal as refusal:
            status, answer, headers = refusal.status, refusal.body, {"X-Error-Code": refusal.code}
        if isinstance(answer, tuple):
            content, headers = answer
        else:
            content = json.dumps(answer).encode()
            headers["Content-Type"] = "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
