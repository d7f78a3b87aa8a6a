"""moto's S3 server on loopback, and a folder that behaves like a mounted bucket."""

import errno
import logging
import os
import sys
import threading
from contextlib import contextmanager
from unittest import mock
from uuid import uuid4

import fsspec


class Store:
    """``url`` is an empty bucket. ``before(method, key)`` sees each request, and fails it by returning a status."""

    def __init__(self, application):
        self._application = application
        self.before = lambda method, key: None

    def new_bucket(self):
        self.before = lambda method, key: None
        self.url = f"s3://bucket-{uuid4().hex[:8]}"
        fsspec.filesystem("s3").mkdir(self.url)
        return self

    def __call__(self, request, respond):
        key = request["PATH_INFO"] + ("?" + request["QUERY_STRING"] if request["QUERY_STRING"] else "")
        if not (status := self.before(request["REQUEST_METHOD"], key)):
            return self._application(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[status]
        respond(f"{status} {code}", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


@contextmanager
def server():
    """Within the block, ``s3://`` means this server, here and on the ranks that are launched."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store(create_backend_app("s3"))
    http = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.server_port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    clients = fsspec.get_filesystem_class("s3")
    with mock.patch.dict(os.environ, variables, clear=True):
        clients.clear_instance_cache()
        try:
            yield store.new_bucket()
        finally:
            clients.clear_instance_cache()
            http.shutdown()


def mount(folder):
    """For the rest of this process, ``folder`` has no renames, links or appends."""

    def refuse(event, arguments):
        appends = event == "open" and arguments[2] & os.O_APPEND
        is_unsupported = appends or event in ("os.rename", "os.symlink", "os.link")
        if is_unsupported and any(str(argument).startswith(str(folder)) for argument in arguments[:2]):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    sys.addaudithook(refuse)
