"""A loopback stand-in for the Hugging Face Hub, which the real client can use.

    hub = hub_fixture  # from tests.hub import hub_fixture

    def test_something(hub):
        hub.seed("org/rows", {"train.jsonl": "..."}, kind="dataset")

While it serves, this process and its children know no other Hub, and have a scratch cache.
"""

import base64
import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants, hf_api

USER, TOKEN, READ_TOKEN = "tester", "hf_standin_write", "hf_standin_read"
LARGE = (".safetensors", ".gguf", ".parquet", ".model", ".gz")


@dataclass
class Repo:
    private: bool
    commits: list = field(default_factory=list)
    """Oldest first, each as (hash, message, files)."""

    @property
    def sha(self):
        return self.commits[-1][0]

    @property
    def files(self):
        return self.commits[-1][2]

    def commit(self, message, files):
        history = repr([self.commits and self.sha, message, sorted(map(_entry_id, files.items()))])
        self.commits.append((hashlib.sha1(history.encode()).hexdigest(), message, files))


class Refusal(Exception):
    def __init__(self, status, message, code=""):
        self.status, self.message, self.code = status, message, code


class Hub:
    def __init__(self):
        self.url = ""
        self.repos = {}
        """By (kind, id)."""
        self.requests = []
        """Each as (method, path)."""
        self.faults = {}
        """A status to give for any path that holds the key. None drops the connection."""
        self._uploads = {}

    def seed(self, repo_id, files, kind="model", private=False):
        """Commit `files`: a folder, or text or bytes by name."""
        if isinstance(files, str | Path):
            found = filter(Path.is_file, Path(files).rglob("*"))
            files = {file.relative_to(files).as_posix(): file.read_bytes() for file in found}
        repo = self.repos.setdefault((kind, repo_id), Repo(private))
        added = {name: it.encode() if isinstance(it, str) else it for name, it in files.items()}
        repo.commit("Seed", (repo.files if repo.commits else {}) | added)
        return repo

    def repo(self, repo_id, kind="model"):
        return self.repos[kind, repo_id]

    def answer(self, method, target, token, body):
        """JSON, or a file as (bytes, headers)."""
        path, query = unquote(urlsplit(target).path), parse_qs(urlsplit(target).query)
        if token not in (None, TOKEN, READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if path == "/api/whoami-v2":
            if not token:
                raise Refusal(401, "Invalid username or password.")
            role = "write" if token == TOKEN else "read"
            return {"name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            return _validate(json.loads(body)["content"])
        if path == "/api/repos/create":
            return self._create(json.loads(body), token)
        if method == "PUT" and path.startswith("/uploads/"):
            self._uploads[hashlib.sha256(body).hexdigest()] = body
            return {}
        if found := re.fullmatch(r"/api/(model|dataset)s/([^/]+/[^/]+)/?([^/]*)/?(.*)", path):
            return self._api(*found.groups(), query, token, body)
        if found := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)\.git/info/lfs/objects/batch", path):
            _need_write(token, found[2])
            return {"objects": [*map(self._upload_slot, json.loads(body)["objects"])]}
        if found := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            repo = self._find("dataset" if found[1] else "model", found[2], token)
            sha, files = _at(repo, found[3])
            if found[4] not in files:
                raise Refusal(404, "Entry not found", "EntryNotFound")
            etag = _entry_id((found[4], files[found[4]]))[1]
            return files[found[4]], {"X-Repo-Commit": sha, "ETag": f'"{etag}"'}
        raise Refusal(404, "Not found", "RepoNotFound" if "/api/" in path else "EntryNotFound")

    def _find(self, kind, repo_id, token):
        repo = self.repos.get((kind, repo_id))
        if repo is None or (repo.private and not token):
            raise Refusal(404 if token else 401, "Repository not found", "RepoNotFound")
        return repo

    def _create(self, asked, token):
        kind = asked.get("type", "model")
        repo_id = f"{asked['organization'] or USER}/{asked['name']}"
        _need_write(token, repo_id)
        if (kind, repo_id) in self.repos:
            raise Refusal(409, "You already created this repo")
        self.seed(repo_id, {".gitattributes": ""}, kind, asked.get("visibility") == "private")
        return {"url": f"{self.url}/{'datasets/' * (kind == 'dataset')}{repo_id}"}

    def _api(self, kind, repo_id, verb, rest, query, token, body):
        repo = self._find(kind, repo_id, token)
        if verb in ("preupload", "commit") or (verb, rest) == ("auth-check", "write"):
            _need_write(token, repo_id)
        if verb == "auth-check":
            return {}
        revision, _, folder = (rest or "main").partition("/")
        sha, files = _at(repo, revision)
        if verb in ("", "revision"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": repo_id, "sha": sha, "private": repo.private, "siblings": siblings}
            return info | {"cardData": _front_matter(files.get("README.md", b"").decode())}
        if verb == "tree":
            return _tree(files, folder, query.get("recursive", [""])[0].lower() == "true")
        if verb == "paths-info":
            asked = parse_qs(body.decode()).get("paths", [])
            return [entry for entry in _tree(files, "", True) if entry["path"] in asked]
        if verb == "preupload":
            return {"files": [_upload_mode(it["path"], files) for it in json.loads(body)["files"]]}
        if verb == "commit":
            self._commit(repo, [json.loads(line) for line in body.splitlines()])
            return {"commitUrl": f"{self.url}/{repo_id}/commit/{repo.sha}", "commitOid": repo.sha}
        raise Refusal(404, "Not found")

    def _upload_slot(self, asked):
        return asked | {"actions": {"upload": {"href": f"{self.url}/uploads/{asked['oid']}"}}}

    def _commit(self, repo, lines):
        header, files = lines[0]["value"], dict(repo.files)
        if header.get("parentCommit", repo.sha) != repo.sha:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        for key, value in ((line["key"], line["value"]) for line in lines[1:]):
            if key == "deletedFile":
                del files[value["path"]]
            elif key == "lfsFile":
                files[value["path"]] = self._uploads[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        repo.commit(header["summary"], files)


def _need_write(token, repo_id):
    if token != TOKEN or not repo_id.startswith(f"{USER}/"):
        raise Refusal(403 if token else 401, "You don't have the rights to write here")


def _at(repo, revision):
    for sha, _, files in reversed(repo.commits):
        if revision in ("main", sha):
            return sha, files
    raise Refusal(404, "Revision not found", "RevisionNotFound")


def _entry_id(entry):
    name, data = entry
    if name.endswith(LARGE):
        return name, hashlib.sha256(data).hexdigest()
    return name, hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _upload_mode(name, files):
    return {
        "path": name,
        "uploadMode": "lfs" if name.endswith(LARGE) else "regular",
        "shouldIgnore": False,
        "oid": _entry_id((name, files[name]))[1] if name in files else None,
    }


def _tree(files, folder, recursive):
    prefix, entries = f"{folder}/" if folder else "", {}
    for name, data in files.items():
        if name.startswith(prefix):
            oid = _entry_id((name, data))[1]
            entries[name] = {"type": "file", "path": name, "size": len(data), "oid": oid}
            if name.endswith(LARGE):
                entries[name]["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 134}
            while (name := name.rpartition("/")[0]).startswith(prefix) and name:
                entries[name] = {"type": "directory", "path": name, "oid": "0" * 40}
    if folder and not entries:
        raise Refusal(404, "Entry not found", "EntryNotFound")
    return [it for name, it in entries.items() if recursive or "/" not in name[len(prefix) :]]


def _front_matter(card):
    found = re.match(r"---\n(.*?)\n---\n", card, re.DOTALL)
    return yaml.safe_load(found[1]) if found else None


def _validate(card):
    try:
        bases = (_front_matter(card) or {}).get("base_model", [])
    except yaml.YAMLError as error:
        raise Refusal(400, str(error)) from error
    for base in [bases] if isinstance(bases, str) else bases:
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base):
            raise Refusal(400, f'"base_model" with value "{base}" is not valid.')
    return {}


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        hub, headers = self.server.hub, {}
        hub.requests.append((self.command, self.path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        try:
            for part, status in hub.faults.items():
                if part in self.path:
                    raise Refusal(status, "The stand-in was told to fail")
            status, answer = 200, hub.answer(self.command, self.path, token, body)
        except Refusal as refusal:
            status, said = refusal.status, refusal.message
            answer = {"error": said, "errors": [{"message": said}]}
            headers = {"X-Error-Message": " ".join(said.split()), "X-Error-Code": refusal.code}
        if status is None:
            return
        data, headers = answer if type(answer) is tuple else (json.dumps(answer).encode(), headers)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """A Hub at which USER is logged in. `folder` takes the cache."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server,
        pytest.MonkeyPatch.context() as m,
    ):
        hub = server.hub = Hub()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        places = {"HF_HOME": "", "HF_HUB_CACHE": "hub", "HF_TOKEN_PATH": "token"}
        settings = {name: str(Path(folder, place)) for name, place in places.items()}
        # The client reads its environment at import, so this process needs the constants too.
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True}).items():
            m.setenv(name, str(value))
            m.setattr(constants, name, value)
        m.setenv("HF_ENDPOINT", hub.url)
        m.setenv("HF_TOKEN", TOKEN)
        m.delenv("HF_HUB_OFFLINE", raising=False)
        m.setattr(constants, "HF_HUB_OFFLINE", False)
        m.setattr(constants, "ENDPOINT", hub.url)
        m.setattr(constants, "AGENT_HARNESSES_PATH", str(Path(folder, "harnesses.json")))
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        m.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        m.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        _forget_shared_client()
        try:
            yield hub
        finally:
            server.shutdown()
            _forget_shared_client()


def _forget_shared_client():
    if module := sys.modules.get("transformers.utils.hub"):
        module._hf_api = None


@pytest.fixture
def hub_fixture(tmp_path):
    with serving(tmp_path / "hf") as hub:
        yield hub
