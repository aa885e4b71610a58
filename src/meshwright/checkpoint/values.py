"""Converts plain data to bytes and back, in a form that loads without running any code."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.errors import CheckpointError
from meshwright.runtime.eager.tensor import ShardedTensor
from meshwright.torch_internals import pytree

# Allowed beside what `weights_only` allows: paths, and NumPy arrays of numbers or strings but not of objects.
_HARMLESS: list[Any] = [
    type(Path()),
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64().__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"),
]


def packed(value: Any, name: str) -> bytes:
    """Returns the value as bytes. `name` describes it in errors.

    Raises if `unpacked` would refuse them, so that the user finds out while the run still has the value.
    """
    if any(isinstance(x, Tensor) and not _is_full(x) for x in pytree.tree_leaves(value)):
        raise CheckpointError(
            f"{name} holds tensors that are sharded or withheld. Give whole ones, as mw.full_state_dict does."
        )
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        unpacked(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise CheckpointError(
            f"{name} is not plain data, so loading it could run code. Give numbers, strings, tensors and "
            "arrays, in lists, tuples, sets and dicts, or an object whose state_dict() returns those."
        ) from error
    return stream.getvalue()


def _is_full(tensor: Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return tensor.shard.distribution.is_replicated
    return type(tensor) in (Tensor, nn.Parameter)


def unpacked(contents: bytes) -> Any:
    """Returns the value that `packed` turned into these bytes, with its tensors on the CPU."""
    allowed = torch.serialization.get_safe_globals()  # Leaving the block must not withdraw the user's own.
    with torch.serialization.safe_globals([item for item in _HARMLESS if item not in allowed]):
        return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True)
