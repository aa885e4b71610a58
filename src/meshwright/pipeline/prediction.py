"""The predicted time and memory of a scheduled step. Each kind of task is priced once."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshwright.cluster import Cluster, Device
from meshwright.cost import memory
from meshwright.cost.collectives import like_mesh, send_time
from meshwright.cost.communicators import communicator_bytes
from meshwright.cost.log import CostLog
from meshwright.cost.prediction import (
    Call,
    Prediction,
    StageFigures,
    count_collectives,
    exchanges_in,
    ideal_time,
    limit_of,
    listed,
    update_time,
)
from meshwright.cost.pricing import Pricer
from meshwright.cost.streams import Timeline, timeline
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Program, Role
from meshwright.pipeline.pipeline import Pipeline
from meshwright.pipeline.tasks import CLOSING, StageTask, StageTasks
from meshwright.schedules import Action, Phase, Schedule, Slot, simulate


@dataclass(frozen=True, eq=False)
class TaskCost:
    spent: Timeline
    ideal: float
    collectives: Counter[Call]
    peak: Counter[str]  # Bytes beyond those held at its start, by kind.
    change: Counter[str]
    cost_log: CostLog | None = None

    @functools.cached_property
    def totals(self) -> tuple[int, int]:
        return self.peak.total(), self.change.total()


class StageCost:
    def __init__(
        self, tasks: StageTasks, mesh: Mesh, cluster: Cluster, device: Device, keeps_trails: bool = False
    ) -> None:
        self._keeps_trails = keeps_trails
        self.tasks, self.pricer = tasks, Pricer(tasks.program, mesh, cluster, device)
        self.of_microbatch = functools.cache(self._of_microbatch)

    def _of_microbatch(self, is_first: bool, is_last: bool) -> dict[Phase | None, TaskCost]:
        tasks = self.tasks.of_microbatch(is_first, is_last)
        return dict(zip(tasks, self._priced(list(tasks.values()))))

    def of_rounds(self) -> list[TaskCost]:
        return self._priced(self.tasks.of_rounds(False))

    @functools.cached_property
    def opening(self) -> TaskCost:
        return self._priced([self.tasks.opening])[0]

    def _priced(self, tasks: Sequence[StageTask]) -> list[TaskCost]:
        ops = [op for task in tasks for op in task.ops]
        prices, device = list(self.pricer.prices(ops)), self.pricer.device
        tracker = memory.MemoryTracker(
            self.pricer, ops, prices, [op for task in tasks[1:] for op in task.ops]
        )
        costs, rest = [], iter(prices)
        lasting = {value for task in tasks for value in task.lasting.values()}
        for task in tasks:
            own = list(itertools.islice(rest, len(task.ops)))
            sums = [*task.totals, *(value for name, value in task.lasting.items() if name is not value)]
            tracker.kinds |= {tracker.root(value): memory.GRADIENTS for value in sums}
            for value in task.totals.difference(*(earlier.saved for earlier in tasks)):
                tracker.adopt(value)
            arrived = sum((tracker.adopt(port.value) for port in task.received), Counter[str]())
            staying = {*task.saved, *lasting, *(port.value for port in task.results)}
            staying.update(set(task.inputs) - task.spent)
            sent = {port.value for port in task.sent}
            cost_log = CostLog(task.ops, own, tracker, arrived) if self._keeps_trails else None
            peak, change = tracker.follow(task.ops, own, staying | sent, cost_log.held if cost_log else None)
            tracker.release(sent - staying, change)
            peak.update(arrived)
            change.update(arrived)
            spent, ideal = timeline(task.ops, own, device), ideal_time(task.ops, own, device)
            costs.append(TaskCost(spent, ideal, count_collectives(task.ops, own), peak, change, cost_log))
        return costs


class SubMeshCost:
    """Of the stages at one index along `pp`, on one kind of device."""

    def __init__(
        self,
        schedule: Schedule,
        home: int,
        tasks: Mapping[int, StageTasks],
        mesh: Mesh,
        cluster: Cluster,
        device: Device,
        keeps_trails: bool = False,
    ) -> None:
        self.device, self._order, self._last = device, schedule.orders[home], schedule.microbatches - 1
        self._mesh = mesh
        self.stages = {
            stage: StageCost(own, like_mesh(mesh, home, cluster), cluster, device, keeps_trails)
            for stage, own in tasks.items()
        }

    def of(self, action: Action) -> TaskCost:
        phase, stage, microbatch = action
        return self.stages[stage].of_microbatch(microbatch == 0, microbatch == self._last)[phase]

    @property
    def openings(self) -> list[TaskCost]:
        return [stage.opening for stage in self.stages.values()]

    @property
    def closings(self) -> list[TaskCost]:
        return [stage.of_microbatch(self._last == 0, True)[CLOSING] for stage in self.stages.values()]

    @functools.cached_property
    def in_order(self) -> list[TaskCost]:
        return [*self.openings, *map(self.of, self._order), *self.closings]

    @functools.cached_property
    def runs(self) -> Counter[TaskCost]:
        """How often each task runs in a step."""
        rounds = {cost: self._last + 1 for stage in self.stages.values() for cost in stage.of_rounds()}
        return Counter(self.in_order) + Counter(rounds)

    @property
    def busy(self) -> float:
        return sum(cost.spent.end * count for cost, count in self.runs.items())

    def limit(self, memory_limit: int | None) -> int:
        exchanges = exchanges_in(call for task in self.runs for call in task.collectives)
        communicators = communicator_bytes(self._mesh, exchanges)
        return limit_of(self.device, memory_limit, communicators)

    def resting(self, optimizer: str) -> Counter[str]:
        resting, seen = Counter[str](), set[str]()
        for pricer in (stage.pricer for stage in self.stages.values()):
            ports = [port for port in pricer.program.inputs if port.route is None and port.key not in seen]
            resting.update(memory.resting_memory(pricer, ports, optimizer))
            seen.update(port.key for port in ports)
        return resting

    def memory(self, optimizer: str) -> dict[str, int]:
        resting, costs = self.resting(optimizer), self.in_order
        before = list(itertools.accumulate((cost.totals[1] for cost in costs), initial=0))
        fullest = max(range(len(costs)), key=lambda position: before[position] + costs[position].totals[0])
        at_peak = memory.by_kind(resting, *_changes(costs[:fullest]), costs[fullest].peak)
        scratch = memory.optimizer_scratch([stage.pricer for stage in self.stages.values()], optimizer)
        at_update = memory.by_kind(resting, *_changes(costs), scratch) | {memory.GATHERED: 0}
        return max(at_peak, at_update, key=lambda held: sum(held.values()))


def _changes(costs: Sequence[TaskCost]) -> list[Counter[str]]:
    return [Counter({k: n * count for k, n in cost.change.items()}) for cost, count in Counter(costs).items()]


class Costs:
    """Prices sub-meshes' programs once, whether to see if they fit or to predict the step."""

    def __init__(self, schedule: Schedule, mesh: Mesh, cluster: Cluster, keeps_trails: bool = False) -> None:
        self.schedule, self.mesh, self.cluster, self._keeps_trails = schedule, mesh, cluster, keeps_trails
        self.of = functools.cache(self._of)

    def _of(self, home: int, *programs: Program) -> list[SubMeshCost]:
        """Of the stages at one index along `pp`, on each kind of device there."""
        schedule, mesh, cluster = self.schedule, self.mesh, self.cluster
        own = [stage for stage, at in enumerate(schedule.homes) if at == home]
        tasks = {stage: StageTasks(program, schedule, stage) for stage, program in zip(own, programs)}
        return [
            SubMeshCost(schedule, home, tasks, mesh, cluster, device, self._keeps_trails)
            for device in cluster.kinds(mesh.stage(home))
        ]

    def excess(self, home: int, optimizer: str, memory_limit: int | None, programs: Sequence[Program]) -> int:
        """By how many bytes those stages, with these programs, are over their limit."""
        return max(
            sum(cost.memory(optimizer).values()) - cost.limit(memory_limit)
            for cost in self.of(home, *programs)
        )


