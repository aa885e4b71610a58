"""Reads a rank's rows of a batch from a dataset, and puts the ranks' reports together into the batch."""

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

SHARED_BYTES = 1 << 16  # Of a whole batch's tensor, such as its labels. Every rank gets a small one whole.


@dataclass(frozen=True)
class Order:
    """A batch, and the rows of it that one rank is to read."""

    place: tuple[int, int]  # The epoch's seed, and the batch's number in it.
    indices: list[Any]
    rows: list[int]


@dataclass(frozen=True)
class RowsReport:
    """What one rank tells the others of its rows: the dataset's items, or else the stacked tensors."""

    rows: list[int]
    items: list[Any] | None = None
    outline: Any = None  # The batch, with tensors that have no rows.
    small: Mapping[str, Any] | None = None  # As bytes, which pickle far faster than tensors.
    contents: int = 0


class DatasetReader:
    """Takes the dataset's place in a DataLoader, and so passes on what `worker_init_fn` gets and sets."""

    _dataset: Any
    _stacks: bool

    def __init__(self, dataset: Any, stacks: bool) -> None:
        vars(self).update(_dataset=dataset, _stacks=stacks)

    def __getitem__(self, order: Order) -> tuple[Order, RowsReport, dict[str, Tensor]]:
        """Also gives the large tensors, which stay on this rank."""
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
        return named_tensors(default_collate(self._items(replace(order, rows=rows))))

    def _items(self, order: Order) -> list[Any]:
        items: list[Any] = []
        many = getattr(self._dataset, "__getitems__", None)
        with borrowed():
            for row in order.rows:
                reseed(*order.place, row)
                items += many([order.indices[row]]) if many else [self._dataset[order.indices[row]]]
        return items

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _holds_only_numbers(item: Any) -> bool:
    """Whether each part of an item becomes a row of a tensor."""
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
    """The batch that `collate` makes of all rows."""
    reports, count = [report for report in reports if report.rows], len(order.indices)
    assert len({row for report in reports for row in report.rows}) == count
    if all(report.items is not None for report in reports):
        items = {row: item for report in reports for row, item in zip(report.rows, report.items or ())}
        with borrowed():
            reseed(*order.place)
            return collate([items[row] for row in range(count)])
    _check_stacks(reports)
    blanks = named_tensors(reports[0].outline)
    own = large or {name: x for name, x in blanks.items() if name not in (reports[0].small or ())}
    reading = Reading(checksum(repr(order.place)), order.rows, own, functools.partial(reader.more, order))

    def tensor(name: str, blank: Tensor) -> Tensor:
        shape = (count, *blank.shape[1:])
        if name in own:
            return LazyBatchTensor.make(reading, name, shape, (blank.dtype,), blank.device)
        whole = blank.new_empty(shape)
        for report in reports if whole.numel() else ():
            assert report.small is not None
            whole[report.rows] = torch.tensor(report.small[name]).view(blank.dtype).view(-1, *shape[1:])
        return whole

    return map_nested(tensor, reports[0].outline)


def _check_stacks(reports: Sequence[RowsReport]) -> None:
    first, *others = (
        {name: f"{x.dtype} of shape {list(x.shape[1:])}" for name, x in named_tensors(each.outline).items()}
        for each in reports
    )
    for name, other in ((key, each) for each in others for key in first | each):
        if first.get(name) != other.get(name):
            raise BatchError(
                f"The dataset's items do not stack: {name!r} is {first.get(name, 'absent')} in one, and "
                f"{other.get(name, 'absent')} in another. Give the DataLoader a collate_fn that pads them."
            )
    contents: dict[tuple[int, ...], int] = {}
    if any(contents.setdefault(tuple(each.rows), each.contents) != each.contents for each in reports):
        raise BatchError(
            "Two ranks read the same rows of the dataset, and got different values. Give every rank the same "
            "dataset, and let it draw from the global generators of torch, NumPy or Python, not from its own."
        )
