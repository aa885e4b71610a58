"""A rank program, ready to run at any sizes and on any rank of its mesh."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meshwright.distributed.rank import Rank
from meshwright.ir.analysis import saved_values
from meshwright.ir.liveness import memory_roots
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Program, Role
from meshwright.ir.sizes import Bindings
from meshwright.passes.pruning import with_only_cotangents
from meshwright.runtime.codegen import generate
from meshwright.runtime.compiled import GeneratedFunctions, as_compiled, given_input, own_input


@dataclass
class ForwardRun:
    """One forward call, and what its backward needs."""

    rank: Rank
    sizes: Bindings
    seed: int
    outputs: dict[str, Tensor]
    updates: dict[str, Tensor]
    saved: Any


class Executable:
    """A step of one stage and one microbatch, whose backward runs when the caller's does."""

    def __init__(self, program: Program, mesh: Mesh) -> None:
        self._program, self._mesh = program, mesh
        self._saved = saved_values(program)
        self._inputs = [port for port in program.inputs if port.role is not Role.COTANGENT]
        self._results = program.ports(Role.OUTPUT, Role.UPDATE)
        updated = {port.name for port in program.ports(Role.UPDATE)}
        roots = memory_roots(program.forward)
        read = {roots.get(value, value) for value in self._saved}
        read_keys = {port.key for port in self._inputs if port.value in read}
        self.read_by_backward, self._copied = read_keys - updated, read_keys & updated
        self.differentiable = frozenset(port.name for port in program.ports(Role.COTANGENT))
        self._pruned = functools.cache(self._compiled)
        self._whole = self._pruned(self.differentiable)[1]

    def _compiled(self, used: frozenset[str]) -> tuple[Program, GeneratedFunctions]:
        program = self._program
        program = program if used == self.differentiable else with_only_cotangents(program, used, self._mesh)
        return program, GeneratedFunctions(
            generate(program, self._mesh, self._saved), program.sizes, self._mesh
        )

    def forward(self, rank: Rank, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> ForwardRun:
        """`inputs` go by key: the rank's own shard of each parameter, and all else whole."""
        with as_compiled(rank):
            tensors = [own_input(port, given_input(port, inputs), rank, sizes) for port in self._inputs]
            # Backward may read the old contents of what the caller is about to overwrite.
            tensors = [x.clone() if port.key in self._copied else x for port, x in zip(self._inputs, tensors)]
            results, saved = self._whole.call("forward", rank, sizes, seed, tensors)
        named = [
            {p.name: x for p, x in zip(self._results, results) if p.role is role}
            for role in (Role.OUTPUT, Role.UPDATE)
        ]
        return ForwardRun(rank, sizes, seed, named[0], named[1], saved)

    def backward(
        self, run: ForwardRun, cotangents: Mapping[str, Tensor], keep: bool = False
    ) -> dict[str, Tensor]:
        """Gradients by their inputs' keys, from the whole cotangents of some outputs."""
        program, compiled = self._pruned(frozenset(cotangents))
        with as_compiled(run.rank):
            tensors = list(run.saved) if keep else run.saved
            tensors += [
                own_input(p, cotangents[p.name], run.rank, run.sizes) for p in program.ports(Role.COTANGENT)
            ]
            gradients = compiled.call("backward", run.rank, run.sizes, run.seed, tensors)
        return {port.name: gradient for port, gradient in zip(program.ports(Role.GRADIENT), gradients)}
