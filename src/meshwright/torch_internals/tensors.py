"""Private attributes of tensors and modules."""

from collections.abc import Callable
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


def wrapper_tensor(cls: type, shape: Any, strides: Any, offset: int, like: torch.Tensor) -> Any:
    """Returns a tensor of class `cls` with no data of its own, and with the dtype and device of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides, offset, dtype=like.dtype, device=like.device
    )


_DATA: Any = torch._C.TensorBase.data
data_of: Callable[[torch.Tensor], torch.Tensor] = _DATA.__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _DATA.__set__


def convert_assigned_data(convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Makes `x.data = y` assign `convert(y)` from now on. PyTorch gives the class of `y` no say in it."""
    torch.Tensor.data = property(data_of, lambda x, y: set_data(x, convert(y)))  # type: ignore[assignment]


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Returns what calls a module, hooks included, when nothing intercepts the call."""
    return module._call_impl


def intercept_calls(module: torch.nn.Module, handler: Callable[..., Any]) -> None:
    """Makes `module(...)` call `handler(...)`, as `Module.compile` does. A copy has no handler."""
    vars(module)["_compiled_call_impl"] = handler


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def saved_buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    """Returns the buffers that are in a model's state dict, without building that."""
    found = (
        buffer
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    )
    return list({id(buffer): buffer for buffer in found}.values())
