"""An on-disk cache for results that are slow to compute."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import platformdirs
import torch

from meshwright.files import write_atomically


@functools.cache
def _code_version() -> bytes:
    """Returns a hash of our source and torch's version, so that a change to either invalidates the cache."""
    digest = hashlib.sha256(torch.__version__.encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def cache_folder() -> Path:
    """Returns `$MESHWRIGHT_CACHE`, or else the user's cache folder for Meshwright."""
    return Path(os.environ.get("MESHWRIGHT_CACHE") or platformdirs.user_cache_dir("meshwright"))


class CacheEntry:
    """One cached text, found by `key` in the subfolder `kind`.

    A cache only saves time, so I/O errors are ignored: an entry that cannot be read is empty.
    """

    def __init__(self, kind: str, key: str) -> None:
        self._path = (
            cache_folder() / kind / f"{hashlib.sha256(_code_version() + key.encode()).hexdigest()}.json"
        )

    def read(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._path.read_bytes()
        return b""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, text.encode())
