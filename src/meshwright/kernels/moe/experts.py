"""The four kernels of a layer of experts. A token's result is a weighted sum over the experts that it chose.

`index` and `weights` are the router's choices and their weights, both `[tokens, choices]`. The kernels pass
each other *rows*, one for each token that a local expert received. The program sees those as
`[tokens, choices, width]`, which is their size when routing is balanced. Only the kernels know their true
number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_device
from meshwright.kernels.formula import Formula
from meshwright.kernels.moe.dispatch import ExpertPlacement, Routes, TokenDispatcher, find_routes
from meshwright.kernels.moe.grouped import ALIGNMENT, grouped_outer_sum, may_have_grouped_kernel


@dataclass(frozen=True)
class Gate:
    """The activation between an expert's two matmuls, such as SwiGLU.

    The first matmul's output has `parts` parts, either concatenated or interleaved. The activation combines
    them element-wise.
    """

    parts: int
    is_interleaved: bool
    forward: Formula  # Takes the parts, and returns the result.
    backward: Formula  # Takes the parts and the result's gradient. Returns the result and their gradients.

    def split(self, hidden: Tensor) -> Sequence[Tensor]:
        if self.is_interleaved:
            return [hidden[:, part :: self.parts] for part in range(self.parts)]
        return hidden.tensor_split(self.parts, 1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if self.is_interleaved:
            return torch.stack(list(parts), 2).flatten(1)
        return torch.cat(list(parts), 1) if self.parts > 1 else parts[0].contiguous()


def _scaled(rows: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `rows * shares` in `dtype`, rounded once and with no high-precision copy of the rows."""
    return torch.mul(rows, shares, out=rows.new_empty(rows.shape, dtype=dtype))


def experts_up(
    x: Tensor,
    up: Tensor,
    bias: Tensor | None,
    index: Tensor,
    weights: Tensor,
    gate: Gate,
    placement: ExpertPlacement | None = None,
    rank: Any = None,
) -> tuple[Tensor, ...]:
    """Sends the tokens to their experts, and runs the first matmul.

    Returns that matmul's output and its input rows, each row's routing weight, and the fields of `Routes`.
    """
    is_looped = not may_have_grouped_kernel(x, up.shape[1] // gate.parts, up.shape[2])
    routes = find_routes(index, len(up), is_looped, placement, rank)
    dispatcher = TokenDispatcher(routes, index.shape, placement, rank)
    shares = dispatcher.start_shares(weights)
    rows, hidden = dispatcher.dispatch_and_matmul(x, up.mT)
    if bias is not None:
        places, ends = torch.arange(len(rows), device=x.device), to_device(routes.ends, x.device)
        hidden += bias.index_select(0, torch.bucketize(places, ends, right=True))
    return hidden, rows, shares(), *routes


def experts_down(
    hidden: Tensor,
    down: Tensor,
    index: Tensor,
    shares: Tensor,
    routes: Sequence[Tensor],
    gate: Gate,
    placement: ExpertPlacement | None = None,
    rank: Any = None,
) -> Tensor:
    """Runs the activation and the second matmul, and returns each token's sum over its experts.

    The routing weights, `shares`, are applied before the matmul, so that backward does not need its output.
    """
    routes = Routes(*routes)
    features = _scaled(gate.forward(*gate.split(hidden))[0], shares, down.dtype)
    return TokenDispatcher(routes, index.shape, placement, rank).matmul_and_combine(features, down.mT)


def experts_backward(
    grad: Tensor,
    up: Tensor,
    down: Tensor,
    index: Tensor,
    hidden: Tensor,
    shares: Tensor,
    routes: Sequence[Tensor],
    gate: Gate,
    placement: ExpertPlacement | None = None,
    rank: Any = None,
) -> tuple[Tensor, ...]:
    """Runs the layer's backward, except for the gradients of the experts' parameters.

    Returns the gradients of the tokens and of the routing weights. Then come the operands that
    `experts_outer_sum` needs: the gradients of both matmuls' outputs, and the second matmul's input.
    """
    routes = Routes(*routes)
    dispatcher = TokenDispatcher(routes, index.shape, placement, rank)
    up, down = up.conj(), down.conj()  # Each `conj` here does nothing to a real tensor.
    rows_grad, features_grad = dispatcher.dispatch_and_matmul(grad, down)
    features, *parts_grad = gate.backward(
        *gate.split(hidden), _scaled(features_grad, shares.conj(), down.dtype)
    )
    weights_grad = dispatcher.start_returning_shares(
        (features_grad * features.conj()).sum(1, keepdim=True, dtype=shares.dtype)
    )
    hidden_grad, features = gate.join(parts_grad), _scaled(features, shares, down.dtype)
    del features_grad, parts_grad
    return dispatcher.matmul_and_combine(hidden_grad, up), weights_grad(), hidden_grad, rows_grad, features


def experts_outer_sum(
    left: Tensor,
    right: Tensor | None,
    ends: Tensor,
    of: str,
    gate: Gate,
    placement: ExpertPlacement | None = None,
    rank: Any = None,
) -> Tensor:
    """Returns the gradient of the experts' parameter `of`, which is "up", "down" or "bias".

    The bias has no `right` operand. Only the sharding rule reads `of` and `gate`.
    """
    if right is None:
        return grouped_outer_sum(left, left.new_ones(len(left), ALIGNMENT), ends)[..., 0].contiguous()
    return grouped_outer_sum(left, right.conj(), ends)


EXPERTS = (experts_up, experts_down, experts_backward, experts_outer_sum)
