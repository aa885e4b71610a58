"""Helpers for calling users' `torch.library` ops, whose code the compiler cannot see."""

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
    """Whether `target` is an op that a user or another library defined with `torch.library`."""
    return isinstance(target, OpOverload) and target.namespace not in BUILT_IN_NAMESPACES


def without_draws(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, and raises `UsageError` if it used the random number generator.

    The program treats the function as pure, so its replicas and its recomputation must give the same result.
    """
    gpu = next((x.device for x in tensors_of((args, kwargs)) if x.is_cuda), None)

    def state() -> Tensor:
        return torch.cuda.get_rng_state(gpu) if gpu else torch.get_rng_state()

    for _ in range(3):  # Retry, in case it was another thread that used the generator.
        before, result = state(), function(*args, **kwargs)
        if torch.equal(before, state()):
            return result
    raise UsageError(
        f"{function} draws random numbers, which would differ among the ranks. Draw them outside it and pass "
        "them in, or define it with the tag torch.Tag.nondeterministic_seeded."
    )


@dataclass(frozen=True)
class OnCopies:
    """The functional form of an op that mutates its arguments.

    It runs the op on copies of those arguments, and returns the op's own results followed by the copies.
    """

    op: OpOverload

    def __str__(self) -> str:
        return str(self.op)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        signature = schema(self.op)
        named = signature.bind(args, kwargs)
        copies = {name: pytree.tree_map_only(Tensor, Tensor.clone, named[name]) for name in signature.written}
        positional, keywords = signature.unbind(named | copies)
        return tensors_of([self.op(*positional, **keywords), copies])