class PipelineCost:
    def __init__(self, pipeline: Pipeline, costs: Costs) -> None:
        self._pipeline, self._cluster, self.schedule = pipeline, costs.cluster, costs.schedule
        self._meshes = [costs.mesh.stage(home) for home in range(costs.mesh.depth)]
        placed = list(zip(pipeline.programs, self.schedule.homes))
        self.kinds = [
            costs.of(home, *(program for program, at in placed if at == home))
            for home in range(costs.mesh.depth)
        ]
        # Ranks meet in collectives, so the slowest kind of device sets the pace of a sub-mesh.
        self.paces = [max(kinds, key=lambda cost: cost.busy) for kinds in self.kinds]
        self.sends: Counter[Call] = Counter()
        self.delays = self._delays()
        self.delivery = self._delivery()

    def _send(self, stage: int, home: int, nbytes: int, cause: str, count: int) -> float:
        seconds = send_time(
            nbytes, self._meshes[self.schedule.homes[stage]], self._meshes[home], self._cluster
        )
        self.sends["send", nbytes, ("pp",), cause, seconds] += count * (home != self.schedule.homes[stage])
        return seconds

    def _delays(self) -> dict[tuple[int, int], float]:
        delays: dict[tuple[int, int], float] = {}
        for (source, target), pairs in self._pipeline.messages.items():
            home, delays[source, target] = self.schedule.homes[target], 0.0
            makers = {value: op.module for op in self._pipeline.programs[source].ops for value in op.outputs}
            for sent, received in pairs:
                count = 1 if sent.route and sent.route.is_once else self.schedule.microbatches
                nbytes = self.paces[home].stages[target].pricer.nbytes(received.value)
                seconds = self._send(source, home, nbytes, makers.get(sent.value, ""), count)
                delays[source, target] += seconds * count / self.schedule.microbatches
        return delays

    def _delivery(self) -> float:
        """Seconds, after the schedule, for the loss and for tied weights' gradients."""
        seconds: Counter[tuple[int, int]] = Counter()
        for port, sources, targets in self._pipeline.deliveries:
            for stage, target in itertools.product(sources, targets):
                nbytes = self.paces[self.schedule.homes[stage]].stages[stage].pricer.nbytes(port.value)
                cause = "" if port.role is Role.OUTPUT else port.name.rpartition(".")[0]
                seconds[stage, target] += self._send(stage, target, nbytes, cause, 1)  # type: ignore[assignment]
        return max(seconds.values(), default=0.0)

    def slots(self) -> list[list[Slot]]:
        homes = self.schedule.homes
        return simulate(
            self.schedule, lambda action: self.paces[homes[action.stage]].of(action).spent.end, self.delays
        )

    def span(self, slots: list[list[Slot]]) -> float:
        """A rank opens while it waits for its first input, and closes after its last action."""
        late = max(_seconds(pace.openings) - own[0].start for pace, own in zip(self.paces, slots))
        return max(late, 0) + max(
            own[-1].end + _seconds(pace.closings) for pace, own in zip(self.paces, slots)
        )


