"""The list of ops as it grows, and what can be known of a value without running the model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Symbolic, Value, live_ops, map_leaves
from meshwright.ir.sizes import Shape
from meshwright.rules.factories import is_random
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten


class ReadsValues(Exception):
    """The model's Python asked for something that only running the step can tell."""


class Graph:
    def __init__(self, current_module: Callable[[], str]) -> None:
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.literals: dict[Value, torch.Tensor] = {}  # Tensors that the model's code spells out.
        self.ranks: tuple[int, ...] = ()  # The sub-mesh on which the running call was put.
        self._current_module = current_module

    def add(
        self,
        target: Any,
        args: Mapping[str, Any],
        outputs: Sequence[Value],
        slots: tuple[int, ...] | None = None,
        draws: tuple[int, ...] = (),
    ) -> Op:
        return self.append(
            Op(target, args, tuple(outputs), self._current_module(), slots, draws, ranks=self.ranks)
        )

    def append(self, op: Op) -> Op:
        self.ops.append(op)
        for value in op.outputs:
            self.producers[value] = op
        return op

    def clear(self) -> None:
        """Cycles keep a graph until the collector runs, and planning can use its memory before then."""
        self.ops.clear()
        self.producers.clear()

    def emit(self, target: Any, like: Value, /, **args: Any) -> Value:
        """Add an op whose one result has the shape and dtype of `like`."""
        return self.add(target, args, [like.twin()]).output

    @contextlib.contextmanager
    def placed_on(self, ranks: tuple[int, ...]) -> Iterator[None]:
        outer, self.ranks = self.ranks, ranks
        try:
            yield
        finally:
            self.ranks = outer

    def place(self, value: Value, ranks: tuple[int, ...]) -> Value:
        """Put the op that makes a value on a sub-mesh. An input, which none makes, gets a view."""
        maker = self.producers.get(value)
        if maker is None or maker.ranks:
            with self.placed_on(ranks):
                return self.emit(aten.reshape.default, value, self=value, shape=value.shape)
        placed = self.ops[self.ops.index(maker)] = replace(maker, ranks=ranks)
        self.producers.update(dict.fromkeys(placed.outputs, placed))
        return value

    def made_by(self, value: Any, target: Any) -> Op | None:
        op = self.producers.get(value) if isinstance(value, Value) else None
        return op if op is not None and op.target is target else None

    def reshape(self, x: Value, shape: Shape) -> Value:
        return (
            x
            if x.shape == shape
            else self.emit(aten.reshape.default, Value(shape, x.dtype), self=x, shape=shape)
        )

    def expand(self, x: Value, shape: Shape) -> Value:
        return (
            x
            if x.shape == shape
            else self.emit(aten.expand.default, Value(shape, x.dtype), self=x, size=shape)
        )

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.emit(cast, Value(x.shape, dtype), x=x, dtype=dtype)

    def full(self, like: Value, fill: Any) -> Value:
        args = {"size": like.shape, "fill_value": fill, "dtype": like.dtype, "device": Symbolic.DEVICE}
        return self.emit(aten.full.default, like, **args)

    def is_zero(self, value: Any) -> bool:
        op = self.made_by(value, aten.full.default)
        return op["fill_value"] == 0 if op else not isinstance(value, Value) and value == 0

    def evaluate(
        self, value: Value, known: Mapping[Value, torch.Tensor], concrete: Callable[[Any], Any]
    ) -> torch.Tensor | None:
        """The contents of a value that follows from the known ones and sizes alone."""
        needed = {value}
        ops = live_ops(self.ops, needed)
        if any(is_random(op.target) for op in ops) or any(
            v not in self.producers and v not in known for v in needed
        ):
            return None
        return run_ops(ops, dict(known), concrete)[value]


def run_ops(
    ops: Sequence[Op], known: dict[Value, torch.Tensor], concrete: Callable[[Any], Any]
) -> dict[Value, torch.Tensor]:
    """On the CPU. `known` gains their results, and `concrete` gives the value of a size."""

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return known[leaf]
        return "cpu" if leaf is Symbolic.DEVICE else concrete(leaf)

    for op in ops:
        known.update(zip(op.outputs, run_op(op, argument)))
    return known


def run_op(op: Op, argument: Callable[[Any], Any]) -> list[torch.Tensor]:
    """Call an op once, outside any program. `argument` gives each leaf's contents."""
    named = {name: map_leaves(argument, given) for name, given in op.args.items()}
    args, kwargs = schema(op.target).unbind(named) if isinstance(op.target, OpOverload) else ([], named)
    result = op.target(*args, **kwargs)
    return [result] if op.slots is None else [result[slot] for slot in op.slots]
