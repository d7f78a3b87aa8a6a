"""``ckpt_path="last"`` in a folder to which our strategy and another may have taken turns to save."""

from collections.abc import Mapping

from lightning_safety.checkpoint.interop.foreign import is_foreign, read_rest
from lightning_safety.checkpoint.interop.whole import is_ours
from lightning_safety.checkpoint.storage.latest import is_outage, newest
from lightning_safety.checkpoint.storage.manifest import Manifest
from lightning_safety.checkpoint.storage.paths import AnyPath, changed_at, locate


def last_in(folders: Mapping[str, str]) -> tuple[AnyPath | None, list[str]]:
    """What ``newest`` gives, unless another strategy has carried on from there.

    Each folder comes with the pattern of the names of its "last". The other strategy's checkpoint must have been
    written later and have got further: copies get new times, and runs start over.
    """
    ours, passed_over = newest(map(locate, folders))
    if ours is None or not is_ours(ours):
        return ours, passed_over
    try:
        manifest = Manifest.of(ours)
    except (OSError, ValueError) as error:
        if is_outage(ours, error):
            raise
        return ours, passed_over  # for loading to refuse
    ahead = {}
    for path in (path for folder, pattern in folders.items() for path in locate(folder).glob(pattern)):
        try:
            is_later = is_foreign(path) and (written := changed_at(path.resolve())) > manifest.saved_at
            if is_later and read_rest(path).get("global_step", 0) > manifest.step:
                ahead[path] = written
        except (OSError, ValueError) as error:
            if is_outage(path, error):
                raise
            passed_over.append(str(error))
    return max(ahead, key=ahead.__getitem__, default=ours), passed_over
