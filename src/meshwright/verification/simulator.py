"""Runs every rank's real program in this process, with collectives done in memory.

Each rank is a thread, and only one runs at a time. The simulator also reports mismatched collectives and
deadlocks.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from meshwright.capture.python_state import GeneratorStates, generators_kept
from meshwright.distributed.collectives import COMBINE, Axes, Pending
from meshwright.distributed.rank import Rank
from meshwright.distributed.replicas import mark_thread_as_simulated
from meshwright.distributed.slices import own_part
from meshwright.errors import VerificationError
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import Bindings, Shape, evaluate_shape

Result = TypeVar("Result")
MAX_SIMULATED_RANKS = 512
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Posting:
    """One rank's side of a collective."""

    op: str
    axes: Axes
    terms: Hashable  # What all members must agree on: the dtype, and any reduction.
    pieces: Sequence[Tensor]  # What it sends to each member.
    expected: Sequence[int]  # How many elements it expects from each member.


class _Abandoned(Exception):
    """Ends a waiting rank's thread once another rank has failed."""


class Simulator:
    """The ranks of a mesh, as threads of this process on the CPU."""

    def __init__(self, mesh: Mesh, has_own_generators: bool = False) -> None:
        """With `has_own_generators`, each rank has its own copy of the global random generators."""
        if len(mesh) > MAX_SIMULATED_RANKS:
            raise VerificationError(
                f"The simulator runs at most {MAX_SIMULATED_RANKS} ranks, and {mesh} has {len(mesh)}. "
                "Verify a small model on a small mesh with the same axes."
            )
        self.mesh = mesh
        self._generators = GeneratorStates.now() if has_own_generators else None
        self.ranks = {number: Rank(mesh, number, _CPU, _Endpoint(self, number)) for number in mesh}
        self.log: list[tuple[str, int, Axes]] = []  # The first rank's collectives: op, bytes and axes.
        self.sent: Counter[tuple[int, int]] = Counter()  # Bytes in messages, by sender and receiver.
        self._turn = threading.Condition()

    def run(self, task: Callable[[Rank], Result]) -> dict[int, Result]:
        """Calls `task(rank)` for every rank, and returns the results by rank, or raises the first failure."""
        # Collectives that some member has yet to join, by group and sequence number.
        self._unmatched: dict[tuple[tuple[int, ...], int], dict[int, Posting]] = {}
        self._posted: Counter[Hashable] = Counter()
        self._waiting: dict[int, tuple[str, Callable[[], bool]]] = {}
        self._running, self._failure = len(self.mesh), None
        results: dict[int, Result] = {}
        threads = [
            threading.Thread(target=self._run_rank, args=(task, r, results), daemon=True)
            for r in self.ranks.values()
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure
        for (members, _), postings in self._unmatched.items():
            absent, op = sorted(set(members) - postings.keys()), next(iter(postings.values())).op
            raise VerificationError(f"Ranks {absent} never joined the {op} of {members}.")
        return results

    def _run_rank(self, task: Callable[[Rank], Result], rank: Rank, results: dict[int, Result]) -> None:
        """Runs one rank's thread. It holds the lock throughout, except while it waits for a collective."""
        with self._turn:
            mark_thread_as_simulated()
            if self._generators is not None:
                self._generators.restore()
            try:
                results[rank.number] = task(rank)
            except BaseException as error:
                self._failure = self._failure or error  # type: ignore[assignment]
            self._running -= 1
            self._turn.notify_all()

    def post(self, number: int, members: tuple[int, ...], posting: Posting) -> Callable[[], list[Tensor]]:
        """Joins rank `number` to the next collective of its group, without blocking.

        Returns a function that waits for all members, and then returns what each sent to this rank.
        """
        key = members, self._posted[number, members]
        self._posted[number, members] += 1
        postings = self._unmatched.setdefault(key, {})
        postings[number] = posting
        if len(postings) == len(members):
            _check_match(members, self._unmatched.pop(key))
        self._turn.notify_all()

        def collect() -> list[Tensor]:
            self._wait(number, f"{posting.op} over {posting.axes}", lambda: len(postings) == len(members))
            return [postings[peer].pieces[members.index(number)] for peer in members]

        return collect

    def _wait(self, number: int, what: str, is_ready: Callable[[], bool]) -> None:
        """Lets other ranks run until `is_ready()`. Raises if no rank can go on."""
        self._waiting[number] = what, is_ready
        while self._failure is None and not is_ready():
            if len(self._waiting) == self._running and not any(
                ready() for _, ready in self._waiting.values()
            ):
                stuck = "; ".join(
                    f"rank {rank} waits for {op}" for rank, (op, _) in sorted(self._waiting.items())
                )
                raise VerificationError(f"Deadlock: {stuck}.")
            with contextlib.nullcontext() if self._generators is None else generators_kept():
                self._turn.wait()
        if self._failure is not None:
            raise _Abandoned
        del self._waiting[number]


def _check_match(members: tuple[int, ...], postings: Mapping[int, Posting]) -> None:
    """Raises `VerificationError` unless all members posted the same collective, with sizes that agree."""
    for position, number in enumerate(members):
        own = postings[number]
        for peer, count in zip(members, own.expected, strict=True):
            other = postings[peer]
            if (other.op, other.terms, len(other.pieces[position])) != (own.op, own.terms, count):
                raise VerificationError(
                    f"Mismatched collectives: rank {number} runs {_describe(own)}, "
                    f"and rank {peer} {_describe(other)}."
                )


def _describe(posting: Posting) -> str:
    return f"{posting.op} {posting.terms} of {[len(piece) for piece in posting.pieces]} elements"


class _Endpoint:
    """One rank's `Transport` in the simulator."""

    def __init__(self, simulator: Simulator, number: int) -> None:
        self._simulator, self._number = simulator, number

    def _post(
        self, op: str, axes: Axes, pieces: Sequence[Tensor], expected: Sequence[int], reduction: str = ""
    ) -> Pending:
        """Starts a collective. Its wait concatenates what the members sent, or reduces it."""
        first = pieces[0]
        assert all(piece.is_contiguous() for piece in pieces), "a real backend would read the wrong memory"
        if self._number == self._simulator.mesh.ranks[0]:
            count = {"all_reduce": len(first), "all_gather": sum(expected)}.get(op, sum(map(len, pieces)))
            self._simulator.log.append((op, count * first.element_size(), axes))
        posting = Posting(op, axes, (first.dtype, reduction), [piece.clone() for piece in pieces], expected)
        collect = self._simulator.post(self._number, self._simulator.mesh.group(self._number, axes), posting)
        return lambda: functools.reduce(COMBINE[reduction], collect()) if reduction else torch.cat(collect())

    def _pair(self, sent: Tensor, count: int, peer: int) -> Callable[[], list[Tensor]]:
        """Posts one side of a send and its receive, as a collective of two ranks.

        As under NCCL, messages have no tags, and a send ends only once its receive is posted.
        """
        assert sent.is_contiguous(), "a real backend would read the wrong memory"
        members = tuple(sorted((self._number, peer)))
        pieces = [sent.clone() if member == peer else sent[:0] for member in members]
        expected = [count if member == peer else 0 for member in members]
        return self._simulator.post(
            self._number, members, Posting("send", ("pp",), sent.dtype, pieces, expected)
        )

    def send(self, buffer: Tensor, peer: int) -> Pending:
        self._simulator.sent[self._number, peer] += buffer.nbytes
        collect, before = self._pair(buffer.view(-1), 0, peer), buffer.clone()

        def wait() -> Tensor:
            collect()
            assert torch.equal(*(x.view(-1).view(torch.uint8) for x in (buffer, before))), (
                "written while in flight"
            )
            return buffer

        return wait

    def receive(self, buffer: Tensor, peer: int) -> Pending:
        collect = self._pair(buffer.view(-1)[:0], buffer.numel(), peer)
        return lambda: buffer.copy_(torch.cat(collect()).view(buffer.shape))

    def all_reduce(self, buffer: Tensor, reduction: str, axes: Axes) -> Pending:
        count = self._simulator.mesh.size(*axes)
        pending = self._post("all_reduce", axes, [buffer] * count, [len(buffer)] * count, reduction)
        return lambda: buffer.copy_(pending())  # In place, as NCCL does it.

    def all_gather(self, piece: Tensor, counts: Sequence[int], axes: Axes) -> Pending:
        return self._post("all_gather", axes, [piece] * len(counts), counts)

    def reduce_scatter(self, buffer: Tensor, counts: Sequence[int], reduction: str, axes: Axes) -> Pending:
        own = counts[self._simulator.mesh.group(self._number, axes).index(self._number)]
        return self._post("reduce_scatter", axes, buffer.split(list(counts)), [own] * len(counts), reduction)

    def all_to_all(self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], axes: Axes) -> Pending:
        return self._post("all_to_all", axes, buffer.split(list(sent)), received)


def assemble(
    name: str, shards: Mapping[int, Tensor], shape: Shape, layout: Layout, mesh: Mesh, sizes: Bindings
) -> Tensor:
    """Returns the full tensor from its shards, by rank. Raises if replicas are not exactly equal."""
    assert not layout.partial
    full = next(iter(shards.values())).new_empty(evaluate_shape(shape, sizes))
    holders: dict[tuple[int, ...], int] = {}
    for number, shard in shards.items():
        first = holders.setdefault(tuple(mesh.coordinates(number)[axis] for axis in layout.cut_axes), number)
        part = own_part(shape, layout, mesh, number, _CPU, sizes)
        assert shard.shape == part.shape, f"rank {number} holds {shard.shape} of {name}, not {part.shape}"
        if not ((shard == shards[first]) | (shard.isnan() & shards[first].isnan())).all():
            raise VerificationError(f"Replicas have diverged: ranks {first} and {number} differ in {name}.")
        full[part.index] = shard
    return full
