"""The real values of a trace's tensors, for recording the path that a model takes on its example batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions.graph import Graph, ReadsValues, run_ops
from meshwright.ir.program import Op, Value

_MAX_BYTES = 4 << 30  # Past this, computing the example on a CPU would take too long.


class ExampleValues:
    """Computes a value on the CPU when the model reads it, and keeps what it has computed for later reads."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._bytes = graph, 0
        self._known: dict[Value, Tensor] = {}
        self.inputs: dict[Value, Tensor] = {}  # The tensor that each input stands for.

    def read(self, value: Value, concrete: Callable[[Any], Any]) -> Tensor:
        """Returns a value's contents. Raises `ReadsValues` if some input has none, or they are too large."""
        missing, ops = {value} - self._known.keys(), list[Op]()
        for op in reversed(self._graph.ops):
            if not missing.isdisjoint(op.outputs):
                ops.append(op)
                missing.difference_update(op.outputs)
                missing.update(each for each in op.inputs if each not in self._known)
        made = [each for op in ops for each in op.outputs]
        self._bytes += sum(torch.Size(each.shape).numel() * each.dtype.itemsize for each in (*missing, *made))
        if self._bytes > _MAX_BYTES or any(
            each not in self.inputs or self.inputs[each].is_meta for each in missing
        ):
            raise ReadsValues
        self._known |= {each: self.inputs[each].detach().to("cpu", each.dtype) for each in missing}
        # Draws must not move the generator, or the recorder would think that the model had seeded it.
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            return run_ops(ops[::-1], self._known, concrete)[value]
