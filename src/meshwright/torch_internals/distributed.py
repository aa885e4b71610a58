"""DTensors and process groups."""

from collections.abc import Callable
from typing import Any

import torch


def strided_shard(dim: int, blocks: int) -> Any:
    """Returns the DTensor placement that shards each of a dim's `blocks` separately."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=blocks)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's local shard, or a plain tensor itself, without going through dispatch."""
    return getattr(tensor, "_local_tensor", tensor)


def dtensor_spec(device_mesh: Any, placements: Any, shape: Any, strides: Any, dtype: torch.dtype) -> Any:
    """Returns the record that a DTensor keeps of its mesh, placements and shape."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(device_mesh, placements, TensorMeta(torch.Size(shape), strides, dtype))


class _Absent:
    """Hides an attribute that a class would inherit."""

    def __get__(self, instance: Any, owner: Any) -> Any:
        raise AttributeError


class DTensorParts:
    """Gives a subclass of DTensor the two attributes that DTensor's methods read, computed on demand."""

    __slots__ = ()
    dtensor_local: Callable[[], torch.Tensor]
    dtensor_spec: Callable[[], Any]

    # With these, `torch.compile` would trace the tensor as a stock DTensor. Without, it leaves its ops to it.
    __tensor_flatten__ = __tensor_unflatten__ = _Absent()

    # `torch.utils.swap_tensors` sets every slot, which for these is not needed.
    _local_tensor = property(lambda self: self.dtensor_local(), lambda self, value: None)
    _spec = property(lambda self: self.dtensor_spec(), lambda self, value: None)


def register_dtensor_subclass(cls: Any) -> None:
    """Makes PyTorch call the subclass's own `__torch_dispatch__`, and give it foreach kernels by default."""
    from torch._library.simple_registry import GenericTorchDispatchRuleHolder as Rules
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)
    if torch.__version__ >= "2.13":
        return
    # Earlier releases send a subclass down DTensor's C++ path, unless the op has a rule for that class.
    find, dispatch = Rules.find, cls.__torch_dispatch__.__func__
    Rules.find = lambda rules, kind: dispatch if kind is cls else find(rules, kind)  # type: ignore[assignment]


def completed(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the result of a functional collective as a plain tensor, once it has arrived."""
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor  # type: ignore[attr-defined]


def wait_for_work(results: Any) -> None:
    """Waits for the collective, if these are the results of an op of `torch.distributed`."""
    for result in results if isinstance(results, tuple) else (results,):
        if isinstance(result, torch.ScriptObject) and result._type().name() == "Work":  # type: ignore[attr-defined]
            torch.distributed.Work.unbox(result).wait()


def default_store() -> Any:
    """Returns the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def flat_collectives() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the all-gather and reduce-scatter that work on one flat buffer. Torch 2.13 renamed them."""
    dist: Any = torch.distributed
    if hasattr(dist, "all_gather_single"):
        return dist.all_gather_single, dist.reduce_scatter_single
    return dist.all_gather_into_tensor, dist.reduce_scatter_tensor
