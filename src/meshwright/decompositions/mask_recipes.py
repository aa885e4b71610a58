"""Traces a boolean attention mask back to the small tensors that it is built from."""

from typing import Any

import torch

from meshwright.decompositions.graph import Graph
from meshwright.ir.program import Op, Symbolic, Value
from meshwright.kernels.attention.masks import KEY, QUERY, MaskRecipe, Places
from meshwright.kernels.formula import Formula
from meshwright.rules.pointwise import is_elementwise

aten = torch.ops.aten


class _NoRecipe(Exception):
    """The mask is an input, or is computed by an op that a recipe cannot express."""


def recipe_of(graph: Graph, mask: Value) -> tuple[tuple[Value, ...], MaskRecipe] | None:
    """Returns the parts and the recipe that compute a boolean mask with four dims, or None if it has none."""
    if mask.dtype != torch.bool:
        return None
    reader = _RecipeBuilder(graph)
    try:
        result = reader.read(mask, (0, 1, QUERY, KEY))
    except _NoRecipe:
        return None
    parts, places = zip(*reader.parts.values())
    return parts, MaskRecipe(Formula.of(list(reader.parts), reader.ops, [result]), places)


class _RecipeBuilder:
    """Walks back from a mask and copies the ops that compute it.

    It stops at each value that does not vary along both queries and keys, and makes that value a part.
    """

    def __init__(self, graph: Graph) -> None:
        self.parts: dict[Value, tuple[Value, Places]] = {}  # Keyed by their placeholders in `ops`.
        self.ops: list[Op] = []
        self._graph = graph
        self._known: dict[tuple[Value, Places], Value] = {}

    def read(self, value: Value, places: Places) -> Value:
        """Returns the formula's value for `value`, whose dims lie along the scores' dims `places`.

        `places` may be longer than the value's shape, which is then broadcast from the right.
        """
        own = zip(places[len(places) - value.ndim :], value.shape)
        places = tuple(None if size == 1 else place for place, size in own)
        if (value, places) not in self._known:
            build = self._copy_producer if QUERY in places and KEY in places else self._part
            self._known[value, places] = build(value, places)
        return self._known[value, places]

    def _part(self, value: Value, places: Places) -> Value:
        self.parts[placeholder := value.twin()] = value, places
        return placeholder

    def _copy_producer(self, value: Value, places: Places) -> Value:
        """Adds the op that produces `value` to the formula. Views add nothing, and only change the places."""
        op = self._graph.producers.get(value)
        if op is None:
            raise _NoRecipe
        if op.target in (aten.expand.default, aten.contiguous.default):
            return self.read(op["self"], places)
        if op.target is aten.reshape.default:
            old, new = ([size for size in v.shape if size != 1] for v in (op["self"], value))
            if old != new:
                raise _NoRecipe
            kept = (place for place in places if place is not None)
            return self.read(op["self"], tuple(None if n == 1 else next(kept) for n in op["self"].shape))
        if op.target is aten.full.default:
            return self._part(self._graph.full(Value((1,), value.dtype), op["fill_value"]), (None,))
        if op.target in (aten.tril.default, aten.triu.default) and isinstance(op["diagonal"], int):
            return self._triangle(op, places)
        if not is_elementwise(op):
            raise _NoRecipe
        operands = [self.read(operand, places) for operand in op.inputs]
        self.ops.append(op.with_inputs(operands, outputs=(value.twin(),)))
        return self.ops[-1].output

    def _triangle(self, op: Op, places: Places) -> Value:
        """Adds `tril` or `triu` to the formula, as a comparison of row and column numbers."""
        rows, columns = (self._part(self._arange(op.output.shape[dim]), (places[dim],)) for dim in (-2, -1))
        edge = self._apply(aten.add.Tensor, self=rows, other=op["diagonal"], alpha=1)
        outside = aten.gt.Tensor if op.target is aten.tril.default else aten.lt.Tensor
        hidden = self._apply(outside, self=columns, other=edge)
        zero = self._part(self._graph.full(Value((), op.output.dtype), 0), ())
        return self._apply(aten.where.self, condition=hidden, self=zero, other=self.read(op["self"], places))

    def _arange(self, count: Any) -> Value:
        args = {"start": 0, "end": count, "step": 1, "dtype": torch.int64, "device": Symbolic.DEVICE}
        return self._graph.emit(aten.arange.start_step, Value((count,), torch.int64), **args)

    def _apply(self, target: Any, /, **args: Any) -> Value:
        self.ops.append(Op(target, args, (Value((), torch.bool),)))  # A formula ignores shapes and dtypes.
        return self.ops[-1].output
