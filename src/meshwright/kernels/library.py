"""Calls of `torch.library` ops, whose code a program cannot see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import UsageError
from meshwright.torch_internals import BUILT_IN_NAMESPACES, OpOverload, pytree, schema


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_library_op(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace not in BUILT_IN_NAMESPACES


def without_draws(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that the program takes to be pure. Its replicas and its recomputation must agree."""
    gpu = next((x.device for x in tensors_of((args, kwargs)) if x.is_cuda), None)

    def state() -> Tensor:
        return torch.cuda.get_rng_state(gpu) if gpu else torch.get_rng_state()

    for _ in range(3):  # Another thread may have drawn meanwhile.
        before, result = state(), function(*args, **kwargs)
        if torch.equal(before, state()):
            return result
    raise UsageError(
        f"{function} draws random numbers, which would differ among the ranks. Draw them outside it and pass "
        "them in, or define it with the tag torch.Tag.nondeterministic_seeded."
    )


@dataclass(frozen=True)
class OnCopies:
    """An op that writes to its arguments, as one that returns their new contents after its own results."""

    op: OpOverload

    def __str__(self) -> str:
        return str(self.op)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        signature = schema(self.op)
        named = signature.bind(args, kwargs)
        copies = {name: pytree.tree_map_only(Tensor, Tensor.clone, named[name]) for name in signature.written}
        positional, keywords = signature.unbind(named | copies)
        return tensors_of([self.op(*positional, **keywords), copies])
