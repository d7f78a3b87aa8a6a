"""Getting a model's files from the Hugging Face Hub, which allows an account a few thousand requests in five minutes.

One rank asks which commit a branch points to, and all read that commit. The cache can then answer for its files
without a request, so only the first rank to need a file fetches it. None of this is a collective call.
"""

import hashlib
import json
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lightning_safety.compat.torch.distributed import default_collectives_begun
from lightning_safety.compat.torch.store_client import connect, store_address

log = logging.getLogger(__name__)

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
PATIENCE_SECONDS = 60  # with the rank that asks the Hub for all
TURN_SECONDS = 10  # with one that asks for a small file. If the Hub is down, each would take half a minute in turn
_OWN_DOWNLOAD = ("force_download", "gguf_file", "variant")  # with these, transformers would not use our files
_COMMIT = re.compile("[0-9a-f]{40}")

_asked: Counter[str] = Counter()


def at_one_commit(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of ``from_pretrained``, with the commit that the whole job reads as their ``revision``."""
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    if Path(name).exists():
        return dict(options)
    revision = options.get("revision") or "main"
    try:
        repository = _Repository(name, options)
        commit = revision if _COMMIT.fullmatch(revision) else _once_for_the_job(f"{name}@{revision}", repository.commit)
        if not commit or _Repository(name, {**options, "revision": commit}).is_adapter():
            return dict(options)  # transformers would look for the base model at the adapter's commit
    except (HFValidationError, RepositoryNotFoundError, RevisionNotFoundError):
        return dict(options)  # transformers explains these
    if commit != revision:
        repository.remember(revision, commit)
    return {**options, "revision": commit}


def fill_cache(name: str, options: Mapping[str, Any]) -> None:
    """Ahead of transformers' own loading, which would send its requests from every rank."""
    is_pinned = _COMMIT.fullmatch(options.get("revision") or "") and not Path(name).exists()
    if is_pinned and options.get("use_safetensors") is not False and not any(map(options.get, _OWN_DOWNLOAD)):
        weight_files(name, options)


def weight_files(name: str, options: Mapping[str, Any]) -> list[str]:
    """The paths of a model's safetensors files, fetched if need be, or none if it has none."""
    if Path(name).is_dir():
        folder = Path(name, options.get("subfolder") or "")
        return _listed(name, [WEIGHTS_FILE, INDEX_FILE], lambda file: _if_there(folder / file))
    repository = _Repository(name, options)
    # A cache that holds the shards may never have been told that there is no single file.
    has_index = isinstance(repository.cached(INDEX_FILE), str) and not isinstance(repository.cached(WEIGHTS_FILE), str)
    if files := _listed(name, [INDEX_FILE] if has_index else [WEIGHTS_FILE, INDEX_FILE], repository.fetch):
        repository.fetch_optional("generation_config.json")
    return files


def _listed(name: str, candidates: list[str], find: Callable[[str], str | None]) -> list[str]:
    first = next(filter(None, map(find, candidates)), None)
    if first is None or first.endswith(WEIGHTS_FILE):
        return [first] if first else []
    parts = {part: find(part) for part in sorted(set(json.loads(Path(first).read_bytes())["weight_map"].values()))}
    if missing := [part for part, path in parts.items() if path is None]:
        raise FileNotFoundError(f"{name} lacks {missing[0]}, which its index lists. Download or save the model again.")
    return [path for path in parts.values() if path]


def _if_there(path: Path) -> str | None:
    return str(path) if path.is_file() else None


def _once_for_the_job(question: str, ask: Callable[[], str]) -> str:
    """Without a store, or once that has ended with rank 0, each process asks for itself."""
    store = None
    with suppress(OSError, dist.DistError):
        store = connect(address) if (address := store_address()) else None
    with suppress(dist.DistError):
        if store is not None:
            # The job may push a commit between two calls. Since a rank may call alone, a count of calls is not enough.
            question += f"/{default_collectives_begun() if dist.is_initialized() else 0}"
            _asked[question] += 1
            return _agree(store, f"{question}/{_asked[question]}", ask)
    return ask()


def _agree(store: dist.Store, question: str, ask: Callable[[], str]) -> str:
    """The first rank to come asks. If it gets no answer, the others try for themselves, and the first answer holds."""
    answer, asking, failed = (f"hub/{key}/{question}" for key in ("answer", "asking", "failed"))
    deadline = time.monotonic() + PATIENCE_SECONDS * (store.add(asking, 1) > 1)
    while not store.check([answer]):
        if time.monotonic() < deadline and not store.check([failed]):
            time.sleep(0.2)
            continue
        try:
            return store.compare_set(answer, "", commit).decode() if (commit := ask()) else ""
        finally:
            store.set(failed, "")  # which nobody reads once there is an answer
    return store.get(answer).decode()


class _Repository:
    """A model on the Hub, and its copy in this host's cache."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        self._name, self._revision = name, options.get("revision") or "main"
        self._subfolder = options.get("subfolder") or ""
        self._cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        self._folder = f"models--{name.replace('/', '--')}"
        self._is_offline = bool(options.get("local_files_only") or constants.HF_HUB_OFFLINE)
        self._options = {
            key: options[key] for key in ("force_download", "proxies", "token") if options.get(key) is not None
        }

    def commit(self) -> str:
        """What the revision points to, or else what it did when the Hub last answered. Empty without a config."""
        found = re.search(rf"{re.escape(self._folder)}.snapshots.(\w+)", self._download("config.json") or "")
        return found[1] if found else ""

    def is_adapter(self) -> bool:
        """An adapter has no config of its own, or has its own beside a copy of its base model's."""
        if self._is_offline:
            return isinstance(self.cached("adapter_config.json"), str)
        return not self.fetch("config.json") or bool(self.fetch_optional("adapter_config.json"))

    def remember(self, revision: str, commit: str) -> None:
        """A later, offline job finds the files by the branch's name, which only the asking rank's cache knows."""
        reference = self._cache / self._folder / "refs" / revision
        with suppress(OSError):  # the cache may be read-only
            if not (self._is_offline or (reference.exists() and reference.read_text() == commit)):
                reference.parent.mkdir(parents=True, exist_ok=True)
                with self._lock("refs"):
                    (draft := reference.parents[1] / "reference.draft").write_text(commit)
                    draft.replace(reference)

    def cached(self, file: str) -> object:
        """Its path, None if the cache does not know, or another object if the file is known not to exist."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._name, self._path(file), self._cache, self._revision)

    def fetch(self, file: str, patience: float | None = None) -> str | None:
        """Its path, or None if the model has no such file."""
        if self._is_offline or self._options.get("force_download") or not _COMMIT.fullmatch(self._revision):
            return self._download(file)
        if (known := self.cached(file)) is None:
            with self._lock(file, patience):
                known = self.cached(file) or self._download(file)
        return known if isinstance(known, str) else None

    def fetch_optional(self, file: str) -> str | None:
        """A model in the cache must load without the Hub or a token, even if nobody has asked for this file yet."""
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self.fetch(file, TURN_SECONDS)
        except RepositoryNotFoundError:
            return None
        except ConnectionError as error:
            log.warning(f"Going on as if {self._name} had no {file}. {error}")
            return None

    def _path(self, file: str) -> str:
        return f"{self._subfolder}/{file}" if self._subfolder else file

    @contextmanager
    def _lock(self, what: str, patience: float | None = None) -> Iterator[None]:
        """The library's own lock is taken only after each rank has sent its request."""
        from huggingface_hub.utils import WeakFileLock

        folder = self._cache / ".locks" / self._folder
        with ExitStack() as held:
            with suppress(OSError):  # the cache is read-only, or the patience has run out
                folder.mkdir(parents=True, exist_ok=True)
                name = hashlib.sha256(what.encode()).hexdigest()[:16]
                held.enter_context(WeakFileLock(folder / f"{name}.lock", timeout=patience))
            yield

    def _download(self, file: str) -> str | None:
        from huggingface_hub import constants, errors, hf_hub_download

        where: dict[str, Any] = {"revision": self._revision, "cache_dir": self._cache}
        try:
            return hf_hub_download(
                self._name, self._path(file), local_files_only=self._is_offline, **where, **self._options
            )
        except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:
            is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and (self._is_offline or not is_unanswered):
                return None
            if self._is_offline or (isinstance(error, OSError) and error.errno):  # the options, or the disk
                raise
            cause = error.__cause__ or error
            reason = f"{type(cause).__name__}: {' '.join(str(cause).split())}"
            raise ConnectionError(
                f"Could not fetch {file} from the Hub at {constants.ENDPOINT} ({reason}). {self._name} is not a local "
                f"folder, and the file is not in {self._cache}. Try again, or run `hf download {self._name}` where the "
                "Hub can be reached, with an HF_HOME that the job sees, and start the job with HF_HUB_OFFLINE=1."
            ) from error
