"""Defines a schedule: for each pp rank, an ordered list of actions."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple


class Phase(StrEnum):
    """A kind of work that a stage does for a microbatch. `INPUTS` and `WEIGHTS` together are `BACKWARD`."""

    FORWARD = "F"
    BACKWARD = "B"  # The gradients of the inputs and of the weights together.
    INPUTS = "I"
    WEIGHTS = "W"


class Action(NamedTuple):
    """One phase of one stage, for one microbatch."""

    phase: Phase
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.phase}(stage {self.stage}, microbatch {self.microbatch})"


@dataclass(frozen=True)
class Schedule:
    """The order in which each pp rank runs its actions. `make_schedule` returns one that has been checked."""

    name: str
    orders: tuple[tuple[Action, ...], ...]

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}: {self.stages} stages, {self.microbatches} microbatches>"

    @cached_property
    def homes(self) -> tuple[int, ...]:
        """The pipeline rank of each stage."""
        pp_ranks = {action.stage: rank for rank, order in enumerate(self.orders) for action in order}
        return tuple(pp_ranks[stage] for stage in range(len(pp_ranks)))

    @property
    def stages(self) -> int:
        return len(self.homes)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for action in self.orders[0])

    @cached_property
    def splits_backward(self) -> bool:
        """Whether the gradients of inputs and of weights are separate actions."""
        return any(action.phase is Phase.INPUTS for action in self.orders[0])

    def in_flight(self, stage: int) -> int:
        """Returns the most microbatches whose activations a stage holds at once.

        It holds each from its F until its B or W.
        """
        return self._most_in_flight[stage]

    @cached_property
    def _most_in_flight(self) -> list[int]:
        changes = {Phase.FORWARD: 1, Phase.BACKWARD: -1, Phase.INPUTS: 0, Phase.WEIGHTS: -1}
        held, most = [0] * self.stages, [0] * self.stages
        for phase, stage, _ in chain.from_iterable(self.orders):
            held[stage] += changes[phase]
            most[stage] = max(most[stage], held[stage])
        return most

    def limited(self, count: int) -> "Schedule":
        """Returns the schedule of only the first `count` microbatches.

        No microbatch waits for a later one, so this cannot add a deadlock.
        """
        assert count >= 1
        if count >= self.microbatches:
            return self
        orders = (tuple(action for action in order if action.microbatch < count) for order in self.orders)
        return Schedule(self.name, tuple(orders))

    def forward_only(self) -> "Schedule":
        """Returns a schedule that takes one microbatch through every stage, with no backward."""
        orders = (
            tuple(
                Action(Phase.FORWARD, stage, 0) for stage, pp_rank in enumerate(self.homes) if pp_rank == rank
            )
            for rank in range(len(self.orders))
        )
        return Schedule(self.name, tuple(orders))

    @cached_property
    def sequence(self) -> tuple[Action, ...]:
        """All ranks' actions, each after those that it waits for. Those behind a deadlock are left out."""
        neighbours: list[set[int]] = [set() for _ in self.orders]
        for earlier, later in pairwise(self.homes):
            neighbours[earlier].add(later)
            neighbours[later].add(earlier)
        # Microbatches ascend, so counts say what is done. The extra entry stands in beyond both ends.
        forwards = [0] * self.stages + [self.microbatches]
        backwards = forwards.copy()
        sequence: list[Action] = []
        positions = [0] * len(self.orders)
        awake = set(range(len(self.orders)))
        while awake:
            rank = awake.pop()
            start = positions[rank]
            positions[rank] = _advance(self.orders[rank], start, forwards, backwards)
            if positions[rank] > start:
                sequence += self.orders[rank][start : positions[rank]]
                awake |= neighbours[rank]
        return tuple(sequence)


def _advance(order: tuple[Action, ...], start: int, forwards: list[int], backwards: list[int]) -> int:
    """Counts a rank's actions as done, and returns the position of the first that has to wait."""
    for position in range(start, len(order)):
        phase, stage, microbatch = order[position]
        if phase is Phase.FORWARD:
            if forwards[stage - 1] <= microbatch:
                return position
            forwards[stage] += 1
        elif phase is Phase.WEIGHTS:
            if backwards[stage] <= microbatch:
                return position
        else:
            if forwards[stage] <= microbatch or backwards[stage + 1] <= microbatch:
                return position
            backwards[stage] += 1
    return len(order)
