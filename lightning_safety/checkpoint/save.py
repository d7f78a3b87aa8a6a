"""Saving, in the foreground or behind the training loop."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from lightning_safety.checkpoint.contents import Contents
from lightning_safety.checkpoint.storage import folder
from lightning_safety.checkpoint.storage.drafts import Draft, is_unfinished, sweep
from lightning_safety.checkpoint.storage.manifest import BASE, FIRST_VERSION, FORMAT_VERSION, Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath, Url
from lightning_safety.checkpoint.storage.shards import write_shards
from lightning_safety.checkpoint.storage.streams import write_file
from lightning_safety.checkpoint.storage.visibility import make_folder, require_visible
from lightning_safety.compat.torch.sharding.dtensor import local
from lightning_safety.distributed.host_group import HostGroup

log = logging.getLogger(__name__)


def write_checkpoint(path: AnyPath, contents: Contents, hosts: HostGroup) -> None:
    """All ranks write the data of a draft, which rank 0 publishes once every byte is stored."""
    with _explained(path), ExitStack() as cleanup:
        with hosts.fail_together():
            if hosts.rank == 0:
                sweep(path.parent)
                draft = cleanup.enter_context(closing(Draft(path)))
                draft.make_room()
        marker, data = hosts.first(lambda: (draft.folder, draft.data))
        with hosts.fail_together():
            require_visible(marker)
            make_folder(data)  # in a mounted bucket, an empty folder is known to one node alone
            mine = {name: write_file(data / name, content) for name, content in contents.files.items()}
        fingerprints = hosts.gather_to_first(mine | write_shards(data, contents.tensors, hosts))
        with hosts.fail_together():
            if hosts.rank == 0:
                files = {name: entry for of_rank in fingerprints for name, entry in sorted(of_rank.items())}
                layout = hosts.size, contents.model_parallel_size
                version = FORMAT_VERSION if BASE in files else FIRST_VERSION
                manifest = Manifest(data.name, time.time(), contents.step, contents.resumable, *layout, files, version)
                draft.publish(manifest.to_json(), files)
                cleanup.close()


@contextmanager
def _explained(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        needs = (
            "All nodes must be able to reach the store and to write there"
            if isinstance(path, Url)
            else "The folder must be writable, be shared by all nodes, and have room for one more checkpoint"
        )
        raise type(error)(
            f"Could not save the checkpoint {path}: {error}. Earlier checkpoints are intact. {needs}."
        ) from error


class Saver:
    """Saves, links and removals, carried out in the order in which they were asked for.

    While a background save is under way, all that follows is queued behind it. So nothing is removed, and no link
    moves, before its successor is whole, and after a failure nothing more happens at all.
    """

    def __init__(self, hosts: HostGroup, background_hosts: HostGroup) -> None:
        self._hosts, self._background_hosts = hosts, background_hosts
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._last_queued: Future | None = None
        self._buffer: dict[str, torch.Tensor] = {}
        self._buffered_step: int | None = None
        self._to_remove: list[AnyPath] = []
        self.under_way: set[AnyPath] = set()

    def save(self, path: AnyPath, contents: Contents, background: bool) -> None:
        if not background:
            self.wait()
            write_checkpoint(path, contents, self._hosts)
            return
        # ModelCheckpoint saves a step twice in a row, the second time as "last". That must not wait for the first.
        repeated = self._last_queued is not None and self._buffered_step == contents.step
        if not repeated or self._hosts.any([not self._is_buffered(contents.tensors)])[0]:
            self.wait()
            with self._hosts.fail_together():
                self._fill_buffer(contents.tensors)
            self._buffered_step = contents.step
        buffered = replace(contents, tensors={key: self._buffer[key] for key in contents.tensors})
        self.under_way.add(path)
        self._queue(lambda hosts: write_checkpoint(path, buffered, hosts))

    def has(self, path: AnyPath) -> bool:
        """Whether the name is in use. What a kill has left of a first save does not hold on to it."""
        with _explained(path):
            return path in self.under_way or self._hosts.first(lambda: path.exists() and not is_unfinished(path))

    def link(self, path: AnyPath, to: AnyPath) -> None:
        def move_link(hosts: HostGroup) -> None:
            with _explained(path):
                hosts.first(lambda: folder.link(path, to))
            self._remove_unlinked()

        self._run_in_order(move_link)

    def remove(self, path: AnyPath) -> None:
        """Not a collective call, as Lightning's is not: rank 0 alone acts."""

        def remove_unless_linked(_: HostGroup) -> None:
            self._to_remove.append(path)
            self._remove_unlinked()

        if self._hosts.rank == 0:
            self._run_in_order(remove_unless_linked)

    def meet(self) -> None:
        """Have every rank's next ``wait`` outlast rank 0's removals, or it could go on to pick what is about to go."""
        self._run_in_order(HostGroup.barrier)

    def check(self) -> None:
        """Raise a background failure on all ranks at once, as soon as all have seen it. Does not wait for a save."""
        if self._last_queued is not None and not self._hosts.any([not self._last_queued.done()])[0]:
            self.wait()

    def wait(self) -> None:
        """Return when nothing is under way, or raise what went wrong."""
        last, self._last_queued = self._last_queued, None
        try:
            if last is not None:
                last.result()
        finally:
            self.under_way.clear()

    def finish(self) -> None:
        """Wait, and give the buffer back."""
        self.wait()
        self._buffer.clear()

    def _run_in_order(self, work: Callable[[HostGroup], None]) -> None:
        if self._last_queued is None:
            work(self._hosts)
        else:
            self._queue(work)

    def _queue(self, work: Callable[[HostGroup], None]) -> None:
        def run(previous: Future | None) -> None:
            if previous is not None:
                previous.result()
            work(self._background_hosts)

        self._last_queued = self._thread.submit(run, self._last_queued)

    def _remove_unlinked(self) -> None:
        """ModelCheckpoint removes a checkpoint before it moves the "last" link on. That one waits for the link."""
        for path in list(self._to_remove):
            try:
                if folder.is_linked(path):
                    continue
                folder.remove(path)
            except OSError as error:
                log.warning(f"Could not remove the old checkpoint {path}: {error}")
            self._to_remove.remove(path)

    def _fill_buffer(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            if not self._has_room_for(key, tensor):
                self._buffer[key] = torch.empty_like(tensor, device="cpu")
            local(self._buffer[key]).copy_(local(tensor))

    def _is_buffered(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        return all(
            self._has_room_for(key, tensor) and torch.equal(local(self._buffer[key]), local(tensor).cpu())
            for key, tensor in tensors.items()
        )

    def _has_room_for(self, key: str, tensor: torch.Tensor) -> bool:
        room = self._buffer.get(key)
        return room is not None and (room.shape, room.dtype) == (tensor.shape, tensor.dtype)
