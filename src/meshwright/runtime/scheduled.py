"""Runs a step that has microbatches or pipeline stages.

The forward call runs the entire schedule, including every microbatch's backward, as if the loss's gradient
were one. The backward call then only multiplies the finished gradients by the true one.
"""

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
    """Returns the executable for a compiled step, which is scheduled if it has microbatches or stages."""
    if step.pipeline is None:
        return Executable(step.program, mesh)
    differentiable = frozenset(port.name for port in step.prepared.ports(Role.COTANGENT))
    return ScheduledExecutable(step.pipeline, mesh, step.trace.loss, differentiable)


class ScheduledExecutable:
    """Runs a step by its schedule, with the interface of `Executable`.

    It caches what does not change between steps: each task's code (`compiled`), each pp rank's instructions
    for a count of microbatches (`orders`), and how each message is resharded (`crossings`).
    """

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
        """Returns how to send each value of the message between the source and target stages in `route`."""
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
        """Runs this rank's part of the schedule. The result's `saved` holds the finished gradients."""
        with as_compiled(rank):
            results = _ScheduleRun(self, rank, inputs, sizes, seed).run()
        return ForwardRun(
            rank, sizes, seed, results[Role.OUTPUT], results[Role.UPDATE], results[Role.GRADIENT]
        )

    def backward(
        self, run: ForwardRun, cotangents: Mapping[str, Tensor], keep: bool = False
    ) -> dict[str, Tensor]:
        """Returns the gradients that forward computed, multiplied by the gradient of the loss.

        `keep` is like `retain_graph`. Without it, they are scaled in place.
        """
        for name in cotangents.keys() - {self._loss}:
            raise UsageError(
                "Under microbatches or stages only the loss has a gradient, and backward came through "
                f"{name!r}. Add it to the loss inside the model, detach it, or use microbatches=1 and no pp."
            )
        scale = _real_scale(next(iter(cotangents.values())).reshape(()))
        gradients = run.saved
        if not keep:
            run.saved = {}
        if keep:
            return {key: gradient * scale for key, gradient in gradients.items()}
        # On a GPU, checking whether the scale is one would need a sync.
        if gradients and not (scale.is_cpu and scale == 1):
            multiply_each(list(gradients.values()), scale)
        return gradients


def _real_scale(cotangent: Tensor) -> Tensor:
    """Returns the loss's gradient as a real number, or raises. Backward is linear only over the reals."""
    if cotangent.is_complex() and cotangent.imag != 0:
        raise UsageError(
            "Under microbatches or stages only the real part of the loss has a gradient, and backward came "
            "through its imaginary part. Return a real loss from the model, or use microbatches=1 and no pp."
        )
    return cotangent.real


