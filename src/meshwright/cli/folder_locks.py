"""Keeps a second `meshwright train` out of the folders that a live one uses."""

import contextlib
from pathlib import Path

from meshwright.checkpoint.locks import LockedError, locked
from meshwright.distributed.launchers import current_launch
from meshwright.errors import DataError

LOCK = ".train.lock"
_SECONDS = 1.0  # A job that has just been killed takes a moment to let go.


class FolderLocks(contextlib.ExitStack):
    """The locks of one run. The process that starts the ranks holds them, or under a launcher rank 0."""

    def __init__(self, by_flag: dict[str, Path | None]) -> None:
        super().__init__()
        self._folders = {flag: folder for flag, folder in by_flag.items() if folder}
        self._held: set[Path] = set()

    def take(self, *, make: bool) -> None:
        """Locks the folders that exist, and with `make` the others too. Call it on every rank."""
        if not self._folders or current_launch().size == 1:
            self._take(make)
            return
        from meshwright.distributed.job import Job

        Job.join().run_on_first(lambda: self._take(make), "Cannot train", DataError)

    def _take(self, make: bool) -> None:
        for flag, folder in self._folders.items():
            try:
                if make and not folder.exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    self.callback(_remove_if_empty, folder)
                if folder.is_dir() and folder.resolve() not in self._held:
                    self.enter_context(locked(folder.resolve() / LOCK, _SECONDS))
                    self._held.add(folder.resolve())
            except LockedError as holder:
                raise DataError(
                    f"{folder} is in use by another `meshwright train` ({holder}). Wait for it to end, stop "
                    f"it, or choose another {flag}."
                ) from None
            except OSError as error:
                raise DataError(f"Cannot write {folder}: {error.strerror}. Choose another {flag}.") from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
