"""Proves that a mask which is built from positions alone is causal, or hides nothing, at every size.

Run eagerly, a library such as `transformers` would pass `is_causal=True` instead. Under tracing it cannot
read values, so it builds the mask. We write one element of that mask as a SymPy expression of its position.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from meshwright.decompositions.graph import Graph
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Value
from meshwright.kernels.indexing import Along, index

aten = torch.ops.aten

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "le": lambda a, b: sympy.Ge(sympy.expand(b - a), 0),
    "ge": lambda a, b: sympy.Ge(sympy.expand(a - b), 0),
    "lt": lambda a, b: sympy.Ge(sympy.expand(b - a - 1), 0),
    "gt": lambda a, b: sympy.Ge(sympy.expand(a - b - 1), 0),
    "eq": sympy.Eq,
    "ne": sympy.Ne,
}


class _Unknown(Exception):
    """The value depends on data, or on an op that this module does not analyse."""


@functools.cache
def _position(dim: int) -> sympy.Symbol:
    """Returns the symbol for the index along `dim`, counted from the right as in broadcasting."""
    return sympy.Symbol(f"position{-dim}", integer=True)


def plain_causality(graph: Graph, mask: Value) -> bool | None:
    """Returns True for a square causal mask, False for one that hides nothing, and None for any other."""
    try:
        formula = _formula(graph, mask)
    except _Unknown:
        return None
    if formula == sympy.true:
        return False
    is_causal = formula == sympy.Ge(_position(-2) - _position(-1), 0) and mask.shape[-2] == mask.shape[-1]
    return True if is_causal else None


def _formula(graph: Graph, value: Any) -> Any:
    """Returns an element of an integer or boolean value, as an expression of its position."""
    if not isinstance(value, Value):
        if isinstance(value, float):
            raise _Unknown
        return sympy.sympify(value)
    op = graph.producers.get(value)
    if op is None or value.dtype not in (torch.bool, torch.int64):
        raise _Unknown
    formula = _of_op(op, functools.partial(_formula, graph))
    return formula.xreplace(
        {_position(dim): sympy.S.Zero for dim in range(-value.ndim, 0) if value.shape[dim] == 1}
    )


def _of_op(op: Op, of: Callable[[Any], Any]) -> Any:
    """Returns the expression for an op's result. `of` returns that for one of its arguments."""
    out, name = op.output, op.name.split(".")[1]
    if op.target is aten.full.default:
        return sympy.sympify(bool(op["fill_value"])) if out.dtype == torch.bool else of(op["fill_value"])
    if op.target is aten.arange.start_step:
        return of(op["start"]) + of(op["step"]) * _position(-1)
    if op.target in (aten.expand.default, aten.contiguous.default):
        return of(op["self"])
    if op.target is aten.bitwise_and.Tensor and all(value.dtype == torch.bool for value in op.inputs):
        return sympy.And(of(op["self"]), of(op["other"]))
    if op.target in (aten.cumsum.default, cast) and of(op.inputs[0]) in (sympy.false, sympy.S.Zero):
        return sympy.false if out.dtype == torch.bool else sympy.S.Zero
    if name in _ELEMENTWISE and op.args.get("alpha", 1) == 1 and op.name.startswith("aten."):
        operands = of(op["self"]), of(op["other"])
        if all(isinstance(operand, sympy.Expr) for operand in operands):
            return sympy.sympify(_ELEMENTWISE[name](*operands))
    return _of_rearrangement(op, of)


def _of_rearrangement(op: Op, of: Callable[[Any], Any]) -> Any:
    """Returns the expression for an op that only moves elements, by renaming its operand's positions."""
    out = op.output
    if op.target is aten.reshape.default:
        old, new = (
            {dim: v.shape[dim] for dim in range(-v.ndim, 0) if v.shape[dim] != 1} for v in (op["self"], out)
        )
        if list(old.values()) == list(new.values()):
            return of(op["self"]).xreplace({_position(a): _position(b) for a, b in zip(old, new)})
    elif (
        op.target is aten.slice.Tensor
        and op["step"] == 1
        and isinstance(op["start"], int)
        and op["start"] >= 0
    ):
        along = _position(op["dim"] - out.ndim)
        return of(op["self"]).xreplace({along: along + op["start"]})
    elif op.target is aten.cat.default and len(op.inputs) == 2 and op.inputs[0].shape[op["dim"]] == 1:
        along = _position(op["dim"] - out.ndim)
        joined = of(op.inputs[1]).xreplace({along: along - 1})
        # One expression serves if, extended back to position 0, it also gives the prepended element.
        if joined.xreplace({along: sympy.S.Zero}) == of(op.inputs[0]):
            return joined
    elif op.target is index and len(op["indices"]) == op["x"].ndim and None not in op["indices"]:
        picks = [_position(i.dim - i.ndim) if isinstance(i, Along) else of(i) for i in op["indices"]]
        if all(isinstance(pick, sympy.Symbol) or pick == 0 for pick in picks):  # Others may wrap around.
            return of(op["x"]).xreplace({_position(dim - len(picks)): pick for dim, pick in enumerate(picks)})
    raise _Unknown
