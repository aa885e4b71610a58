"""Programs for the checks of rules, from a function or from one call of an op."""

import torch

from meshwright.ir.program import Op, Program, Value, map_leaves
from meshwright.torch_internals import schema
from meshwright.verification import check_rule as rule_check
from meshwright.verification.check_rule import Recording


def record(function, *operands, training=True):
    """Every floating or complex operand gets a gradient."""
    wanted = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in operands]
    return rule_check.record(function, wanted, training)


def record_call(target, *arguments):
    """One call of an ATen op, as it stands."""
    contents = {}

    def stand_in(leaf):
        if isinstance(leaf, torch.Tensor):
            contents[value := Value(tuple(leaf.shape), leaf.dtype)] = leaf
            return value
        return leaf

    args = {name: map_leaves(stand_in, given) for name, given in schema(target).bind(arguments, {}).items()}
    op = Op(target, args, (stand_in(target(*arguments)),))
    return Recording(Program((), (op,), (), (), {}), list(op.inputs), contents)
