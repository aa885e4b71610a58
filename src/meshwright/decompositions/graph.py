"""`Graph`, the list of ops that capture builds, and the evaluation of values that are known at capture."""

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
    """Raised when the model's Python reads a tensor's contents, which are not known until the step runs."""


class Graph:
    """The ops recorded so far, with helpers to add more. `current_module` gives the running module's path."""

    def __init__(self, current_module: Callable[[], str]) -> None:
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.literals: dict[Value, torch.Tensor] = {}  # Constant tensors written in the model's code.
        self.ranks: tuple[int, ...] = ()  # The sub-mesh on which new ops are placed, if a hint names one.
        self._current_module = current_module

    def add(
        self,
        target: Any,
        args: Mapping[str, Any],
        outputs: Sequence[Value],
        slots: tuple[int, ...] | None = None,
        draws: tuple[int, ...] = (),
    ) -> Op:
        """Appends and returns a new op, in the current module and on the current sub-mesh."""
        return self.append(
            Op(target, args, tuple(outputs), self._current_module(), slots, draws, ranks=self.ranks)
        )

    def append(self, op: Op) -> Op:
        self.ops.append(op)
        for value in op.outputs:
            self.producers[value] = op
        return op

    def clear(self) -> None:
        """Frees the ops now. Reference cycles would otherwise keep them until the garbage collector runs."""
        self.ops.clear()
        self.producers.clear()

    def emit(self, target: Any, like: Value, /, **args: Any) -> Value:
        """Adds an op with one result, of the shape and dtype of `like`, and returns that result."""
        return self.add(target, args, [like.twin()]).output

    @contextlib.contextmanager
    def placed_on(self, ranks: tuple[int, ...]) -> Iterator[None]:
        """A context manager that places the ops added inside it on the sub-mesh `ranks`."""
        outer, self.ranks = self.ranks, ranks
        try:
            yield
        finally:
            self.ranks = outer

    def place(self, value: Value, ranks: tuple[int, ...]) -> Value:
        """Places the op that produces `value` on a sub-mesh, and returns the value to use from now on.

        If the value is an input, or its op is already placed, a view of it is placed instead.
        """
        maker = self.producers.get(value)
        if maker is None or maker.ranks:
            with self.placed_on(ranks):
                return self.emit(aten.reshape.default, value, self=value, shape=value.shape)
        placed = self.ops[self.ops.index(maker)] = replace(maker, ranks=ranks)
        self.producers.update(dict.fromkeys(placed.outputs, placed))
        return value

    def made_by(self, value: Any, target: Any) -> Op | None:
        """Returns the op that produces `value` if it is a call of `target`, and otherwise None."""
        op = self.producers.get(value) if isinstance(value, Value) else None
        return op if op is not None and op.target is target else None

    def reshape(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        return self.emit(aten.reshape.default, Value(shape, x.dtype), self=x, shape=shape)

    def expand(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        return self.emit(aten.expand.default, Value(shape, x.dtype), self=x, size=shape)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.emit(cast, Value(x.shape, dtype), x=x, dtype=dtype)

    def full(self, like: Value, fill: Any) -> Value:
        args = {"size": like.shape, "fill_value": fill, "dtype": like.dtype, "device": Symbolic.DEVICE}
        return self.emit(aten.full.default, like, **args)

    def is_zero(self, value: Any) -> bool:
        """Whether `value` is the number 0, or a tensor that `full` filled with it."""
        op = self.made_by(value, aten.full.default)
        return op["fill_value"] == 0 if op else not isinstance(value, Value) and value == 0

    def evaluate(
        self, value: Value, known: Mapping[Value, torch.Tensor], concrete: Callable[[Any], Any]
    ) -> torch.Tensor | None:
        """Computes a value from sizes and the `known` tensors.

        Returns None if it depends on any other input, or on a random op.
        """
        needed = {value}
        ops = live_ops(self.ops, needed)
        if any(is_random(op.target) for op in ops):
            return None
        if any(v not in self.producers and v not in known for v in needed):
            return None
        return run_ops(ops, dict(known), concrete)[value]


def run_ops(
    ops: Sequence[Op], known: dict[Value, torch.Tensor], concrete: Callable[[Any], Any]
) -> dict[Value, torch.Tensor]:
    """Runs ops on the CPU, adds their results to `known`, and returns it. `concrete` evaluates a size."""

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return known[leaf]
        return "cpu" if leaf is Symbolic.DEVICE else concrete(leaf)

    for op in ops:
        known.update(zip(op.outputs, run_op(op, argument)))
    return known


def run_op(op: Op, argument: Callable[[Any], Any]) -> list[torch.Tensor]:
    """Calls one op eagerly, and returns its outputs. `argument` gives the real value of each leaf."""
    named = {name: map_leaves(argument, given) for name, given in op.args.items()}
    args, kwargs = schema(op.target).unbind(named) if isinstance(op.target, OpOverload) else ([], named)
    result = op.target(*args, **kwargs)
    return [result] if op.slots is None else [result[slot] for slot in op.slots]
