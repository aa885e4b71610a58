"""Reads a plan's figures off its compiled step."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from meshwright.capture.batch import Batch
from meshwright.cost.prediction import Prediction
from meshwright.ir.folding import module_path
from meshwright.ir.hints import spec_for
from meshwright.ir.layout import Spec
from meshwright.ir.sizes import evaluate_shape
from meshwright.planning.compiler import names_by_key
from meshwright.planning.options import Options
from meshwright.planning.plan import Fallback, Plan, Rival, Subject
from meshwright.planning.step import Step


class Compiled(NamedTuple):
    options: Options
    step: Step
    prediction: Prediction
    reasons: Mapping[str, str] = {}  # Why passes that were tried are left out, by name.


def plan_of(model: nn.Module, batch: Batch, compiled: Compiled, rivals: Sequence[Rival]) -> Plan:
    options, step, prediction, reasons = compiled
    layouts = _layouts(step, names_by_key(model, batch), options)
    # Stages may differ in the passes that suit them. A pass's settings are those of the first that ran it.
    ran: dict[str, Any] = {}
    for chosen in (chosen for _, context in step.stages for chosen in context.applied):
        ran.setdefault(chosen.name, json.loads(json.dumps(dict(chosen), default=repr)))
    reasons = {name: why for _, context in step.stages for name, why in context.skipped.items()} | {**reasons}
    skipped = {name: why for name, why in reasons.items() if name not in ran}
    options, subject = replace(options, open=frozenset()), _subject(model, batch)
    return Plan(
        options, subject, layouts, _fallbacks(step), list(ran), ran, skipped, prediction, list(rivals)
    )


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
