"""Reduce-scatters a weight's gradient after each call of its block, and not once after all of them.

A model that runs twice in a step would otherwise hold the first run's gradients unsharded, for every block.
"""

from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow, gradient_tails, is_relabelling
from meshwright.ir.program import Op, Program, Reshard, Value, without_dead_ops
from meshwright.passes.blocks import BlockOf, block_calls

aten = torch.ops.aten


def with_terms_scattered(step: Program, block_of: BlockOf) -> Program:
    """Returns the step with `scatter(a + b)` as `scatter(a) + scatter(b)`, if two calls make the terms."""
    scatters = [op for op in step.backward if op.target is Reshard.REDUCE_SCATTER and block_of(op)]
    if not scatters or not (sums := [op for op in step.backward if _adds_terms(op) and block_of(op)]):
        return step
    calls, flow = block_calls(step.backward, block_of), Flow(step)
    call_of = {value: number for op, number in calls.items() for value in op.outputs}
    is_spread = {
        op: len({call_of[term] for term in op.inputs}) > 1 for op in sums if call_of.keys() >= {*op.inputs}
    }
    if not any(is_spread.values()):
        return step
    after: dict[Op, list[Op]] = {}

    def scattered(term: Value, chain: list[Op], result: Value) -> None:
        """Adds the ops that make `result` by `chain` from a term, right behind the op that makes the term."""
        maker = flow.maker[term]
        if is_spread.get(maker) and flow.only_reader(term):
            parts = [result.twin() for _ in maker.inputs]
            for operand, part in zip(maker.inputs, parts):
                scattered(operand, chain, part)
            ops = [replace(maker.with_inputs(parts, outputs=(result,)), extents=())]
        else:
            renamed = {chain[0].inputs[0]: term}
            ops = [op.copy(renamed, op.module) for op in chain]
            ops[-1] = replace(ops[-1], outputs=(result,))
        after.setdefault(maker, []).extend(ops)

    replaced, tails = set[Op](), gradient_tails(step)
    for scatter in filter(tails.__contains__, scatters):
        chain = [scatter]
        while (
            (op := flow.maker.get(chain[0].inputs[0])) and _is_local_form(op) and flow.only_reader(op.output)
        ):
            chain.insert(0, op)
        if op is not None and is_spread.get(op) and flow.only_reader(op.output):
            scattered(op.output, chain, scatter.output)
            replaced.add(scatter)
    ops = (made for op in step.backward if op not in replaced for made in (op, *after.get(op, ())))
    return without_dead_ops(replace(step, backward=tuple(ops)))


def _adds_terms(op: Op) -> bool:
    if op.target is not aten.add.Tensor or op["alpha"] != 1:
        return False
    return len(op.inputs) == 2 and all(term.token == op.output.token for term in op.inputs)


def _is_local_form(op: Op) -> bool:
    """Whether the op only casts or views one value."""
    return is_relabelling(op) and not isinstance(op.target, str) and len(op.inputs) == len(op.outputs) == 1
