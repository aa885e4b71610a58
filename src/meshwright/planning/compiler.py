"""The compiler's stages in order: capture, fold, complete, partition, optimise."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request, Trace, capture
from meshwright.cost.prediction import limit_of
from meshwright.errors import HintError
from meshwright.ir.folding import fold, inline
from meshwright.ir.hints import check_axes, check_ndim, check_patterns, matches, spec_for
from meshwright.ir.layout import Layout, Spec, axes_of
from meshwright.ir.program import Program, Role
from meshwright.ir.sizes import Size
from meshwright.passes import Context, Pass, Programs
from meshwright.passes.base import TRAINED
from meshwright.passes.mixed_precision import DTYPES
from meshwright.passes.recompute import Recompute
from meshwright.planning.optimisation import first_setup, manager_for, optimise
from meshwright.planning.options import Options
from meshwright.rules.pointwise import constrain
from meshwright.sharding.completion import Sharding, complete
from meshwright.sharding.network import Network
from meshwright.sharding.partition import partition
from meshwright.sharding.routing import Router


@dataclass(frozen=True)
class Commitments:
    """What the first program of a parallel model settled, and every later one must keep."""

    storage: Mapping[str, Layout]  # Before any pass.
    trained: frozenset[str]
    recompute: Pass | None
    dtypes: Mapping[str, torch.dtype]  # As the parameters were loaded.


@dataclass(frozen=True)
class Captured:
    trace: Trace
    hints: Mapping[str, Spec]  # Those on the program's inputs, by key.
    rows: Size
    dtypes: Mapping[str, torch.dtype]  # The parameters', as they are now.
    trained: frozenset[str]


@dataclass(frozen=True)
class Step:
    """A model's step, compiled for one kind of batch."""

    captured: Captured
    prepared: Program  # The one-device program that was sharded.
    network: Network
    sharding: Sharding
    programs: Programs
    context: Context

    @property
    def trace(self) -> Trace:
        return self.captured.trace

    @property
    def program(self) -> Program:
        """What each rank runs."""
        return self.programs.step

    @property
    def commitments(self) -> Commitments:
        ports, applied = self.network.program.ports(Role.PARAMETER), self.context.applied
        return Commitments(
            {port.name: self.sharding.layouts[self.network.tensor(port.value)] for port in ports},
            self.context.facts[TRAINED],
            next((chosen for chosen in applied if isinstance(chosen, Recompute)), None),
            self.captured.dtypes,
        )


def compile_step(
    model: nn.Module, batch: Batch, options: Options, request: Request, kept: Commitments | None = None
) -> Step:
    return shard_step(_capture(model, batch, options, request, is_first=kept is None), options, kept)


def _capture(model: nn.Module, batch: Batch, options: Options, request: Request, is_first: bool) -> Captured:
    aliases = names_by_key(model, batch)
    if is_first:
        modules = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
        check_patterns(options.hints, [name for names in aliases.values() for name in names] + modules)
    narrow = DTYPES.get(options.precision)
    request = replace(request, hints=options.hints, outputs=options.outputs, weight_dtype=narrow)
    # Autocast settles what a narrow weight does with a wide input or buffer.
    with torch.autocast(request.device.type, narrow) if narrow else contextlib.nullcontext():
        trace = capture(model, batch, request)
    if is_first:
        _check_modules_ran(options, aliases, trace)
    for op in trace.program.forward:
        if op.target is constrain:
            check_axes(op["spec"], options.mesh, f"mw.shard in {op.module or 'the model'}")
    parameters = dict(model.named_parameters())
    return Captured(
        trace,
        _input_hints(trace.program, aliases, options),
        _rows(trace, batch),
        {name: parameter.dtype for name, parameter in parameters.items()},
        frozenset(name for name, parameter in parameters.items() if parameter.requires_grad),
    )


def shard_step(captured: Captured, options: Options, kept: Commitments | None = None) -> Step:
    mesh, hints, stored = options.mesh, captured.hints, kept.storage if kept else {}
    context = _context(captured, options, kept)
    program = manager_for(options).prepare(captured.trace.program, context)
    traits = {port.value: (port.role, hints.get(port.key), stored.get(port.key)) for port in program.inputs}
    network = Network(fold(program, context.block_of, traits), context.whole_draws)
    specs = [*options.hints.values(), *(op["spec"] for op in program.forward if op.target is constrain)]
    is_tp_free = "tp" in mesh and not any("tp" in axes_of(entry) for spec in specs for entry in spec)
    sharding = complete(network, mesh, hints, context.rows, stored, options.search and is_tp_free)
    step = inline(partition(network, sharding, mesh, Router(mesh, options.cluster, program.sizes)))
    programs = Programs(step, first_setup(step, captured.dtypes))
    optimised = optimise(
        programs, context, options, kept.recompute if kept else None, may_choose=kept is None
    )
    return Step(captured, program, network, sharding, *optimised)


def _context(captured: Captured, options: Options, kept: Commitments | None) -> Context:
    trace = captured.trace
    return Context(
        mesh=options.mesh,
        cluster=options.cluster,
        memory_limit=min(
            limit_of(device, options.memory_limit) for device in options.cluster.kinds(options.mesh.ranks)
        ),
        optimizer=options.optimizer,
        whole_draws=options.rng == "global",
        loss=trace.loss,
        rows=captured.rows,
        block_of=lambda op: trace.blocks.get(op.module, ""),
        constants=dict(trace.constants),
        facts={TRAINED: (kept or captured).trained},
    )


def names_by_key(model: nn.Module, batch: Batch) -> dict[str, list[str]]:
    """Every name of each input that a hint can address. A tied weight has several."""
    names: dict[str, list[str]] = {}
    keys: dict[int, str] = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        names.setdefault(keys.setdefault(id(tensor), name), []).append(name)
    return names | {Role.BATCH.key(name): [name] for name in batch.tensors}


def _input_hints(program: Program, aliases: Mapping[str, list[str]], options: Options) -> dict[str, Spec]:
    hints = {}
    for port in program.inputs:
        if (spec := spec_for(aliases.get(port.key, ()), options.hints)) is not None:
            check_ndim(spec, port.value.shape, port.name)
            hints[port.key] = spec
    return hints


def _check_modules_ran(options: Options, aliases: Mapping[str, list[str]], trace: Trace) -> None:
    names = [*trace.marks, *(name for names in aliases.values() for name in names)]
    for pattern in options.hints:
        if not any(matches(name, pattern) for name in names):
            raise HintError(
                f"The hint pattern {pattern!r} matches only modules that give no tensor on this batch. "
                f"For their weights, write {pattern + '.weight'!r}."
            )


def _rows(trace: Trace, batch: Batch) -> Size:
    """The batch size, as the program has it."""
    ports = trace.program.ports(Role.BATCH)
    return next(
        (port.value.shape[0] for port in ports if batch.tensors[port.name].shape[:1] == (batch.rows,)), 1
    )
