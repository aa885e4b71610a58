"""Private attributes of tensors and modules."""

from typing import Any

import torch

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def writes_to(tensor: torch.Tensor) -> int:
    """Returns how often the tensor has been written in place, other than through `.data`.

    It works on `meta` too.
    """
    return tensor._version


def same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors share memory. They may be fake, and so have no address."""
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata
