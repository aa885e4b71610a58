"""A rank program, ready to run at any sizes and on any rank of its mesh."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import UsageError
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Program, Role
from meshwright.ir.sizes import Bindings, coordinate_symbol, evaluator
from meshwright.passes.pruning import with_only_cotangents
from meshwright.rules.lifetimes import memory_roots
from meshwright.runtime.codegen import generate, saved_values
from meshwright.runtime.rank import Rank
from meshwright.runtime.regions import shard_of
from meshwright.runtime.transfers import Transfer

_SHAPES_KEPT = 64


def differentiable_outputs(program: Program) -> frozenset[str]:
    read = {value for op in program.backward for value in op.inputs} | {
        port.value for port in program.outputs
    }
    return frozenset(port.name for port in program.ports(Role.COTANGENT) if port.value in read)


class _Compiled:
    def __init__(self, program: Program, mesh: Mesh, saved: Any) -> None:
        self.program = program
        self.code = generate(program, mesh, saved)
        self._sizes = evaluator(self.code.sizes, [*program.sizes, *map(coordinate_symbol, mesh.axes)])
        self.arguments = functools.lru_cache(_SHAPES_KEPT)(self._arguments)

    def _arguments(self, rank: Rank, sizes: tuple[int, ...]) -> tuple[Any, ...]:
        bound = dict(zip(self.program.sizes, sizes))
        transfers = [Transfer(move, rank.mesh, rank.number, rank.device, bound) for move in self.code.moves]
        return rank, self._sizes(*sizes, *rank.coordinates.values()), transfers


@dataclass
class Run:
    """One forward call, and what its backward needs."""

    rank: Rank
    sizes: Bindings
    seed: int
    outputs: dict[str, Tensor]
    updates: dict[str, Tensor]
    saved: list[Tensor]


class Executable:
    def __init__(self, program: Program, mesh: Mesh) -> None:
        self.program, self._mesh = program, mesh
        self._saved = saved_values(program)
        self._inputs = [port for port in program.inputs if port.role is not Role.COTANGENT]
        self._results = program.ports(Role.OUTPUT, Role.UPDATE)
        self._updated = {port.name for port in program.ports(Role.UPDATE)}
        roots = memory_roots(program.forward)
        read = {roots.get(value, value) for value in self._saved}
        self.read_by_backward = {port.key for port in self._inputs if port.value in read} - self._updated
        self._differentiable = differentiable_outputs(program)
        self._whole = _Compiled(program, mesh, self._saved)
        self._by_cotangents = {frozenset(port.name for port in program.ports(Role.COTANGENT)): self._whole}

    def forward(self, rank: Rank, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> Run:
        """`inputs` go by key: the rank's own shard of each parameter, and all else whole."""
        sizes = {**sizes, **self.program.derive(sizes)} if self.program.derive else sizes
        with torch.no_grad(), torch.autocast(rank.device.type, enabled=False):
            tensors = []
            for port in self._inputs:
                tensor = inputs[port.key]
                if port.first_row is not None:
                    tensor = tensor.narrow(0, sizes[port.first_row], sizes[port.value.shape[0]])
                if port.role is not Role.PARAMETER:
                    tensor = shard_of(tensor, port.value.layout, self._mesh, rank.number, sizes).to(
                        rank.device
                    )
                # Backward may read the old contents of what the caller is about to overwrite.
                tensors.append(tensor.clone() if port.key in self._updated else tensor)
            results, saved = self._whole.code.forward(*self._bound(self._whole, rank, sizes), seed, tensors)
        named = [
            {p.name: x for p, x in zip(self._results, results) if p.role is role}
            for role in (Role.OUTPUT, Role.UPDATE)
        ]
        return Run(rank, sizes, seed, named[0], named[1], saved)

    def backward(self, run: Run, cotangents: Mapping[str, Tensor], keep: bool = False) -> dict[str, Tensor]:
        """Gradients by their inputs' keys, from the whole cotangents of some outputs."""
        used, rank = frozenset(cotangents), run.rank
        for name in used - self._differentiable:
            raise UsageError(
                f"Under microbatches only the loss has a gradient, and backward came through {name!r}. "
                "Add it to the loss inside the model, detach it, or use microbatches=1."
            )
        if used not in self._by_cotangents:
            pruned = with_only_cotangents(self.program, used, self._mesh)
            self._by_cotangents[used] = _Compiled(pruned, self._mesh, self._saved)
        compiled = self._by_cotangents[used]
        with torch.no_grad(), torch.autocast(rank.device.type, enabled=False):
            tensors = list(run.saved) if keep else run.saved
            for port in compiled.program.ports(Role.COTANGENT):
                tensors.append(
                    shard_of(cotangents[port.name], port.value.layout, self._mesh, rank.number, run.sizes)
                )
            gradients = compiled.code.backward(*self._bound(compiled, rank, run.sizes), run.seed, tensors)
        return {
            port.name: gradient for port, gradient in zip(compiled.program.ports(Role.GRADIENT), gradients)
        }

    def _bound(self, compiled: _Compiled, rank: Rank, sizes: Bindings) -> tuple[Any, ...]:
        return compiled.arguments(rank, tuple(sizes[symbol] for symbol in self.program.sizes))
