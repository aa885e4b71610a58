"""Copies between the host and a GPU that do not make the host wait for the GPU's other work."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Returns `x.to(device)`, without waiting for the GPU's earlier work.

    It first copies `x` to pinned memory, so the caller may write to `x` at once.
    """
    if not x.is_cpu or device.type != "cuda":
        return x.to(device)
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)


class HostCopies:
    """Copies of tensors that are on their way to the host. Starting them waits for nothing."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        tensors = [x.detach() for x in tensors]
        gpus = {x.device for x in tensors if x.is_cuda}
        self._copies = [x.to("cpu", non_blocking=True) if x.is_cuda else x for x in tensors]
        self._events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def are_done(self) -> bool:
        self._events = [event for event in self._events if not event.query()]
        return not self._events

    def wait(self) -> list[Tensor]:
        """Returns the copies. It waits for them alone, and not for the GPU's later work."""
        for event in self._events:
            event.synchronize()
        return self._copies


def start_to_host(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Starts copying tensors to the host. The function that it returns waits once, for these copies alone."""
    return HostCopies(tensors).wait


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors on the CPU. It waits once for all of them, and not at all if none is on a GPU."""
    return start_to_host(tensors)()
