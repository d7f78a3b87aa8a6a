"""``ckpt_path="last"`` in a folder to which our strategy and another have taken turns to save."""

from collections.abc import Iterable
from contextlib import suppress

from lightning_safety.checkpoint.interop.foreign import is_foreign, read_rest
from lightning_safety.checkpoint.storage.manifest import Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath, changed_at


def successor_of(ours: AnyPath, candidates: Iterable[AnyPath]) -> AnyPath | None:
    """The newest of another strategy's that was written later and got further. Copies get new times, so both count."""
    ahead = {}
    for path in candidates:
        with suppress(OSError, ValueError):  # the load names what is wrong with the one that is chosen
            manifest = Manifest.of(ours)
            is_later = is_foreign(path) and (written := changed_at(path.resolve())) > manifest.saved_at
            if is_later and read_rest(path).get("global_step", 0) > manifest.step:
                ahead[path] = written
    return max(ahead, key=ahead.__getitem__, default=None)
