"""The runtime of `mw.local_map`: a user's function that runs on shards and calls collectives itself."""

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
    """The first argument of a function under `mw.local_map`. It offers differentiable collectives.

    On one device every axis has size 1, and each collective returns what it is given.
    """

    def __init__(self, axes: Sequence[str], rank: Any = None) -> None:
        self._axes, self._rank = axes, rank

    def size(self, axis: str) -> int:
        """Returns the number of ranks along `axis`, which one of the function's specs must name."""
        if axis not in self._axes:
            raise UsageError(
                f"A function under mw.local_map uses axis {axis!r}, and its specs name only "
                f"{list(self._axes)}. Split one of its inputs or outputs by that axis."
            )
        return self._rank.mesh.size(axis) if self._rank else 1

    def index(self, axis: str) -> int:
        """Returns this rank's coordinate along `axis`."""
        return self._rank.coordinates[axis] if self.size(axis) > 1 else 0

    def all_reduce(self, x: Tensor, axis: str) -> Tensor:
        """Returns the sum of `x` over the ranks along `axis`."""
        return _SumOverRanks.apply(self._rank, axis, x) if self.size(axis) > 1 else x

    def all_to_all(self, pieces: Sequence[Tensor], axis: str) -> list[Tensor]:
        """Sends one piece to each rank along `axis`, and returns one from each. Their sizes may differ."""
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
        """Returns the tensors of all the ranks along `axis`, concatenated along `dim`."""
        return torch.cat(self.all_to_all([x] * self.size(axis), axis), dim)

    def reduce_scatter(self, x: Tensor, axis: str, dim: int = 0) -> Tensor:
        """Sums `x` along `axis`, and returns this rank's piece of it, split on `dim` as by `torch.chunk`."""
        count = self.size(axis)
        lengths = [chunk_size(x.shape[dim], count, index) for index in range(count)]
        pieces = x.split(lengths, dim) if count > 1 else [x]
        return functools.reduce(torch.add, self.all_to_all(pieces, axis))


def _exchange(rank: Any, axis: str, pieces: Sequence[Tensor], shapes: Sequence[Any]) -> list[Tensor]:
    """Runs an all-to-all of `pieces`, and returns tensors of `shapes`. Both are in the order of `axis`."""
    order = [rank.mesh.coordinates(member)[axis] for member in rank.mesh.group(rank.number, (axis,))]
    sent, counts = [pieces[i].reshape(-1) for i in order], [math.prod(shapes[i]) for i in order]
    received = rank.transport.all_to_all(torch.cat(sent), list(map(len, sent)), counts, (axis,))()
    found = dict(zip(order, received.split(counts)))
    return [found[i].view(shape).clone() for i, shape in enumerate(shapes)]


class _LocalCollective(torch.autograd.Function):
    """A differentiable all-to-all. Its backward sends each gradient to the rank that the piece came from."""

    @staticmethod
    def forward(ctx: Any, rank: Any, axis: str, shapes: Any, *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.backward_args = rank, axis, [x.shape for x in pieces]
        return tuple(_exchange(rank, axis, pieces, shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *_LocalCollective.apply(*ctx.backward_args, *grads)


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. Its backward is an all-reduce too."""

    @staticmethod
    def forward(ctx: Any, rank: Any, axis: str, x: Tensor) -> Tensor:
        ctx.group, total = (rank, axis), x.clone(memory_format=torch.contiguous_format)
        return total.copy_(rank.transport.all_reduce(total.view(-1), "sum", (axis,))().view(x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, _SumOverRanks.apply(*ctx.group, grad)


@dataclass(frozen=True)
class LocalFunction:
    """A user's function with the specs of its inputs and outputs. Calling it runs it as on one device."""

    function: Callable[..., Any]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that the specs name."""
        return _axes_in(*self.inputs, *self.outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(Ranks(self.axes), *args, **kwargs)


def _axes_in(*specs: Spec) -> tuple[str, ...]:
    return tuple(dict.fromkeys(axis for spec in specs for entry in spec for axis in axes_of(entry)))


@dataclass(frozen=True)
class OnShards(Opaque):
    """The target of an op that runs a `LocalFunction`, or its backward, on a rank's shards.

    Each collective's backward is its transpose. So the gradient of a replicated output is divided by the
    number of replicas, and the gradient of a replicated input is a partial sum over its replicas.
    """

    def __call__(self, rank: Any, axes: Sequence[str], **args: Any) -> list[Any]:  # type: ignore[override]
        local = self.function
        bound = functools.partial(local.function, Ranks(local.axes, rank))
        bound.__name__ = local.__name__  # type: ignore[attr-defined]
        if self.is_backward:
            replicated_over = [
                [axis for axis in axes if axis not in _axes_in(spec)] for spec in local.outputs
            ]
            replicas = [math.prod(map(rank.mesh.size, own)) for own in replicated_over]
            args["grads"] = [grad / count for grad, count in zip(args["grads"], replicas)]
        return Opaque(bound, self.is_backward)(**args)

    def layouts(self, op: Op, mesh: Mesh) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        """Returns the layouts of the operands and of the results. The specs fix them, not a strategy."""
        local = self.function
        # In backward, the gradients of the outputs are operands too.
        specs = local.inputs + local.outputs if self.is_backward else local.inputs
        taken = tuple(Layout.of(spec, value.shape, mesh) for spec, value in zip(specs, op.inputs))
        if not self.is_backward:
            return taken, tuple(Layout.of(s, v.shape, mesh) for s, v in zip(local.outputs, op.outputs))
        shared = [axis for axis in local.axes if mesh.size(axis) > 1]
        return taken, tuple(
            taken[i].with_partial((axis, "sum") for axis in shared if axis not in _axes_in(specs[i]))
            for i in op["wanted"]
        )