def _seconds(tasks: Sequence[TaskCost]) -> float:
    return sum(task.spent.end for task in tasks)


def predict_pipeline(
    pipeline: Pipeline, costs: Costs, optimizer: str, memory_limit: int | None
) -> Prediction:
    """Time is the busiest sub-mesh's, whose waits are the bubble. Collectives are those of all stages."""
    cost, mesh = PipelineCost(pipeline, costs), costs.mesh
    slots, busiest = cost.slots(), max(cost.paces, key=lambda pace: pace.busy)
    time = {
        cause: sum(getattr(task.spent, part) * count for task, count in busiest.runs.items())
        for cause, part in (
            ("compute", "compute"),
            ("communication", "exposed_communication"),
            ("host", "waiting_for_host"),
        )
    }
    time["communication"] += cost.delivery
    time["pipeline bubble"] = cost.span(slots) - _seconds(busiest.in_order) if mesh.depth > 1 else 0.0
    time["optimizer"] = max(
        sum(update_time(s.pricer, optimizer) for s in pace.stages.values()) for pace in cost.paces
    )
    held = [
        max(((kind.memory(optimizer), kind.limit(memory_limit)) for kind in kinds), key=_excess)
        for kinds in cost.kinds
    ]
    collectives, ideal = Counter[Call](), 0.0
    for task, count in (run for pace in cost.paces for run in pace.runs.items()):
        collectives.update({call: number * count for call, number in task.collectives.items()})
        ideal += task.ideal * count / mesh.depth
    stages = tuple(
        StageFigures(
            home,
            _parameters_in_order_of_use(pipeline.programs[stage]),
            sum(slot.end - slot.start for slot in slots[home] if slot.action.stage == stage),
            sum(held[home][0].values()),
        )
        for stage, home in enumerate(cost.schedule.homes)
    )
    fullest, limit = max(held, key=_excess)
    utilisation = ideal / (sum(time.values()) or 1)
    return Prediction(
        time, fullest, limit, utilisation, listed(collectives + cost.sends), stages * (len(stages) > 1)
    )


def _parameters_in_order_of_use(program: Program) -> tuple[str, ...]:
    names = {port.value: port.name for port in program.ports(Role.PARAMETER)}
    used = [names[value] for op in program.forward for value in op.inputs if value in names]
    return tuple(dict.fromkeys([*used, *names.values()]))


def _excess(use: tuple[dict[str, int], int]) -> int:
    return sum(use[0].values()) - use[1]
