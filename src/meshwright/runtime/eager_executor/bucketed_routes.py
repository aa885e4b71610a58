"""Reshards many tensors at once, with one collective for all those that take the same step."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from meshwright.distributed.buckets import start_bucket
from meshwright.distributed.collectives import Transport
from meshwright.distributed.reshard import Transfer
from meshwright.ir.program import Reshard

PendingTensors = Callable[[], list[Tensor]]


def start_routes(
    tensors: Sequence[Tensor],
    routes: Sequence[Sequence[Transfer]],
    dtypes: Sequence[torch.dtype],
    transport: Transport,
) -> PendingTensors:
    """Starts casting each tensor and taking it along its route, and returns a function that waits for all.

    The first collective of each route starts now, and any later ones when it is waited for.
    """
    results, remaining = list(tensors), [list(route) for route in routes]
    buckets: dict[Hashable, list[int]] = defaultdict(list)
    for i, route in enumerate(remaining):
        while route and not route[0].move.kind.communicates:
            results[i] = route.pop(0).apply(results[i])
        if route:
            move = route[0].move
            alone = i if move.kind is Reshard.ALL_TO_ALL else None
            buckets[move.kind, move.axes, results[i].dtype, dtypes[i], alone].append(i)
        else:
            results[i] = results[i].to(dtypes[i])
    started = []
    for members in buckets.values():
        transfers, operands = [remaining[i].pop(0) for i in members], [results[i] for i in members]
        started.append((members, _start(transfers, operands, dtypes[members[0]], transport)))

    def wait() -> list[Tensor]:
        for members, pending in started:
            for i, result in zip(members, pending()):
                results[i] = result
        started.clear()
        return start_routes(results, remaining, dtypes, transport)() if any(remaining) else results

    return wait


def _start(
    transfers: Sequence[Transfer], tensors: Sequence[Tensor], dtype: torch.dtype, transport: Transport
) -> PendingTensors:
    if len(transfers) == 1:
        pending = transfers[0].start(tensors[0].to(dtype), transport, may_overwrite=False)
        return lambda: [pending()]
    if transfers[0].move.kind is Reshard.ALL_REDUCE:
        tensors = [x.to(dtype) for x in tensors]
    return start_bucket(transfers, tensors, dtype, transport)
