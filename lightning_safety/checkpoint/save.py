"""Saving, in the foreground or behind the training loop."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from lightning_safety.checkpoint.contents import Contents
from lightning_safety.checkpoint.storage import folder
from lightning_safety.checkpoint.storage.manifest import Manifest, fingerprint
from lightning_safety.checkpoint.storage.shards import local, write_shards
from lightning_safety.checkpoint.team import Team

log = logging.getLogger(__name__)


def write_checkpoint(path: Path, contents: Contents, team: Team) -> None:
    """All ranks write into a draft, which rank 0 publishes once every byte is on the disk."""
    with _explained(path), ExitStack() as cleanup:
        draft: folder.Draft

        def prepare() -> Path:
            nonlocal draft
            folder.sweep(path.parent)
            draft = folder.Draft(path)
            cleanup.callback(draft.close)
            draft.data.mkdir(parents=True)
            return draft.data

        def write_own_files() -> None:
            folder.require_visible(data)
            for name, content in contents.files.items():
                folder.write_file(data / name, content)

        def publish() -> None:
            files = {name: entry for of_rank in fingerprints for name, entry in sorted(of_rank.items())}
            draft.publish(
                Manifest(data.name, time.time(), contents.step, contents.resumable, team.size, contents.peers, files)
            )
            cleanup.close()

        data = team.first(prepare)
        team.each(write_own_files)
        mine = write_shards(data, contents.tensors, team) | contents.files.keys()
        fingerprints = team.each(lambda: {name: fingerprint(data / name) for name in mine})
        team.first(publish)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(
            f"Could not save the checkpoint {path}: {error}. Earlier checkpoints are intact. The folder must be "
            "writable, be shared by all nodes, and have room for one more checkpoint than is kept."
        ) from error


class Saver:
    """Saves, links and removals, carried out in the order in which they were asked for.

    While a background save is under way, all that follows waits in line behind it. So nothing is removed, and no link
    moves, before its successor is whole, and after a failure nothing more happens at all.
    """

    def __init__(self, team: Team, background_team: Team) -> None:
        self._team, self._background_team = team, background_team
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._last_in_line: Future | None = None
        self._buffer: dict[str, torch.Tensor] = {}
        self._buffered_step: int | None = None
        self._to_remove: list[Path] = []
        self.under_way: set[Path] = set()

    def save(self, path: Path, contents: Contents, background: bool) -> None:
        if not background:
            self.wait()
            write_checkpoint(path, contents, self._team)
            return
        # ModelCheckpoint saves a step twice in a row, the second time as "last". That must not wait for the first.
        repeated = self._last_in_line is not None and self._buffered_step == contents.step
        if not (repeated and all(self._team.gather(self._is_buffered(contents.tensors)))):
            self.wait()
            self._team.each(lambda: self._fill_buffer(contents.tensors))
            self._buffered_step = contents.step
        buffered = replace(contents, tensors={key: self._buffer[key] for key in contents.tensors})
        self.under_way.add(path)
        self._queue(lambda team: write_checkpoint(path, buffered, team))

    def link(self, path: Path, to: Path) -> None:
        def move_link(team: Team) -> None:
            with _explained(path):
                team.first(lambda: folder.link(path, to))
            self._remove_unlinked()

        self._in_turn(move_link)

    def remove(self, path: Path) -> None:
        """Not a collective call, as Lightning's is not: rank 0 alone acts."""

        def remove_unless_linked(_: Team) -> None:
            self._to_remove.append(path)
            self._remove_unlinked()

        if self._team.rank == 0:
            self._in_turn(remove_unless_linked)

    def check(self) -> None:
        """Raise a background failure on all ranks at once, as soon as all have seen it. Does not wait for a save."""
        if self._last_in_line is not None and all(self._team.gather(self._last_in_line.done())):
            self.wait()

    def wait(self) -> None:
        """Return when nothing is under way, or raise what went wrong."""
        last, self._last_in_line = self._last_in_line, None
        try:
            if last is not None:
                last.result()
        finally:
            self.under_way.clear()

    def finish(self) -> None:
        """Wait, and give the buffer back."""
        self.wait()
        self._buffer.clear()

    def _in_turn(self, work: Callable[[Team], None]) -> None:
        if self._last_in_line is None:
            work(self._team)
        else:
            self._queue(work)

    def _queue(self, work: Callable[[Team], None]) -> None:
        def run(previous: Future | None) -> None:
            if previous is not None:
                previous.result()
            work(self._background_team)

        self._last_in_line = self._thread.submit(run, self._last_in_line)

    def _remove_unlinked(self) -> None:
        """ModelCheckpoint removes a checkpoint before it moves the "last" link on. That one waits for the link."""
        for path in [path for path in self._to_remove if not folder.is_linked(path)]:
            self._to_remove.remove(path)
            try:
                folder.remove(path)
            except OSError as error:
                log.warning(f"Could not remove the old checkpoint {path}: {error}")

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
