"""A layer of experts: each token's result is a weighted sum over the feed-forward blocks that it chose.

The kernels hand each other rows, which the program sees as `[tokens, choices, width]`. That is their size
when routing is balanced, and their true number stays inside the kernels.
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
    """What lies between the two products. Each feature comes from one of each of the first's `parts`."""

    parts: int
    is_interleaved: bool
    forward: Formula  # From the parts.
    backward: Formula  # From the parts and the result's gradient, to the result and the parts' gradients.

    def split(self, hidden: Tensor) -> Sequence[Tensor]:
        if self.is_interleaved:
            return [hidden[:, part :: self.parts] for part in range(self.parts)]
        return hidden.tensor_split(self.parts, 1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if self.is_interleaved:
            return torch.stack(list(parts), 2).flatten(1)
        return torch.cat(list(parts), 1) if self.parts > 1 else parts[0].contiguous()


def _scaled(rows: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded once, and with no wide copy of the rows."""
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
    """The first product, its input, each row's share of its token, and the routes."""
    is_looped = not may_have_grouped_kernel(x, up.shape[1] // gate.parts, up.shape[2])
    routes = find_routes(index, len(up), is_looped, placement, rank)
    dispatcher = TokenDispatcher(routes, index.shape, placement, rank)
    shares = dispatcher.start_shares(weights)
    rows, hidden = dispatcher.product_of_copies(x, up.mT)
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
    """Rows are weighted before the second product, so that backward does not need its result."""
    routes = Routes(*routes)
    features = _scaled(gate.forward(*gate.split(hidden))[0], shares, down.dtype)
    return TokenDispatcher(routes, index.shape, placement, rank).sum_of_products(features, down.mT)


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
    """The gradients of the tokens and their weights, and the rows that those of the experts are made of."""
    routes = Routes(*routes)
    dispatcher = TokenDispatcher(routes, index.shape, placement, rank)
    rows_grad, features_grad = dispatcher.product_of_copies(grad, down)
    features, *parts_grad = gate.backward(*gate.split(hidden), _scaled(features_grad, shares, down.dtype))
    weights_grad = dispatcher.start_shares_home(
        (features_grad * features).sum(1, keepdim=True, dtype=shares.dtype)
    )
    hidden_grad, features = gate.join(parts_grad), _scaled(features, shares, down.dtype)
    del features_grad, parts_grad
    return dispatcher.sum_of_products(hidden_grad, up), weights_grad(), hidden_grad, rows_grad, features


def experts_outer_sum(
    left: Tensor,
    right: Tensor | None,
    ends: Tensor,
    of: str,
    gate: Gate,
    placement: ExpertPlacement | None = None,
    rank: Any = None,
) -> Tensor:
    """The gradient `of` the experts' "up", "down" or "bias"."""
    if right is None:
        return grouped_outer_sum(left, left.new_ones(len(left), ALIGNMENT), ends)[..., 0].contiguous()
    return grouped_outer_sum(left, right, ends)


EXPERTS = (experts_up, experts_down, experts_backward, experts_outer_sum)
