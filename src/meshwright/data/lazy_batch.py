"""Batches of which a rank has read only some rows, and which rows its program needs."""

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
    """How a program takes the batch's rows: at each index along `pp`, the first dims of its batch ports."""

    rows: Size
    parts: MicrobatchSplit | None
    dims: Mapping[int, frozenset[tuple[Size, Layout]]]

    @classmethod
    def of(cls, step: Step) -> "Demand":
        rows, pipeline = step.captured.rows, step.pipeline
        dims: dict[int, frozenset[tuple[Size, Layout]]] = {}
        for home, program in zip(pipeline.schedule.homes if pipeline else [0], step.rank_programs):
            values = [port.value for port in program.ports(Role.BATCH) if port.value.shape]
            dims[home] = dims.get(home, frozenset()) | {
                (x.shape[0], Layout(x.layout.dims[:1])) for x in values if x.shape[0] in (rows, ROWS)
            }
        return cls(rows, pipeline.parts if pipeline else None, dims)

    def suits(self, count: int) -> bool:
        return any(self.dims.values()) and (self.rows == count or not isinstance(self.rows, int))

    def rows_of(self, rank: Rank, count: int) -> list[int]:
        wanted: set[int] = set()
        for size, layout in self.dims[rank.home]:
            sizes = {self.rows: count}
            for first, length in self.parts.bounds(sizes) if self.parts and size == ROWS else [(0, count)]:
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
        self._places = {row: place for place, row in enumerate(rows)}

    def take(self, name: str, rows: Sequence[int]) -> Tensor:
        if missing := [row for row in rows if row not in self._places]:
            more = self._read(missing)
            self._tensors = {key: torch.cat([x, more[key]]) for key, x in self._tensors.items()}
            self._places |= {row: len(self._places) + offset for offset, row in enumerate(missing)}
        places = [self._places[row] for row in rows]
        first = places[0] if places else 0
        is_run = places == list(range(first, first + len(places)))
        return self._tensors[name][slice(first, first + len(places)) if is_run else places]


class LazyBatchTensor(Tensor):
    """A batch's tensor, with its whole shape. Copies stay lazy, and any other use reads the other rows."""

    __torch_function__ = internals.NO_TORCH_FUNCTION
    reading: Reading
    field: str
    casts: tuple[torch.dtype, ...]
    whole: Tensor | None  # Once it is there it may be written to, and so takes the place of the reading.

    @staticmethod
    def make(reading: Reading, field: str, shape: Any, casts: tuple[torch.dtype, ...], device: Any) -> Any:
        tensor = internals.stand_in(LazyBatchTensor, shape, None, casts[-1], device)
        tensor.reading, tensor.field, tensor.casts, tensor.whole = reading, field, casts, None
        return tensor

    def rows(self, rows: Sequence[int]) -> Tensor:
        part = self.reading.take(self.field, rows)
        for dtype in self.casts:
            part = part.to(dtype)
        return part

    def filled(self) -> Tensor:
        if self.whole is None:
            warnings.warn(
                f"Code outside the model uses the batch's tensor {self.field!r}, so this rank reads every "
                "row of the batch. Move that code into the dataset or the model.",
                stacklevel=1,
            )
            self.whole = self.rows(range(len(self))).to(self.device, copy=True)
        return self.whole

    def tolist(self) -> Any:
        return self.filled().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.filled().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.filled().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<tensor of shape {list(self.shape)}, of which this rank has read its own rows>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.overloadpacket in (aten._to_copy, aten.clone) and (x := args[0]).whole is None:
            casts = (*x.casts, kwargs.get("dtype") or x.dtype)
            return cls.make(x.reading, x.field, x.shape, casts, kwargs.get("device") or x.device)
        args, kwargs = internals.pytree.tree_map_only(cls, cls.filled, (args, kwargs))
        return func(*args, **kwargs)


def is_unread(tensor: Tensor) -> bool:
    return isinstance(tensor, LazyBatchTensor) and tensor.whole is None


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
    if isinstance(tensor, LazyBatchTensor):
        return BatchWindow(tensor) if tensor.whole is None else tensor.whole
    return internals.local_part(tensor)
