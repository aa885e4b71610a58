"""Describes a fused region without its place in a program, so that equal blocks share compiled code."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Symbolic, Value, leaves, map_leaves
from meshwright.ir.sizes import Shape, Size
from meshwright.kernels.loss import elementwise_softmax_loss_backward, softmax_loss_backward
from meshwright.passes.fusable import treatment_of
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import op_info
from meshwright.runtime.opaque import Result, library_op
from meshwright.torch_internals import OpOverload, same_storage, schema


@dataclass(frozen=True)
class _ValueNumber:
    """Refers to a tensor by position: the region's operands come first, and then each op's results."""

    number: int


@dataclass(frozen=True)
class _Number:
    """A bool or float argument, with its `repr` to tell 1.0 from 1 and True, and 0.0 from -0.0."""

    text: str
    value: Any


class _Type(NamedTuple):
    shape: Shape  # Of a rank's shard.
    dtype: torch.dtype


class _RegionOp(NamedTuple):
    target: Any
    args: tuple[tuple[str, Any], ...]
    slots: tuple[int, ...] | None
    results: tuple[_Type, ...]


@dataclass(frozen=True)
class RegionGraph:
    """The ops of a fused region, with numbers in place of values. It is hashable, and compares by content."""

    operands: tuple[_Type, ...]
    nodes: tuple[_RegionOp, ...]
    results: tuple[int, ...]

    @classmethod
    def of(
        cls, operands: Sequence[Value], ops: Sequence[Op], results: Sequence[Value], mesh: Mesh
    ) -> "RegionGraph":
        """Returns the graph of `ops`, which compute `results` from `operands`, on a rank's local shapes."""
        values = [*operands, *(value for op in ops for value in op.outputs)]
        numbers = {value: number for number, value in enumerate(values)}

        def argument(leaf: Any) -> Any:
            if type(leaf) is Value:
                return _ValueNumber(numbers[leaf])
            return _Number(repr(leaf), leaf) if type(leaf) in (bool, float) else leaf

        def types(values: Sequence[Value]) -> tuple[_Type, ...]:
            return tuple(_Type(v.layout.local_shape(v.shape, mesh), v.dtype) for v in values)

        def node(op: Op) -> _RegionOp:
            args = tuple((name, map_leaves(argument, given)) for name, given in op.args.items())
            return _RegionOp(op.target, args, op.slots, types(op.outputs))

        return cls(types(operands), tuple(map(node, ops)), tuple(numbers[value] for value in results))

    def variables(self) -> list[Size]:
        """Returns the size expressions that compiled code takes as arguments.

        Every other size in the region is a polynomial in these, so the compiler can derive it. A size that is
        no polynomial, such as the length of an uneven shard, is itself a variable.
        """
        found = [size for operand in self.operands for size in operand.shape]
        for node in self.nodes:
            found += leaves(given for _, given in node.args)
            if treatment_of(node.target) is Treatment.OPAQUE:
                found += [size for result in node.results for size in result.shape]
        sizes = dict.fromkeys(size for size in found if isinstance(size, sympy.Basic))
        return list(dict.fromkeys(variable for size in sizes for variable in _variables(size)))

    def rounds_on_purpose(self) -> bool:
        """Whether the model casts in order to round, as in `x.half().float()`. Inductor would skip that.

        Casts to the dtype of an operand or of a matmul are only how mixed precision stores values.
        """
        types = [*self.operands, *(result for node in self.nodes for result in node.results)]
        stored = {operand.dtype for operand in self.operands}
        stored |= {node.results[0].dtype for node in self.nodes if op_info(node.target).is_matmul}
        rounded: set[int] = set()
        number = len(self.operands)
        for node in self.nodes:
            read = [x.number for x in leaves(given for _, given in node.args) if type(x) is _ValueNumber]
            if node.target is cast:
                before, after = types[read[0]].dtype, types[number].dtype
                if read[0] in rounded:
                    return True
                if before.is_floating_point and after.is_floating_point and after.itemsize <= before.itemsize:
                    if after not in stored:
                        return True
                    rounded.add(number)
            elif treatment_of(node.target) is Treatment.VIEW and read[0] in rounded:
                rounded.update(range(number, number + len(node.results)))
            number += len(node.results)
        return False

    def run(self, tensors: Sequence[Tensor], sizes: dict[Size, Any], device: torch.device) -> list[Tensor]:
        """Calls the ops in turn, for a tracer to record. `sizes` has the value of each variable."""
        held = list(tensors)

        def argument(leaf: Any) -> Any:
            if type(leaf) is _ValueNumber:
                return held[leaf.number]
            return device if leaf is Symbolic.DEVICE else _literal(substitute(leaf, sizes))

        for node in self.nodes:
            call = _call_opaque if treatment_of(node.target) is Treatment.OPAQUE else _call_traced
            held += call(node, argument)
        results: list[Tensor] = []
        for number in self.results:  # The program assumes that each result has memory of its own.
            is_shared = any(same_storage(held[number], other) for other in (*tensors, *results))
            results.append(held[number].clone() if is_shared else held[number])
        return results


