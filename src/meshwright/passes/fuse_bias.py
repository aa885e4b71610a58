"""Puts a bias back into its product, where no collective lies between them."""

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
    name = "fuse_bias"
    kind = Kind.FUSION
    fusion_order = 20

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if _fusions(programs.step) else "no product is followed by its bias"

    def run(self, programs: Programs, context: Context) -> Programs:
        return replace(programs, step=with_ops_replaced(programs.step, _fusions(programs.step)))


def _fusions(step: Program) -> dict[Op, list[Op]]:
    adds = [
        op
        for op in step.ops
        if op.target is aten.add.Tensor and len(op.inputs) == 2 and op.inputs[1].ndim == 1
    ]
    flow, forward = Flow(step) if adds else None, set(step.forward)
    new = {}
    for add in adds:
        result, bias = add.inputs
        product = flow and flow.only_reader(result) and flow.made_by(result, linear, aten.mm.default)
        fits = add["alpha"] == 1 and (bias.shape, bias.dtype) == (result.shape[-1:], result.dtype)
        if (
            not product
            or not fits
            or add.output.layout != result.layout
            or (product in forward) != (add in forward)
        ):
            continue
        if any(extent not in add.extents for extent in product.extents):
            continue
        x, weight = product.inputs
        if product.target is linear:
            new[add] = [add.with_args(linear_with_bias, x=x, weight=weight, bias=bias)]
        else:
            new[add] = [add.with_args(aten.addmm.default, self=bias, mat1=x, mat2=weight)]
    return new
