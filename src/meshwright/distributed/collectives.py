"""Collectives on flat buffers. Each starts at once, and returns a function that waits for its result."""

import contextlib
import datetime
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.errors import UsageError
from meshwright.ir.mesh import Mesh
from meshwright.torch_internals import flat_collectives

Pending: TypeAlias = Callable[[], Tensor]
Axes: TypeAlias = tuple[str, ...]

COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
TIMEOUT_VARIABLE = "MESHWRIGHT_TIMEOUT"
_ONE_ROUND_BYTES = 1 << 18


def time_limit() -> datetime.timedelta:
    """How long a rank waits for the others, in every process group that we make."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "600"
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 1e6:
            return datetime.timedelta(seconds=float(text))
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a number of seconds, from 1 to 1000000.")


class Transport(Protocol):
    """`counts` has an entry for each rank along `axes`, in ascending order of rank."""

    def all_reduce(self, buffer: Tensor, reduction: str, axes: Axes) -> Pending:
        """May overwrite `buffer`."""

    def all_gather(self, piece: Tensor, counts: Sequence[int], axes: Axes) -> Pending: ...

    def reduce_scatter(
        self, buffer: Tensor, counts: Sequence[int], reduction: str, axes: Axes
    ) -> Pending: ...

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], axes: Axes
    ) -> Pending: ...

    def send(self, buffer: Tensor, peer: int) -> Pending:
        """Two ranks' sends and receives pair up in the order in which they were posted."""

    def receive(self, buffer: Tensor, peer: int) -> Pending: ...


def _after(works: Sequence[Any], result: Pending) -> Pending:
    def wait() -> Tensor:
        for work in works:
            work.wait()
        return result()

    return wait


class NativeTransport:
    """The backend's own collectives, which take pieces of one size."""

    def __init__(self, mesh: Mesh, uses_world: bool = True) -> None:
        """Without `uses_world` it makes all of its groups itself, so that `close` frees all their buffers."""
        self._all_gather, self._reduce_scatter = flat_collectives()
        self._mesh, self._uses_world = mesh, uses_world
        self._wide_axes = frozenset(axis for axis in mesh.axes if mesh.size(axis) > 1)
        self._groups: dict[frozenset[str], Any] = {}
        # All ranks must ask for each group at the same point. They do, unless they run different stages.
        inner = [axis for axis in mesh.axes if axis != "pp" and mesh.size(axis) > 1]
        for count in range(1, len(inner) + 1) if mesh.depth > 1 else ():
            for axes in itertools.combinations(inner, count):
                self._group(axes)

    def _group(self, axes: Axes) -> Any:
        """One for each set of ranks, however its axes are named, since each holds GPU memory."""
        mesh = self._mesh
        key = self._wide_axes.intersection(axes)
        if key not in self._groups:
            if self._uses_world and mesh.size(*axes) == len(mesh):
                self._groups[key] = dist.group.WORLD
            else:
                members = [sorted(group) for group in mesh.groups(*axes)]
                self._groups[key] = dist.new_subgroups_by_enumeration(members, time_limit())[0]
        return self._groups[key]

    def close(self) -> None:
        """Destroy the groups that it made. Call it on every rank."""
        for group in self._groups.values():
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        self._groups.clear()

    def send(self, buffer: Tensor, peer: int) -> Pending:
        # Gloo's collectives take GPU memory, and its sends do not.
        return _after(
            [dist.isend(buffer.cpu() if dist.get_backend() == "gloo" else buffer, peer)], lambda: buffer
        )

    def receive(self, buffer: Tensor, peer: int) -> Pending:
        landing = torch.empty_like(buffer, device="cpu") if dist.get_backend() == "gloo" else buffer
        return _after([dist.irecv(landing, peer)], lambda: buffer.copy_(landing))

    def all_reduce(self, buffer: Tensor, reduction: str, axes: Axes) -> Pending:
        work = dist.all_reduce(buffer, _operator(reduction), self._group(axes), async_op=True)
        return _after([work], lambda: buffer)

    def all_gather(self, piece: Tensor, counts: Sequence[int], axes: Axes) -> Pending:
        most = max(counts)
        result = piece.new_empty(most * len(counts))
        work = self._all_gather(result, _padded([piece], most), self._group(axes), async_op=True)
        if min(counts) == most:
            return _after([work], lambda: result)
        return _after(
            [work], lambda: torch.cat([row[:n] for row, n in zip(result.view(len(counts), most), counts)])
        )

    def reduce_scatter(self, buffer: Tensor, counts: Sequence[int], reduction: str, axes: Axes) -> Pending:
        most, group = max(counts), self._group(axes)
        source = buffer if min(counts) == most else _padded(buffer.split(list(counts)), most)
        result = buffer.new_empty(most)
        work = self._reduce_scatter(result, source, _operator(reduction), group, async_op=True)
        return _after([work], lambda: result[: counts[dist.get_rank(group)]])

    def all_to_all(self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], axes: Axes) -> Pending:
        result = buffer.new_empty(sum(received))
        work = dist.all_to_all_single(
            result, buffer, list(received), list(sent), self._group(axes), async_op=True
        )
        return _after([work], lambda: result)


