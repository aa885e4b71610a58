"""Asks CUDA's autocast what it does with a call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as without_modes

from meshwright.torch_internals.dispatch import schema
from meshwright.torch_internals.tracing import NO_TORCH_FUNCTION, stand_in


@dataclass(frozen=True)
class AutocastPolicy:
    """What autocast does with one kind of call."""

    op: OpOverload  # The overload that autocast calls, which may be one that takes a dtype.
    # Each cast, in order: the operand's position among the call's tensors, and its new dtype.
    casts: tuple[tuple[int, torch.dtype], ...]
    result_dtype: torch.dtype | None


def cuda_autocast_policy(op: OpOverload, named: Mapping[str, Any]) -> AutocastPolicy:
    """Returns what CUDA's autocast, which must be on, does with a call.

    It watches the call on tensors with no data, so it works in a CPU build too.
    """
    positions: dict[int, int] = {}
    casts: list[tuple[int, torch.dtype]] = []

    class Dispatched(Exception):
        pass

    class Blank(torch.Tensor):
        __torch_function__ = NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            if func is not torch.ops.aten.to.dtype:
                raise Dispatched(func, schema(func).bind(args, kwargs or {}).get("dtype"))
            casts.append((positions[id(args[0])], args[1]))
            return blank(args[1])

    def blank(dtype: torch.dtype) -> torch.Tensor:
        tensor = stand_in(Blank, (), (), dtype, torch.device("cuda", 0))
        positions[id(tensor)] = len(positions)
        return tensor

    # In inference mode, a composite op reaches `__torch_dispatch__` without being decomposed.
    with without_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        blanks = pytree.tree_map_only(torch.Tensor, lambda x: blank(x.dtype), dict(named))
        args, kwargs = schema(op).unbind(blanks)
        try:
            op(*args, **kwargs)
        except Dispatched as call:
            return AutocastPolicy(call.args[0], tuple(casts), call.args[1])
    raise AssertionError(f"{op} was not dispatched")
