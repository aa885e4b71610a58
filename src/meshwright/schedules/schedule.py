"""The registry of schedules by name, built in or added by the user."""

import operator
from collections.abc import Callable, Iterable
from functools import lru_cache

from meshwright.errors import PlanError
from meshwright.schedules import standard
from meshwright.schedules.actions import Action, Phase, Schedule
from meshwright.schedules.checks import check_schedule

Entry = tuple[str, int, int]
Maker = Callable[[int, int, int], Iterable[Iterable[Entry]]]

_BUILT_IN: dict[str, Maker] = {
    "gpipe": standard.gpipe,
    "1f1b": standard.one_forward_one_backward,
    "interleaved": standard.interleaved,
    "zero-bubble": standard.zero_bubble,
    "zero-bubble-v": standard.zero_bubble_v,
}
SCHEDULES = dict(_BUILT_IN)
_PHASES = {phase.value: phase for phase in Phase}


def register_schedule(name: str, maker: Maker) -> None:
    """Makes `schedule=name` available. Call it on every rank.

    `maker(ranks, chunks, microbatches)` returns each pipeline rank's list of `(phase, stage, microbatch)`.
    The phases are "F" and "B", or "F", "I" and "W" to compute the inputs' and the weights' gradients apart.
    """
    if not isinstance(name, str) or not name or not callable(maker):
        raise PlanError(
            "register_schedule takes a name and a function of (ranks, chunks, microbatches), "
            f"not {name!r} and {maker!r}."
        )
    if name in _BUILT_IN:
        raise PlanError(f"The schedule {name!r} is built in. Give yours another name.")
    SCHEDULES[name] = maker
    _make.cache_clear()


def default_chunks(name: str) -> int:
    """Returns how many stages each rank holds under a schedule, unless the user says otherwise."""
    _require_known(name)
    return 2 if name in ("interleaved", "zero-bubble-v") else 1


def make_schedule(name: str, ranks: int, chunks: int, microbatches: int) -> Schedule:
    """Returns the named schedule for `ranks * chunks` stages. Raises if it is incomplete or deadlocks."""
    _require_known(name)
    for option, value in (("pp", ranks), ("chunks", chunks), ("microbatches", microbatches)):
        if not isinstance(value, int) or value < 1:
            raise PlanError(f"{option}={value!r} cannot be scheduled. Give a whole number, 1 or more.")
    return _make(name, ranks, chunks, microbatches)


def _require_known(name: str) -> None:
    if not isinstance(name, str) or name not in SCHEDULES:
        raise PlanError(
            f"There is no schedule {name!r}. Choose one of {', '.join(map(repr, SCHEDULES))}, "
            "or add it with mw.register_schedule."
        )


@lru_cache(maxsize=32)
def _make(name: str, ranks: int, chunks: int, microbatches: int) -> Schedule:
    orders = _listed(name, SCHEDULES[name](ranks, chunks, microbatches))
    schedule = Schedule(name, tuple(_actions(name, rank, order) for rank, order in enumerate(orders)))
    check_schedule(schedule, ranks, chunks, microbatches)
    return schedule


def _listed(name: str, items: object) -> list:
    if not isinstance(items, Iterable):
        raise PlanError(
            f"The schedule {name!r} gave {items!r} where a list belongs. "
            "Return one list of (phase, stage, microbatch) for each pipeline rank."
        )
    return list(items)


def _actions(name: str, rank: int, order: Iterable[Entry]) -> tuple[Action, ...]:
    """Returns what a schedule's function gave for one rank as actions. Raises if an entry is malformed."""
    actions = []
    for entry in _listed(name, order):
        try:
            phase, stage, microbatch = entry
            actions.append(Action(_PHASES[phase], operator.index(stage), operator.index(microbatch)))
        except (KeyError, TypeError, ValueError):
            raise PlanError(
                f"The schedule {name!r} gives rank {rank} the action {entry!r}. Write each as "
                "(phase, stage, microbatch): one of 'F', 'B', 'I' and 'W', and two whole numbers."
            ) from None
    return tuple(actions)
