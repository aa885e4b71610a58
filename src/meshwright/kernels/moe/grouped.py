"""Products of rows that are sorted by expert, each run with its own expert's weight."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


def _has_grouped_kernel(*operands: Tensor) -> bool:
    """It takes bf16 whose rows start at multiples of 16 bytes."""
    return all(
        x.is_cuda
        and x.dtype == torch.bfloat16
        and x.numel()
        and 1 in x.stride()[-2:]
        and all(stride == 1 or stride % 8 == 0 for stride in x.stride())
        and all(size % 8 == 0 for size in x.shape[1:])
        and x.data_ptr() % 16 == 0
        for x in operands
    ) and torch.cuda.get_device_capability(operands[0].device) >= (8, 0)


def _runs(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`[rows, k]` times `[experts, k, n]`."""
    if _has_grouped_kernel(rows, weights):
        return grouped_mm(rows, weights, offs=ends)
    result = rows.new_empty(len(rows), weights.shape[2])
    for weight, run in zip(weights, _runs(ends)):
        torch.mm(rows[run], weight, out=result[run])
    return result


def grouped_outer_sum(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each expert, the sum of its rows' outer products, which is zero if it has none."""
    if _has_grouped_kernel(left, right):
        # On some GPUs the kernel leaves the result of an expert with no rows unwritten.
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return grouped_mm(left.T, right, offs=ends).masked_fill_(is_empty.view(-1, 1, 1), 0)
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for total, run in zip(result, _runs(ends)):
        torch.mm(left[run].T, right[run], out=total)
    return result
