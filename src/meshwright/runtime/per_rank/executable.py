"""Runs one batch of a replica through a compiled step, as a forward call and a later backward call.

A stage passes on its results without waiting for them to arrive. So when a replica runs several batches in
turn, its stages overlap.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright.compiler.step import Step
from meshwright.distributed.collectives import Pending
from meshwright.distributed.cross_mesh import Crossing, Side
from meshwright.distributed.rank import Rank
from meshwright.ir.analysis import saved_values
from meshwright.ir.liveness import memory_roots
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Port, Program, Role, Value
from meshwright.ir.sizes import Bindings, coordinate_symbol, evaluate_shape
from meshwright.passes.pruning import with_only_cotangents
from meshwright.runtime.codegen import generate
from meshwright.runtime.compiled import GeneratedFunctions, as_compiled, given_input, own_input
from meshwright.runtime.per_rank.replica_terms import (
    between_replicas,
    check_batches_stay_apart,
    with_named_terms,
    without_reduction,
)


@dataclass
class BatchRun:
    """One batch on its way through this rank's stage."""

    rank: Rank
    sizes: Bindings
    seed: int
    saved: Any = None
    results: dict[tuple[Role, str], Tensor] = field(default_factory=dict)  # Those that this stage has made.
    sends: list[Pending] = field(default_factory=list)


