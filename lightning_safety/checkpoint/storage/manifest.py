"""The one small file that makes a folder a checkpoint, and says which bytes belong to it."""

import json
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning_safety.checkpoint.contents import rank_file
from lightning_safety.checkpoint.storage.paths import AnyPath, changed_at, size_of
from lightning_safety.checkpoint.storage.streams import Fingerprint

MANIFEST, MANIFEST_COPY = "checkpoint.json", "checkpoint.copy"
LINK, MOST_LINKS = "link", 8
FOREIGN_REST = "meta.pt"  # what marks a folder of ModelParallelStrategy or FSDPStrategy
FOREIGN_FILES = (FOREIGN_REST, ".metadata", "*.distcp")
DATA_PREFIX = "data-"
DATA_PATTERN = DATA_PREFIX + "[0-9a-f]" * 12
BASE = "base.json"  # names the tensors that are left out
FIRST_VERSION, FORMAT_VERSION = (
    1,
    2,
)  # the second only with a BASE, so that older releases read all others


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are not as they were written."""

    @classmethod
    def at(cls, path: AnyPath, finding: str) -> "DamagedCheckpointError":
        return cls(f"The checkpoint {path} is damaged: {finding}. Restore it from a copy, or use an earlier one.")


@dataclass(frozen=True)
class Manifest:
    """The fields are those of the file, which docs/checkpoints.md describes."""

    data: str
    saved_at: float
    step: int
    resumable: bool
    ranks: int
    peers: int  # the size of a model-parallel group
    files: dict[str, Fingerprint]
    version: int = FIRST_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def of(cls, path: AnyPath, most_links: int = MOST_LINKS) -> "Manifest":
        """Of a pointer, that of the checkpoint that it points to. Either way, the files are in ``path / data``."""
        if not (path / MANIFEST).is_file():
            if not path.exists():
                raise FileNotFoundError(f"There is no checkpoint at {path}.")
            if any(path.glob(DATA_PATTERN)):
                raise DamagedCheckpointError.at(path, f"its {MANIFEST} is missing")
            raise ValueError(f"{path} is not a checkpoint of fsdp2_safe, which is a folder that holds a {MANIFEST}.")
        try:
            fields = stated(path)
            if fields["version"] <= FORMAT_VERSION and not (LINK in fields and most_links):
                return cls(**fields)._checked(path)
            target = path / fields[LINK] if fields["version"] <= FORMAT_VERSION else None
        except DamagedCheckpointError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError.at(path, f"its {MANIFEST} cannot be read ({error!r})") from None
        if target is not None:
            manifest = cls.of(target, most_links - 1)
            return replace(manifest, data=f"{fields[LINK]}/{manifest.data}")
        raise ValueError(
            f"The checkpoint {path} has format version {fields['version']}, and this lightning_safety reads up to "
            f"version {FORMAT_VERSION}. Upgrade lightning-safety."
        )

    def _checked(self, path: AnyPath) -> "Manifest":
        """No checksum covers this file, and whatever it fails to list would be read unverified."""
        kinds = {"data": str, "saved_at": int | float, "resumable": bool, "files": dict}
        if odd := [name for name, value in vars(self).items() if not isinstance(value, kinds.get(name, int))]:
            raise TypeError(f"{odd[0]} is of the wrong type")
        if not 0 < self.peers <= self.ranks:
            raise ValueError(f"it counts {self.ranks} ranks, in model-parallel groups of {self.peers}")
        needed = [".metadata", rank_file(self.ranks - 1), *[BASE] * (self.version > FIRST_VERSION)]
        present = [file.name for file in (path / self.data).glob("*") if file.suffix in (".distcp", ".pkl", ".json")]
        for name in [*needed, *sorted(present), *self.files]:
            if not isinstance(entry := self.files.get(name), dict) or entry.keys() != {"bytes", "crc32"}:
                raise ValueError(f"it lacks the size and checksum of {name}")
        if (path / FOREIGN_REST).is_file() and changed_at(path / FOREIGN_REST) > self.saved_at:
            raise DamagedCheckpointError(
                f"Another strategy has saved into the checkpoint {path}, which now holds two. Delete its {MANIFEST} "
                f"and {self.data} to use the other strategy's, or its {FOREIGN_REST} to use that of fsdp2_safe."
            )
        return self

    def verify(self, path: AnyPath, names: Iterable[str]) -> None:
        """Raise unless each of the named files has the size and the checksum that it was written with."""
        for name in names:
            file, written = path / self.data / name, self.files[name]
            if not file.is_file():
                raise DamagedCheckpointError.at(path, f"{self.data}/{name} is missing")
            if (size := size_of(file)) != written["bytes"]:
                raise DamagedCheckpointError.at(path, f"{self.data}/{name} has {size} bytes, not {written['bytes']}")
            if fingerprint(file) != written:
                raise DamagedCheckpointError.at(path, f"{self.data}/{name} does not match its checksum")


def pointer(data: str, to: str) -> str:
    """The manifest of a folder that stands for another checkpoint. ``to`` is relative to that folder."""
    return json.dumps({"data": data, "saved_at": time.time(), LINK: to, "version": FIRST_VERSION}, indent=1)


def stated(path: AnyPath) -> Any:
    """What the folder's manifest says, unchecked. If a kill has cut it short, the copy that was written before it."""
    try:
        return json.loads((path / MANIFEST).read_bytes())
    except ValueError:
        copies = []
        for file in path.glob(f"{DATA_PATTERN}/{MANIFEST_COPY}"):
            with suppress(ValueError):
                copies.append(json.loads(file.read_bytes()))
        if not copies:
            raise
        return max(copies, key=lambda fields: fields["saved_at"])


def fingerprint(file: AnyPath) -> Fingerprint:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}
