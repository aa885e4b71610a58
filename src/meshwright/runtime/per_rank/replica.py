"""Passes batches and gradients among the ranks of one replica, which run each other's batches together."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.distributed.host_copies import to_device
from meshwright.distributed.lazy_bits import resolved
from meshwright.distributed.process_group import all_gather_object
from meshwright.distributed.rank import Rank
from meshwright.trees import map_nested

_ALIGNMENT = 16  # Of each tensor in a message, in bytes.


class _Outline:
    """Stands for a tensor in the structure that passes between the hosts."""

    def __init__(self, tensor: Tensor, number: int) -> None:
        self.shape, self.dtype, self.requires_grad = tuple(tensor.shape), tensor.dtype, tensor.requires_grad
        self.number = number


class _Message(NamedTuple):
    structure: Any
    starts: list[int]  # Of each tensor's bytes, and last their end.


class Replica:
    """The ranks that differ from this one along neither `dp` nor `fsdp`. `members` lists them in order."""

    def __init__(self, rank: Rank) -> None:
        mesh, self._rank = rank.mesh, rank
        self._axes = tuple(axis for axis in mesh.axes if axis not in mesh.replica_axes)
        self.members = mesh.group(rank.number, self._axes) if mesh.replica_size > 1 else (rank.number,)
        self.own = self.members.index(rank.number)

    def pp_rank_of(self, member: int) -> int:
        return self._rank.mesh.coordinates(self.members[member]).get("pp", 0)

    def share(self, item: Any, call: str) -> list[Any]:
        """Returns each member's `item`, a nested structure with tensors in it. Call it on every rank."""
        if len(self.members) == 1:
            return [item]
        outlines: dict[int, _Outline] = {}
        pieces, starts = [], [0]

        def outlined(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if id(leaf) not in outlines:
                outlines[id(leaf)] = _Outline(leaf, len(outlines))
                flat = to_device(resolved(leaf.detach()), self._rank.device).contiguous()
                data = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
                pieces.extend([data, data.new_zeros(-len(data) % _ALIGNMENT)])
                starts.append(starts[-1] + len(data) + len(pieces[-1]))
            return outlines[id(leaf)]

        own = _Message(map_nested(outlined, item), starts)
        meet(call)
        everyones = all_gather_object(own, len(self._rank.mesh))
        messages = [everyones[member] for member in self.members]
        counts = [message.starts[-1] for message in messages]
        sent = torch.cat([torch.empty(0, dtype=torch.uint8, device=self._rank.device), *pieces])
        received = self._rank.transport.all_gather(sent, counts, self._axes)() if any(counts) else sent
        return [
            item if member == self.own else _filled(message, data)
            for member, (message, data) in enumerate(zip(messages, received.split(counts)))
        ]


def _filled(message: _Message, data: Tensor) -> Any:
    """Returns a member's structure with its tensors. Each is a copy, since a model may write to it."""
    tensors: dict[int, Tensor] = {}

    def filled(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, _Outline):
            return leaf
        if leaf.number not in tensors:
            own = data[message.starts[leaf.number] :][: math.prod(leaf.shape) * leaf.dtype.itemsize]
            tensors[leaf.number] = (
                own.view(leaf.dtype).view(leaf.shape).clone().requires_grad_(leaf.requires_grad)
            )
        return tensors[leaf.number]

    return map_nested(filled, message.structure)
