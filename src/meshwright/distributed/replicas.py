"""Checks that values which are taken to be replicated really are equal on their ranks.

A check is queued as a small `Sample` of the values, and travels with the next message of `calls.meet` as part
of one checksum. Samples on a GPU are copied without blocking, and are compared at a later call once every
rank has them. Only if the checksums differ are the samples themselves exchanged, and compared with a
tolerance, since some GPU kernels round differently from run to run.
"""

import collections
import contextlib
import functools
import math
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.distributed.host_copies import HostCopies
from meshwright.distributed.process_group import all_gather_object
from meshwright.errors import UsageError

ROUNDING = 1e-4  # A relative difference up to this is taken for rounding.
_MODULUS = 1 << 61
_COLUMNS = 1021  # A prime, so that a tensor's own rows do not line up with it.
_NO_LIMIT = 1 << 30
_MAX_NUMBERS = 1 << 14  # Of one op, between two calls.


@dataclass(frozen=True)
class Sample:
    """Numbers that stand for some tensors, and that should be equal on some ranks."""

    message: str  # For a difference. `{subject}` stands for the tensor, and `{ranks}` for two that differ.
    subjects: Sequence[str]
    values: Any  # A row for each subject: a tensor, and an array once it is on the host.
    ranks: tuple[int, ...] | None = None  # In ascending order. None means all.
    tolerance: float = ROUNDING
    is_fatal: bool = True  # Otherwise a difference gives a warning.
    has_floor: bool = True  # Whether a row that is nearly zero is measured against the other rows.
    kind: str = ""  # Samples are compared only with those of the same kind, message and subjects.

    @classmethod
    def of(cls, tensor: Tensor, message: str, subject: str) -> "Sample":
        """Returns the sample of one tensor that should be equal on all ranks."""
        is_number = tensor.numel() == 1 and not tensor.is_complex()
        values = tensor.detach().clone() if is_number else fingerprint(tensor)
        return cls(message, [subject], values.view(1, -1), tolerance=tolerance_for(tensor.dtype))


def fingerprint(x: Tensor) -> Tensor:
    """Returns three numbers that change with a tensor's values, and little with their rounding.

    They are its norm and two weighted sums, computed on its own device.
    """
    x = x.detach().resolve_conj()
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]  # Undoes an `expand`.
    flat = (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)
    flat = flat if flat.is_floating_point() and flat.dtype.itemsize > 1 else flat.double()
    dtype = torch.promote_types(flat.dtype, torch.float32)
    whole_rows = len(flat) - len(flat) % _COLUMNS
    grid, rest = flat[:whole_rows].view(-1, _COLUMNS), flat[whole_rows:].to(dtype)
    sums = [torch.cat([grid.sum(dim, dtype=dtype), rest]) for dim in (0, 1)]
    weighted = [(part * _weights(len(part), dtype, x.device)).sum() for part in sums]
    return torch.stack([torch.linalg.vector_norm(flat, dtype=dtype), *weighted])


