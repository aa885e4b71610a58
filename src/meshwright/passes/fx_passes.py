"""Runs `torch.fx` passes on the runs of compute ops in a rank's program."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from meshwright.errors import PassError
from meshwright.ir.accumulation import AccumulationPhases
from meshwright.ir.analysis import Flow
from meshwright.ir.liveness import may_alias
from meshwright.ir.program import Control, Op, Reshard, Value, live_ops, map_leaves
from meshwright.ir.region import Region
from meshwright.ir.rewrite import map_phases
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.rules.registry import op_info
from meshwright.torch_internals import OpOverload, schema

# Types that fx can write as literals. Any other argument becomes a placeholder.
_LITERALS = (bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format)

# Takes a run of ops as a module, and its operands. Returns a function to call instead, or None for no change.
Transform = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any] | None]


def _with_regions(programs: Programs, context: Context, transform: Transform) -> Programs:
    """Returns the programs with `transform` applied to each run of compute ops.

    A run ends at a reshard, a random op or a kernel that communicates. Its ops are in one block, are skipped
    on the same empty shards, and run for the same microbatches.
    """
    flow, accumulation = Flow(programs.step), AccumulationPhases(programs.step)

    def group(op: Op) -> object:
        info = op_info(op.target)
        stays_out = isinstance(op.target, Reshard | Control | Region) or bool(op.draws)
        stays_out = stays_out or info.is_hidden_from_fx or info.has_host_results
        if stays_out or op.communicates:
            return None
        return context.block_of(op), frozenset(op.extents), accumulation.of(op)

    def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
        for key, run in itertools.groupby(ops, group):
            members = list(run)
            yield from members if key is None else _region(members, flow, transform)

    return replace(programs, step=map_phases(programs.step, rewrite))


def _region(ops: list[Op], flow: Flow, transform: Transform) -> list[Op]:
    """Returns the ops that replace one run: a call of the transformed module, or else the same ops."""
    inside = set(ops)
    leaving = {
        v for op in ops for v in op.outputs if v in flow.returned or not inside.issuperset(flow.readers[v])
    }
    # Views that are read after the region are made outside it, so that their base is known.
    views = live_ops([op for op in ops if may_alias(op.target)], leaving)
    results = [value for op in ops if not may_alias(op.target) for value in op.outputs if value in leaving]
    body = live_ops(ops, set(results))
    module, operands = _graph_module(body, results)
    function = transform(module, operands) if results else None
    if function is None:
        return ops
    slots = tuple(range(len(results)))
    call = Op(
        Region(function, body),
        {"operands": operands},
        tuple(results),
        body[0].module,
        slots,
        extents=ops[0].extents,
    )
    return [call, *views]


def _graph_module(ops: Sequence[Op], results: Sequence[Value]) -> tuple[fx.GraphModule, tuple[Any, ...]]:
    """Returns the ops as a `GraphModule`, and what to pass for each of its placeholders."""
    graph = fx.Graph()
    nodes: dict[Any, fx.Node] = {}
    operands: list[Any] = []

    def node_for(leaf: Any) -> Any:
        if leaf is None or type(leaf) in _LITERALS:
            return leaf
        if leaf not in nodes:
            with graph.inserting_after(nodes[operands[-1]]) if operands else graph.inserting_before(None):
                nodes[leaf] = graph.placeholder(f"operand{len(operands)}")
            operands.append(leaf)
        return nodes[leaf]

    for op in ops:
        named = {name: map_leaves(node_for, argument) for name, argument in op.args.items()}
        args, kwargs = schema(op.target).unbind(named) if isinstance(op.target, OpOverload) else ([], named)
        call = graph.call_function(op.target, tuple(args), kwargs)
        picks = (
            [call]
            if op.slots is None
            else [graph.call_function(operator.getitem, (call, slot)) for slot in op.slots]
        )
        nodes.update(zip(op.outputs, picks))
    graph.output(tuple(nodes[value] for value in results))
    return fx.GraphModule(torch.nn.Module(), graph), tuple(operands)


def from_fx(name: str, transform: Callable[[fx.GraphModule], Any], kind: Kind = Kind.FUSION) -> Pass:
    """Wraps a `torch.fx` pass as a `Pass`, registers it under `name`, and returns an instance.

    `transform` is called on each run of compute ops, as a `GraphModule` on a rank's own shards. It may change
    the module in place, or return a new one or a `PassResult`.
    """

    def apply(module: fx.GraphModule, operands: Sequence[Any]) -> Callable[..., Any] | None:
        before, result = module.code, transform(module)
        module = getattr(result, "graph_module", result) or module
        if not isinstance(module, fx.GraphModule):
            raise PassError(
                f"The fx pass {name!r} returned a {type(module).__name__}. Return a GraphModule or None."
            )
        module.graph.lint()
        module.recompile()
        return None if module.code == before else module.forward

    class Wrapped(Pass):
        def run(self, programs: Programs, context: Context) -> Programs:
            return _with_regions(programs, context, apply)

    Wrapped.name, Wrapped.kind = name, Kind(kind)
    return register(Wrapped)()
