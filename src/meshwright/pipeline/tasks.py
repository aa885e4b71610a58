"""Cuts a stage's program into the tasks that a schedule orders, such as one microbatch's forward."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from meshwright.ir.accumulation import AccumulationPhases
from meshwright.ir.liveness import overwritable
from meshwright.ir.primitives import over_microbatches
from meshwright.ir.program import Op, Port, Program, Role, Value, live_ops
from meshwright.schedules.actions import Action, Phase, Schedule

aten = torch.ops.aten

EPILOGUE = None  # Stands in place of a phase, for the task that runs after the schedule.
# The schedule of a step with one stage and one microbatch. Its only action stands for the whole step.
PLAIN_STEP = Schedule("plain", ((Action(Phase.FORWARD, 0, 0),),))


@dataclass(frozen=True, eq=False)
class StageTask:
    """Ops that run without waiting for another stage, and the values that they take and leave."""

    ops: tuple[Op, ...]
    received: tuple[Port, ...]
    sent: tuple[Port, ...]
    results: tuple[Port, ...]  # The step's own outputs, which come with the last microbatch.
    inputs: tuple[Value, ...]
    saved: tuple[Value, ...]  # For this microbatch's later tasks.
    spent: frozenset[Value]  # The inputs that those later tasks no longer need.
    lasting: dict[Value, Value]  # Results for later microbatches, keyed by the value that those read.
    totals: frozenset[Value]  # The inputs that are running sums, and may be written over.

    @functools.cached_property
    def outputs(self) -> tuple[Value, ...]:
        """The values that later tasks or other stages read."""
        return tuple(
            dict.fromkeys([*self.saved, *self.lasting.values(), *(port.value for port in self.sent)])
        )


class PlainStepTasks:
    """Presents a plain step to the cost model as a stage whose one task is the whole program.

    Nothing waits between its forward and its backward, so the host runs ahead across both and they are
    timed together. It also needs none of the walks over the program by which `StageTasks` finds its tasks.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.prologue = StageTask((), (), (), (), (), (), frozenset(), {}, frozenset())
        self._step = replace(self.prologue, ops=tuple(program.ops), results=program.outputs)

    def of_microbatch(self, is_first: bool, is_last: bool) -> dict[Phase | None, StageTask]:
        return {Phase.FORWARD: self._step, EPILOGUE: self.prologue}  # The epilogue is empty too.

    def of_rounds(self, is_first: bool) -> list[StageTask]:
        return []

    def backward_ops(self, tasks: Sequence[StageTask]) -> Sequence[Op]:
        return self.program.backward if self._step in tasks else ()