def _operator(reduction: str) -> Any:
    return getattr(dist.ReduceOp, reduction.upper())


def _padded(pieces: Sequence[Tensor], length: int) -> Tensor:
    if len(pieces) == 1 and len(pieces[0]) == length:
        return pieces[0]
    return torch.cat([part for piece in pieces for part in (piece, piece.new_zeros(length - len(piece)))])


class PairwiseTransport:
    """Sends and receives straight between each pair, which on gloo is two to three times as fast."""

    def __init__(self, mesh: Mesh, rank: int) -> None:
        self._rank = rank
        self._members = functools.cache(lambda axes: mesh.group(self._rank, axes))

    def send(self, buffer: Tensor, peer: int) -> Pending:
        return _after([dist.isend(buffer, peer)], lambda: buffer)

    def receive(self, buffer: Tensor, peer: int) -> Pending:
        return _after([dist.irecv(buffer, peer)], lambda: buffer)

    def _exchange(self, sent: Sequence[Tensor], received: Sequence[Tensor], axes: Axes) -> list[Any]:
        world: Any = dist.group.WORLD
        peers = [(i, peer) for i, peer in enumerate(self._members(axes)) if peer != self._rank]
        works = [world.recv([received[i]], peer, 0) for i, peer in peers if len(received[i])]
        return works + [world.send([sent[i]], peer, 0) for i, peer in peers if len(sent[i])]

    def _combined(
        self, sent: Sequence[Tensor], reduction: str, axes: Axes, in_place: bool = False
    ) -> Pending:
        """Each rank's piece for this one, combined in order of rank, so that all replicas round alike."""
        own = self._members(axes).index(self._rank)
        terms = [sent[own] if i == own else torch.empty_like(sent[own]) for i in range(len(sent))]

        def combine() -> Tensor:
            total, spare = terms[0], terms[1 if own == 0 else 0]
            for term in terms[1:]:
                total = COMBINE[reduction](
                    total, term, out=sent[own] if in_place and term is terms[-1] else spare
                )
            return total

        return _after(self._exchange(sent, terms, axes), combine)

    def all_reduce(self, buffer: Tensor, reduction: str, axes: Axes) -> Pending:
        count, own = len(self._members(axes)), self._members(axes).index(self._rank)
        # In place, since fresh memory costs a CPU more than the sum does.
        if count == 2 or buffer.nbytes <= _ONE_ROUND_BYTES:
            return self._combined([buffer] * count, reduction, axes, in_place=True)
        pieces = buffer.tensor_split(count)
        reduced = self._combined(pieces, reduction, axes, in_place=True)

        def gathered() -> Tensor:
            reduced()
            return _after(self._exchange([pieces[own]] * count, pieces, axes), lambda: buffer)()

        return gathered

    def all_gather(self, piece: Tensor, counts: Sequence[int], axes: Axes) -> Pending:
        return self._scattered([piece] * len(counts), counts, axes)

    def reduce_scatter(self, buffer: Tensor, counts: Sequence[int], reduction: str, axes: Axes) -> Pending:
        return self._combined(buffer.split(list(counts)), reduction, axes)

    def all_to_all(self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], axes: Axes) -> Pending:
        return self._scattered(buffer.split(list(sent)), received, axes)

    def _scattered(self, sent: Sequence[Tensor], counts: Sequence[int], axes: Axes) -> Pending:
        own = self._members(axes).index(self._rank)
        result = sent[own].new_empty(sum(counts))
        places = result.split(list(counts))
        works = self._exchange(sent, places, axes)
        places[own].copy_(sent[own])
        return _after(works, lambda: result)
