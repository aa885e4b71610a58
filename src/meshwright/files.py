"""Writes a plan, a report or a trace."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from meshwright.errors import PlanError


def write_whole(text: str, path: Path, what: str) -> None:
    """A write that fails leaves what was there. A link stays a link, and a pipe or a device is written to."""
    is_special = path.exists() and not path.is_file()
    draft = path if is_special else Path(f"{path.resolve()}.partial")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        if not is_special:
            draft.replace(path.resolve())
    except OSError as error:
        if not is_special:
            with contextlib.suppress(OSError):
                draft.unlink()
        raise PlanError(f"Cannot write {what} to {path}: {error.strerror}.") from error


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    flat = tensor.detach().cpu().resolve_conj().flatten()
    # A tensor of one element counts as contiguous whatever its stride.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy()
