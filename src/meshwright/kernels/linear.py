"""N-dimensional matmuls. The program never merges their batch and length dims, so each can be sharded."""

import torch
from torch import Tensor

from meshwright.kernels import onednn


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return linear_with_bias(x, weight, None)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left.T @ right`, with all leading dims flattened. It is the gradient of a weight."""
    left, right = left.flatten(0, -2), right.flatten(0, -2)
    if onednn.is_faster(left, (left.shape[1], right.shape[1])):
        return onednn.outer_sum(left, right)
    return left.T @ right


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.ndim == 2 and onednn.is_faster(left, right.shape):
        return onednn.linear(left, right.T, None)
    return left @ right


def linear_with_bias(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if onednn.is_faster(x, weight.shape) and (bias is None or bias.shape == weight.shape[:1]):
        return onednn.linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)