@functools.lru_cache(maxsize=256)
def _weights(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns fixed numbers between -1 and 1 that follow no pattern of a tensor's."""
    return torch.arange(1, count + 1, dtype=dtype, device=device).mul_(2.4).sin_()


def tolerance_for(dtype: torch.dtype) -> float:
    """Returns the relative difference that rounding in a dtype can explain."""
    return max(ROUNDING, 2 * torch.finfo(dtype).eps) if dtype.is_floating_point else ROUNDING


class _Batch:
    """The samples that were queued between two calls, on their way to the host."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples
        self.copies = HostCopies([sample.values for sample in samples])

    @functools.cached_property
    def on_host(self) -> list[Sample]:
        arrays = [copy.double().numpy() for copy in self.copies.wait()]
        return [replace(sample, values=array) for sample, array in zip(self._samples, arrays)]


class ReplicaChecks:
    """The checks that are queued in this process. All ranks call `report` and `conclude` together."""

    def __init__(self) -> None:
        # How often replicas have differed by rounding alone. Each time the samples were exchanged.
        self.rounding_count = 0
        self._queued: list[Sample] = []
        self._batches: collections.deque[_Batch] = collections.deque()
        self._limit = _NO_LIMIT  # How many batches all ranks are known to have on the host.
        self._writes, self._is_paused = 0, False
        self._numbers: dict[tuple[Any, bool], list[float]] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which nothing is noted, since the ranks' values are meant to differ."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def add(self, sample: Sample) -> None:
        if not self._is_paused:
            self._queued.append(sample)

    def count_op(self, op: Any, numbers: Sequence[float], is_write: bool) -> None:
        """Notes that an op ran on sharded tensors, with these Python numbers among its arguments."""
        if self._is_paused:
            return
        self._writes += is_write
        if numbers:
            noted = self._numbers.setdefault((op, is_write), [])
            noted += numbers[: _MAX_NUMBERS - len(noted)]

    def report(self, wait: bool) -> tuple[int, int]:
        """Returns how many batches this rank is ready to compare, and its part of their checksum.

        The parts of all ranks add up to zero if all replicas are equal.
        """
        self._batches.append(_Batch([*self._queued, *self._counted_ops()]))
        self._queued, self._writes, self._numbers = [], 0, {}
        count = 0
        while count < len(self._batches) and (
            wait or (count < self._limit and self._batches[count].copies.are_done())
        ):
            count += 1
        return count, sum(map(_checksum_part, self._on_host(count))) % _MODULUS

    def conclude(self, reports: Sequence[Sequence[int]]) -> None:
        """Takes all ranks' results of `report`, and raises on every rank if replicas differ."""
        counts = [count for count, _ in reports]
        if min(counts) != max(counts):
            self._limit = min(counts)
            return
        samples, self._limit = self._on_host(counts[0]), _NO_LIMIT
        for _ in range(counts[0]):
            self._batches.popleft()
        if sum(part for _, part in reports) % _MODULUS == 0:
            return
        mild, is_rounded = [], False
        for ranks, sample, reference in _pairs(all_gather_object(samples, len(reports))):
            row = _first_differing_row(sample.values, reference.values, sample.tolerance, sample.has_floor)
            if row is None:
                is_rounded |= sample.values.tobytes() != reference.values.tobytes()
                continue
            message = sample.message.format(subject=sample.subjects[row], ranks=ranks)
            if sample.is_fatal:
                raise UsageError(message)
            mild.append(message)
        self.rounding_count += is_rounded
        for message in mild[:1]:
            warnings.warn(message, stacklevel=1)

    def _on_host(self, count: int) -> list[Sample]:
        return [sample for index in range(count) for sample in self._batches[index].on_host]

    def _counted_ops(self) -> Iterator[Sample]:
        """Yields samples of what `count_op` has noted."""
        message = (
            "{ranks} did not write to sharded tensors equally often. A write on only some ranks changes "
            "only their shards. Write to parameters and gradients, and step the optimizer, on every rank."
        )
        yield Sample(message, [""], torch.tensor([[self._writes]], device="cpu"), None, 0, False)
        message = (
            "{ranks} gave different Python numbers to {subject} on the same sharded tensors, so their shards "
            "are not those of one tensor. Compute learning rates and other factors alike on every rank."
        )
        for (op, is_write), numbers in self._numbers.items():
            values = torch.tensor(sorted(numbers), dtype=torch.float64, device="cpu").view(-1, 1)
            subjects = [str(op)] * len(numbers)
            yield Sample(
                message, subjects, values, is_fatal=is_write, has_floor=False, kind=str(len(numbers))
            )


class _Thread(threading.local):
    is_simulated = False


_thread = _Thread()


def mark_thread_as_simulated() -> None:
    """Says that this thread is a simulated rank, which takes no part in any job of this process."""
    _thread.is_simulated = True


def is_in_job() -> bool:
    """Whether this thread is a rank of a process group, even while that is hidden from the model's code."""
    return dist.group.WORLD is not None and not _thread.is_simulated


def replica_checks() -> ReplicaChecks:
    """Returns the checks of this process's job. Outside a job, they are dropped."""
    return _checks_of(dist.group.WORLD) if is_in_job() else ReplicaChecks()


@functools.lru_cache(maxsize=1)
def _checks_of(world: object) -> ReplicaChecks:
    return ReplicaChecks()


def _checksum_part(sample: Sample) -> int:
    """Returns this rank's term of a sum that is zero if the sample is equal on all its ranks."""
    ranks = sample.ranks or range(dist.get_world_size())
    checksum = zlib.crc32(sample.values.tobytes(), zlib.crc32(sample.kind.encode()))
    return checksum * (len(ranks) - 1) if dist.get_rank() == ranks[0] else -checksum


def _pairs(by_rank: list[list[Sample]]) -> Iterator[tuple[str, Sample, Sample]]:
    """Yields each sample beside that of its first replica, after text such as "Ranks 0 and 3".

    A sample that the ranks did not take equally often is skipped: one rank may compute something alone.
    """
    keyed: list[dict[Any, list[Sample]]] = [collections.defaultdict(list) for _ in by_rank]
    for own, samples in zip(keyed, by_rank):
        for sample in samples:
            own[sample.kind, sample.message, sample.ranks, *sample.subjects].append(sample)
    for rank, own in enumerate(keyed):
        for key, samples in own.items():
            first = samples[0].ranks[0] if samples[0].ranks else 0
            references = keyed[first].get(key, [])
            if len(samples) == len(references):
                yield from ((f"Ranks {first} and {rank}", *pair) for pair in zip(samples, references))


def _first_differing_row(
    ours: np.ndarray, theirs: np.ndarray, tolerance: float, has_floor: bool
) -> int | None:
    """Returns the first row whose difference is more than `tolerance` of its norm, if there is one."""
    if ours.shape != theirs.shape:
        return 0
    finite = [np.nan_to_num(x, nan=0, posinf=0, neginf=0) for x in (ours, theirs)]
    norms = np.linalg.norm(finite[1], axis=1)
    limits = tolerance * np.maximum(norms, 0.01 * math.sqrt(np.mean(norms**2)) if has_floor else 0)
    is_far = np.linalg.norm(finite[0] - finite[1], axis=1) > limits
    rows = np.flatnonzero(is_far | (np.isfinite(ours) != np.isfinite(theirs)).any(axis=1))
    return int(rows[0]) if len(rows) else None
