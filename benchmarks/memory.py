"""The peak of live CPU tensor memory: the profiler's allocations, on top of what was live before them."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _ExtraFields_Allocation
from torch.multiprocessing.reductions import StorageWeakRef

Blocks = dict[int, int]  # Bytes, by address.

_NEGLIGIBLE_SHARE = 0.002


def ignore_existing_tensors() -> None:
    """Later censuses then count one model alone, however many others this process holds."""
    gc.unfreeze()  # So that models no longer in use are freed.
    gc.collect()
    gc.freeze()


class Census:
    """The storages that Python can reach now.

    Take it while gradients exist, to find the buffers that only C++ keeps later, such as DDP's buckets.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        gc.collect()
        objects = [parameter.grad for parameter in parameters] + gc.get_objects()
        # A subclass has no memory of its own, and the tensor that it wraps is among the objects too.
        plain = (x for x in objects if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu)
        storages = (tensor.untyped_storage() for tensor in plain)
        self._storages = [(StorageWeakRef(each), each.data_ptr(), each.nbytes()) for each in storages]

    def survivors(self) -> Blocks:
        return {address: size for storage, address, size in self._storages if size and not storage.expired()}


class Peak(NamedTuple):
    """The profiler misses a release by one of gloo's threads, and `nbytes` is then an upper bound."""

    nbytes: int
    is_exact: bool


def peak_of(step: Callable[[], Any], before: Blocks) -> Peak:
    """For a steady step, which releases as much as it allocates."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    live = dict(before)
    total = peak = start = sum(live.values())
    missed = 0
    for _, address, size in sorted(_allocations(profile.kineto_results.experimental_event_tree())):
        released = live.pop(address, 0)
        total -= released
        if size > 0:
            live[address] = size
            missed += released
            total += size
            peak = max(peak, total)
    return Peak(peak, missed + total - start <= _NEGLIGIBLE_SHARE * peak)


def _allocations(events: Iterable[Any]) -> Iterator[tuple[int, int, int]]:
    """The time, the address and the size, which is negative for a release."""
    for event in events:
        if isinstance(fields := event.extra_fields, _ExtraFields_Allocation):
            yield event.start_time_ns, fields.ptr, fields.alloc_size
        yield from _allocations(event.children)
