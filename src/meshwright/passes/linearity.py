"""Finds a hand-written backward that is not linear in its cotangent, as one that clips gradients is not.

Microbatches, the loss scale and the fused loss all run backward at one scale, and correct it afterwards.
"""

from collections.abc import Iterable

import torch

from meshwright.errors import PlanError
from meshwright.ir.program import Op, Program, Role, Value
from meshwright.kernels.user import Opaque

aten = torch.ops.aten

_CURVED = {
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "relu", "abs", "sign", "sgn"),
    *("round", "floor", "ceil", "trunc", "tanh", "sigmoid", "exp", "log", "sqrt", "rsqrt", "reciprocal"),
    *("pow", "linalg_vector_norm", "amax", "amin", "max", "min", "topk", "sort", "gt", "ge", "lt", "le"),
}


def first_nonlinear(ops: Iterable[Op], cotangents: Iterable[Value]) -> Op | None:
    """It knows the usual ways to bend a gradient. Any other op is taken for a true derivative."""
    live = set(cotangents)
    zero: set[Value] = set()
    for op in ops:
        if not live.isdisjoint(op.inputs):
            if _bends(op, live, zero):
                return op
            live.update(op.outputs)
        elif not zero.isdisjoint(op.inputs) or (op.target is aten.full.default and op["fill_value"] == 0):
            zero.update(op.outputs)
    return None


def _bends(op: Op, live: set[Value], zero: set[Value]) -> bool:
    if op.target in (aten.add.Tensor, aten.sub.Tensor):
        return not all(term in live or term in zero or term == 0 for term in (op["self"], op["other"]))
    if op.target is aten.mul.Tensor:
        return op["self"] in live and op["other"] in live
    if op.target is aten.div.Tensor:
        return op["other"] in live
    if isinstance(op.target, Opaque):
        return not (op.target.is_backward and op.target.is_linear)
    return op.name.startswith("aten.") and op.name.split(".")[1] in _CURVED


def check_linear(step: Program, feature: str, remedy: str, error: type[PlanError] = PlanError) -> None:
    if op := first_nonlinear(step.ops, (port.value for port in step.ports(Role.COTANGENT))):
        raise error(
            f"{feature} would change the gradients: {op.name} in the backward of {op.module or 'the model'} "
            f"is not linear in the gradient that it is given. {remedy}"
        )
