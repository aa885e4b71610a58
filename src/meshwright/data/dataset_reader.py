"""Reads a rank's rows of a batch from a dataset, and assembles the batch from all ranks' reports."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from meshwright.data.lazy_batch import LazyBatchTensor, Reading
from meshwright.data.rng import borrowed, reseed
from meshwright.distributed.checksums import checksum
from meshwright.errors import BatchError
from meshwright.trees import map_nested, named_tensors

# A tensor of the global batch up to this size, such as its labels, is sent to every rank in full.
SHARED_BYTES = 1 << 16


@dataclass(frozen=True)
class Order:
    """A request to read some rows of one batch."""

    place: tuple[int, int]  # The epoch's seed, and the batch's number in it.
    indices: list[Any]  # The dataset's index for each row of the global batch.
    rows: list[int]  # The rows that this rank reads.


@dataclass(frozen=True)
class RowsReport:
    """What one rank sends the others about its rows: the dataset's items, or else their stacked tensors."""

    rows: list[int]
    items: list[Any] | None = None
    outline: Any = None  # The batch's structure, with tensors of zero rows.
    small: Mapping[str, Any] | None = None  # The small tensors, as bytes, which pickle far faster.
    contents: int = 0  # A checksum of all the tensors.


class DatasetReader:
    """Wraps a dataset so that a DataLoader's workers read one `Order` at a time.

    It forwards attributes to the dataset, so `worker_init_fn` can still get and set them. `stacks` says that
    the collator is the default one, so that each rank can collate its own rows.
    """

    _dataset: Any
    _stacks: bool

    def __init__(self, dataset: Any, stacks: bool) -> None:
        vars(self).update(_dataset=dataset, _stacks=stacks)

    def __getitem__(self, order: Order) -> tuple[Order, RowsReport, dict[str, Tensor]]:
        """Returns the order, the report for the other ranks, and the large tensors, which stay here."""
        items = self._items(order)
        if not (self._stacks and items and _holds_only_numbers(items[0])):
            return order, RowsReport(order.rows, items), {}
        batch = default_collate(items)
        tensors = named_tensors(batch)
        large = {n: x for n, x in tensors.items() if x[0].nbytes * len(order.indices) > SHARED_BYTES}
        report = RowsReport(
            order.rows,
            outline=map_nested(lambda _, x: x.new_empty(0, *x.shape[1:]), batch),
            small={n: x.flatten().view(torch.uint8).numpy() for n, x in tensors.items() if n not in large},
            contents=checksum("", tensors.values()),
        )
        return order, report, large

    def more(self, order: Order, rows: list[int]) -> dict[str, Tensor]:
        """Reads further rows of the batch, and returns their stacked tensors by name."""
        return named_tensors(default_collate(self._items(replace(order, rows=rows))))

    def _items(self, order: Order) -> list[Any]:
        """Reads the order's items, each under its own seed, so that it is the same on any rank."""
        items: list[Any] = []
        get_many = getattr(self._dataset, "__getitems__", None)
        with borrowed():
            for row in order.rows:
                reseed(*order.place, row)
                items += get_many([order.indices[row]]) if get_many else [self._dataset[order.indices[row]]]
        return items

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _holds_only_numbers(item: Any) -> bool:
    """Whether an item has no strings, so that the default collator turns all of it into tensors."""
    leaves: list[Any] = []
    map_nested(lambda _, leaf: leaves.append(leaf), item)
    return not any(isinstance(leaf, str | bytes) for leaf in leaves)


def assemble(
    order: Order,
    reports: Sequence[RowsReport],
    large: dict[str, Tensor],
    reader: DatasetReader,
    collate: Callable,
) -> Any:
    """Returns the global batch, from every rank's report and this rank's `large` tensors.

    If the ranks sent items, `collate` gets all of them. Otherwise small tensors are put together in full, and
    large ones become `LazyBatchTensor`s.
    """
    reports, count = [report for report in reports if report.rows], len(order.indices)
    assert len({row for report in reports for row in report.rows}) == count
    if all(report.items is not None for report in reports):
        items = {row: item for report in reports for row, item in zip(report.rows, report.items or ())}
        with borrowed():
            reseed(*order.place)
            return collate([items[row] for row in range(count)])
    _check_stacks(reports)
    empties = named_tensors(reports[0].outline)
    own = large or {name: x for name, x in empties.items() if name not in (reports[0].small or ())}
    reading = Reading(checksum(repr(order.place)), order.rows, own, functools.partial(reader.more, order))

    def tensor(name: str, empty: Tensor) -> Tensor:
        shape = (count, *empty.shape[1:])
        if name in own:
            return LazyBatchTensor.make(reading, name, shape, (empty.dtype,), empty.device)
        full = empty.new_empty(shape)
        if not full.numel():
            return full
        for report in reports:
            assert report.small is not None
            full[report.rows] = torch.tensor(report.small[name]).view(empty.dtype).view(-1, *shape[1:])
        return full

    return map_nested(tensor, reports[0].outline)


def _check_stacks(reports: Sequence[RowsReport]) -> None:
    """Raises if the ranks' rows differ in shape or dtype, or two ranks got different values for a row."""
    first, *others = (
        {name: f"{x.dtype} of shape {list(x.shape[1:])}" for name, x in named_tensors(each.outline).items()}
        for each in reports
    )
    for other in others:
        for name in first | other:
            if first.get(name) != other.get(name):
                raise BatchError(
                    f"The dataset's items do not stack: {name!r} is {first.get(name, 'absent')} in one, "
                    f"and {other.get(name, 'absent')} in another. Give the DataLoader a collate_fn that "
                    "pads them."
                )
    contents: dict[tuple[int, ...], int] = {}
    if any(contents.setdefault(tuple(each.rows), each.contents) != each.contents for each in reports):
        raise BatchError(
            "Two ranks read the same rows of the dataset, and got different values. Give every rank the same "
            "dataset, and let it draw from the global generators of torch, NumPy or Python, not from its own."
        )
