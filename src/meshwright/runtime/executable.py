"""Runs a step that has one stage and one microbatch, at any sizes and on any rank of its mesh."""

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
from meshwright.runtime.eager.tensor import ShardedTensor
from meshwright.runtime.split_outputs import own_cotangent


@dataclass
class ForwardRun:
    """The results of one forward call, and what its backward needs."""

    rank: Rank
    sizes: Bindings
    seed: int
    outputs: dict[str, Tensor]
    updates: dict[str, Tensor]  # New contents for the inputs that forward writes to, by key.
    saved: Any  # A list of saved tensors or, after a schedule, the finished gradients by key.


class Executable:
    """Runs a step of one stage and one microbatch, as a forward call and a later backward call.

    `differentiable` names the outputs that take a gradient. `read_by_backward` has the keys of the inputs
    that backward reads, which must not change in between.
    """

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
        self._unpruned = self._pruned(self.differentiable)[1]

    def _compiled(self, used: frozenset[str]) -> tuple[Program, GeneratedFunctions]:
        """Returns the program and its code for a backward in which only the `used` outputs have gradients."""
        program = self._program
        if used != self.differentiable:
            program = with_only_cotangents(program, used, self._mesh)
        code = generate(program, self._mesh, self._saved)
        return program, GeneratedFunctions(code, program.sizes, self._mesh)

    def forward(self, rank: Rank, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> ForwardRun:
        """Runs forward on `inputs`, by key: this rank's shard of each parameter, and the rest in full."""
        with as_compiled(rank):
            tensors = [own_input(port, given_input(port, inputs), rank, sizes) for port in self._inputs]
            # Backward may read the old contents of what the caller is about to overwrite.
            tensors = [x.clone() if port.key in self._copied else x for port, x in zip(self._inputs, tensors)]
            results, saved = self._unpruned.call("forward", rank, sizes, seed, tensors)
        outputs, updates = [
            {p.name: x for p, x in zip(self._results, results) if p.role is role}
            for role in (Role.OUTPUT, Role.UPDATE)
        ]
        return ForwardRun(rank, sizes, seed, outputs, updates, saved)

    def backward(
        self, run: ForwardRun, cotangents: Mapping[str, Tensor], keep: bool = False
    ) -> dict[str, Tensor]:
        """Runs backward from the gradients of some outputs, and returns gradients by their inputs' keys.

        `keep` is like `retain_graph`. Without it, the saved tensors are freed as backward goes.
        """
        program, compiled = self._pruned(frozenset(cotangents))
        with as_compiled(run.rank):
            tensors = list(run.saved) if keep else run.saved
            for port in program.ports(Role.COTANGENT):
                if isinstance(grad := cotangents[port.name], ShardedTensor):
                    tensors.append(own_cotangent(grad, port.value, run.rank, run.sizes))
                else:
                    tensors.append(own_input(port, grad, run.rank, run.sizes))
            gradients = compiled.call("backward", run.rank, run.sizes, run.seed, tensors)
        return {port.name: gradient for port, gradient in zip(program.ports(Role.GRADIENT), gradients)}
