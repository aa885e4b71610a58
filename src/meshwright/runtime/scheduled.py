"""Runs a pipeline's whole schedule in the forward call. Backward then only scales the waiting gradients."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.compiler.step import Step
from meshwright.distributed.collectives import Pending
from meshwright.distributed.cross_mesh import Crossing, Side
from meshwright.distributed.rank import Rank
from meshwright.distributed.slices import region
from meshwright.errors import UsageError
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Port, Role, Value
from meshwright.ir.sizes import FIRST_ROW, ROWS, Bindings
from meshwright.pipeline.pipeline import Pipeline
from meshwright.pipeline.tasks import EPILOGUE, StageTask
from meshwright.runtime.codegen import generate_task
from meshwright.runtime.compiled import SHAPES_KEPT, GeneratedFunctions, as_compiled, given_input, own_input
from meshwright.runtime.executable import Executable, ForwardRun
from meshwright.schedules.actions import Action
from meshwright.schedules.messages import Receive, Release, Send, instructions
from meshwright.torch_internals import multiply_each


def executable_for(step: Step, mesh: Mesh) -> "Executable | ScheduledExecutable":
    if step.pipeline is None:
        return Executable(step.program, mesh)
    differentiable = frozenset(port.name for port in step.prepared.ports(Role.COTANGENT))
    return ScheduledExecutable(step.pipeline, mesh, step.trace.loss, differentiable)


class ScheduledExecutable:
    read_by_backward: frozenset[str] = frozenset()

    def __init__(
        self, pipeline: Pipeline, mesh: Mesh, loss: str | None, differentiable: frozenset[str]
    ) -> None:
        self.pipeline, self._loss, self.differentiable = pipeline, loss, differentiable
        symbols = pipeline.programs[0].sizes
        self.compiled = functools.cache(
            lambda task: GeneratedFunctions(generate_task(task, mesh), symbols, mesh)
        )
        self.orders = functools.cache(
            lambda count: instructions(pipeline.schedule.limited(count), pipeline.messages)
        )
        self.crossings = functools.lru_cache(SHAPES_KEPT * len(pipeline.messages))(self._crossings)

    def _crossings(self, route: tuple[int, int], rank: Rank, sizes: tuple[Any, ...]) -> list[Crossing]:
        source, target = (rank.mesh.stage(self.pipeline.schedule.homes[stage]) for stage in route)
        return [
            Crossing(
                sent.value.shape,
                Side(source, sent.value.layout),
                Side(target, received.value.layout),
                rank.number,
                rank.device,
                dict(sizes),
            )
            for sent, received in self.pipeline.messages[route]
        ]

    def forward(self, rank: Rank, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> ForwardRun:
        with as_compiled(rank):
            results = _ScheduleRun(self, rank, inputs, sizes, seed).run()
        return ForwardRun(
            rank, sizes, seed, results[Role.OUTPUT], results[Role.UPDATE], results[Role.GRADIENT]
        )

    def backward(
        self, run: ForwardRun, cotangents: Mapping[str, Tensor], keep: bool = False
    ) -> dict[str, Tensor]:
        for name in cotangents.keys() - {self._loss}:
            raise UsageError(
                "Under microbatches or stages only the loss has a gradient, and backward came through "
                f"{name!r}. Add it to the loss inside the model, detach it, or use microbatches=1 and no pp."
            )
        gradients, run.saved = run.saved, run.saved if keep else {}
        scale = next(iter(cotangents.values())).reshape(())
        if keep:
            return {key: gradient * scale for key, gradient in gradients.items()}
        # A GPU would have to be waited for to learn that the scale is one.
        if gradients and not (scale.is_cpu and scale == 1):
            multiply_each(list(gradients.values()), scale)
        return gradients


class _ScheduleRun:
    """One rank's run of the schedule."""

    def __init__(
        self,
        executable: ScheduledExecutable,
        rank: Rank,
        inputs: Mapping[str, Tensor],
        sizes: Bindings,
        seed: int,
    ) -> None:
        self._executable, self._rank, self._inputs, self._seed = executable, rank, inputs, seed
        self._pipeline = pipeline = executable.pipeline
        self._home = rank.home
        self._stages = [stage for stage, home in enumerate(pipeline.schedule.homes) if home == self._home]
        self._sizes = pipeline.microbatches(sizes)
        self._last = len(self._sizes) - 1
        self._ports = {port.value: port for s in self._stages for port in pipeline.programs[s].inputs}
        self._lasting: dict[int, dict[Value, Tensor]] = {stage: {} for stage in self._stages}
        self._saved: dict[tuple[int, int], dict[Value, Tensor]] = defaultdict(
            dict
        )  # By stage and microbatch.
        self._mail: dict[tuple[str, int], Any] = {}  # By port and microbatch: a tensor, or the wait for one.
        self._in_flight: dict[tuple[int, int, int], list[Pending]] = {}
        self._terms: dict[tuple[Role, str, int], Tensor] = {}

    def run(self) -> dict[Role, dict[str, Tensor]]:
        for stage in self._stages:
            for first, later in zip(*map(self._pipeline.tasks[stage].of_rounds, (True, False))):
                for microbatch in range(len(self._sizes)):
                    self._run(later if microbatch else first, stage, microbatch, is_early=True)
            self._run(self._pipeline.tasks[stage].prologue, stage, 0)
        for instruction in self._executable.orders(len(self._sizes))[self._home]:
            match instruction:
                case Action(phase, stage, microbatch):
                    tasks = self._pipeline.tasks[stage].of_microbatch(
                        microbatch == 0, microbatch == self._last
                    )
                    self._run(tasks[phase], stage, microbatch)
                case Send(source, target, microbatch):
                    self._in_flight[source, target, microbatch] = [
                        pending
                        for port, crossing in self._message(source, target, microbatch)
                        for pending in crossing.send(
                            self._mail.pop((port.name, microbatch)), self._rank.transport
                        )
                    ]
                case Receive(source, target, microbatch):
                    for port, crossing in self._message(source, target, microbatch):
                        self._mail[port.name, microbatch] = crossing.receive(
                            port.value.dtype, self._rank.transport
                        )
                case Release(source, target, microbatch):
                    _wait(self._in_flight.pop((source, target, microbatch)))
        for stage in self._stages:
            epilogue = self._pipeline.tasks[stage].of_microbatch(self._last == 0, True)[EPILOGUE]
            self._run(epilogue, stage, self._last)
        self._lasting.clear()
        return self._deliver()

    def _message(self, source: int, target: int, microbatch: int) -> list[tuple[Port, Crossing]]:
        sizes = tuple(size for size in self._sizes[microbatch].items() if size[0] != FIRST_ROW)
        crossings = self._executable.crossings((source, target), self._rank, sizes)
        return [
            (port, crossing)
            for (port, _), crossing in zip(self._pipeline.messages[source, target], crossings)
            if microbatch == self._last or not (port.route and port.route.is_once)
        ]

    def _run(self, task: StageTask, stage: int, microbatch: int, is_early: bool = False) -> None:
        """What an early task reads of the batch stays on the device for the microbatch's other tasks."""
        spent = frozenset() if is_early else task.spent
        saved, lasting, sizes = self._saved[stage, microbatch], self._lasting[stage], self._sizes[microbatch]
        for port in task.received:
            letter = self._mail.pop((port.name, microbatch))
            saved[port.value] = letter() if callable(letter) else letter
            del letter
        tensors = []
        for value in task.inputs:
            if value in saved:
                tensors.append(saved.pop(value) if value in spent else saved[value])
            elif value in lasting:
                tensors.append(lasting.pop(value) if value in task.totals else lasting[value])
            else:
                tensors.append(self._input(self._ports[value], sizes, lasting))
                if value not in spent and ROWS in value.shape:
                    saved[value] = tensors[-1]
        results, outputs = self._executable.compiled(task).call("run", self._rank, sizes, self._seed, tensors)
        made = dict(zip(task.outputs, outputs))
        saved.update((value, made[value]) for value in task.saved)
        lasting.update((name, made[value]) for name, value in task.lasting.items())
        self._mail.update(((port.name, microbatch), made[port.value]) for port in task.sent)
        self._terms.update(((port.role, port.name, stage), x) for port, x in zip(task.results, results))

    def _input(self, port: Port, sizes: Bindings, lasting: dict[Value, Tensor]) -> Tensor:
        value = port.value
        if port.role is Role.COTANGENT:
            return torch.ones(value.shape, dtype=value.dtype, device=self._rank.device)
        whole = given_input(port, self._inputs)
        if ROWS in value.shape:
            return own_input(port, whole.narrow(0, sizes[FIRST_ROW], sizes[ROWS]), self._rank, sizes)
        return lasting.setdefault(value, own_input(port, whole, self._rank, sizes))

    def _deliver(self) -> dict[Role, dict[str, Tensor]]:
        """All ranks post these in one order, and add terms in one order, so tied weights stay identical."""
        rank, homes = self._rank, self._pipeline.schedule.homes
        peers = rank.peers
        sends: list[Pending] = []
        arrivals: dict[Port, list[Callable[[], Tensor]]] = defaultdict(list)
        for port, sources, targets in self._pipeline.deliveries:
            for stage in sources:
                sender, receivers = _delivery_route(homes[stage], targets, self._home, len(peers))
                if homes[stage] == self._home:
                    term = self._terms.pop((port.role, port.name, stage))
                    arrival: Pending = term.detach
                elif self._home in targets:
                    term = self._blank(port.value)
                    arrival = rank.transport.receive(term, peers[sender]) if term.numel() else term.detach
                    arrival = arrival().detach if receivers else arrival
                else:
                    continue
                sends += [rank.transport.send(term, peers[home]) for home in receivers if term.numel()]
                if self._home in targets:
                    arrivals[port].append(arrival)
        results: dict[Role, dict[str, Tensor]] = defaultdict(dict)
        for port, terms in arrivals.items():
            if terms:
                results[port.role][port.name] = functools.reduce(torch.add, [term() for term in terms])
        _wait(sends)
        return results

    def _blank(self, value: Value) -> Tensor:
        rank = self._rank
        held = region(value.shape, value.layout, rank.mesh, rank.coordinates, self._sizes[-1])
        return torch.empty(tuple(map(len, held)), dtype=value.dtype, device=rank.device)


def _delivery_route(source: int, targets: Sequence[int], own: int, depth: int) -> tuple[int, list[int]]:
    """Returns the pp rank from which this one gets a result, and those to which it sends it.

    What all ranks need is passed from neighbour to neighbour. Under NCCL, each new pair of ranks would cost a
    communicator's memory, and the stage that has the loss would pair with every other.
    """
    if len(targets) < depth:
        return source, [target for target in targets if own == source != target]
    onward = [
        home for home in (own - 1, own + 1) if 0 <= home < depth and abs(home - source) > abs(own - source)
    ]
    return own + 1 if own < source else own - 1, onward


def _wait(pending: list[Pending]) -> None:
    for wait in pending:
        wait()
