"""A step as the programs of its stages and their schedule. Microbatches with no `pp` axis are one stage."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.ir.accumulation import MicrobatchSplit
from meshwright.ir.program import Port, Program, Role
from meshwright.ir.sizes import FIRST_ROW, ROWS, Bindings
from meshwright.pipeline.tasks import PLAIN_STEP, StageTasks
from meshwright.schedules.actions import Schedule


class Delivery(NamedTuple):
    """A result of the step that is the sum of terms from `sources`, and is needed by `targets`."""

    port: Port
    sources: tuple[int, ...]  # Stages.
    targets: tuple[int, ...]  # Pp ranks.


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The program of each stage, the schedule that runs them, and how the batch is split."""

    programs: tuple[Program, ...]
    schedule: Schedule
    parts: MicrobatchSplit | None
    holders: Mapping[str, frozenset[int]]  # The stages that hold each parameter.

    @classmethod
    def plain(cls, program: Program) -> "Pipeline":
        """Returns a plain step as a pipeline of one stage and one microbatch, for the cost model."""
        holders = {port.name: frozenset([0]) for port in program.ports(Role.PARAMETER)}
        return cls((program,), PLAIN_STEP, None, holders)

    @functools.cached_property
    def tasks(self) -> list[StageTasks]:
        return [StageTasks(program, self.schedule, stage) for stage, program in enumerate(self.programs)]

    def microbatches(self, sizes: Bindings) -> list[Bindings]:
        """Returns the symbolic sizes of each microbatch. A short batch has fewer than the schedule."""
        if self.parts is None:
            return [sizes]
        return [
            {**sizes, FIRST_ROW: first, ROWS: batch_size} for first, batch_size in self.parts.bounds(sizes)
        ]

    @functools.cached_property
    def messages(self) -> dict[tuple[int, int], list[tuple[Port, Port]]]:
        """For each source and target stage, the sending and the receiving port of each value that crosses."""
        sent = {port.name: port for program in self.programs for port in program.ports(Role.SENT)}
        found = defaultdict(list)
        for port in (port for program in self.programs for port in program.inputs if port.route):
            assert port.route is not None
            found[port.route.source, port.route.target].append((sent[port.name], port))
        return dict(found)

    @functools.cached_property
    def deliveries(self) -> list[Delivery]:
        """The results that are sent after the schedule.

        Every rank gets the outputs and the updated buffers. Every holder of a weight gets its full gradient.
        """
        pp_ranks = self.schedule.homes
        terms: dict[tuple[Role, str], dict[int, Port]] = defaultdict(dict)
        for stage, program in enumerate(self.programs):
            for port in program.ports(Role.OUTPUT, Role.UPDATE, Role.GRADIENT):
                terms[port.role, port.name][stage] = port
        found = []
        for (role, name), ports in terms.items():
            is_weight = role is not Role.OUTPUT and name in self.holders
            targets = {pp_ranks[stage] for stage in self.holders[name]} if is_weight else set(pp_ranks)
            found.append(Delivery(next(iter(ports.values())), tuple(ports), tuple(sorted(targets))))
        return found
