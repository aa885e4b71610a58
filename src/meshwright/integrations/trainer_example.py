"""Makes the example for planning from a `transformers` trainer's data: its call with the longest batch."""

import heapq
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from meshwright.capture.python_state import GeneratorStates
from meshwright.errors import UsageError
from meshwright.integrations.first_call import ModuleCall, first_call

_MOST_RECORDS = 4096  # To look at, for the longest.
_FIRST_RECORDS = 64


def longest_call(trainer: Any) -> ModuleCall:
    """Returns how `compute_loss` calls the model on a batch of the longest records."""
    batch = _longest_batch(trainer)
    items = trainer._get_num_items_in_batch([batch], trainer.args.device)
    inputs = trainer._prepare_inputs(batch)
    call = first_call(
        [trainer.model], lambda: trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items)
    )
    if call is None:
        raise UsageError(
            "compute_loss never calls the model, only its parts or its forward. Write model(...)."
        )
    return call


def _longest_batch(trainer: Any) -> Any:
    if trainer.train_dataset is not None:
        loader, rows = trainer.get_train_dataloader(), trainer.args.per_device_train_batch_size
    elif (datasets := trainer.eval_dataset) is not None:
        name = next(iter(datasets)) if isinstance(datasets, dict) else None
        loader, rows = trainer.get_eval_dataloader(name), trainer.args.per_device_eval_batch_size
    else:
        raise UsageError("The plan needs an example. Give the trainer a train_dataset or an eval_dataset.")
    data = loader.dataset
    records = _start_of_stream(data) if isinstance(data, IterableDataset) else _sample_of(data)
    if not (longest := heapq.nlargest(rows, records, key=_size)):
        raise UsageError("The trainer's dataset is empty.")
    return loader.collate_fn(list(itertools.islice(itertools.cycle(longest), rows)))


def _sample_of(data: Any) -> Iterator[Any]:
    """Yields evenly spaced records. If the first ones have one size, the data is taken to be padded."""
    records = (data[index] for index in range(0, len(data), len(data) // _MOST_RECORDS + 1))
    first = list(itertools.islice(records, _FIRST_RECORDS))
    yield from first
    if len(set(map(_size, first))) > 1:
        yield from records


def _start_of_stream(data: Any) -> list[Any]:
    """Returns the first records. Warns unless the stream gives them again, since training may miss them."""
    generators = GeneratorStates.now(torch.device("cpu"))
    first = list(itertools.islice(data, _FIRST_RECORDS))
    generators.restore(torch.device("cpu"))
    if repr(list(itertools.islice(data, 1))) != repr(first[:1]):
        warnings.warn(
            f"Planning read {len(first) + 1} records of the dataset, which does not start with the same ones "
            "again. If it can be read only once, training will miss them. Open its source in __iter__.",
            stacklevel=1,
        )
    return first


def _size(record: Any) -> int:
    """Returns the summed lengths of a record's fields."""
    fields = record.values() if isinstance(record, Mapping) else record if type(record) is tuple else [record]
    return sum(len(x) for x in fields if isinstance(x, Sized) and getattr(x, "ndim", 1) > 0)
