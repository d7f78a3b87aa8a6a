"""Places on a disk and in an object store, behind the same few methods of ``pathlib.Path``."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import known_implementations

# Lightning opens a URL as soon as a callback or a logger is built, so the remedy has to be in fsspec's own message.
for _protocol, _package in {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}.items():
    known_implementations[_protocol]["err"] = (
        f"{_protocol}:// needs {_package}. Install it with: pip install {_package}"
    )


@dataclass(frozen=True, order=True)
class Url:
    """A file or folder that fsspec reaches. It has no renames and no links, and ``os`` functions do not take it.

    Every failure is an ``OSError``. Unlike fsspec's ``exists``, no method takes a failing store for an empty one.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, relative: str) -> "Url":
        url = self
        for part in PurePosixPath(relative).parts:
            url = url.parent if part == ".." else Url(f"{url.text.removesuffix('/')}/{part}")
        return url

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        protocol, _, path = self.text.rpartition("://")
        return Url(f"{protocol}://{path.rpartition('/')[0]}")

    def resolve(self) -> "Url":
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> Iterator["Url"]:
        with self._store() as (store, path):
            entries = {entry.strip("/") for entry in store.ls(path, detail=False)} - {path.strip("/")}
        return iter(sorted(self / entry.rpartition("/")[2] for entry in entries))

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in self.iterdir():
                if fnmatchcase(entry.name, first):
                    yield from entry.glob(rest) if rest else [entry]

    @contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        """A stream that is written cannot seek, and its bytes appear only when it is closed."""
        with self._store() as (store, path):
            stream = store.open(path, mode)
        try:
            yield _Stream(stream)  # type: ignore[misc]
        finally:
            with _as_os_errors():
                stream.close()

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self._store() as (store, path):
            return store.cat_file(path, start=start, end=end)

    def write_bytes(self, content: bytes) -> None:
        with self._store() as (store, path):
            store.pipe_file(path, content)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        with self._store() as (store, path):
            if "s3" not in store.protocol:  # which has no folders, and would create a bucket whose name was mistyped
                store.makedirs(path, exist_ok=True)

    def rmdir(self) -> None:
        with self._store() as (store, path):
            if "/" in path.strip("/"):  # never a bucket
                store.rmdir(path)

    def unlink(self) -> None:
        with self._store() as (store, path):
            store.rm_file(path)

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError), self._store() as (store, path):
            return store.info(path)["type"]
        return None

    @contextmanager
    def _store(self) -> Iterator[tuple[Any, str]]:
        store, path = url_to_fs(self.text)
        # Other ranks write here too. Lightning shares this instance, and must not answer from an old listing either.
        if store.dircache.use_listings_cache:
            store.dircache.use_listings_cache = False
            store.invalidate_cache()
        with _as_os_errors():
            yield store, path


AnyPath = Path | Url


def locate(given: str | os.PathLike[str] | Url) -> AnyPath:
    """The place that a user's string means. A URL of this machine's own disk gives a ``Path``."""
    if isinstance(given, Url):
        return given
    if "://" in (text := os.fspath(given)) or text.startswith("file:/"):  # as the Trainer shortens its root's URL
        store, path = url_to_fs(text)
        if not isinstance(store, LocalFileSystem):
            protocol, _, path = text.rpartition("://")
            return Url(f"{protocol}://{'/' * path.startswith('/')}{'/'.join(filter(None, path.split('/')))}")
        text = path
    return Path(text).expanduser().absolute()


def is_taken(path: AnyPath) -> bool:
    """Whether anything has this name, be it a link that leads nowhere."""
    return path.is_symlink() or path.exists()


def is_inside(path: AnyPath, folder: AnyPath) -> bool:
    return folder in path.parents if isinstance(path, Path) else path.text.startswith(f"{folder}/")


def size_of(file: AnyPath) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    with file._store() as (store, path):
        return store.size(path)


def changed_at(path: AnyPath) -> float:
    """The Unix time of the latest write to a file, or to anything in a folder."""
    if isinstance(path, Path):
        return max(each.lstat().st_mtime for each in (path, *(() if path.is_symlink() else path.rglob("*"))))
    with path._store() as (store, name):
        return max((store.modified(file).timestamp() for file in store.find(name)), default=0.0)


def read_range(file: AnyPath, start: int, length: int) -> bytes:
    if isinstance(file, Url):
        return file.read_bytes(start, start + length)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)


def remove_tree(path: AnyPath) -> None:
    """Delete a file, or a folder with all that is in it. It need not exist."""
    if isinstance(path, Url):
        with suppress(FileNotFoundError), path._store() as (store, name):
            if has_magic(name):  # ``rm`` would take it for a pattern, and delete what matches
                for file in store.find(name):
                    store.rm_file(file)
            else:
                store.rm(name, recursive=True)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # in a mounted bucket, a folder vanishes with its last file
        if path.exists():
            shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class _Stream:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return _as_os_errors()(getattr(self._stream, name))


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each store's library has types of its own for a lost connection or missing credentials."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