class StageTasks:
    """The tasks of one stage, each of which holds only the ops that its results need.

    Microbatches differ in their tasks. The first starts the running sums of gradients, and the last finishes
    the step. Work that is done once in a step, such as gathering weights and reducing gradients, runs inside
    those two, where it overlaps their compute. But where other stages would wait for it, it has tasks of its
    own: a *prologue* before the schedule, and an *epilogue* after it.
    """

    def __init__(self, program: Program, schedule: Schedule, stage: int) -> None:
        self.program = program
        self._accumulation = accumulation = AccumulationPhases(program)
        self._running = {op: op.output.twin() for op in program.ops if op.target is over_microbatches}
        self._early = {op for sums in accumulation.before_schedule for op in sums}
        self._phases: dict[Phase | None, Sequence[Op]] = {Phase.FORWARD: program.forward}
        sent = {port.value for port in program.ports(Role.SENT)}
        urgent = set(live_ops(program.ops, sent))
        if schedule.splits_backward:
            self._phases[Phase.INPUTS] = [op for op in program.backward if op in urgent]
            self._phases[Phase.WEIGHTS] = [op for op in program.backward if op not in urgent]
        else:
            self._phases[Phase.BACKWARD] = program.backward
        ends_its_rank = schedule.orders[schedule.homes[stage]][-1].stage == stage
        is_awaited = not ends_its_rank or (stage > 0 and not schedule.splits_backward)
        epilogue = {
            op
            for op in program.ops
            if is_awaited and op.output in accumulation.last_only and op not in urgent
        }
        epilogue -= self._running.keys() | set(live_ops(program.ops, {op["x"] for op in self._running}))
        self._phases = {
            phase: [op for op in ops if op not in epilogue] for phase, ops in self._phases.items()
        }
        self._phases[EPILOGUE] = [op for op in program.ops if op in epilogue]
        read = {value for op in program.ops if op not in accumulation.first_only for value in op.inputs}
        read.update(port.value for port in program.outputs)
        self._first_only_results = {
            v: v for op in program.ops if op in accumulation.first_only for v in op.outputs if v in read
        }
        self._has_prologue = stage > 0
        self.of_microbatch = functools.cache(self._of_microbatch)
        self.of_rounds = functools.cache(self._of_rounds)

    @functools.cached_property
    def prologue(self) -> StageTask:
        """The once-a-step work that a stage after the first does while it waits for its first input."""
        lasting = self._first_only_results if self._has_prologue else {}
        ops = live_ops([op for op in self.program.ops if op not in self._early], set(lasting))
        return self._task(ops, (), lasting, set(), is_first=True)

    def backward_ops(self, tasks: Sequence[StageTask]) -> Sequence[Op]:
        """Returns the ops of one microbatch's tasks that follow forward, and so read saved activations."""
        return [op for task in tasks[1:] for op in task.ops]

    def _of_rounds(self, is_first: bool) -> list[StageTask]:
        """Returns a task for each round of the sums that need no weights, such as the count of labels.

        Each round runs for every microbatch before the next round starts, since one sum may read another.
        """
        tasks, done = [], set[Op]()
        for sums in self._accumulation.before_schedule:
            ops = live_ops([op for op in self.program.ops if op not in done], {op.output for op in sums})
            lasting = {name: op.output for op in sums for name in (op.output, self._running[op])}
            tasks.append(self._task(ops, (), lasting, set(), is_first))
            done.update(sums)
        return tasks

    def _of_microbatch(self, is_first: bool, is_last: bool) -> dict[Phase | None, StageTask]:
        """Returns one microbatch's task for each phase, in order, and then the epilogue."""
        program, accumulation = self.program, self._accumulation
        ports = [
            port
            for port in (*program.ports(Role.RECEIVED), *program.outputs)
            if is_last or (port.route and not port.route.is_once)
        ]
        lasting = {} if is_last else {self._running[op]: op.output for op in accumulation.sums}
        runs_first_only = is_first and not self._has_prologue
        lasting |= self._first_only_results if runs_first_only and not is_last else {}
        made_before = self._early if runs_first_only else self._early | accumulation.first_only
        wanted = {port.value for port in ports if port.role is not Role.RECEIVED}.union(lasting.values())
        live = set(live_ops([op for op in program.ops if op not in made_before], wanted))
        phases = {phase: [op for op in ops if op in live] for phase, ops in self._phases.items()}
        made_in = {value: phase for phase, ops in phases.items() for op in ops for value in op.outputs}
        second = list(phases)[1]

        def phase_of(port: Port) -> Phase | None:
            first = second if port.is_backward else Phase.FORWARD
            return first if port.route else max(made_in.get(port.value, first), first, key=list(phases).index)

        tasks, later = {}, set[Value]()
        for phase in reversed(phases):
            own = {name: value for name, value in lasting.items() if made_in[value] is phase}
            at_hand = [port for port in ports if phase_of(port) is phase]
            tasks[phase] = self._task(phases[phase], at_hand, own, later, is_first)
            later.update(tasks[phase].inputs)
        # The sums are the epilogue's own, unless they are also on their way to another stage.
        sums = {op.output for op in accumulation.sums} - {port.value for port in ports if port.route}
        tasks[EPILOGUE] = replace(
            tasks[EPILOGUE], totals=frozenset(sums.intersection(tasks[EPILOGUE].inputs))
        )
        return dict(reversed(tasks.items()))

    def _task(
        self,
        ops: Sequence[Op],
        ports: Collection[Port],
        lasting: dict[Value, Value],
        later: set[Value],
        is_first: bool,
    ) -> StageTask:
        """Returns the task of these ops and ports.

        `later` are the values that the microbatch's later tasks read.
        """
        received = tuple(port for port in ports if port.role is Role.RECEIVED)
        sent = tuple(port for port in ports if port.role is Role.SENT)
        results = tuple(port for port in ports if port.route is None)
        leaving = [port.value for port in (*sent, *results)]
        totals = frozenset(() if is_first else (self._running[op] for op in ops if op in self._running))
        ops = tuple(self._with_sums(ops, [*later, *leaving, *lasting.values()], is_first))
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        read = dict.fromkeys(
            [*(value for op in ops for value in op.inputs), *leaving, *(p.value for p in received)]
        )
        inputs = tuple(value for value in read if value not in made)
        saved = tuple(value for value in made if value in later)
        return StageTask(
            ops, received, sent, results, inputs, saved, frozenset(inputs) - later, lasting, totals
        )

    def _with_sums(self, ops: Sequence[Op], needed: Iterable[Value], is_first: bool) -> Iterable[Op]:
        """Yields the ops, with each sum over microbatches replaced by one step of its running sum.

        The first microbatch's term becomes the running sum, so it is copied unless nothing else needs its
        memory.
        """
        if not self._running:
            yield from ops
            return
        for op, free in zip(ops, overwritable(ops, needed)):
            if op.target is not over_microbatches:
                yield op
            elif not is_first:
                yield op.with_args(aten.add.Tensor, self=self._running[op], other=op["x"], alpha=1)
            elif free:
                yield op.with_args(aten.contiguous.default, self=op["x"])
            else:
                yield op.with_args(aten.clone.default, self=op["x"], memory_format=torch.contiguous_format)
