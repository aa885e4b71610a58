"""Chooses the one example that all ranks plan with, when each has given its own."""

from torch import nn

from meshwright.capture.batch import Batch
from meshwright.distributed.job import Job


def largest_example(job: Job, model: nn.Module, own: Batch) -> Batch:
    """Returns the example with the most elements, on every rank."""
    sizes = job.all_gather_object(sum(x.numel() for x in own.tensors.values()))
    chosen = sizes.index(max(sizes))
    on_host = {
        name: x if x.is_meta else x.detach().cpu().requires_grad_(x.requires_grad)
        for name, x in own.tensors.items()
    }
    arguments = own.call(lambda *args, **kwargs: (args, kwargs), on_host) if job.rank == chosen else None
    args, kwargs = job.all_gather_object(arguments)[chosen] or ((), {})
    return Batch.of_call(model, args, kwargs)