class _ScheduleRun:
    """The state of one rank during one step of a schedule."""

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
        self._pp_rank = rank.pp_rank
        self._stages = [s for s, pp_rank in enumerate(pipeline.schedule.homes) if pp_rank == self._pp_rank]
        self._sizes = pipeline.microbatches(sizes)
        self._last = len(self._sizes) - 1
        self._ports = {port.value: port for s in self._stages for port in pipeline.programs[s].inputs}
        # By stage: values that outlive a microbatch, such as running sums and kept weights.
        self._lasting: dict[int, dict[Value, Tensor]] = {stage: {} for stage in self._stages}
        # By stage and microbatch: values for that microbatch's later tasks.
        self._saved: dict[tuple[int, int], dict[Value, Tensor]] = defaultdict(dict)
        # By port name and microbatch: a tensor that crosses stages, or a function that waits for it.
        self._mailbox: dict[tuple[str, int], Any] = {}
        # By source stage, target stage and microbatch: sends that have not been waited for.
        self._in_flight: dict[tuple[int, int, int], list[Pending]] = {}
        # By role, name and stage: that stage's term of a result of the step.
        self._terms: dict[tuple[Role, str, int], Tensor] = {}

    def run(self) -> dict[Role, dict[str, Tensor]]:
        """Runs the step, and returns this rank's outputs, updates and gradients, by role and name.

        First come the sums that need no weights, such as the count of labels, and each stage's prologue. Then
        come the schedule's instructions, and last the epilogues.
        """
        for stage in self._stages:
            for first, later in zip(*map(self._pipeline.tasks[stage].of_rounds, (True, False))):
                for microbatch in range(len(self._sizes)):
                    self._run(later if microbatch else first, stage, microbatch, is_early=True)
            self._run(self._pipeline.tasks[stage].prologue, stage, 0)
        for instruction in self._executable.orders(len(self._sizes))[self._pp_rank]:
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
                            self._mailbox.pop((port.name, microbatch)), self._rank.transport
                        )
                    ]
                case Receive(source, target, microbatch):
                    for port, crossing in self._message(source, target, microbatch):
                        self._mailbox[port.name, microbatch] = crossing.receive(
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
        """Returns the values that one stage sends to another for a microbatch, and how each is sent."""
        sizes = tuple(size for size in self._sizes[microbatch].items() if size[0] != FIRST_ROW)
        crossings = self._executable.crossings((source, target), self._rank, sizes)
        return [
            (port, crossing)
            for (port, _), crossing in zip(self._pipeline.messages[source, target], crossings)
            if microbatch == self._last or not (port.route and port.route.is_once)
        ]

    def _run(self, task: StageTask, stage: int, microbatch: int, is_early: bool = False) -> None:
        """Runs one task for one microbatch, and stores its results for whatever reads them.

        An early task runs before the schedule. The part of the batch that it reads stays on the device for
        the microbatch's other tasks.
        """
        spent = frozenset() if is_early else task.spent
        saved, lasting, sizes = self._saved[stage, microbatch], self._lasting[stage], self._sizes[microbatch]
        for port in task.received:
            message = self._mailbox.pop((port.name, microbatch))
            saved[port.value] = message() if callable(message) else message
            del message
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
        self._mailbox.update(((port.name, microbatch), made[port.value]) for port in task.sent)
        self._terms.update(((port.role, port.name, stage), x) for port, x in zip(task.results, results))

    def _input(self, port: Port, sizes: Bindings, lasting: dict[Value, Tensor]) -> Tensor:
        """Returns this rank's shard of an input for one microbatch. The loss's cotangent is one."""
        value = port.value
        if port.role is Role.COTANGENT:
            return torch.ones(value.shape, dtype=value.dtype, device=self._rank.device)
        full = given_input(port, self._inputs)
        if ROWS in value.shape:
            return own_input(port, full.narrow(0, sizes[FIRST_ROW], sizes[ROWS]), self._rank, sizes)
        return lasting.setdefault(value, own_input(port, full, self._rank, sizes))

    def _deliver(self) -> dict[Role, dict[str, Tensor]]:
        """Sends each result to the pp ranks that need it, and returns those that this rank needs.

        A result may be the sum of terms from several stages, as a tied weight's gradient is. All ranks post
        the messages in one order and add the terms in one order, so tied weights stay identical.
        """
        rank, pp_ranks = self._rank, self._pipeline.schedule.homes
        peers = rank.peers
        sends: list[Pending] = []
        arrivals: dict[Port, list[Callable[[], Tensor]]] = defaultdict(list)
        for port, sources, targets in self._pipeline.deliveries:
            for stage in sources:
                sender, receivers = _delivery_route(pp_ranks[stage], targets, self._pp_rank, len(peers))
                if pp_ranks[stage] == self._pp_rank:
                    term = self._terms.pop((port.role, port.name, stage))
                    arrival: Pending = term.detach
                elif self._pp_rank in targets:
                    term = self._receive_buffer(port.value)
                    arrival = rank.transport.receive(term, peers[sender]) if term.numel() else term.detach
                    arrival = arrival().detach if receivers else arrival
                else:
                    continue
                sends += [rank.transport.send(term, peers[pp_rank]) for pp_rank in receivers if term.numel()]
                if self._pp_rank in targets:
                    arrivals[port].append(arrival)
        results: dict[Role, dict[str, Tensor]] = defaultdict(dict)
        for port, terms in arrivals.items():
            if terms:
                results[port.role][port.name] = functools.reduce(torch.add, [term() for term in terms])
        _wait(sends)
        return results

    def _receive_buffer(self, value: Value) -> Tensor:
        """Returns an uninitialised tensor for this rank's shard of a value."""
        rank = self._rank
        held = region(value.shape, value.layout, rank.mesh, rank.coordinates, self._sizes[-1])
        return torch.empty(tuple(map(len, held)), dtype=value.dtype, device=rank.device)


def _delivery_route(source: int, targets: Sequence[int], own: int, pp_size: int) -> tuple[int, list[int]]:
    """Returns the pp rank from which pp rank `own` receives a result, and those to which it sends it.

    A result that all pp ranks need is passed from neighbour to neighbour. Otherwise the stage that has the
    loss would pair with every other, and under NCCL each new pair takes a communicator's memory.
    """
    if len(targets) < pp_size:
        return source, [target for target in targets if own == source != target]
    onward = [
        neighbour
        for neighbour in (own - 1, own + 1)
        if 0 <= neighbour < pp_size and abs(neighbour - source) > abs(own - source)
    ]
    return own + 1 if own < source else own - 1, onward


def _wait(pending: list[Pending]) -> None:
    for wait in pending:
        wait()
