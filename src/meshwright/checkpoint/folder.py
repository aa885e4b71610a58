"""A checkpoint's folder: which saves it holds, which is current, and the removal of the others.

    PATH/meshwright.json           The current save's manifest. Replacing it is what commits a save
    PATH/save-0123456789ab/        The current save's archive
    PATH/previous-ba9876543210/    The save before it, with its own manifest inside
    PATH/.save.lock                Exists while a job saves

A reader holds a shared lock on an archive's index, and such an archive is neither renamed nor removed.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from meshwright.checkpoint import locks
from meshwright.checkpoint.archive import INDEX
from meshwright.checkpoint.manifest import MANIFEST, DamageError, Manifest
from meshwright.errors import CheckpointError
from meshwright.files import flush, write_atomically

_SUBFOLDER = re.compile("^(save|previous)-[0-9a-f]{12}$")

_damaged: set[tuple[Path, str]] = set()  # The saves that this process has failed to load.


@dataclass(frozen=True)
class Save:
    """A committed save, and the name that its subfolder has now."""

    subfolder: str
    manifest: Manifest


@dataclass(frozen=True)
class Contents:
    """The saves in a folder."""

    current: Save | None
    previous: Save | None
    fault: str | None  # Why there is no current save.

    @property
    def saves(self) -> list[Save]:
        """The newest first."""
        return [save for save in (self.current, self.previous) if save]


def contents_of(path: Path) -> Contents:
    """Reads a folder's manifests. Raises if the current save is of a newer release."""
    try:
        manifest = Manifest.read(path)
    except DamageError as error:
        return Contents(None, _newest_replaced(path, None), str(error))
    return Contents(Save(manifest.folder, manifest), _newest_replaced(path, manifest.folder), None)


def _newest_replaced(path: Path, current: str | None) -> Save | None:
    """Returns the newest save with a manifest of its own. A save that was never committed has none."""
    saves = []
    for folder in _subfolders(path):
        with contextlib.suppress(CheckpointError, OSError):
            if folder.name != current:
                saves.append(Save(folder.name, Manifest.read(folder)))
    return max(saves, key=lambda save: save.manifest.number, default=None)


def _subfolders(path: Path) -> list[Path]:
    return sorted(folder for folder in path.iterdir() if _SUBFOLDER.match(folder.name))


@contextlib.contextmanager
def held_for_reading(path: Path) -> Iterator[Contents]:
    """Yields the folder's saves, which stay in place until the end, whatever is saved meanwhile."""
    while True:
        contents = contents_of(path)
        with contextlib.ExitStack() as stack:
            for save in contents.saves:
                stack.enter_context(locks.reading(path / save.subfolder / INDEX))
            if contents_of(path) == contents:
                yield contents
                return


def note_damage(path: Path, save: Save, is_damaged: bool) -> None:
    """Records whether a save failed to load, so that the next save does not keep it over a whole one."""
    (_damaged.add if is_damaged else _damaged.discard)((path.resolve(), save.manifest.folder))


def commit(path: Path, manifest: Manifest) -> None:
    """Makes a save in `path` the current one. The caller holds the folder's lock."""
    try:
        contents = contents_of(path)
    except CheckpointError:
        contents = Contents(None, _newest_replaced(path, None), None)
    if contents.current:
        _keep_if_whole(path, contents.current, contents.previous)
    archive = path / manifest.folder
    flush(archive, path)
    # A draft that a crash leaves in the archive's folder is removed with that folder.
    write_atomically(path / MANIFEST, manifest.to_bytes(), durable=True, draft_folder=archive)


def _keep_if_whole(path: Path, save: Save, previous: Save | None) -> None:
    """Gives the current save a manifest of its own, by which it outlasts the next commit."""
    place = path / save.subfolder
    with contextlib.suppress(DamageError, PermissionError):
        if (path, save.subfolder) in _damaged:
            (place / MANIFEST).unlink(missing_ok=True)
        else:
            save.manifest.check_sizes(place)
            own = save.manifest.model_copy(update={"number": previous.manifest.number + 1 if previous else 0})
            write_atomically(place / MANIFEST, own.to_bytes(), durable=True)


def remove_leftovers(path: Path) -> None:
    """Removes all saves but the last two and those being read. The caller holds the folder's lock.

    The older of the two is renamed, so that `save-*` finds only the current one. If the manifest is
    unreadable, all saves stay.
    """
    with contextlib.suppress(CheckpointError, OSError):
        contents = contents_of(path)
        if contents.fault and (path / MANIFEST).exists():
            return
        for folder in _subfolders(path):
            if contents.current and folder.name == contents.current.subfolder:
                continue
            is_kept = contents.previous and folder.name == contents.previous.subfolder
            new_name = folder.name.replace("save-", "previous-")
            if is_kept and folder.name == new_name:
                continue
            with locks.excluding_readers(folder / INDEX) as is_free:
                if not is_free:
                    continue
                if is_kept:
                    folder.rename(path / new_name)
                    continue
                with contextlib.suppress(OSError):
                    (folder / MANIFEST).unlink()
            shutil.rmtree(folder, ignore_errors=True)  # NFS would keep the index while it is open.
