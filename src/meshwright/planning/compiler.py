"""The compiler's stages in order: capture, fold, complete, partition."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request, Trace, capture
from meshwright.cost.collectives import hop_time
from meshwright.errors import HintError
from meshwright.ir.folding import fold, inline
from meshwright.ir.hints import check_axes, check_ndim, check_patterns, matches, spec_for
from meshwright.ir.layout import Layout, Spec, axes_of
from meshwright.ir.program import Program, Role, Value
from meshwright.ir.sizes import Size
from meshwright.planning.options import Options
from meshwright.rules.pointwise import constrain
from meshwright.sharding.completion import Sharding, complete
from meshwright.sharding.network import Network
from meshwright.sharding.partition import partition
from meshwright.sharding.reshard import Hop, route


@dataclass(frozen=True)
class Step:
    """A model's step, compiled for one kind of batch."""

    trace: Trace
    network: Network
    sharding: Sharding
    hints: Mapping[str, Spec]  # Those on the program's inputs, by key.
    rows: Size
    folded: Program  # What each rank runs.

    @functools.cached_property
    def program(self) -> Program:
        return inline(self.folded)


def compile_step(
    model: nn.Module,
    batch: Batch,
    options: Options,
    request: Request,
    stored: Mapping[str, Layout] | None = None,
) -> Step:
    """With `stored`, the parameters' storage is given, and the hints are known to suit the model."""
    aliases = names_by_key(model, batch)
    if stored is None:
        modules = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
        check_patterns(options.hints, [name for names in aliases.values() for name in names] + modules)
    trace = capture(model, batch, replace(request, hints=options.hints, outputs=options.outputs))
    if stored is None:
        _check_modules_ran(options, aliases, trace)
    return shard_step(
        trace, options, _input_hints(trace.program, aliases, options), _rows(trace, batch), stored or {}
    )


def shard_step(
    trace: Trace, options: Options, hints: Mapping[str, Spec], rows: Size, stored: Mapping[str, Layout]
) -> Step:
    program, mesh = trace.program, options.mesh
    marks = [op for op in program.forward if op.target is constrain]
    for op in marks:
        check_axes(op["spec"], mesh, f"mw.shard in {op.module or 'the model'}")
    traits = {port.value: (port.role, hints.get(port.key), stored.get(port.key)) for port in program.inputs}
    network = Network(
        fold(program, lambda op: trace.blocks.get(op.module, ""), traits), options.rng == "global"
    )
    specs = [*options.hints.values(), *(op["spec"] for op in marks)]
    is_tp_hinted = any("tp" in axes_of(entry) for spec in specs for entry in spec)
    sharding = complete(
        network, mesh, hints, rows, stored, options.search and "tp" in mesh and not is_tp_hinted
    )

    @functools.cache
    def cheapest(shape: tuple[Size, ...], dtype: object, source: Layout, target: Layout) -> list[Hop]:
        def price(hop: Hop) -> float:
            ends = (Value(shape, dtype, layout) for layout in (hop.source, hop.target))  # type: ignore[arg-type]
            return hop_time(
                hop.kind, hop.axes, *ends, mesh=mesh, cluster=options.cluster, sizes=program.sizes
            )

        return route(source, target, mesh, price)

    folded = partition(
        network, sharding, mesh, lambda value, to: cheapest(value.shape, value.dtype, value.layout, to)
    )
    return Step(trace, network, sharding, hints, rows, folded)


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
