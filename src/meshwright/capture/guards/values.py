"""Guards on what a model's Python reads of the batch's integer tensors, such as masks, ids and image grids.

Every rank has those tensors before the step starts, so each call can check such a value as it checks a size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from meshwright.decompositions.graph import run_ops
from meshwright.ir.program import Program
from meshwright.ir.sizes import Bindings, evaluate


@dataclass(frozen=True)
class ValueGuards:
    """Recomputes each value that the model read during capture, and compares it with what it was then."""

    program: Program  # Computes each value that was read, from the batch and the literals.
    literals: Mapping[str, torch.Tensor]
    answers: tuple[Any, ...]  # For each output, its captured contents, or a size expression for a count.

    def bind(self, tensors: Mapping[str, torch.Tensor], sizes: Bindings) -> Bindings | None:
        """Returns `sizes` plus this batch's counts, or None if the model would take another path."""
        given = {**self.literals, **tensors}
        if any(given[port.name].is_meta for port in self.program.inputs):
            return None
        known = {port.value: given[port.name].cpu() for port in self.program.inputs}
        bound, done = dict(sizes), 0
        for port, answer in zip(self.program.outputs, self.answers):
            # Run only as far as this value: a later op may be valid only if this guard holds.
            while port.value not in known:
                run_ops(self.program.forward[done : done + 1], known, lambda x: evaluate(x, bound))
                done += 1
            found = known[port.value]
            if isinstance(answer, torch.Tensor):
                if not torch.equal(found, answer):
                    return None
                continue
            if isinstance(answer, sympy.Symbol):
                bound.setdefault(answer, int(found))
            # PyTorch takes a symbol to be 2 or more. A count expressed by a later one fails the guard.
            is_bound = sympy.sympify(answer).free_symbols <= bound.keys()
            if found < 2 or not is_bound or evaluate(answer, bound) != found:
                return None
        return bound
