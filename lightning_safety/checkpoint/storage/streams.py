"""Writing a file from start to end, once and for good, and taking its checksum on the way."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lightning_safety.checkpoint.storage.paths import AnyPath

BLOCK_BYTES = 2**20  # small enough to stay in the processor's cache from the checksum to the write
WRITE_BACK_BYTES = 2**23
Fingerprint = dict[str, int]


class Output:
    """As much of a binary stream as torch's archive writer needs."""

    def __init__(self, stream: IO[bytes], is_on_disk: bool) -> None:
        self.size = self._checksum = self._written_back = 0
        self._stream, self._writes_back = stream, is_on_disk and hasattr(os, "posix_fadvise")

    @property
    def fingerprint(self) -> Fingerprint:
        return {"bytes": self.size, "crc32": self._checksum}

    def write(self, content: bytes | memoryview) -> int:
        view = memoryview(content)
        for start in range(0, len(view), BLOCK_BYTES):
            block = view[start : start + BLOCK_BYTES]
            self._checksum = zlib.crc32(block, self._checksum)
            self._stream.write(block)
            self.size += len(block)
            if self._writes_back and self.size - self._written_back >= WRITE_BACK_BYTES:
                self._start_write_back()
        return len(view)

    def _start_write_back(self) -> None:
        """Have the disk work while we go on, not only at the final sync. This also frees the cache of what it has."""
        self._written_back = self.size
        with suppress(OSError):
            os.posix_fadvise(self._stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def writing(file: AnyPath) -> Iterator[Output]:
    """When the block ends, the bytes are on the disk or in the store."""
    with file.open("wb") as stream:
        yield Output(stream, isinstance(file, Path))
        if isinstance(file, Path):
            stream.flush()
            os.fsync(stream.fileno())


def write_file(file: AnyPath, content: bytes) -> Fingerprint:
    with writing(file) as output:
        output.write(content)
    return output.fingerprint
