"""Opens the newest whole save of a checkpoint, the same one on every rank."""

import contextlib
import errno
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.checkpoint import folder
from meshwright.checkpoint.archive import Archive
from meshwright.checkpoint.manifest import MANIFEST, DamageError
from meshwright.distributed.job import Job
from meshwright.errors import CheckpointError

_CALLER_OF_LOAD = 5  # Above this generator are `contextlib`, `_load` and `mw.load`.


@contextlib.contextmanager
def open_checkpoint(path: Path, job: Job) -> Iterator[Archive]:
    """Checks every byte of the current save, and yields its archive. Call it on every rank.

    If that save is damaged, it warns and yields the previous one. No job removes the archive meanwhile.
    """
    failure = f"Cannot load {path}"
    with contextlib.ExitStack() as stack:
        held = job.run_on_first(lambda: _hold(path, stack), failure, CheckpointError)
        contents: Any = job.all_gather_object(held)[0]
        faults = [contents.fault] if contents.fault else []
        for save in contents.saves:
            found = _open(path, save, job)
            folder.note_damage(path, save, isinstance(found, str))
            if isinstance(found, str):
                faults.append(found)
                continue
            if faults:
                warnings.warn(
                    f"The last save in {path} is damaged, so the one before it is loaded. {faults[0]}",
                    stacklevel=_CALLER_OF_LOAD,
                )
            yield found
            return
    advice = "Load an earlier checkpoint, or copy this one again."
    raise CheckpointError(f"{failure}: {' '.join(faults)} {advice}")


def _hold(path: Path, stack: contextlib.ExitStack) -> folder.Contents:
    """Returns the folder's saves, which stay in place until `stack` is closed."""
    if not path.exists():
        raise CheckpointError("there is no such folder.")
    contents = stack.enter_context(folder.held_for_reading(path)) if path.is_dir() else None
    if not contents or not (contents.saves or (path / MANIFEST).exists()):
        raise CheckpointError(
            f"it has no {MANIFEST}, so mw.save did not write it. To start from safetensors, pass their "
            "folder to mw.parallelize as weights=."
        )
    return contents


def _open(path: Path, save: folder.Save, job: Job) -> Archive | str:
    """Returns the save's archive or, if any rank finds it damaged, what is wrong with it."""
    place, manifest, failure = path / save.subfolder, save.manifest, f"Cannot load {path}"
    if len(set(job.all_gather_object(place.is_dir()))) > 1:
        raise CheckpointError(
            f"{failure}: the ranks see different checkpoints. Give every rank the same path."
        )

    def check_files() -> None:
        manifest.check_sizes(place)
        manifest.check_contents(place, job.rank, job.size)

    def read_index() -> Archive:
        manifest.check_covers(archive := Archive(place))
        return archive

    for action in (check_files, read_index):  # The index is read only once its checksum is known to hold.
        result, fault = job.run_on_all(functools.partial(_attempt, action), failure, CheckpointError)
        if first := next(filter(None, job.all_gather_object(fault)), None):
            return first
    return result


def _attempt(action: Any) -> tuple[Any, str | None]:
    """Returns the action's result and None, or None and the damage that it met. Other errors are raised."""
    try:
        return action(), None
    except DamageError as error:
        return None, str(error)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ENOENT):
            raise
        return None, f"One of its files cannot be read: {error}."
