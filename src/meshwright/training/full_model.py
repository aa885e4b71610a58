"""Questions about all of a model's shards together."""

from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import UsageError
from meshwright.torch_internals import local_part, multiply_each, norm_of_each
from meshwright.training.module import sharded_state
from meshwright.training.remote import is_absent


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copies of the whole tensors on the host, under their original names. Call it on every rank.

    They pass through the GPU one at a time, since a sharded model seldom fits there whole.
    """
    state = sharded_state(model, "full_state_dict")
    parameters = {id(p): state.gather(name, p).cpu() for name, p in model.named_parameters()}

    def copy_of(entry: Any) -> Any:
        if id(entry) in parameters:
            return parameters[id(entry)]
        return entry.detach().to("cpu", copy=True) if isinstance(entry, Tensor) else entry

    return {name: copy_of(entry) for name, entry in model.state_dict(keep_vars=True).items()}


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients so that their global norm is at most `max_norm`, and return that norm before."""
    state, order = sharded_state(model, "clip_grad_norm_"), float(norm_type)
    if not order > 0:
        raise UsageError(f"norm_type={norm_type!r} must be positive, or inf.")
    rank = state.rank
    held = {name: p for name, p in model.named_parameters() if not is_absent(p)}
    grads = {name: local_part(p.grad) for name, p in held.items() if p.grad is not None}
    dtype = torch.float64 if any(p.dtype == torch.float64 for p in model.parameters()) else torch.float32
    counted = [grad for name, grad in grads.items() if state.is_first_replica(name) and grad.numel()]
    norms = [torch.zeros((), dtype=dtype, device=rank.device), *norm_of_each(counted, order, dtype)]
    own = torch.linalg.vector_norm(torch.stack(norms), order).view(1)
    count = len(rank.mesh)
    everyone = rank.transport.all_gather(own, [1] * count, rank.mesh.axes)() if count > 1 else own
    total = torch.linalg.vector_norm(everyone, order)
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if grads:
        multiply_each(list(grads.values()), scale)
    return total
