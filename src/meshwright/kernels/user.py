"""Runs a user's function, or its backward, as a single op."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.lazy_bits import resolved
from meshwright.errors import RuleError
from meshwright.ir.sizes import Shape
from meshwright.kernels.library import OnCopies, tensors_of, without_draws
from meshwright.torch_internals import OpOverload, pytree


def name_of(function: Any) -> str:
    """Returns the name by which messages refer to a user's op or function."""
    return str(function) if isinstance(function, OpOverload | OnCopies) else function.__name__


@dataclass(frozen=True)
class Opaque:
    """The target of an op that runs a user's function, or its backward, without tracing it.

    Backward runs forward again, because no rule says how the tensors that forward saves are sharded.
    """

    function: Any
    is_backward: bool = False
    is_linear: bool = True  # Whether backward was seen to be linear in its gradients.

    @property
    def label(self) -> str:
        if isinstance(self.function, OpOverload | OnCopies) and not self.is_backward:
            return str(self.function)
        return f"{name_of(self.function)}.{'backward' if self.is_backward else 'forward'}"

    def __call__(
        self,
        leaves: Sequence[Any],
        structure: Any,
        autocast: torch.dtype | None,
        grads: Sequence[Tensor] = (),
        wanted: Sequence[int] = (),
        shapes: Sequence[Shape] | None = None,
    ) -> list[Any]:
        """Returns the function's results or, in backward, its gradients, as new contiguous tensors.

        `leaves` and `structure` are the function's flattened `(args, kwargs)`. `wanted` has the positions,
        among the tensors in `leaves`, of those that get a gradient. If `shapes` is given, the results must
        have them.
        """
        if self.is_backward:
            tensors, found = self.gradients(leaves, structure, autocast, grads, wanted)
            results = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(tensors, found)]
        else:
            results = tensors_of(self.forward(leaves, structure, autocast))
        if shapes is not None and [list(x.shape) for x in results] != list(map(list, shapes)):
            raise RuleError(
                f"{self.label} returned shapes {[list(x.shape) for x in results]}, where the program needs "
                f"{list(map(list, shapes))}. They must follow from its operands' shapes, not their values."
            )
        # The program may overwrite a result in place, so copy any that shares memory with another tensor.
        taken = {x.untyped_storage().data_ptr() for x in tensors_of([*leaves, *grads])}
        owned = []
        for result in results:
            address = result.untyped_storage().data_ptr()
            owned.append((result.clone() if address in taken else resolved(result)).detach().contiguous())
            taken.add(address)
        return owned

    def forward(self, leaves: Sequence[Any], structure: Any, autocast: torch.dtype | None) -> Any:
        """Calls the function, under autocast to the dtype `autocast` if there is one."""
        args, kwargs = pytree.tree_unflatten(list(leaves), structure)
        call = getattr(self.function, "apply", self.function)
        with torch.autocast(tensors_of(leaves)[0].device.type, autocast, enabled=autocast is not None):
            return without_draws(call, *args, **kwargs) if type(call) is OnCopies else call(*args, **kwargs)

    def gradients(
        self,
        leaves: Sequence[Any],
        structure: Any,
        autocast: torch.dtype | None,
        grads: Sequence[Tensor],
        wanted: Sequence[int],
    ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """Runs forward and backward. Returns the `wanted` operands, and their gradients (None if unused)."""
        # Copies, because hand-written backward kernels often write over what they are given.
        own = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        sources = [tensors_of(own)[position].requires_grad_() for position in wanted]
        with torch.enable_grad():
            results = tensors_of(self.forward(own, structure, autocast))
        roots, seeds = zip(*((x, grad.clone()) for x, grad in zip(results, grads) if x.requires_grad))
        return sources, torch.autograd.grad(roots, sources, seeds, allow_unused=True)
