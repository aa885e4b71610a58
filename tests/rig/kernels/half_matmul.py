"""Matmuls of 16-bit operands sum in fp32, as on a GPU. Most CPUs are also many times faster that way."""

import functools

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


def _in_fp32(op, *operands, out=None, **scalars):
    dtype = operands[0].dtype
    # The CPU's kernel refuses operands of different dtypes, as CUDA's does.
    if dtype in (torch.bfloat16, torch.float16) and all(x.dtype == dtype for x in operands):
        operands = [x.float() for x in operands]
    result = op(*operands, **scalars).to(dtype)
    if out is None:
        return result
    if out.dtype != dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
    return out.resize_(result.shape).copy_(result)


for _op in (aten.mm, aten.bmm, aten.addmm):
    stand_in(_op.default, _op.out)(functools.partial(_in_fp32, _op.default))


@stand_in(aten.mm.dtype)
def mm_into(left, right, out_dtype):
    return (left.float() @ right.float()).to(out_dtype)


@stand_in(aten.addmm.dtype_out)
def addmm_into(total, left, right, out_dtype, *, out, **scalars):
    return out.copy_(torch.addmm(total.float(), left.float(), right.float(), **scalars).to(out_dtype))
