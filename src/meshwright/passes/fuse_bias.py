"""The `fuse_bias` pass, which joins a matmul and the addition of its bias."""

from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.program import Op, Program
from meshwright.ir.rewrite import with_ops_replaced
from meshwright.kernels.linear import linear, linear_with_bias
from meshwright.passes.base import Context, Kind, Pass, Programs, register

aten = torch.ops.aten


@register
class FuseBias(Pass):
    """Joins a matmul and its bias into one kernel, where no collective has come between them.

    Capture splits the two, since a partial result must be reduced before the bias is added.
    """

    name = "fuse_bias"
    kind = Kind.FUSION
    fusion_order = 20

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if _fusions(programs.step) else "no matmul is followed by its bias"

    def run(self, programs: Programs, context: Context) -> Programs:
        return replace(programs, step=with_ops_replaced(programs.step, _fusions(programs.step)))


def _fusions(step: Program) -> dict[Op, list[Op]]:
    """Maps each addition of a bias that can be fused to the op that replaces it."""
    adds = [
        op
        for op in step.ops
        if op.target is aten.add.Tensor and len(op.inputs) == 2 and op.inputs[1].ndim == 1
    ]
    flow, forward = Flow(step) if adds else None, set(step.forward)
    new = {}
    for add in adds:
        result, bias = add.inputs
        matmul = flow and flow.only_reader(result) and flow.made_by(result, linear, aten.mm.default)
        fits = add["alpha"] == 1 and (bias.shape, bias.dtype) == (result.shape[-1:], result.dtype)
        if (
            not matmul
            or not fits
            or add.output.layout != result.layout
            or (matmul in forward) != (add in forward)
        ):
            continue
        if any(extent not in add.extents for extent in matmul.extents):
            continue
        x, weight = matmul.inputs
        if matmul.target is linear:
            new[add] = [add.with_args(linear_with_bias, x=x, weight=weight, bias=bias)]
        else:
            new[add] = [add.with_args(aten.addmm.default, self=bias, mat1=x, mat2=weight)]
    return new
