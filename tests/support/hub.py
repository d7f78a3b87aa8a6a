"""A small Hugging Face Hub on this machine's loopback address, which counts the requests that it gets."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    """It has one model. ``main`` moves on to the next of ``commits`` each time that somebody asks for it."""

    def __init__(self, *folders):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {hashlib.sha1(str(folder).encode()).hexdigest(): folder for folder in folders}
        self.url, self.requests, self.failing = f"http://127.0.0.1:{self.server_port}", [], {}

    def resolve(self, revision):
        asked = sum(revision == "main" for _, revision, _ in self.requests)
        return list(self.commits)[min(asked, len(self.commits) - 1)] if revision == "main" else revision


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        found = re.fullmatch(r"/org/model/resolve/(\w+)/(.+)|/api/models/org/model(?:/revision/(\w+))?", self.path)
        if not found:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision, file = found[1] or found[3] or "main", found[2] or ""
        commit = hub.resolve(revision)
        hub.requests.append((self.command, revision, file))
        if status := next((status for part, status in hub.failing.items() if part in file), None):
            return self.answer(status, {"X-Error-Code": "GatedRepo"} if status == 401 else {})
        if not file:
            return self.answer(200, {}, json.dumps({"id": "org/model", "sha": commit}).encode())
        if not (path := hub.commits[commit] / file).exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if revision != commit:
            return self.answer(307, {"Location": f"/org/model/resolve/{commit}/{file}", "X-Repo-Commit": commit})
        body = path.read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(*folders):
    with Hub(*folders) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02]).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def use(url, set_attribute=setattr):
    """As ``HF_ENDPOINT`` would, had it been set before the library was imported."""
    from huggingface_hub import constants, file_download, utils
    from transformers.utils import hub

    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    set_attribute(constants, "ENDPOINT", url)
    set_attribute(constants, "HF_HUB_OFFLINE", False)
    if hasattr(utils, "reset_sessions"):  # before version 1, a session that was made offline stays so
        utils.reset_sessions()
    set_attribute(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for module in (constants, file_download):
        if hasattr(module, "HUGGINGFACE_CO_URL_TEMPLATE"):
            set_attribute(module, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    if hasattr(hub, "hf_api"):
        set_attribute(hub.hf_api(), "endpoint", url)
