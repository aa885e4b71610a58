"""N-dimensional matmuls. The program never merges their batch and length dims, so each can be sharded."""

import torch
from torch import Tensor


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left.T @ right`, with all leading dims flattened. It is the gradient of a weight."""
    return left.flatten(0, -2).T @ right.flatten(0, -2)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


def linear_with_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)
