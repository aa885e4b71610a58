"""Makes a plan: compiles the step, places the mesh and reads the figures off the program."""

import json
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import nn

from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.errors import MicrobatchError
from meshwright.ir.folding import module_path
from meshwright.ir.hints import spec_for
from meshwright.ir.layout import Spec
from meshwright.ir.sizes import evaluate, evaluate_shape
from meshwright.passes.microbatches import Microbatches
from meshwright.planning.compiler import capture_step, names_by_key, shard_step
from meshwright.planning.options import Options
from meshwright.planning.placement import place
from meshwright.planning.plan import Fallback, Plan, Subject
from meshwright.planning.step import Captured, Step

_MICROBATCHES_PER_RANK = 4


def make_plan(
    model: nn.Module, batch: Batch, options: Options, request: Request, may_place: bool
) -> tuple[Plan, Step]:
    """With `may_place`, the mesh gives only the axes' sizes, and their order is ours to choose."""
    captured = capture_step(model, batch, options, request, is_first=True)
    options, step, reasons = _with_microbatches(captured, options)
    prediction = step.predict(options)
    if may_place and (mesh := place(options.mesh, prediction.collectives, options.cluster)) != options.mesh:
        options = replace(options, mesh=mesh)
        step = shard_step(captured, options)
        prediction = step.predict(options)
    layouts = _layouts(step, names_by_key(model, batch), options)
    # Stages may differ in the passes that suit them. A pass's settings are those of the first that ran it.
    ran: dict[str, Any] = {}
    for chosen in (chosen for _, context in step.stages for chosen in context.applied):
        ran.setdefault(chosen.name, json.loads(json.dumps(dict(chosen), default=repr)))
    reasons = {name: why for _, context in step.stages for name, why in context.skipped.items()} | reasons
    skipped = {name: why for name, why in reasons.items() if name not in ran}
    options, subject = replace(options, open=frozenset()), _subject(model, batch)
    return Plan(options, subject, layouts, _fallbacks(step), list(ran), ran, skipped, prediction), step


def _with_microbatches(captured: Captured, options: Options) -> tuple[Options, Step, dict[str, str]]:
    """Unless told, a pipeline gets enough microbatches to keep its bubble small, if the model allows any."""
    mesh = options.mesh
    if "microbatches" not in options.open or mesh.depth == 1 or options.lists(Microbatches):
        return options, shard_step(captured, options), {}
    rounds = -(-evaluate(captured.rows, captured.trace.program.sizes) // mesh.replicas)
    parted = replace(options, microbatches=min(max(rounds, mesh.depth), _MICROBATCHES_PER_RANK * mesh.depth))
    try:
        return parted, shard_step(captured, parted), {}
    except MicrobatchError as error:
        if options.chunks > 1:
            raise
        return options, shard_step(captured, options), {Microbatches.name: str(error)}


def _subject(model: nn.Module, batch: Batch) -> Subject:
    tokens = [x.numel() for x in batch.tensors.values() if x.ndim == 2 and not x.is_floating_point()]
    return Subject(
        name=type(model).__name__,
        parameters={name: tuple(parameter.shape) for name, parameter in model.named_parameters()},
        batch={name: tuple(tensor.shape) for name, tensor in batch.tensors.items()},
        items=max(tokens, default=batch.rows or 1),
        unit="tokens" if tokens else "rows",
    )


def _layouts(step: Step, aliases: dict[str, list[str]], options: Options) -> dict[str, Spec]:
    flat, network, sharding = step.prepared, step.network, step.sharding
    bodies = (op for call in network.program.forward for op in call.target.ops)
    held = {port.value: sharding.in_use[port.key] for port in flat.inputs}
    held |= {
        v: sharding.layouts[own]
        for op, twin in zip(flat.forward, bodies)
        for v, own in zip(op.outputs, twin.outputs)
    }
    # A hint is reported as given, also where an axis or a dim of size 1 leaves nothing to cut.
    marks = {path: step.context.renamed.get(value, value) for path, value in step.trace.marks.items()}
    specs = {
        path: spec_for([path], options.hints) or held[value].spec
        for path, value in marks.items()
        if path and value in held
    }
    return specs | {
        name: step.captured.hints.get(key, sharding.in_use[key].spec)
        for key, names in aliases.items()
        for name in names
    }


def _fallbacks(step: Step) -> list[Fallback]:
    network = step.network
    unruled = {
        function: [node.op for node in nodes if not node.has_rule]
        for function, nodes in network.bodies.items()
    }
    counts: Counter[tuple[str, str]] = Counter()
    gathered: Counter[tuple[str, str]] = Counter()
    for call in network.program.ops:
        for op in unruled[call.target]:
            key = op.name, module_path(op.module, call)
            counts[key] += 1
            for value in set(op.inputs):
                if step.sharding.layouts[network.tensor(value)].axes:
                    gathered[key] += (
                        math.prod(evaluate_shape(value.shape, network.program.sizes)) * value.dtype.itemsize
                    )
    return [Fallback(op, module, count, gathered[op, module]) for (op, module), count in counts.items()]
