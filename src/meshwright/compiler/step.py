"""A model's step, as the compiler leaves it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from meshwright.capture.trace import Trace
from meshwright.compiler.options import Options
from meshwright.cost.prediction import Prediction
from meshwright.ir.layout import Layout, Spec
from meshwright.ir.program import Op, Port, Program, Role, live_ops
from meshwright.ir.sizes import Size
from meshwright.passes import Context, Pass, Programs
from meshwright.passes.recompute import Recompute
from meshwright.pipeline.pipeline import Pipeline
from meshwright.sharding.completion import Sharding
from meshwright.sharding.graph import ShardingGraph


@dataclass(frozen=True)
class FixedDecisions:
    """What the first program of a parallel model settled, and every later one must keep."""

    storage: Mapping[str, Layout]  # Before any pass.
    trained: frozenset[str]
    recompute: tuple[Pass | None, ...]  # For each stage.
    holders: Mapping[str, frozenset[int]]  # The stages that hold each parameter.
    dtypes: Mapping[str, torch.dtype]  # As the parameters were loaded.


@dataclass(frozen=True)
class Captured:
    trace: Trace
    hints: Mapping[str, Spec]  # Those on the program's inputs, by key.
    rows: Size
    dtypes: Mapping[str, torch.dtype]  # The parameters', as they are now.
    trained: frozenset[str]
    # The program as it was captured, once it is folded, by whether random ops draw whole tensors.
    networks: dict[bool, ShardingGraph] = field(default_factory=dict, init=False)


@dataclass(frozen=True)
class Step:
    """Compiled for one kind of batch."""

    captured: Captured
    prepared: Program  # The one-device program that was sharded.
    network: ShardingGraph
    sharding: Sharding
    stages: list[tuple[Programs, Context]]
    pipeline: Pipeline | None  # None for one stage with one microbatch.
    prediction: Prediction | None  # None where an earlier step has settled all that it would decide.

    @property
    def trace(self) -> Trace:
        return self.captured.trace

    @property
    def rank_programs(self) -> list[Program]:
        return [programs.step for programs, _ in self.stages]

    @property
    def program(self) -> Program:
        """What each rank runs, where there is one stage."""
        (program,) = self.rank_programs
        return program

    @property
    def context(self) -> Context:
        return self.stages[0][1]

    @property
    def ops(self) -> list[Op]:
        return [op for program in self.rank_programs for op in program.ops]

    def ports(self, *roles: Role) -> list[Port]:
        """Each of the step's own once, whichever stages have it."""
        found = (port for program in self.rank_programs for port in program.ports(*roles))
        return list({(port.role, port.name): port for port in found}.values())

    @property
    def constants(self) -> dict[str, torch.Tensor]:
        return {name: tensor for _, context in self.stages for name, tensor in context.constants.items()}

    @property
    def setup(self) -> Program:
        """Of every parameter, as the first stage that holds it has it."""
        inputs: dict[str, Port] = {}
        outputs: dict[str, Port] = {}
        for programs, _ in reversed(self.stages):
            inputs |= {port.name: port for port in programs.setup.inputs}
            outputs |= {port.name: port for port in programs.setup.outputs}
        ops = [op for programs, _ in self.stages for op in programs.setup.forward]
        live = live_ops(ops, {port.value for port in outputs.values()})
        sources, results = (
            tuple(ports[name] for name in self.captured.dtypes) for ports in (inputs, outputs)
        )
        return Program(sources, live, (), results, {})

    @property
    def holders(self) -> Mapping[str, frozenset[int]]:
        """The stages that hold each parameter."""
        return self.pipeline.holders if self.pipeline else dict.fromkeys(self.captured.dtypes, frozenset([0]))

    @property
    def homes(self) -> dict[str, tuple[int, ...]]:
        """The indices along `pp` that hold each parameter."""
        homes = self.pipeline.schedule.homes if self.pipeline else (0,)
        return {
            name: tuple(sorted({homes[stage] for stage in stages})) for name, stages in self.holders.items()
        }

    @property
    def fixed_decisions(self) -> FixedDecisions:
        ports = self.network.program.ports(Role.PARAMETER)
        return FixedDecisions(
            {port.name: self.sharding.layouts[self.network.tensor(port.value)] for port in ports},
            self.context.trained or frozenset(),
            tuple(
                next((chosen for chosen in context.applied if isinstance(chosen, Recompute)), None)
                for _, context in self.stages
            ),
            self.holders,
            self.captured.dtypes,
        )


class CompiledPlan(NamedTuple):
    options: Options
    step: Step
    prediction: Prediction
    reasons: Mapping[str, str] = {}  # Why passes that were tried are left out, by name.
