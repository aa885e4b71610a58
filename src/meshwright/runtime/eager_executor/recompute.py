"""Runs a block without saving its activations, and again in backward, with no side effect made twice."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright import torch_internals as internals
from meshwright.capture.python_state import ModuleState
from meshwright.errors import UsageError
from meshwright.runtime.eager.tensor import write_count
from meshwright.trees import map_nested, named_tensors

_WAY_OUT = "or pass recompute='none'."


def can_recompute(block: nn.Module) -> bool:
    """Whether a block may run twice. A hook in it could keep what it sees, so it must not."""
    return not any(map(internals.has_forward_hooks, block.modules()))


class Recomputer:
    """Recomputes blocks, and makes sure that the second run is like the first.

    Until a block's first backward, it keeps copies of the block's arguments and results. That shows whether
    the model writes to the arguments, in which case the copies stay, and whether it has state out of reach.
    """

    def __init__(self) -> None:
        self._checked: set[str] = set()  # The paths of the blocks whose two runs have been compared.
        self._written: set[str] = set()  # Those whose arguments have been written to before backward.

    def call(
        self, path: str, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Returns `call(*args, **kwargs)`. In backward it runs again, on the state that the block had now."""
        # Containers and objects among the arguments, such as a KV cache, are state too.
        holder = nn.ModuleList([block])
        vars(holder).update({f"argument{i}": x for i, x in enumerate((*args, *kwargs.values()))})
        before, runs, checks = ModuleState(holder), itertools.count(), path not in self._checked
        tensors = [(x, write_count(x)) for x in named_tensors((args, kwargs)).values()]
        copies = {id(x): _copy(x) for x, _ in tensors} if checks or path in self._written else {}
        expected: list[Tensor] = []

        def as_they_were() -> Any:
            written = {id(x) for x, count in tensors if write_count(x) != count}
            if not written:
                return args, kwargs
            self._written.add(path)
            if not copies:
                raise UsageError(
                    f"An argument of {path} has been written to in place, so it cannot be recomputed. "
                    f"Write to a clone, {_WAY_OUT}"
                )
            old = {key: copies[key].clone() for key in written}
            return map_nested(lambda _, x: old.get(id(x), x), (args, kwargs))

        def run(*_: Any) -> Any:
            if not next(runs):
                return call(*args, **kwargs)
            with before.revisited():
                positional, named = as_they_were()
                result = call(*positional, **named)
                if checks:
                    _check_same(path, _floats(result), expected)
                    self._checked.add(path)
            return result

        # A weight is passed only so that `checkpoint` learns the device, and keeps its generator's state.
        result = checkpoint(run, next(block.parameters(), None), use_reentrant=False, early_stop=not checks)
        expected += [x.detach().clone() for x in _floats(result)] if checks else []
        return result


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _floats(result: Any) -> list[Tensor]:
    return [x for x in named_tensors(result).values() if x.is_floating_point()]


@torch.no_grad()
def _check_same(path: str, found: list[Tensor], expected: list[Tensor]) -> None:
    """Raises if a block's results differ by more than kernels that add in any order can explain."""
    if [x.shape for x in found] != [x.shape for x in expected] or any(
        (x - y).float().square().sum() > torch.finfo(y.dtype).eps * y.float().square().sum()
        for x, y in zip(found, expected)
    ):
        raise UsageError(
            f"{path} gives other results when it is recomputed, so it reads state that has changed since, "
            f"such as a global or a torch.Generator. Keep that state in an attribute, {_WAY_OUT}"
        )
