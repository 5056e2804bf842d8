"""A Hugging Face Hub on loopback, for the real client: repositories, commits, LFS uploads and downloads."""

import base64
import hashlib
import json
import re
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

USER = "tester"
REPO = r"(?P<repo>[^/]+/[^/]+)"
NOT_FOUND = (404, {"error": "Not found"}, {"X-Error-Code": "RepoNotFound"})
NO_ENTRY = (404, {"error": "No such file"}, {"X-Error-Code": "EntryNotFound"})


class StandIn:
    def __init__(self):
        self.url = ""
        self.repos = {}  # id: {path: bytes}
        self.private = {}  # id: bool
        self.requests = []  # (method, path)
        self.refuse = None  # a regex: requests to such paths get 403
        self.faults = []  # (regex, status, headers): each answers the next request to such a path
        self.gated = set()  # ids whose files are listed, and not given
        self.unknown_revisions = {"missing"}
        self.commits = []  # (id, the paths that it changed)
        self.uploaded = []  # (path, bytes) of every file that was ever committed
        self.held = None  # a regex: requests to such paths hang, and then fail
        self.closed = threading.Event()
        self._blobs = {}

    def serve(self, repo_id, folder):
        """Offers a local folder for download."""
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.repos[repo_id] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    def answer(self, method, path, body):
        if self.held and re.search(self.held, path):
            self.closed.wait()
            return 503, {}, {}
        self.requests.append((method, path))
        for fault in self.faults:
            if re.search(fault[0], path):
                self.faults.remove(fault)
                return fault[1], {"error": "A fault of the stand-in"}, fault[2]
        if self.unknown_revisions & set(re.findall("/(?:revision|resolve|tree)/([^/]+)", path)):
            return 404, {"error": "No such revision"}, {"X-Error-Code": "RevisionNotFound"}
        if self.refuse and re.search(self.refuse, path):
            return 403, {"error": "Refused\nby the stand-in"}, {}
        path = re.sub("^/datasets/", "/", path.replace("/api/datasets/", "/api/models/"))
        routes = {
            "/api/repos/create": self._create,
            "/api/validate-yaml": lambda body: (200, {}, {}),
            f"/api/models/{REPO}/preupload/[^/]+": self._preupload,
            f"/api/models/{REPO}/commit/[^/]+": self._commit,
            f"/api/models/{REPO}/auth-check/write": lambda body, repo: (200, {}, {}),
            f"/api/models/{REPO}/tree/[^/]+": self._tree,
            f"/api/models/{REPO}/tree/[^/]+/.+": lambda body, repo: NO_ENTRY,
            f"/api/models/{REPO}/paths-info/[^/]+": self._paths,
            f"/api/models/{REPO}(/revision/[^/]+)?": self._info,
            rf"/{REPO}\.git/info/lfs/objects/batch": self._batch,
            f"/{REPO}/resolve/[^/]+/(?P<name>.+)": self._file,
            "/blobs/(?P<oid>.+)": self._blob,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, path):
                names = match.groupdict()
                return NOT_FOUND if "repo" in names and names["repo"] not in self.repos else route(body, **names)
        return NOT_FOUND

    def _sha(self, repo):
        return hashlib.sha1(json.dumps({name: _oid(data) for name, data in self.repos[repo].items()}).encode())

    def _create(self, body):
        asked = json.loads(body)
        repo = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if repo in self.repos else 200
        if status == 200:
            self.repos[repo] = {}
            self.private[repo] = asked.get("visibility") == "private" or bool(asked.get("private"))
        return status, {"url": f"{self.url}/{repo}"}, {}

    def _preupload(self, body, repo):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}, {}

    def _batch(self, body, repo):
        objects = json.loads(body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.url}/blobs/{item['oid']}"}}
        return 200, {"transfer": "basic", "objects": objects}, {}

    def _blob(self, body, oid):
        self._blobs[oid] = body
        return 200, {}, {}

    def _commit(self, body, repo):
        header, *lines = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") not in (None, self._sha(repo).hexdigest()):
            return 412, {"error": "A commit has happened since"}, {}
        self.commits.append((repo, [line["value"]["path"] for line in lines]))
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                self.repos[repo][value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                self.repos[repo][value["path"]] = self._blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del self.repos[repo][value["path"]]
                continue
            self.uploaded.append((value["path"], self.repos[repo][value["path"]]))
        sha = self._sha(repo).hexdigest()
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{sha}", "commitOid": sha}, {}

    def _info(self, body, repo):
        siblings = [{"rfilename": name} for name in self.repos[repo]]
        info = {"id": repo, "sha": self._sha(repo).hexdigest(), "private": self.private.get(repo, False)}
        return 200, info | {"siblings": siblings}, {}

    def _tree(self, body, repo):
        return 200, [_entry(name, data) for name, data in self.repos[repo].items()], {}

    def _paths(self, body, repo):
        asked = parse_qs(body.decode()).get("paths", [])
        return 200, [_entry(name, data) for name, data in self.repos[repo].items() if name in asked], {}

    def _file(self, body, repo, name):
        headers = {"X-Repo-Commit": self._sha(repo).hexdigest()}
        if repo in self.gated:
            return 403, {"error": "Gated"}, {"X-Error-Code": "GatedRepo"}
        if name not in self.repos[repo]:
            return 404, {"error": "No such file"}, headers | {"X-Error-Code": "EntryNotFound"}
        return 200, self.repos[repo][name], headers | {"ETag": f'"{_oid(self.repos[repo][name])}"'}


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": _oid(data)}
    if name.endswith(".safetensors"):  # git holds only a pointer to it
        content = hashlib.sha256(data).hexdigest()
        entry |= {"oid": _oid(content.encode()), "lfs": {"oid": content, "size": len(data), "pointerSize": 130}}
    return entry


def _oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def _respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.server.hub.answer(self.command, unquote(urlsplit(self.path).path), body)
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _respond

    def log_message(self, *args):
        pass


@contextmanager
def hub_stand_in():
    """Points this process and its children at a fresh stand-in, with an empty cache and a made-up token."""
    hub = StandIn()
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server,
        tempfile.TemporaryDirectory() as cache,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.hub, hub.url = hub, f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HUB_CACHE": cache, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        for name, value in (settings | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "stand-in"}).items():
            patch.setenv(name, str(value))
        patch.setattr("vl_lightning.hub.RETRY_SECONDS", (0, 0, 0))
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closed.set()
            server.shutdown()
