"""Locks on files, which the kernel releases when their process ends, however it ends.

They use `flock` directly, since the `filelock` package has no shared lock for a reader that may not write.
"""

import contextlib
import errno
import fcntl
import io
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from meshwright.errors import MeshwrightError

_POLL_SECONDS = 0.02
_UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP

_streams: set[io.FileIO] = set()
_streams_guard = threading.Lock()


class LockedError(MeshwrightError):
    """Another process or thread holds a lock. The message names it."""


@contextlib.contextmanager
def locked(file: Path, seconds: float) -> Iterator[None]:
    """Holds the lock that `file` stands for, or raises `LockedError` after waiting for `seconds`.

    The file is made, and removed at the end. One that a killed process left is taken over.
    """
    deadline = time.monotonic() + seconds
    while True:
        with _opened(file, os.O_RDWR | os.O_CREAT) as stream:
            if not _try_lock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB, warn_of=file.parent):
                if time.monotonic() >= deadline:
                    raise LockedError(stream.read(200).decode(errors="replace").strip() or "another process")
            elif _is_at(stream, file):  # Or else its last holder has removed it since we opened it.
                try:
                    with contextlib.suppress(OSError):
                        stream.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
                        stream.truncate()
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        if not stream.closed and _is_at(stream, file):
                            file.unlink()
                return
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Holds a shared lock on a file, if it can be opened. That needs no permission to write."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            _try_lock(stack.enter_context(_opened(file, os.O_RDONLY)), fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def excluding_readers(file: Path) -> Iterator[bool]:
    """Yields whether nobody is `reading` the file. If so, new readers wait until the end."""
    with contextlib.ExitStack() as stack:
        is_free = True
        with contextlib.suppress(OSError):
            stream = stack.enter_context(_opened(file, os.O_RDWR))  # NFS locks only what may be written.
            is_free = _try_lock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield is_free


def _try_lock(stream: io.FileIO, kind: int, warn_of: Path | None = None) -> bool:
    """Returns False if someone else has the lock. On a file system with no locks, nobody has."""
    try:
        fcntl.flock(stream, kind)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if warn_of:
            warnings.warn(
                f"{warn_of} is on a file system with no locks ({error.strerror}), so nothing keeps a second "
                "job out of it. Let only one job use it at a time, or mount it with support for flock.",
                stacklevel=1,
            )
    return True


def _is_at(stream: io.FileIO, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), file.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _opened(file: Path, flags: int) -> Iterator[io.FileIO]:
    """Opens a file that no child process keeps open."""
    with _streams_guard:
        stream = io.FileIO(os.open(file, flags, 0o666), "r+" if flags & os.O_RDWR else "r")
        _streams.add(stream)
    try:
        yield stream
    finally:
        with _streams_guard, contextlib.suppress(OSError):
            _streams.discard(stream)
            stream.close()


def _close_in_child() -> None:
    """Drops a forked child's share of the locks, since a DataLoader's worker may outlive a killed job."""
    while _streams:
        with contextlib.suppress(OSError):
            _streams.pop().close()
    _streams_guard.release()


os.register_at_fork(
    before=_streams_guard.acquire, after_in_parent=_streams_guard.release, after_in_child=_close_in_child
)