def _is_polynomial(size: sympy.Basic) -> bool:
    is_power = size.is_Pow and size.exp.is_Integer and size.exp > 0
    return bool(size.is_Add or size.is_Mul or is_power) and all(part.is_integer for part in size.args)


def _variables(size: sympy.Basic) -> list[Size]:
    """Returns the subexpressions of which `size` is a polynomial."""
    if _is_polynomial(size):
        return [variable for part in size.args for variable in _variables(part)]
    return [] if size.is_Integer else [size]


def substitute(size: Any, variables: dict[Size, Any]) -> Any:
    """Evaluates a size at the variables' values, which may be `SymInt`s. A non-size is returned as it is."""
    if not isinstance(size, sympy.Basic):
        return size
    if not _is_polynomial(size):
        return int(size) if size.is_Integer else variables[size]
    parts = [substitute(part, variables) for part in size.args]
    if size.is_Add:
        return sum(parts)
    return math.prod(parts if size.is_Mul else [parts[0]] * parts[1])


def _literal(leaf: Any) -> Any:
    return leaf.value if type(leaf) is _Number else leaf


def _call(node: _RegionOp, target: Any, argument: Callable[[Any], Any]) -> list[Tensor]:
    """Calls `target` with the node's arguments, each mapped by `argument`, and returns a list of results."""
    named = {name: map_leaves(argument, given) for name, given in node.args}
    args, kwargs = schema(target).unbind(named) if isinstance(target, OpOverload) else ([], named)
    result = target(*args, **kwargs)
    return [result] if node.slots is None else [result[slot] for slot in node.slots]


def _call_traced(node: _RegionOp, argument: Callable[[Any], Any]) -> list[Tensor]:
    """Calls an op for the tracer to record, in a form with no in-place writes.

    Inductor takes only functional graphs, and some of our kernels write to their own temporaries.
    """
    if node.target is softmax_loss_backward:
        return _call(node, elementwise_softmax_loss_backward, argument)
    is_pure = isinstance(node.target, OpOverload) or node.target is cast
    is_pure = is_pure or treatment_of(node.target) is Treatment.LIBRARY
    return _call(node, node.target if is_pure else torch.func.functionalize(node.target), argument)


def _call_opaque(node: _RegionOp, argument: Callable[[Any], Any]) -> list[Tensor]:
    """Calls an op through `torch.library`, so that the tracer records one node and not its insides."""
    given = list(dict.fromkeys(leaves(argument for _, argument in node.args)))
    slots = [leaf for leaf in given if type(leaf) is _ValueNumber]
    symbolic = [leaf for leaf in given if isinstance(leaf, sympy.Basic)]

    def kernel(tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        known = {**dict(zip(slots, tensors)), **dict(zip(symbolic, sizes))}
        return _call(node, node.target, lambda leaf: known[leaf] if leaf in known else _literal(leaf))

    # Attention kernels return `[batch, heads, length, dim]`, stored as `[batch, length, heads, dim]`.
    results = tuple(
        Result(dtype, (0, 2, 1, 3) if len(shape) == 4 else tuple(range(len(shape))))
        for shape, dtype in node.results
    )
    shapes = [argument(size) for result in node.results for size in result.shape]
    op = library_op(node.target.__name__, node, kernel, results)
    return op(list(map(argument, slots)), list(map(argument, symbolic)), shapes)
