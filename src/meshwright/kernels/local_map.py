"""A user's function that runs on each rank's shards, in stated layouts, and calls collectives itself."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import UsageError
from meshwright.ir.layout import Layout, Spec, axes_of
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op
from meshwright.ir.sizes import chunk_size
from meshwright.kernels.user import Opaque


class Ranks:
    """The first argument of a function under `mw.local_map`. Its collectives are differentiable.

    On one device every axis has size 1, and each collective returns what it is given.
    """

    def __init__(self, axes: Sequence[str], rank: Any = None) -> None:
        self._axes, self._rank = axes, rank

    def size(self, axis: str) -> int:
        if axis not in self._axes:
            raise UsageError(
                f"A function under mw.local_map uses axis {axis!r}, and its specs name only "
                f"{list(self._axes)}. Split one of its inputs or outputs by that axis."
            )
        return self._rank.mesh.size(axis) if self._rank else 1

    def index(self, axis: str) -> int:
        return self._rank.coordinates[axis] if self.size(axis) > 1 else 0

    def all_reduce(self, x: Tensor, axis: str) -> Tensor:
        """The sum over the ranks along `axis`."""
        return _SumOverRanks.apply(self._rank, axis, x) if self.size(axis) > 1 else x

    def all_to_all(self, pieces: Sequence[Tensor], axis: str) -> list[Tensor]:
        """Send a piece to each rank along `axis`, and get one from each. Their sizes may differ."""
        if len(pieces) != self.size(axis) or len({(x.ndim, x.dtype) for x in pieces}) > 1:
            raise UsageError(
                f"all_to_all takes a piece for each of the {self.size(axis)} ranks along {axis!r}, all of "
                "one dtype and number of dims."
            )
        if len(pieces) == 1:
            return list(pieces)
        own = [torch.tensor([x.ndim, *x.shape], device=x.device) for x in pieces]
        shapes = [x.tolist()[1:] for x in _exchange(self._rank, axis, own, [x.shape for x in own])]
        return list(_LocalCollective.apply(self._rank, axis, shapes, *pieces))

    def all_gather(self, x: Tensor, axis: str, dim: int = 0) -> Tensor:
        return torch.cat(self.all_to_all([x] * self.size(axis), axis), dim)

    def reduce_scatter(self, x: Tensor, axis: str, dim: int = 0) -> Tensor:
        """This rank's piece of the sum, cut as a spec cuts it."""
        count = self.size(axis)
        lengths = [chunk_size(x.shape[dim], count, index) for index in range(count)]
        return functools.reduce(torch.add, self.all_to_all(x.split(lengths, dim) if count > 1 else [x], axis))


def _exchange(rank: Any, axis: str, pieces: Sequence[Tensor], shapes: Sequence[Any]) -> list[Tensor]:
    order = [rank.mesh.coordinates(member)[axis] for member in rank.mesh.group(rank.number, (axis,))]
    sent, counts = [pieces[i].reshape(-1) for i in order], [math.prod(shapes[i]) for i in order]
    received = rank.transport.all_to_all(torch.cat(sent), list(map(len, sent)), counts, (axis,))()
    found = dict(zip(order, received.split(counts)))
    return [found[i].view(shape).clone() for i, shape in enumerate(shapes)]


class _LocalCollective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rank: Any, axis: str, shapes: Any, *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = rank, axis, [x.shape for x in pieces]
        return tuple(_exchange(rank, axis, pieces, shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *_LocalCollective.apply(*ctx.way_back, *grads)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rank: Any, axis: str, x: Tensor) -> Tensor:
        ctx.group, total = (rank, axis), x.clone(memory_format=torch.contiguous_format)
        return total.copy_(rank.transport.all_reduce(total.view(-1), "sum", (axis,))().view(x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, _SumOverRanks.apply(*ctx.group, grad)


@dataclass(frozen=True)
class LocalFunction:
    """Called as it stands, it is the function on one device."""

    function: Callable[..., Any]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def axes(self) -> tuple[str, ...]:
        return _named(*self.inputs, *self.outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(Ranks(self.axes), *args, **kwargs)


def _named(*specs: Spec) -> tuple[str, ...]:
    return tuple(dict.fromkeys(axis for spec in specs for entry in spec for axis in axes_of(entry)))


@dataclass(frozen=True)
class OnShards(Opaque):
    """The target of an op that runs a `LocalFunction`, or its backward.

    Each collective's backward is its transpose. So the copies of a replicated output share its gradient,
    and the gradient of a replicated input is the sum over its copies.
    """

    def __call__(self, rank: Any, axes: Sequence[str], **args: Any) -> list[Any]:  # type: ignore[override]
        local = self.function
        bound = functools.partial(local.function, Ranks(local.axes, rank))
        bound.__name__ = local.__name__  # type: ignore[attr-defined]
        if self.is_backward:
            shared = [[axis for axis in axes if axis not in _named(spec)] for spec in local.outputs]
            copies = [math.prod(map(rank.mesh.size, own)) for own in shared]
            args["grads"] = [grad / count for grad, count in zip(args["grads"], copies)]
        return Opaque(bound, self.is_backward)(**args)

    def layouts(self, op: Op, mesh: Mesh) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        """Those of the operands and of the results, whatever the strategy."""
        local = self.function
        specs = local.inputs + local.outputs * self.is_backward
        taken = tuple(Layout.of(spec, value.shape, mesh) for spec, value in zip(specs, op.inputs))
        if not self.is_backward:
            return taken, tuple(Layout.of(s, v.shape, mesh) for s, v in zip(local.outputs, op.outputs))
        shared = [axis for axis in local.axes if mesh.size(axis) > 1]
        return taken, tuple(
            taken[i].with_partial((axis, "sum") for axis in shared if axis not in _named(specs[i]))
            for i in op["wanted"]
        )
