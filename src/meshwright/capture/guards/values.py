"""What a model's Python reads of the batch's integers, such as masks, ids and image grids.

Every rank has them before the step starts, so each call can check a reading as it checks a size.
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
    program: Program  # From the batch and literals to each value that was read.
    literals: Mapping[str, torch.Tensor]
    answers: tuple[Any, ...]  # For each, its contents, or the symbol or number that stands for them.

    def bind(self, tensors: Mapping[str, torch.Tensor], sizes: Bindings) -> Bindings | None:
        """`sizes` with the counts that the batch gives, or None if the model would take another path."""
        given = {**self.literals, **tensors}
        if any(given[port.name].is_meta for port in self.program.inputs):
            return None
        known = {port.value: given[port.name].cpu() for port in self.program.inputs}
        bound, done = dict(sizes), 0
        for port, answer in zip(self.program.outputs, self.answers):
            # In the model's order: an op may be valid only after an earlier reading came out as it did.
            while port.value not in known:
                run_ops(self.program.forward[done : (done := done + 1)], known, lambda x: evaluate(x, bound))
            found = known[port.value]
            if isinstance(answer, torch.Tensor):
                if not torch.equal(found, answer):
                    return None
                continue
            if isinstance(answer, sympy.Symbol):
                bound.setdefault(answer, int(found))
            # PyTorch takes a symbol to be 2 or more. A count that is tied to a later one is not followed.
            is_bound = sympy.sympify(answer).free_symbols <= bound.keys()
            if found < 2 or not is_bound or evaluate(answer, bound) != found:
                return None
        return bound
