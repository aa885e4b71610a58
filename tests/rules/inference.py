"""One op's layouts, inferred on its own in either direction, as Paddle's SPMD rules are asked."""

from collections.abc import Sequence
from typing import NamedTuple

from meshwright.errors import RuleError
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import magnitude, product
from meshwright.rules.registry import replicated, rule_for
from meshwright.rules.rule import Dims
from meshwright.rules.strategy import Operand, Strategy, input_layouts, merge, output_layouts, pass_partials


class Inference(NamedTuple):
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    resharded: tuple[int, ...]  # Which of the given layouts had to change.
    strategy: Strategy


def infer_forward(op: Op, layouts: Sequence[Layout], mesh: Mesh) -> Inference:
    """From the inputs' layouts: the layouts in which the op takes them, and those of its outputs."""
    rule = rule_for(op) or replicated(op)
    strategy = merge(rule, _operands(op, rule.inputs, op.inputs, layouts), mesh, Strategy())
    strategy = pass_partials(rule, strategy, layouts, lambda group: True)
    inputs = input_layouts(rule, strategy)
    return Inference(inputs, output_layouts(rule, strategy), _changed(layouts, inputs), strategy)


def infer_backward(op: Op, layouts: Sequence[Layout], mesh: Mesh) -> Inference:
    """From the outputs' layouts: those that the op can give, and the inputs' that give them."""
    rule = rule_for(op) or replicated(op)
    strategy = merge(rule, _operands(op, rule.outputs, op.outputs, layouts), mesh, Strategy())
    outputs = output_layouts(rule, strategy)
    return Inference(input_layouts(rule, strategy), outputs, _changed(layouts, outputs), strategy)


def _operands(
    op: Op, dims: Sequence[Dims], values: Sequence[Value], layouts: Sequence[Layout]
) -> list[Operand]:
    expected, given = [value.ndim for value in values], [len(layout.dims) for layout in layouts]
    if expected != given:
        raise RuleError(f"{op.name} has tensors of {expected} dims, and was given specs of {given} dims.")
    return [Operand(d, layout, magnitude(product(v.shape))) for d, v, layout in zip(dims, values, layouts)]


def _changed(given: Sequence[Layout], needed: Sequence[Layout]) -> tuple[int, ...]:
    return tuple(position for position, (old, new) in enumerate(zip(given, needed)) if old != new)
