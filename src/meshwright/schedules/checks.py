"""Checks that a schedule does all of a step's work exactly once, and that it cannot deadlock."""

from collections import defaultdict
from itertools import product

from meshwright.errors import PlanError
from meshwright.schedules.actions import Action, Phase, Schedule

# For each phase and stage, the microbatches that a rank takes, in its order.
Work = dict[tuple[Phase, int], list[int]]


def check_schedule(schedule: Schedule, ranks: int, chunks: int, microbatches: int) -> None:
    """Raises `PlanError`, with the first fault and its fix, if the schedule cannot run."""
    work = [_work_of(order) for order in schedule.orders]
    fault = _misplaced(work, ranks, chunks) or _miscounted(work, microbatches) or _deadlock(schedule)
    if fault:
        raise PlanError(
            f"The schedule {schedule.name!r} cannot run with pp={ranks}, chunks={chunks} and "
            f"microbatches={microbatches}: {fault}"
        )


def _work_of(order: tuple[Action, ...]) -> Work:
    work: Work = defaultdict(list)
    for phase, stage, microbatch in order:
        work[phase, stage].append(microbatch)
    return work


def _misplaced(work: list[Work], ranks: int, chunks: int) -> str | None:
    """Returns a message unless each rank holds `chunks` stages and each stage is on one rank."""
    if len(work) != ranks:
        return f"it has orders for {len(work)} ranks. Return one list of actions for each pipeline rank."
    pp_ranks: dict[int, int] = {}
    for rank, own in enumerate(work):
        stages = sorted({stage for _, stage in own})
        for stage in stages:
            if not 0 <= stage < ranks * chunks:
                return f"rank {rank} runs stage {stage}. Number the stages from 0 to {ranks * chunks - 1}."
            if pp_ranks.setdefault(stage, rank) != rank:
                return (
                    f"stage {stage} runs on ranks {pp_ranks[stage]} and {rank}. Keep each stage on one rank."
                )
        if len(stages) != chunks:
            return f"rank {rank} holds the stages {stages}. Give each rank as many stages as `chunks` says."
    return None


def _miscounted(work: list[Work], microbatches: int) -> str | None:
    """Returns a message unless each phase of each stage takes every microbatch once, in ascending order."""
    used = {phase for own in work for phase, _ in own}
    splits = bool(used & {Phase.INPUTS, Phase.WEIGHTS})
    if splits and Phase.BACKWARD in used:
        return "it mixes B with I or W. Use B throughout, or I and W throughout."
    phases = (Phase.FORWARD, Phase.INPUTS, Phase.WEIGHTS) if splits else (Phase.FORWARD, Phase.BACKWARD)
    expected = list(range(microbatches))
    for rank, own in enumerate(work):
        for stage, phase in product(sorted({stage for _, stage in own}), phases):
            if own[phase, stage] != expected:
                return f"rank {rank} {_first_slip(phase, stage, own[phase, stage], microbatches)}"
    return None


def _first_slip(phase: Phase, stage: int, taken: list[int], microbatches: int) -> str:
    """Returns a message on the first place at which `taken` departs from 0, 1, 2 and so on."""
    due = next((index for index, microbatch in enumerate(taken) if index != microbatch), len(taken))
    due = min(due, microbatches)
    if due < microbatches and due not in taken:
        return f"never runs {Action(phase, stage, due)}. Add it."
    found = Action(phase, stage, taken[due])
    if not 0 <= found.microbatch < microbatches:
        return f"runs {found}. Number the microbatches from 0 to {microbatches - 1}."
    if found.microbatch < due:
        return f"runs {found} twice. Remove one."
    return f"runs {found} before {Action(phase, stage, due)}. Take the microbatches in ascending order."


def _deadlock(schedule: Schedule) -> str | None:
    """Returns a message that names a cycle of ranks that wait for one another, if there is one."""
    if len(schedule.sequence) == sum(map(len, schedule.orders)):
        return None
    done = set(schedule.sequence)
    rank = next(rank for rank, order in enumerate(schedule.orders) if order[-1] not in done)
    waits: dict[int, str] = {}
    while rank not in waits:
        stuck = next(action for action in schedule.orders[rank] if action not in done)
        needed = next(action for action in _needs(schedule, stuck) if action not in done)
        awaited_rank = schedule.homes[needed.stage]
        waits[rank] = f"rank {rank} waits at {stuck} for {needed} of rank {awaited_rank}"
        rank = awaited_rank
    # Ranks met before the cycle only wait for it.
    cycle = list(waits.values())[list(waits).index(rank) :]
    return f"it deadlocks, as {', and '.join(cycle)}. Move an awaited action ahead of where its rank waits."


def _needs(schedule: Schedule, action: Action) -> list[Action]:
    """Returns the actions that must end before this one can start."""
    phase, stage, microbatch = action
    if phase is Phase.FORWARD:
        return [Action(phase, stage - 1, microbatch)] if stage else []
    if phase is Phase.WEIGHTS:
        return [Action(Phase.INPUTS, stage, microbatch)]
    gradient = [Action(phase, stage + 1, microbatch)] if stage + 1 < schedule.stages else []
    return [Action(Phase.FORWARD, stage, microbatch), *gradient]
