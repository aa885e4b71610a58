"""Makes autocast treat CPU tensors as it treats CUDA tensors, so that capturing for a GPU needs no GPU.

The two devices have different rules: for example, CUDA runs layer norm and softmax in fp32. We keep no list
of the rules. Each kind of call is shown to PyTorch's own CUDA autocast once, and its casts are then repeated.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.ir.program import leaves, map_leaves
from meshwright.torch_internals import AutocastPolicy, OpOverload, schema

_OTHER_DEVICE = {"cpu": "cuda", "cuda": "cpu"}
_POLICIES: dict[Hashable, AutocastPolicy] = {}

# Maps (the weight's id, grad mode) to (the weight, its cast). Holding the weight stops its id being reused.
_WeightCasts = dict[tuple[int, bool], tuple[Tensor, Tensor]]


@contextlib.contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Gives CPU autocast the rules of CUDA's, in every thread. Switching either one then switches both."""
    weight_casts: _WeightCasts = {}
    kernels: dict[OpOverload, Any] = dict.fromkeys(
        internals.ops_with_kernel("AutocastCPU"), torch.library.fallthrough_kernel
    )
    for op in internals.ops_with_kernel("AutocastCUDA"):
        kernels[op] = functools.partial(_autocast_kernel, op, weight_casts)
    with internals.overridden(kernels, ("AutocastCPU",)), _one_switch(weight_casts):
        yield


def _autocast_kernel(op: OpOverload, weight_casts: _WeightCasts, *args: Any, **kwargs: Any) -> Any:
    """Replaces an op's CPU autocast kernel: casts the operands as CUDA would, and calls the op."""
    named = schema(op).bind(args, kwargs)
    tensors = [leaf for leaf in leaves(named.values()) if isinstance(leaf, Tensor)]
    policy = _policy(op, named, tensors)
    torch.set_autocast_enabled("cpu", False)
    try:
        for position, dtype in policy.casts:
            tensors[position] = _cast(tensors[position], dtype, weight_casts)
        operands = iter(tensors)
        named = {
            name: map_leaves(lambda leaf: next(operands) if isinstance(leaf, Tensor) else leaf, given)
            for name, given in named.items()
        }
        if policy.result_dtype is not None:
            named["dtype"] = policy.result_dtype
        positional, keywords = schema(policy.op).unbind(named)
        return policy.op(*positional, **keywords)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _policy(op: OpOverload, named: dict[str, Any], tensors: Sequence[Tensor]) -> AutocastPolicy:
    """Returns CUDA's autocast policy for a call, cached by the op and its operands' dtypes."""
    given = tuple(leaf is None for leaf in leaves(named.values()))
    key = op, torch.get_autocast_dtype("cpu"), named.get("dtype"), given, *(x.dtype for x in tensors)
    if key not in _POLICIES:
        _copy_switch("cpu")
        _POLICIES[key] = internals.cuda_autocast_policy(op, named)
    return _POLICIES[key]


def _cast(x: Tensor, dtype: torch.dtype, weight_casts: _WeightCasts) -> Tensor:
    """Casts an operand. As in PyTorch, an fp32 weight is cast to low precision once for all its uses."""
    is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf
    if not is_weight or dtype != torch.get_autocast_dtype("cpu") or not torch.is_autocast_cache_enabled():
        return x.to(dtype)
    key = id(x), torch.is_grad_enabled()
    if key not in weight_casts:
        weight_casts[key] = x, x.to(dtype)
    return weight_casts[key][1]


def _copy_switch(device: str) -> None:
    """Copies the autocast state of "cpu" to "cuda", or the reverse."""
    if other := _OTHER_DEVICE.get(device):
        torch.set_autocast_enabled(other, torch.is_autocast_enabled(device))
        torch.set_autocast_dtype(other, torch.get_autocast_dtype(device))


@contextlib.contextmanager
def _one_switch(weight_casts: _WeightCasts) -> Iterator[None]:
    """Patches `torch.autocast` so that entering or leaving it for "cpu" or "cuda" does so for both.

    Model code such as `torch.autocast("cuda", enabled=False)` then affects CPU tensors too.
    """
    init, enter, leave = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__

    def init_without_gpu(self: Any, device_type: Any, *args: Any, **kwargs: Any) -> None:
        init(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)
        self.device = device_type

    def enter_both(self: Any) -> Any:
        entered = enter(self)
        _copy_switch(self.device)
        return entered

    def leave_both(self: Any, *error: Any) -> Any:
        is_handled = leave(self, *error)
        _copy_switch(self.device)
        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting() == 0:  # That was the outermost one.
            weight_casts.clear()
        return is_handled

    saved = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _OTHER_DEVICE]
    _copy_switch(
        "cpu" if torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda") else "cuda"
    )
    try:
        with mock.patch.multiple(
            torch.autocast, __init__=init_without_gpu, __enter__=enter_both, __exit__=leave_both
        ):
            yield
    finally:
        for device, is_enabled, dtype in saved:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
