"""Puts sends and receives among a schedule's actions, in an order that cannot deadlock.

NCCL has no tags: it pairs sends with receives by their order, and a send may not end before its receive
begins. So all messages get one global order, which every rank follows. The first unfinished message is then
always at the head of both its ranks' queues.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from meshwright.errors import PlanError
from meshwright.schedules.actions import Action, Phase, Schedule
from meshwright.schedules.simulation import Route, Slot, simulate

_USUAL_COSTS = {Phase.FORWARD: 1, Phase.BACKWARD: 2, Phase.INPUTS: 1, Phase.WEIGHTS: 1}
_ACTIONS_BEFORE_RELEASE = 2


@dataclass(frozen=True, slots=True)
class _Message:
    """One microbatch's values on the route from one stage to another."""

    source: int
    target: int
    microbatch: int

    def __str__(self) -> str:
        return f"{type(self).__name__}(stage {self.source} to {self.target}, microbatch {self.microbatch})"


class Send(_Message):
    """Starts to send, and does not wait."""


class Receive(_Message):
    """Starts to receive, and does not wait. The action that needs the message does."""


class Release(_Message):
    """Waits for the send to end, and frees its buffer."""


Instruction = Action | Send | Receive | Release


def instructions(schedule: Schedule, routes: Collection[Route]) -> list[list[Instruction]]:
    """Returns each rank's actions, with the sends, receives and releases of its messages among them.

    There is a message for every microbatch on every route between stages on different ranks.
    """
    return [list(order) for order in _instructions(schedule, frozenset(routes))]


@lru_cache(maxsize=32)
def _instructions(schedule: Schedule, routes: frozenset[Route]) -> list[list[Instruction]]:
    timeline = simulate(schedule, lambda action: _USUAL_COSTS[action.phase], {})
    posts: list[list[tuple[float, Send | Receive]]] = [[] for _ in timeline]
    for time, source, target, microbatch in _global_order(schedule, timeline, routes):
        posts[schedule.homes[source]].append((time, Send(source, target, microbatch)))
        posts[schedule.homes[target]].append((time, Receive(source, target, microbatch)))
    orders = [_with_releases(_merged(slots, own)) for slots, own in zip(timeline, posts)]
    check_order(orders)
    return orders


def _global_order(
    schedule: Schedule, timeline: list[list[Slot]], routes: frozenset[Route]
) -> list[tuple[float, int, int, int]]:
    """Returns the time, source, target and microbatch of every message, in the order for all ranks."""
    pp_ranks = schedule.homes
    targets = defaultdict(list)
    for source, target in sorted(routes, key=lambda route: abs(route[0] - route[1])):
        if pp_ranks[source] != pp_ranks[target]:
            targets[source, source < target].append(target)
    # Even ranks win ties. In the order of ranks, each send would queue behind those of all earlier ranks.
    messages = [
        (end, stage, target, microbatch)
        for slots in timeline[::2] + timeline[1::2]
        for (phase, stage, microbatch), _, end in slots
        if phase is not Phase.WEIGHTS
        for target in targets[stage, phase is Phase.FORWARD]
    ]
    return sorted(messages, key=lambda message: message[0])


def _merged(slots: list[Slot], posts: list[tuple[float, Send | Receive]]) -> list[Instruction]:
    """Returns a rank's actions with its sends and receives among them.

    A send follows the action that makes its message. A receive precedes the action during which the message
    is sent, so that the two overlap.
    """
    order: list[Instruction] = []
    rest = deque(slots)
    for time, post in posts:
        while rest and (rest[0].end <= time if isinstance(post, Send) else rest[0].end < time):
            order.append(rest.popleft().action)
        order.append(post)
    return order + [slot.action for slot in rest]


def _with_releases(order: list[Instruction]) -> list[Instruction]:
    """Returns the instructions with a release for each send, a fixed number of actions after it."""
    released: list[Instruction] = []
    held: deque[list[Release]] = deque([] for _ in range(_ACTIONS_BEFORE_RELEASE + 1))
    for instruction in order:
        if isinstance(instruction, Action):
            released += held.popleft()
            held.append([])
        elif isinstance(instruction, Send):
            held[-1].append(Release(*_key(instruction)))
        released.append(instruction)
    return released + [release for releases in held for release in releases]


def _key(message: _Message) -> tuple[int, int, int]:
    return message.source, message.target, message.microbatch


def check_order(instructions: Sequence[Sequence[Instruction]]) -> None:
    """Raises unless all ranks finish under NCCL's strictest rules.

    A rank's sends and receives form one queue. A message passes only when it heads the queues of both its
    ranks. An action waits for the messages to it, and a release for its send.
    """
    run = _DryRun(instructions)
    while run.awake:
        run.advance(run.awake.pop())
    if stuck := [
        run.describe(rank) for rank in range(len(instructions)) if run.rest[rank] or run.queues[rank]
    ]:
        raise PlanError(
            f"The pipeline's messages deadlock: {'; '.join(stuck)}. "
            "Both ranks of a message must post it in the same place among their other messages."
        )


class _DryRun:
    """Runs all ranks' instructions under the rules of `check_order`, as far as they get."""

    def __init__(self, orders: Sequence[Sequence[Instruction]]) -> None:
        self.rest = [deque(order) for order in orders]
        self.queues: list[deque[Send | Receive]] = [deque() for _ in orders]
        self.awake = set(range(len(orders)))
        self.passed: set[tuple[int, int, int]] = set()
        self.pp_ranks: dict[int, int] = {}
        # The stages that each stage hears from, in the forward direction and in the backward.
        self.sources: dict[tuple[int, bool], set[int]] = defaultdict(set)
        for rank, order in enumerate(orders):
            for step in order:
                if isinstance(step, Action):
                    self.pp_ranks[step.stage] = rank
                else:
                    self.sources[step.target, step.source < step.target].add(step.source)

    def advance(self, rank: int) -> None:
        """Runs a rank until it must wait, passes the messages that can pass, and wakes the ranks of those."""
        rest, queue = self.rest[rank], self.queues[rank]
        while rest and self._can_run(rest[0]):
            if isinstance(step := rest.popleft(), Send | Receive):
                queue.append(step)
        while queue:
            head = queue[0]
            peer = self.pp_ranks[head.target if isinstance(head, Send) else head.source]
            theirs = self.queues[peer]
            if not theirs or type(theirs[0]) is type(head) or _key(theirs[0]) != _key(head):
                break
            self.passed.add(_key(queue.popleft()))
            theirs.popleft()
            self.awake |= {rank, peer}

    def _can_run(self, step: Instruction) -> bool:
        if isinstance(step, Action):
            sources = self.sources[step.stage, step.phase is Phase.FORWARD]
            return all((source, step.stage, step.microbatch) in self.passed for source in sources)
        return not isinstance(step, Release) or _key(step) in self.passed

    def describe(self, rank: int) -> str:
        """Returns where a rank is stuck, for an error message."""
        place = f"waits at {self.rest[rank][0]}" if self.rest[rank] else "is at its end"
        queue = f" with {self.queues[rank][0]} first in its queue" if self.queues[rank] else ""
        return f"rank {rank} {place}{queue}"
