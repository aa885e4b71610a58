"""Where temporary files go that may be as large as the data."""

import os
import tempfile
from pathlib import Path

import psutil

_FOR_LARGE_FILES = "/var/tmp"


def scratch_folder() -> str:
    """Returns `$TMPDIR`, or else `/tmp`, or `/var/tmp` on the many systems that keep `/tmp` in memory."""
    is_ours_to_choose = not os.environ.get("TMPDIR") and is_in_memory(tempfile.gettempdir())
    return (
        _FOR_LARGE_FILES
        if is_ours_to_choose and os.access(_FOR_LARGE_FILES, os.W_OK)
        else tempfile.gettempdir()
    )


def is_in_memory(folder: str) -> bool:
    """Whether files in this folder take memory, and not room on a disk."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((kinds[x] for x in (path, *path.parents) if x in kinds), None) in ("tmpfs", "ramfs")
