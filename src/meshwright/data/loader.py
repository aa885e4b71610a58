"""`model.loader`: yields a DataLoader's batches, while each rank reads only a part of each."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from meshwright.data.dataset_reader import DatasetReader, Order, assemble
from meshwright.data.lazy_batch import Demand
from meshwright.data.rng import are_same, borrowed, generators_of, global_states
from meshwright.distributed.checksums import checksum
from meshwright.distributed.job import Job
from meshwright.distributed.rank import Rank
from meshwright.errors import BatchError, CheckpointError, UsageError
from meshwright.trees import named_tensors

VERSION = 1
_WORKER_SETTINGS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
)


@dataclass
class _Epoch:
    """What it takes to repeat an epoch's order, and to resume in the middle of it."""

    states: list[Any]  # Of the global generators, at the epoch's start.
    generators: list[torch.Tensor]  # The states of the DataLoader's own generators, at the same moment.
    batches: int = 0  # Handed out so far.
    mark: int = 0  # A checksum of the last of them.


class Loader:
    """Wraps a DataLoader, and yields the same global batches. All ranks must iterate together.

    Each pass is an epoch, in rank 0's order. With a map-style dataset each rank reads only some rows, which
    `demand` gives for a batch size. Any other source is read in full on every rank.
    """

    def __init__(
        self, source: Iterable[Any], job: Job, rank: Rank, demand: Callable[[int], Demand | None]
    ) -> None:
        if not isinstance(source, Iterable) or isinstance(source, Loader):
            raise UsageError(f"model.loader takes a DataLoader, not a {type(source).__name__}.")
        self._source: Any = source
        self._job, self._rank, self._demand = job, rank, demand
        self._epochs = 0  # How many have begun.
        self._epoch: _Epoch | None = None
        self._resumes = False
        self._orders = _OrderSampler()
        self._workers = self._make_workers() if _is_map_style(source) else None

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position. It is the same on every rank, and loads on any number of ranks."""
        return {
            "version": VERSION,
            "epochs": self._epochs,
            "epoch": self._epoch and dict(vars(self._epoch)),
            "generators": [generator.get_state() for generator in generators_of(self._source)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a position, so that the next pass yields the rest of the interrupted epoch."""
        if not isinstance(state, Mapping) or state.get("version") != VERSION:
            raise CheckpointError(
                f"This is not version {VERSION} of a loader's state. Give what its state_dict() returned."
            )
        if len(state["generators"]) != len(generators_of(self._source)):
            raise _order_changed_error()
        self._set_generators(state["generators"])
        self._epochs, self._epoch = state["epochs"], state["epoch"] and _Epoch(**state["epoch"])
        self._resumes = self._epoch is not None

    def __iter__(self) -> Iterator[Any]:
        resumes, self._resumes, own = self._resumes, False, global_states()
        if not resumes:
            generators = [generator.get_state() for generator in generators_of(self._source)]
            first = _Epoch(own, generators) if self._rank.number == 0 else None
            self._epoch, self._epochs = self._job.all_gather_object(first)[0], self._epochs + 1
        epoch = self._epoch
        assert epoch is not None
        self._set_generators(epoch.generators)
        # A rank with rank 0's random state advances it, as the plain loader would. Any other borrows it.
        is_in_step = not resumes and are_same(own, epoch.states)
        with contextlib.nullcontext() if is_in_step else borrowed(epoch.states):
            seed, entries = self._begin(epoch)
        if self._workers is None:
            checked: Iterator[Any] = ((batch, self._checksum_of(batch)) for batch in entries)
        else:
            checked = self._batches(seed, epoch.batches, entries)
        for batch, mark in checked:
            epoch.batches, epoch.mark = epoch.batches + 1, mark
            yield batch
        self._epoch = None

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(generators_of(self._source), states):
            generator.set_state(state)

    def _begin(self, epoch: _Epoch) -> tuple[int, Iterator[Any]]:
        """Returns the epoch's seed and remaining entries: each batch's indices, or a stream's batches."""
        source, seed = self._source, checksum(str(self._epochs), [epoch.states[0], *epoch.generators])
        entries = iter(source if self._workers is None else source.batch_sampler)
        if self._workers is not None and (self._epochs == 1 or not source.persistent_workers):
            # A DataLoader draws its workers' seed here, and the shuffle follows from what that leaves.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source.generator)
        if epoch.batches:
            last = list(itertools.islice(entries, epoch.batches - 1, epoch.batches))
            if not last or self._checksum_of(last[0]) != epoch.mark:
                raise _order_changed_error()
            return seed, entries
        # A sampler shuffles on its first `next`, which must run under the epoch's random state.
        return seed, itertools.chain(list(itertools.islice(entries, 1)), entries)

    def _checksum_of(self, entry: Any) -> int:
        """Returns a checksum of an entry of `_begin`."""
        if self._workers is None:
            return checksum("", named_tensors(entry).values())
        return checksum(repr([index.tolist() if hasattr(index, "tolist") else index for index in entry]))

    def _make_workers(self) -> DataLoader[Any]:
        """Returns a DataLoader with the source's worker settings, which reads this rank's `Order`s."""
        source = self._source
        return DataLoader(
            DatasetReader(source.dataset, source.collate_fn is default_collate),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._orders,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            **{name: getattr(source, name) for name in _WORKER_SETTINGS},
        )

    def _batches(self, seed: int, done: int, entries: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        """Yields each remaining batch, with the checksum of its indices. `done` batches came before."""
        assert self._workers is not None
        self._orders.pending = (
            Order((seed, number), indices, self._own_rows(len(indices)))
            for number, indices in enumerate(map(list, entries), done)
        )
        reader: Any = self._workers.dataset
        for order, report, large in self._workers:
            mark = self._checksum_of(order.indices)
            reports = _exchange_reports(self._job, mark, report)
            yield assemble(order, reports, large, reader, self._source.collate_fn), mark
        _exchange_reports(self._job, None, None)  # Raises if another rank has batches left.

    def _own_rows(self, batch_size: int) -> list[int]:
        """Returns the rows that this rank reads: those that its step needs, or else an equal share.

        A custom collator may pad, pack or mix rows, so it must get every item. The ranks then read a share
        each, and exchange them.
        """
        demand = self._demand(batch_size) if self._source.collate_fn is default_collate else None
        if demand is not None:
            return demand.rows_of(self._rank, batch_size)
        return list(range(self._rank.number, batch_size, len(self._rank.mesh)))


class _OrderSampler:
    """Yields the current epoch's orders. One sampler serves all epochs, for persistent workers."""

    pending: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        return self.pending


def _is_map_style(source: Any) -> bool:
    """Whether the source is a DataLoader that batches by index. Any other can only be read in sequence."""
    return (
        type(source).__iter__ is DataLoader.__iter__
        and not isinstance(source.dataset, IterableDataset)
        and source.batch_sampler is not None
    )


def _unchanged(fetched: Any) -> Any:
    return fetched


def _exchange_reports(job: Job, mark: int | None, report: Any) -> list[Any]:
    """Returns every rank's report. Raises unless all have the same `mark`, the checksum of the indices."""
    marks, reports = zip(*job.all_gather_object((mark, report)))
    for rank, other in enumerate(marks):
        if other != marks[0]:
            raise BatchError(
                f"The loaders of ranks 0 and {rank} have come to different batches. Give model.loader the "
                "one-device DataLoader: the whole dataset and batch size, and no DistributedSampler."
            )
    return list(reports)


def _order_changed_error() -> CheckpointError:
    return CheckpointError(
        "The loader's state is that of other batches. Resume with the same dataset, batch size and sampler, "
        "and with the same set_epoch, if the sampler has one."
    )
