"""Grouped matmuls: the rows are sorted by expert, and each group is multiplied by its own expert's weight.

`ends` has the end of each expert's group, as `offs` does for `grouped_mm`.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from meshwright.distributed.host_copies import to_device

ALIGNMENT = 8  # The grouped kernel needs matrix sizes that are multiples of this.


def may_have_grouped_kernel(x: Tensor, *sides: int) -> bool:
    """Whether `grouped_mm` supports the device and dtype of `x`, and matrices with these sizes.

    If not, the host loops over the experts, and so needs its own copy of `ends`.
    """
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and all(side % ALIGNMENT == 0 for side in sides)
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )


def _has_grouped_kernel(*operands: Tensor) -> bool:
    """Whether `grouped_mm` supports these very tensors. Each row must start at a multiple of 16 bytes."""
    return all(
        may_have_grouped_kernel(x, *x.shape[1:])
        and x.numel()
        and 1 in x.stride()[-2:]
        and all(stride == 1 or stride % ALIGNMENT == 0 for stride in x.stride())
        and x.data_ptr() % 16 == 0
        for x in operands
    )


def _runs(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiplies `rows`, which are `[rows, k]`, by their experts' `weights`, which are `[experts, k, n]`."""
    if _has_grouped_kernel(rows, weights):
        result = grouped_mm(rows, weights, offs=to_device(ends, rows.device))
        return result if out is None else out.copy_(result)
    result = rows.new_empty(len(rows), weights.shape[2]) if out is None else out
    if not result.numel():
        return result
    for weight, run in zip(weights, _runs(ends)):
        torch.mm(rows[run], weight, out=result[run])
    return result


def grouped_outer_sum(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns `left.T @ right` over each expert's rows, stacked. An expert with no rows gets zeros."""
    if _has_grouped_kernel(left, right):
        ends = to_device(ends, left.device)
        # On some GPUs the kernel leaves the result of an expert with no rows unwritten.
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return grouped_mm(left.T, right, offs=ends).masked_fill_(is_empty.view(-1, 1, 1), 0)
    if not len(left):
        return left.new_zeros(len(ends), left.shape[1], right.shape[1])
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for total, run in zip(result, _runs(ends)):
        torch.mm(left[run].T, right[run], out=total)
    return result
