"""`mw.full_state_dict` and `mw.clip_grad_norm_`, which need the shards of all ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import UsageError
from meshwright.torch_internals import local_part, multiply_each, norm_of_each
from meshwright.training.module import sharded_state
from meshwright.training.remote import is_absent


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns copies of the full tensors on the CPU, under their original names. Call it on every rank.

    They are gathered one at a time, since a sharded model seldom fits on one GPU.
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
    """Scales the gradients so that their global norm is at most `max_norm`. Call it on every rank.

    Returns the norm before clipping. A shard that several ranks hold is counted once.
    """
    state, order = sharded_state(model, "clip_grad_norm_"), float(norm_type)
    if not order > 0:
        raise UsageError(f"norm_type={norm_type!r} must be positive, or inf.")
    rank = state.rank
    held = {name: p for name, p in model.named_parameters() if not is_absent(p)}
    grads = {name: local_part(p.grad) for name, p in held.items() if p.grad is not None}
    dtype = torch.float64 if any(p.dtype == torch.float64 for p in model.parameters()) else torch.float32
    counted = [grad for name, grad in grads.items() if state.is_first_replica(name) and grad.numel()]
    norms = [torch.zeros((), dtype=dtype, device=rank.device), *norm_of_each(counted, order, dtype)]
    local_norm = torch.linalg.vector_norm(torch.stack(norms), order).view(1)
    count = len(rank.mesh)
    rank_norms = (
        rank.transport.all_gather(local_norm, [1] * count, rank.mesh.axes)() if count > 1 else local_norm
    )
    total = torch.linalg.vector_norm(rank_norms, order)
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if grads:
        multiply_each(list(grads.values()), scale)
    return total
