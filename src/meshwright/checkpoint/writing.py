"""Writes a save beside the earlier ones, and commits it. Jobs that save to one path take turns.

A new path is built under another name and then renamed, so a path that exists can be loaded.
"""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.checkpoint import folder, locks
from meshwright.checkpoint.archive import Archive, Entries, files_of_rank, write_archive
from meshwright.checkpoint.manifest import DamageError, FileChecksum, Manifest
from meshwright.distributed.collectives import TIMEOUT_VARIABLE, time_limit
from meshwright.distributed.job import Job
from meshwright.errors import CheckpointError
from meshwright.files import flush

_LOCK = ".save.lock"


def write_checkpoint(path: Path, entries: Entries, job: Job) -> None:
    """Writes a checkpoint atomically. Call it on every rank.

    Until the manifest is replaced, and if anything before that fails, `path` holds what it held before.
    """
    failure = f"Cannot save to {path}"

    def on_all_ranks(action: Any) -> Any:
        return job.run_on_all(action, failure, CheckpointError)

    with contextlib.ExitStack() as stack:
        begun = job.run_on_first(lambda: _begin(path, stack), failure, CheckpointError)
        name, is_new = job.all_gather_object(begun)[0] or ("", False)
        archive = (_draft_of(path) if is_new else path) / name
        on_all_ranks(lambda: _check_is_shared(archive))
        on_all_ranks(lambda: write_archive(archive, entries, job.group))
        own = on_all_ranks(lambda: {x.name: FileChecksum.of(x) for x in files_of_rank(archive, job.rank)})
        files = {file: checksum for part in job.all_gather_object(own) for file, checksum in part.items()}

        def finish() -> None:
            _commit(path, archive, Manifest(folder=name, files=files))
            stack.close()  # Before any rank returns, and perhaps exits.

        job.run_on_first(finish, failure, CheckpointError)


@contextlib.contextmanager
def turn_to_write(lock: Path) -> Iterator[None]:
    """Holds a lock, once any other job is done. It gives up before the other ranks give up on this one."""
    seconds = time_limit().total_seconds() / 2
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locks.locked(lock, seconds))
        except locks.LockedError as holder:
            raise CheckpointError(
                f"{holder} is still writing there after {seconds:g} seconds. Give each job its own path, or "
                f"raise {TIMEOUT_VARIABLE}."
            ) from None
        yield


def _draft_of(path: Path) -> Path:
    """Returns the hidden folder in which a new checkpoint is built."""
    return path.with_name(f".{path.name}.partial")


def _draft_lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial.lock")


def _begin(path: Path, stack: contextlib.ExitStack) -> tuple[str, bool]:
    """Makes the subfolder for a save. Returns its name, and whether `path` is new.

    `stack` gets the locks, and the removal of what is left over at the end.
    """
    name, draft = f"save-{secrets.token_hex(6)}", _draft_of(path)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(turn_to_write(_draft_lock_of(path)))
            if not path.exists():
                shutil.rmtree(draft, ignore_errors=True)
                attempt.callback(shutil.rmtree, draft, ignore_errors=True)
                (draft / name).mkdir(parents=True)
                stack.enter_context(attempt.pop_all())
                return name, True
    if not path.is_dir():
        raise CheckpointError("it is a file, and a checkpoint is a folder. Choose another path.")
    stack.enter_context(_locked_and_tidied(path))
    with contextlib.suppress(locks.LockedError, OSError):
        if draft.exists() or _draft_lock_of(path).exists():  # A first save was killed, or is under way.
            with locks.locked(_draft_lock_of(path), 0):
                shutil.rmtree(draft, ignore_errors=True)
    (path / name).mkdir()
    return name, False


@contextlib.contextmanager
def _locked_and_tidied(path: Path) -> Iterator[None]:
    with turn_to_write(path / _LOCK):
        folder.remove_leftovers(path)
        try:
            yield
        finally:
            folder.remove_leftovers(path)


def _check_is_shared(archive: Path) -> None:
    if not archive.is_dir():
        raise CheckpointError(
            "this rank does not see the folder that rank 0 made. Give every rank the same path, on a file "
            "system that all of them share."
        )


def _commit(path: Path, archive: Path, manifest: Manifest) -> None:
    """Makes `archive`, which is in `path` or in its draft, the current save, if all of it is there."""
    try:
        manifest.check_sizes(archive)
        manifest.check_covers(Archive(archive))
    except (DamageError, FileNotFoundError) as error:
        raise CheckpointError(
            "some of its files were removed or cut short while it was written, so the earlier save stays. "
            "Check the file system, and that nothing else changes the folder."
        ) from error
    if archive.parent == path:
        folder.commit(path, manifest)
    elif path.exists():  # The user made it while we wrote in the background.
        with _locked_and_tidied(path):
            archive.rename(path / archive.name)
            folder.commit(path, manifest)
    else:
        folder.commit(archive.parent, manifest)
        archive.parent.rename(path)
        flush(path.parent)
