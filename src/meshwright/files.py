"""Helpers for writing files safely."""

import contextlib
import os
import secrets
from pathlib import Path

import numpy as np
import torch

from meshwright.errors import PlanError


def write_atomically(
    path: Path, contents: bytes, *, durable: bool = False, draft_folder: Path | None = None
) -> None:
    """Writes a temporary file and renames it to `path`, so that a reader sees the old file or the new one.

    Several processes may write at once. With `durable`, the file is on disk when this returns. The temporary
    file is made beside `path`, or in `draft_folder`, which must be on the same file system. Raises `OSError`.
    """
    draft = (draft_folder or path.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        draft.write_bytes(contents)
        if durable:
            flush(draft)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    if durable:
        flush(path.parent)


def flush(*paths: Path) -> None:
    """Waits until these files and folders are on disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(text: str, path: Path, what: str) -> None:
    """Writes text to a path that the user gave, or raises a `PlanError` that names `what` was being written.

    A failed write leaves the old file. A symlink is followed, and a pipe or a device is written to directly.
    """
    contents = text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(contents)
        else:
            write_atomically(path.resolve(), contents)
    except OSError as error:
        raise PlanError(f"Cannot write {what} to {path}: {error.strerror}.") from error


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """Returns a tensor's elements as a flat array of bytes on the CPU, in row-major order."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
    # A tensor of one element counts as contiguous whatever its stride.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy()
