"""Detects a custom backward that is not linear in its cotangent, such as one that clips gradients.

Microbatches, the loss scale and the fused loss all run backward at one scale and correct it afterwards, which
is right only if backward is linear.
"""

from collections.abc import Iterable

import torch

from meshwright.errors import PlanError
from meshwright.ir.program import Op, Program, Role, Value
from meshwright.rules.registry import op_info

aten = torch.ops.aten


def first_nonlinear(ops: Iterable[Op], cotangents: Iterable[Value]) -> Op | None:
    """Returns the first op that is known not to be linear in the cotangents, or None.

    `OpInfo.is_nonlinear` knows the usual ways to clip or rescale a gradient. Any other op is taken to be part
    of a true derivative.
    """
    live = set(cotangents)
    zero: set[Value] = set()
    for op in ops:
        if not live.isdisjoint(op.inputs):
            is_nonlinear = op_info(op.target).is_nonlinear
            if is_nonlinear and is_nonlinear(op, live, zero):
                return op
            live.update(op.outputs)
        elif not zero.isdisjoint(op.inputs) or (op.target is aten.full.default and op["fill_value"] == 0):
            zero.update(op.outputs)
    return None


def check_linear(step: Program, feature: str, remedy: str, error: type[PlanError] = PlanError) -> None:
    """Raises `error` if backward is not linear. The message names the `feature` and the `remedy`."""
    if op := first_nonlinear(step.ops, (port.value for port in step.ports(Role.COTANGENT))):
        raise error(
            f"{feature} would change the gradients: {op.name} in the backward of {op.module or 'the model'} "
            f"is not linear in the gradient that it is given. {remedy}"
        )
