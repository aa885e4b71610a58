"""Generated code, called at any sizes and on any rank of its mesh."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_device
from meshwright.distributed.rank import Rank
from meshwright.distributed.reshard import Move, Transfer
from meshwright.distributed.slices import shard_of
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Port, Role
from meshwright.ir.sizes import FIRST_ROW, Bindings, Size, coordinate_symbol, evaluator

SHAPES_KEPT = 64


@dataclass(frozen=True)
class Code:
    """Each function takes `(rank, sizes, transfers, seed, tensors)`, and empties `tensors`."""

    functions: dict[str, Callable[..., Any]]
    sizes: list[Size]
    moves: list[Move]
    timed: Callable[[], dict[str, Callable[..., Any]]]  # The same functions, telling the rank's stopwatch.


class GeneratedFunctions:
    def __init__(self, code: Code, symbols: Iterable[sympy.Symbol], mesh: Mesh) -> None:
        self._code, self._symbols = code, list(symbols)
        self._shaping = [symbol for symbol in self._symbols if symbol != FIRST_ROW]
        self._sizes = evaluator(code.sizes, [*self._symbols, *map(coordinate_symbol, mesh.axes)])
        self._transfers = functools.lru_cache(SHAPES_KEPT)(self._make_transfers)

    def _make_transfers(self, rank: Rank, sizes: tuple[int, ...]) -> list[Transfer]:
        bound = dict(zip(self._shaping, sizes))
        return [Transfer(move, rank.mesh, rank.number, rank.device, bound) for move in self._code.moves]

    def call(self, function: str, rank: Rank, sizes: Bindings, seed: int, tensors: list[Tensor]) -> Any:
        numbers = self._sizes(*(sizes[symbol] for symbol in self._symbols), *rank.coordinates.values())
        transfers = self._transfers(rank, tuple(sizes[symbol] for symbol in self._shaping))
        if not rank.stopwatches:
            return self._code.functions[function](rank, numbers, transfers, seed, tensors)
        results = self._code.timed()[function](rank, numbers, transfers, seed, tensors)
        rank.stopwatches[-1](None)
        return results


@contextlib.contextmanager
def as_compiled(rank: Rank) -> Iterator[None]:
    """A program holds its own backward and its own casts."""
    with torch.no_grad(), torch.autocast(rank.device.type, enabled=False):
        yield


def given_input(port: Port, inputs: Mapping[str, Tensor]) -> Tensor:
    """A caller that has no host's copy of an input may leave it out."""
    return inputs[port.name if port.role is Role.HOST and port.key not in inputs else port.key]


def own_input(port: Port, tensor: Tensor, rank: Rank, sizes: Bindings) -> Tensor:
    """A parameter comes as the rank's own shard, and all else whole."""
    if port.role is Role.PARAMETER:
        return tensor
    shard = shard_of(tensor, port.value.layout, rank.mesh, rank.number, sizes)
    shard = shard.to(shard.device)  # A loader's rows are read here.
    return shard if port.role is Role.HOST else to_device(shard, rank.device)
