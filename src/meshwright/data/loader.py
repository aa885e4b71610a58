"""`model.loader`: a DataLoader's batches, of which each rank reads only a part."""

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
    """Enough to make an epoch's order again, and to find the place in it."""

    states: list[Any]  # The global generators' at its start,
    generators: list[torch.Tensor]  # and those of the loader's own.
    batches: int = 0  # Handed out so far.
    mark: int = 0  # A checksum of the last of them.


class Loader:
    """Each pass over it is an epoch. All ranks iterate together."""

    def __init__(
        self, source: Iterable[Any], job: Job, rank: Rank, demand: Callable[[int], Demand | None]
    ) -> None:
        if not isinstance(source, Iterable) or isinstance(source, Loader):
            raise UsageError(f"model.loader takes a DataLoader, not a {type(source).__name__}.")
        self._source: Any = source
        self._job, self._rank, self._demand = job, rank, demand
        self._epochs = 0  # Begun.
        self._epoch: _Epoch | None = None
        self._resumes = False
        self._orders = _Orders()
        self._workers = self._make_workers() if _is_indexed(source) else None

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank, and good for any number of ranks."""
        return {
            "version": VERSION,
            "epochs": self._epochs,
            "epoch": self._epoch and dict(vars(self._epoch)),
            "generators": [generator.get_state() for generator in generators_of(self._source)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass yields what the interrupted one had left."""
        if not isinstance(state, Mapping) or state.get("version") != VERSION:
            raise CheckpointError(
                f"This is not version {VERSION} of a loader's state. Give what its state_dict() returned."
            )
        if len(state["generators"]) != len(generators_of(self._source)):
            raise _another_order()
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
        # A rank that is in step with rank 0 draws as the plain loader would. Any other keeps its own state.
        is_in_step = not resumes and are_same(own, epoch.states)
        with contextlib.nullcontext() if is_in_step else borrowed(epoch.states):
            seed, entries = self._begin(epoch)
        if self._workers is None:
            marked: Iterator[Any] = ((batch, self._mark(batch)) for batch in entries)
        else:
            marked = self._batches(seed, epoch.batches, entries)
        for batch, mark in marked:
            epoch.batches, epoch.mark = epoch.batches + 1, mark
            yield batch
        self._epoch = None

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(generators_of(self._source), states):
            generator.set_state(state)

    def _begin(self, epoch: _Epoch) -> tuple[int, Iterator[Any]]:
        """The epoch's seed, and what is left of it: each batch's indices, or a stream's batches."""
        source, seed = self._source, checksum(str(self._epochs), [epoch.states[0], *epoch.generators])
        entries = iter(source if self._workers is None else source.batch_sampler)
        if self._workers is not None and (self._epochs == 1 or not source.persistent_workers):
            # A DataLoader draws its workers' seed here, and the shuffle follows from what that leaves.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source.generator)
        if epoch.batches:
            last = list(itertools.islice(entries, epoch.batches - 1, epoch.batches))
            if not last or self._mark(last[0]) != epoch.mark:
                raise _another_order()
            return seed, entries
        # A sampler shuffles when it is first asked.
        return seed, itertools.chain(list(itertools.islice(entries, 1)), entries)

    def _mark(self, entry: Any) -> int:
        if self._workers is None:
            return checksum("", named_tensors(entry).values())
        return checksum(repr([index.tolist() if hasattr(index, "tolist") else index for index in entry]))

    def _make_workers(self) -> DataLoader[Any]:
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
        assert self._workers is not None
        self._orders.pending = (
            Order((seed, number), indices, self._own_rows(len(indices)))
            for number, indices in enumerate(map(list, entries), done)
        )
        reader: Any = self._workers.dataset
        for order, report, large in self._workers:
            mark = self._mark(order.indices)
            reports = _agreed(self._job, mark, report)
            yield assemble(order, reports, large, reader, self._source.collate_fn), mark
        _agreed(self._job, None, None)

    def _own_rows(self, count: int) -> list[int]:
        """A collator of the user's may pad, pack or mix, so it gets every item, and each is read once."""
        demand = self._demand(count) if self._source.collate_fn is default_collate else None
        if demand is not None:
            return demand.rows_of(self._rank, count)
        return list(range(self._rank.number, count, len(self._rank.mesh)))


class _Orders:
    """A sampler that outlives an epoch, as persistent workers do."""

    pending: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        return self.pending


def _is_indexed(source: Any) -> bool:
    """Anything else can only be read from start to end."""
    return (
        type(source).__iter__ is DataLoader.__iter__
        and not isinstance(source.dataset, IterableDataset)
        and source.batch_sampler is not None
    )


def _unchanged(fetched: Any) -> Any:
    return fetched


def _agreed(job: Job, mark: int | None, report: Any) -> list[Any]:
    marks, reports = zip(*job.all_gather_object((mark, report)))
    for rank in (rank for rank, other in enumerate(marks) if other != marks[0]):
        raise BatchError(
            f"The loaders of ranks 0 and {rank} have come to different batches. Give model.loader the "
            "one-device DataLoader: the whole dataset and batch size, and no DistributedSampler."
        )
    return list(reports)


def _another_order() -> CheckpointError:
    return CheckpointError(
        "The loader's state is that of other batches. Resume with the same dataset, batch size and sampler, "
        "and with the same set_epoch, if the sampler has one."
    )