class PerRankExecutable:
    """A compiled step under `per_rank=True`. Each pp rank has one stage, whose number is its own."""

    def __init__(self, step: Step, mesh: Mesh) -> None:
        self._mesh, self._programs = mesh, [with_named_terms(program) for program in step.rank_programs]
        self._saved = [saved_values(program) for program in self._programs]
        self.differentiable = frozenset(port.name for port in step.prepared.ports(Role.COTANGENT))
        self._stages, self._code = functools.cache(self._pruned_stages), functools.cache(self._generate)
        self.traffic = functools.cache(self._traffic)
        self._ends = {(port.role, port.name): port for p in self._programs for port in p.inputs + p.outputs}
        read: set[str] = set()
        for program, saved in zip(self._programs, self._saved):
            check_batches_stay_apart(program, mesh)
            roots = memory_roots(program.forward)
            values = {roots.get(value, value) for value in saved}
            read.update(port.key for port in program.inputs if port.value in values and port.route is None)
        updated = {port.name for port in step.ports(Role.UPDATE)}
        self.read_by_backward, self._copied = frozenset(read - updated), read & updated

    def _pruned_stages(self, used: frozenset[str], reduces: bool) -> list[Program]:
        """Returns the stages for a backward from the `used` outputs, with or without the replicas' sum."""
        programs, live = list(self._programs), set(used)
        if used != self.differentiable:
            for stage in reversed(range(len(programs))):
                programs[stage] = with_only_cotangents(programs[stage], live, self._mesh)
                live.update(port.name for port in programs[stage].ports(Role.SENT))
        return programs if reduces else list(map(without_reduction, programs))

    def _generate(self, stage: int, used: frozenset[str], reduces: bool) -> GeneratedFunctions:
        program = self._stages(used, reduces)[stage]
        return GeneratedFunctions(
            generate(program, self._mesh, self._saved[stage]), program.sizes, self._mesh
        )

    def _traffic(self, used: frozenset[str], reduces: bool) -> int:
        """Returns a checksum of the collectives between replicas, which must agree on it."""
        events = [list(between_replicas(p, self._mesh)) for p in self._stages(used, reduces)]
        return zlib.crc32(repr(events).encode())

    def trained(self, used: frozenset[str]) -> set[str]:
        """Returns the keys of the inputs that get a gradient in a backward from these outputs."""
        return {port.name for program in self._stages(used, True) for port in program.ports(Role.GRADIENT)}

    def first_stage_with(self, name: str, used: frozenset[str]) -> int:
        """Returns the first of the stages that compute a term of an input's gradient."""
        stages = enumerate(self._stages(used, True))
        return next(at for at, program in stages if any(p.name == name for p in program.ports(Role.GRADIENT)))

    def forward(self, rank: Rank, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> BatchRun:
        """Runs this rank's stage on `inputs`, by key: its shard of each parameter, and the rest in full."""
        run, program = BatchRun(rank, sizes, seed), self._programs[rank.pp_rank]

        def given(port: Port) -> Tensor:
            tensor = own_input(port, given_input(port, inputs), rank, sizes)
            return tensor.clone() if port.key in self._copied else tensor

        with as_compiled(rank):
            tensors = self._inputs(run, [port for port in program.inputs if not port.is_backward], given)
            code = self._code(rank.pp_rank, self.differentiable, True)
            results, run.saved = code.call("forward", rank, sizes, seed, tensors)
            self._pass_on(run, [port for port in program.outputs if not port.is_backward], results)
        return run

    def backward(self, run: BatchRun, cotangents: Mapping[str, Tensor], reduces: bool, keep: bool) -> None:
        """Runs this rank's stage backward. Unless it `reduces`, weights' gradients are this replica's own."""
        rank, used = run.rank, frozenset(cotangents)
        program = self._stages(used, reduces)[rank.pp_rank]
        with as_compiled(rank):
            tensors = list(run.saved) if keep else run.saved
            ports = [port for port in program.inputs if port.is_backward]
            tensors += self._inputs(run, ports, lambda p: own_input(p, cotangents[p.name], rank, run.sizes))
            results = self._code(rank.pp_rank, used, reduces).call(
                "backward", rank, run.sizes, run.seed, tensors
            )
            self._pass_on(run, [port for port in program.outputs if port.is_backward], results)

    def _inputs(self, run: BatchRun, ports: Sequence[Port], given: Callable[[Port], Tensor]) -> list[Tensor]:
        arrivals = {
            port: self._crossing(run, port).receive(port.value.dtype, run.rank.transport)
            for port in sorted((port for port in ports if port.route), key=lambda port: port.name)
        }
        return [arrivals.pop(port)() if port.route else given(port) for port in ports]

    def _pass_on(self, run: BatchRun, ports: Sequence[Port], results: Sequence[Tensor]) -> None:
        made = dict(zip(ports, results))
        for port in sorted((port for port in ports if port.route), key=lambda port: port.name):
            run.sends += self._crossing(run, port).send(made.pop(port), run.rank.transport)
        run.results.update(((port.role, port.name), tensor) for port, tensor in made.items())

    def _crossing(self, run: BatchRun, port: Port) -> Crossing:
        assert port.route is not None
        sent, received = (self._ends[role, port.name].value for role in (Role.SENT, Role.RECEIVED))
        source, target = (self._mesh.stage(stage) for stage in port.route[:2])
        sides = Side(source, sent.layout), Side(target, received.layout)
        return Crossing(sent.shape, *sides, run.rank.number, run.rank.device, run.sizes)

    def deliver(
        self,
        run: BatchRun,
        role: Role,
        targets: Callable[[str], Collection[int]],
        used: frozenset[str] | None = None,
        reduces: bool = True,
    ) -> dict[str, Tensor]:
        """Sends the results of one role to the pp ranks that `targets` names, and returns this rank's.

        A result that several stages make, as a tied weight's gradient is, is the sum of their terms.
        """
        rank, terms = run.rank, defaultdict(list)
        for stage, program in enumerate(self._programs if used is None else self._stages(used, reduces)):
            for port in program.ports(role):
                if not (wanted := targets(port.name)):
                    continue
                if stage == rank.pp_rank:
                    term = run.results.pop((role, port.name))
                    peers = [rank.peers[other] for other in wanted if other != stage and term.numel()]
                    run.sends += [rank.transport.send(term, peer) for peer in peers]
                elif rank.pp_rank in wanted:
                    term = _receive_buffer(port.value, run)
                    term = rank.transport.receive(term, rank.peers[stage])() if term.numel() else term
                if rank.pp_rank in wanted:
                    terms[port.name].append(term)
        return {name: functools.reduce(torch.add, own) for name, own in terms.items()}


def wait_for_sends(runs: Sequence[BatchRun]) -> None:
    for run in runs:
        while run.sends:
            run.sends.pop()()


def _receive_buffer(value: Value, run: BatchRun) -> Tensor:
    rank = run.rank
    bindings = {**run.sizes, **{coordinate_symbol(axis): at for axis, at in rank.coordinates.items()}}
    shape = evaluate_shape(value.layout.local_shape(value.shape, rank.mesh), bindings)
    return torch.empty(shape, dtype=value.dtype, device=rank.device)
