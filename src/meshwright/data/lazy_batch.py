"""Batch tensors of which a rank has read only some rows, and how it finds the rows that it needs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.compiler.step import Step
from meshwright.distributed.rank import Rank
from meshwright.distributed.slices import region
from meshwright.ir.accumulation import MicrobatchSplit
from meshwright.ir.layout import Layout
from meshwright.ir.program import Role
from meshwright.ir.sizes import FIRST_ROW, ROWS, Size

aten = torch.ops.aten


@dataclass(frozen=True)
class Demand:
    """How a compiled step splits the batch's rows among the ranks."""

    rows: Size  # The batch size, usually a symbol.
    parts: MicrobatchSplit | None
    # For each pp rank, the size and layout of dim 0 of its batch inputs. `ROWS` is a microbatch's size.
    dims: Mapping[int, frozenset[tuple[Size, Layout]]]

    @classmethod
    def of(cls, step: Step) -> "Demand":
        rows, pipeline = step.captured.rows, step.pipeline
        dims: dict[int, frozenset[tuple[Size, Layout]]] = {}
        for pp_rank, program in zip(pipeline.schedule.homes if pipeline else [0], step.rank_programs):
            values = [port.value for port in program.ports(Role.BATCH) if port.value.shape]
            dims[pp_rank] = dims.get(pp_rank, frozenset()) | {
                (x.shape[0], Layout(x.layout.dims[:1])) for x in values if x.shape[0] in (rows, ROWS)
            }
        return cls(rows, pipeline.parts if pipeline else None, dims)

    def suits(self, batch_size: int) -> bool:
        """Whether the step takes a batch of this size by rows."""
        return any(self.dims.values()) and (self.rows == batch_size or not isinstance(self.rows, int))

    def rows_of(self, rank: Rank, batch_size: int) -> list[int]:
        """Returns the rows of the batch that a rank needs, over all microbatches, in ascending order."""
        wanted: set[int] = set()
        for size, layout in self.dims[rank.pp_rank]:
            sizes = {self.rows: batch_size}
            microbatches = self.parts.bounds(sizes) if self.parts and size == ROWS else [(0, batch_size)]
            for first, length in microbatches:
                bound = {**sizes, FIRST_ROW: first, ROWS: length}
                (held,) = region((length,), layout, rank.mesh, rank.coordinates, bound)
                wanted.update(first + int(row) for row in held)
        return sorted(wanted)


class Reading:
    """The rows of one batch that this rank has read so far. It reads others when they are asked for."""

    def __init__(
        self,
        identity: int,
        rows: Sequence[int],
        tensors: dict[str, Tensor],
        read: Callable[[list[int]], Mapping[str, Tensor]],
    ) -> None:
        self.identity, self._tensors, self._read = identity, tensors, read
        self._positions = {row: position for position, row in enumerate(rows)}

    def take(self, name: str, rows: Sequence[int]) -> Tensor:
        """Returns these rows of a tensor, after reading any that this rank does not have yet."""
        if missing := [row for row in rows if row not in self._positions]:
            more = self._read(missing)
            self._tensors = {key: torch.cat([x, more[key]]) for key, x in self._tensors.items()}
            self._positions |= {row: len(self._positions) + offset for offset, row in enumerate(missing)}
        positions = [self._positions[row] for row in rows]
        first = positions[0] if positions else 0
        is_consecutive = positions == list(range(first, first + len(positions)))
        return self._tensors[name][slice(first, first + len(positions)) if is_consecutive else positions]


class LazyBatchTensor(Tensor):
    """A tensor with the global batch's shape, of which this rank has read only some rows.

    The model takes its rows straight from it, and `clone` and `to` stay lazy. Any other use reads the other
    rows, with a warning.
    """

    __torch_function__ = internals.NO_TORCH_FUNCTION
    reading: Reading
    field: str  # Its name in the batch.
    casts: tuple[torch.dtype, ...]  # Its original dtype, and then each that it was cast to.
    full: Tensor | None  # Once materialised it may be written to, so it replaces the reading.

    @staticmethod
    def make(reading: Reading, field: str, shape: Any, casts: tuple[torch.dtype, ...], device: Any) -> Any:
        tensor = internals.stand_in(LazyBatchTensor, shape, None, casts[-1], device)
        tensor.reading, tensor.field, tensor.casts, tensor.full = reading, field, casts, None
        return tensor

    def rows(self, rows: Sequence[int]) -> Tensor:
        """Returns these rows as a plain CPU tensor, with the casts applied."""
        part = self.reading.take(self.field, rows)
        for dtype in self.casts:
            part = part.to(dtype)
        return part

    def materialised(self) -> Tensor:
        """Returns the full tensor. The first call reads every row, and warns."""
        if self.full is None:
            warnings.warn(
                f"Code outside the model uses the batch's tensor {self.field!r}, so this rank reads every "
                "row of the batch. Move that code into the dataset or the model.",
                stacklevel=1,
            )
            self.full = self.rows(range(len(self))).to(self.device, copy=True)
        return self.full

    def tolist(self) -> Any:
        return self.materialised().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.materialised().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialised().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<tensor of shape {list(self.shape)}, of which this rank has read its own rows>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.overloadpacket in (aten._to_copy, aten.clone) and (x := args[0]).full is None:
            casts = (*x.casts, kwargs.get("dtype") or x.dtype)
            return cls.make(x.reading, x.field, x.shape, casts, kwargs.get("device") or x.device)
        args, kwargs = internals.pytree.tree_map_only(cls, cls.materialised, (args, kwargs))
        return func(*args, **kwargs)


def is_unread(tensor: Tensor) -> bool:
    """Whether a tensor is lazy, and has not been materialised."""
    return isinstance(tensor, LazyBatchTensor) and tensor.full is None


class BatchWindow:
    """Stands in for a `LazyBatchTensor` while the runtime slices it to a microbatch and then to a shard."""

    def __init__(self, source: LazyBatchTensor, rows: range | None = None) -> None:
        self._source, self._rows = source, range(len(source)) if rows is None else rows
        self.shape, self.device = (len(self._rows), *source.shape[1:]), torch.device("cpu")

    def narrow(self, dim: int, first: int, length: int) -> "BatchWindow":
        assert dim == 0
        return BatchWindow(self._source, self._rows[first : first + length])

    def __getitem__(self, index: tuple[Any, ...]) -> Tensor:
        first, *rest = index
        if isinstance(first, slice):
            return self._source.rows(self._rows[first])[:, *rest]
        part = self._source.rows([self._rows[row] for row in first.flatten().tolist()])
        return part[torch.arange(len(part)).view(first.shape), *rest]

    def to(self, device: torch.device) -> Tensor:
        return self._source.rows(self._rows).to(device)


def for_runtime(tensor: Tensor) -> Any:
    """Returns what the generated code takes for an input: a plain local tensor, or a `BatchWindow`."""
    if isinstance(tensor, LazyBatchTensor):
        return BatchWindow(tensor) if tensor.full is None else tensor.full
    return internals.local_part(tensor)
