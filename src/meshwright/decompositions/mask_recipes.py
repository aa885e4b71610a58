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
    """The mask is given, or made by an op that a recipe cannot hold."""


def recipe_of(graph: Graph, mask: Value) -> tuple[tuple[Value, ...], MaskRecipe] | None:
    """The parts and the recipe of a mask with four dims."""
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
    def __init__(self, graph: Graph) -> None:
        self.parts: dict[Value, tuple[Value, Places]] = {}  # By the values that stand for them in `ops`.
        self.ops: list[Op] = []
        self._graph = graph
        self._known: dict[tuple[Value, Places], Value] = {}

    def read(self, value: Value, places: Places) -> Value:
        """`places` may have more dims than the value, which is broadcast from the right."""
        own = zip(places[len(places) - value.ndim :], value.shape)
        key = value, tuple(None if size == 1 else place for place, size in own)
        if key not in self._known:
            self._known[key] = self._made(*key) if {QUERY, KEY} <= set(key[1]) else self._part(*key)
        return self._known[key]

    def _part(self, value: Value, places: Places) -> Value:
        self.parts[stand_in := value.twin()] = value, places
        return stand_in

    def _made(self, value: Value, places: Places) -> Value:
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
        rows, columns = (self._part(self._steps(op.output.shape[dim]), (places[dim],)) for dim in (-2, -1))
        edge = self._apply(aten.add.Tensor, self=rows, other=op["diagonal"], alpha=1)
        outside = aten.gt.Tensor if op.target is aten.tril.default else aten.lt.Tensor
        hidden = self._apply(outside, self=columns, other=edge)
        zero = self._part(self._graph.full(Value((), op.output.dtype), 0), ())
        return self._apply(aten.where.self, condition=hidden, self=zero, other=self.read(op["self"], places))

    def _steps(self, count: Any) -> Value:
        args = {"start": 0, "end": count, "step": 1, "dtype": torch.int64, "device": Symbolic.DEVICE}
        return self._graph.emit(aten.arange.start_step, Value((count,), torch.int64), **args)

    def _apply(self, target: Any, /, **args: Any) -> Value:
        self.ops.append(Op(target, args, (Value((), torch.bool),)))  # A formula keeps no types.
        return self.ops[-1].output
