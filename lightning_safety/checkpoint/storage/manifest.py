"""The one small file that makes a folder a checkpoint, and says which bytes belong to it."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from lightning_safety.checkpoint.contents import rank_file
from lightning_safety.checkpoint.storage.paths import AnyPath, size_of

MANIFEST = "checkpoint.json"
DATA_PREFIX = "data-"
DATA_PATTERN = DATA_PREFIX + "[0-9a-f]" * 12
FORMAT_VERSION = 1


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
    files: dict[str, dict[str, int]]
    version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def of(cls, path: AnyPath) -> "Manifest":
        if not path.exists():
            raise FileNotFoundError(f"There is no checkpoint at {path}.")
        if not (path / MANIFEST).is_file():
            if any(path.glob(DATA_PATTERN)):
                raise DamagedCheckpointError.at(path, f"its {MANIFEST} is missing")
            raise ValueError(f"{path} is not a checkpoint of fsdp2_safe, which is a folder that holds a {MANIFEST}.")
        try:
            fields = json.loads((path / MANIFEST).read_bytes())
            if fields["version"] <= FORMAT_VERSION:
                return cls(**fields)._checked(path)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError.at(path, f"its {MANIFEST} cannot be read ({error!r})") from None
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
        present = [file.name for file in (path / self.data).glob("*") if file.suffix in (".distcp", ".pkl", ".json")]
        for name in [".metadata", rank_file(self.ranks - 1), *sorted(present), *self.files]:
            if not isinstance(entry := self.files.get(name), dict) or entry.keys() != {"bytes", "crc32"}:
                raise ValueError(f"it lacks the size and checksum of {name}")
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


def fingerprint(file: AnyPath) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}
