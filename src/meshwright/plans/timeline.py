"""Plays a compiled step through the cost model once more, and notes when each thing happens."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshwright.compiler.options import Options
from meshwright.compiler.step import Step
from meshwright.cost import memory
from meshwright.cost.log import CostLog
from meshwright.cost.prediction import Prediction, update_time
from meshwright.cost.pricing import Pricer
from meshwright.cost.streams import Moments, timeline
from meshwright.formatting import ROOT
from meshwright.ir.analysis import is_collective, owner
from meshwright.ir.program import Control, Op, Role
from meshwright.pipeline.prediction import Costs, PipelineCost, SubMeshCost, TaskCost
from meshwright.plans.collective_causes import Causes, Tally, op_name
from meshwright.plans.details import Activity, ModuleFigures, TimelineSpan, Track, Traffic, Turn
from meshwright.schedules import Phase, Slot

_MEMORY_POINTS = 400
_FEW_OPS = 2000  # A longer step's compute is drawn by block, and a shorter one's by module.
_PHASES = {
    Phase.FORWARD: "forward",
    Phase.BACKWARD: "backward",
    Phase.INPUTS: "input gradients",
    Phase.WEIGHTS: "weight gradients",
}


def play(
    step: Step, options: Options, prediction: Prediction
) -> tuple[list[list[TimelineSpan]], list[Track], list[Traffic]]:
    playback = _TimelineBuilder(step, options, prediction)
    tracks = playback.scheduled() if step.pipeline else [playback.in_one_piece()]
    return playback.tasks, tracks, playback.tally.listed()


class _Played(NamedTuple):
    task: int
    seconds: float
    memory: np.ndarray  # For each op: its time, and the bytes by kind beyond those held at the start.


class _TimelineBuilder:
    def __init__(self, step: Step, options: Options, prediction: Prediction) -> None:
        self._step, self._options, self._prediction = step, options, prediction
        self._blocks = step.trace.blocks if len(step.ops) > _FEW_OPS else {}
        self._causes = [Causes(program) for program in step.rank_programs]
        self.tasks: list[list[TimelineSpan]] = []
        self.tally = Tally()

    def in_one_piece(self) -> Track:
        options, program = self._options, self._step.program

        def pace(pricer: Pricer) -> float:
            spent = timeline(program.ops, list(pricer.prices()), pricer.device)
            return spent.end + update_time(pricer, options.optimizer)

        devices = options.cluster.kinds(options.mesh.ranks)
        pricers = [Pricer(program, options.mesh, options.cluster, device) for device in devices]
        pricer = max(pricers, key=pace) if len(pricers) > 1 else pricers[0]
        prices, modules = list(pricer.prices()), _Modules([pricer])
        cost_log = CostLog(
            program.ops,
            prices,
            memory.MemoryTracker(pricer, program.ops, prices, program.backward),
            Counter(),
        )
        _, change = cost_log.tracker.follow(
            program.ops, prices, [p.value for p in program.outputs], cost_log.held
        )
        played = self._play(cost_log, pricer, 0, 1, modules)
        resting = _row(memory.resting_memory(pricer, program.inputs, options.optimizer))
        turns = [Turn(played.task, "step", None, None, 0.0, played.seconds), self._update(played.seconds)]
        at_update = resting + _row(change + memory.optimizer_scratch([pricer], options.optimizer))
        curve = _curve(resting, [played.memory + resting], turns[-1], at_update)
        return Track(turns, curve, self._prediction.memory_limit, modules.figures())

    def scheduled(self) -> list[Track]:
        options = self._options
        assert self._step.pipeline is not None
        pipeline = self._step.pipeline
        schedule = pipeline.schedule.limited(len(pipeline.microbatches(pipeline.programs[0].sizes)))
        cost = PipelineCost(pipeline, Costs(schedule, options.mesh, options.cluster, keeps_trails=True))
        self.tally.add_sends(cost.sends)
        slots, busiest = cost.slots(), max(cost.paces, key=lambda pace: pace.busy)
        # The rounds of sums that need no weights come first, and the openings next.
        begin = max(busiest.busy - _seconds(busiest.in_order), 0.0)
        late = max(0.0, *(_seconds(pace.openings) - own[0].start for pace, own in zip(cost.paces, slots)))
        end = begin + cost.span(slots)
        first = [self._plain("forward", "sums over the batch", 0.0, begin)] * (begin > 1e-9 * end)
        last = [self._plain("exposed", "delivering results", end, cost.delivery)] * (cost.delivery > 0)
        last.append(self._update(end + cost.delivery))
        tracks = []
        for pace, kinds, own in zip(cost.paces, cost.kinds, slots):
            limit = min(kind.limit(options.memory_limit) for kind in kinds)
            tracks.append(self._track(pace, list(_in_order(pace, own, begin, late)), first, last, limit))
        return tracks

    def _track(
        self,
        pace: SubMeshCost,
        runs: list[tuple[TaskCost, Turn]],
        first: list[Turn],
        last: list[Turn],
        limit: int,
    ) -> Track:
        optimizer, pricers = self._options.optimizer, [stage.pricer for stage in pace.stages.values()]
        modules, played = _Modules(pricers), {}
        stages = {cost: turn.stage for cost, turn in runs}
        for cost, count in pace.runs.items():
            assert cost.cost_log is not None
            # A round lies outside the schedule. Its stage is the one that holds its ops.
            stage = stages.get(cost)
            stage = self._stage_of(cost.cost_log.ops, list(pace.stages)) if stage is None else stage
            whole = self._play(cost.cost_log, pace.stages[stage].pricer, stage, count, modules)
            played[cost] = whole._replace(
                memory=_thinned(whole.memory, max(_MEMORY_POINTS // len(runs) - 2, 1))
            )
        resting = held = _row(pace.resting(optimizer))
        turns, pieces = [], []
        for cost, turn in runs:
            before, held = held + _row({}, turn.start), held + _row(cost.change)
            if cost.spent.end:
                turns.append(turn._replace(task=played[cost].task))
                pieces += [before, played[cost].memory + before, held + _row({}, turn.end)]
        held = held + _row(memory.optimizer_scratch(pricers, optimizer))
        held[1 + memory.KINDS.index(memory.GATHERED)] = 0
        return Track(
            [*first, *turns, *last], _curve(resting, pieces, last[-1], held), limit, modules.figures()
        )

    def _stage_of(self, ops: Sequence[Op], stages: list[int]) -> int:
        return next((stage for stage in stages if not self._causes[stage].forward.isdisjoint(ops)), stages[0])

    def _plain(self, activity: Activity, label: str, start: float, seconds: float) -> Turn:
        self.tasks.append([TimelineSpan(activity, 0.0, seconds, label)])
        return Turn(len(self.tasks) - 1, label, None, None, start, start + seconds)

    def _update(self, start: float) -> Turn:
        return self._plain("optimizer", "optimizer", start, self._prediction.time["optimizer"])

    def _play(self, cost_log: CostLog, pricer: Pricer, stage: int, runs: int, modules: "_Modules") -> _Played:
        log: list[Moments] = []
        seconds = timeline(cost_log.ops, cost_log.prices, pricer.device, log).end
        causes, spans, clock = self._causes[stage], _SpanBuilder(), 0.0
        starters = {op.output: op for op in cost_log.ops if op.is_async}
        exposed: dict[Op, float] = defaultdict(float)
        for op, price, (done, arrived, resumed) in zip(cost_log.ops, cost_log.prices, log):
            activity: Activity = "forward" if op in causes.forward else "backward"
            spans.compute(activity, self._blocks.get(op.module) or op.module or ROOT, price.compute, done)
            modules.compute[op.module] += (done - clock) * runs
            modules.communication[op.module] += price.wire * runs
            if price.wire:
                axes = ", ".join(op.args.get("axes") or price.exchanges[0][0].axes)
                spans.found.append(
                    TimelineSpan("collective", arrived - price.wire, arrived, _label(op), axes)
                )
            if resumed > done:
                awaited = starters.get(op.inputs[0], op) if op.target is Control.WAIT else op
                exposed[awaited] += resumed - done
                modules.exposed[awaited.module] += (resumed - done) * runs
                spans.wait(_label(awaited), resumed)
            clock = resumed
        for op, price in zip(cost_log.ops, cost_log.prices):
            if price.exchanges or is_collective(op):
                self.tally.add_op(op, price, causes, exposed[op], runs)
        modules.note_saved(cost_log, pricer, stage)
        self.tasks.append(spans.finished())
        held = np.array([[moments[0], *row] for moments, row in zip(log, cost_log.held)] or [list(_row({}))])
        return _Played(len(self.tasks) - 1, seconds, held + _row(cost_log.arrived))


def _in_order(
    pace: SubMeshCost, slots: list[Slot], clock: float, late: float
) -> Iterator[tuple[TaskCost, Turn]]:
    shift = clock + late
    for stage, cost in zip(pace.stages, pace.openings):
        yield cost, Turn(0, "opening", stage, None, clock, clock := clock + cost.spent.end)
    for action, start, end in slots:
        phase, stage, microbatch = action
        yield pace.of(action), Turn(0, _PHASES[phase], stage, microbatch, start + shift, clock := end + shift)
    for stage, cost in zip(pace.stages, pace.closings):
        yield cost, Turn(0, "closing", stage, None, clock, clock := clock + cost.spent.end)


def _seconds(costs: Sequence[TaskCost]) -> float:
    return sum(cost.spent.end for cost in costs)


def _label(op: Op) -> str:
    return f"{op_name(op)} in {op.module or ROOT}"


class _SpanBuilder:
    """Joins neighbouring ops of one block. Their waits for the host are drawn together, before them."""

    def __init__(self) -> None:
        self.found: list[TimelineSpan] = []
        self._work: tuple[Activity, str] = "forward", ROOT
        self._start = self._end = self._busy = 0.0

    def compute(self, activity: Activity, label: str, seconds: float, end: float) -> None:
        if seconds and (activity, label) != self._work:
            self._close()
            self._work = activity, label
        self._busy, self._end = self._busy + seconds, end

    def wait(self, label: str, end: float) -> None:
        self._close()
        self.found.append(TimelineSpan("exposed", self._end, end, label))
        self._start = self._end = end

    def finished(self) -> list[TimelineSpan]:
        self._close()
        return [span._replace(start=round(span.start, 12), end=round(span.end, 12)) for span in self.found]

    def _close(self) -> None:
        (activity, label), issued = self._work, self._end - self._busy
        if issued - self._start > 1e-12:
            self.found.append(TimelineSpan("host", self._start, issued, label))
        if self._busy:
            self.found.append(TimelineSpan(activity, issued, self._end, label))
        self._start, self._busy = self._end, 0.0


class _Modules:
    def __init__(self, pricers: Sequence[Pricer]) -> None:
        self.compute: dict[str, float] = defaultdict(float)
        self.communication: dict[str, float] = defaultdict(float)
        self.exposed: dict[str, float] = defaultdict(float)
        self._weights: Counter[str] = Counter()
        self._saved: dict[int, Counter[str]] = defaultdict(Counter)
        sizes = {port.name: p.nbytes(port.value) for p in pricers for port in p.program.ports(Role.PARAMETER)}
        for name, nbytes in sizes.items():
            self._weights[owner(name)] += nbytes

    def note_saved(self, cost_log: CostLog, pricer: Pricer, stage: int) -> None:
        saved: Counter[str] = Counter()
        for op, price in zip(cost_log.ops, cost_log.prices):
            for value in () if price.is_view else op.outputs:
                if cost_log.tracker.kind(value) == memory.ACTIVATIONS:
                    saved[op.module] += pricer.nbytes(value)
        self._saved[stage] |= saved

    def figures(self) -> dict[str, ModuleFigures]:
        saved = sum(self._saved.values(), Counter[str]())
        return {
            name: ModuleFigures(
                self.compute[name],
                self.communication[name],
                self.exposed[name],
                self._weights[name],
                saved[name],
            )
            for name in {**self.compute, **self._weights}
        }


def _row(held: Any, time: float = 0.0) -> np.ndarray:
    return np.array([time, *(held.get(kind, 0) for kind in memory.KINDS)], dtype=float)


def _thinned(rows: np.ndarray, count: int) -> np.ndarray:
    """The fullest row of each stretch, so that the peak is kept."""
    stretches = np.array_split(rows, min(count, len(rows)))
    return np.array([stretch[stretch[:, 1:].sum(1).argmax()] for stretch in stretches])


def _curve(resting: np.ndarray, pieces: list[np.ndarray], update: Turn, at_update: np.ndarray) -> list[Any]:
    rows = _thinned(np.vstack([resting, *pieces]), _MEMORY_POINTS)
    ends = [at_update + _row({}, time) for time in (update.start, update.end)]
    return [(float(time), *map(int, held)) for time, *held in (resting, *rows, *ends)]
