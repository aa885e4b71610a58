"""The `recompute` pass: activation checkpointing, done by rewriting the program."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pydantic

from meshwright.ir.analysis import is_collective, saved_values, weight_ops
from meshwright.ir.liveness import memory_roots
from meshwright.ir.primitives import over_microbatches
from meshwright.ir.program import Op, Program, Value, without_dead_ops
from meshwright.ir.rewrite import copied, substituted
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.rules.registry import is_matmul


@register
class Recompute(Pass):
    """Makes backward recompute activations, so that forward need not save them.

    The first `full` segments save only their inputs. The others among the first `selective` also save what is
    expensive to compute: the results of matmuls, attention and collectives. `None` means every segment.

    A recomputed random op keeps its id, and so gives the same numbers. A buffer's update is a result of
    forward only, so it happens once.
    """

    name = "recompute"
    kind = Kind.COMPUTATION
    runs_before = frozenset({"simplify", "microbatches", "keep_gathered", "bucket", "overlap"})

    selective: pydantic.NonNegativeInt | None = None
    full: pydantic.NonNegativeInt | None = 0

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if programs.step.backward else "the step has no backward"

    def run(self, programs: Programs, context: Context) -> Programs:
        parts = segments(programs.step, context)
        full = len(parts[: self.full])
        step, chosen = programs.step, parts[: max(full, len(parts[: self.selective]))]
        dropped = _dropped(chosen, full, _weights(step), _passed_on(step, chosen))
        return replace(programs, step=recomputed_in_backward(step, dropped))


def _weights(step: Program) -> set[Op]:
    return weight_ops(replace(step, backward=()))


def _passed_on(step: Program, parts: list[list[Op]]) -> set[Value]:
    """Returns the values that forward reads outside the segment that makes them."""
    inside = set[Op]().union(*parts)
    passed = {value for op in step.forward if op not in inside for value in op.inputs}
    for ops in parts:
        passed |= {v for op in ops for v in op.inputs}.difference(*(op.outputs for op in ops))
    return passed


def _dropped(parts: list[list[Op]], full: int, weights: set[Op], passed_on: set[Value]) -> dict[Value, Op]:
    """Returns the values that forward does not save, each with the op that makes it.

    The first `full` of the segments in `parts` are recomputed fully, and the rest selectively.
    """
    dropped = {v: op for op in weights if not op.is_kept for v in op.outputs}
    for position, ops in enumerate(parts):
        for op in ops:
            is_expensive = position >= full and (is_matmul(op) or (is_collective(op) and op not in weights))
            if is_expensive or op.is_kept or op.target is over_microbatches:
                continue
            for value in op.outputs:
                if value not in passed_on:  # That is a later segment's input.
                    dropped[value] = op
    return dropped


def saved_bytes(step: Program, context: Context) -> np.ndarray:
    """Estimates the bytes of activations that each segment saves for one microbatch.

    The result has a column for each segment, and three rows: no recomputation, selective and full.
    """
    parts, pricer, roots = segments(step, context), context.pricer(step), memory_roots(step.forward)
    weights, passed_on = _weights(step), _passed_on(step, parts)
    saved = saved_values(step)
    made = [[value for op in ops if op not in weights for value in op.outputs] for ops in parts]

    def held(dropped: dict[Value, Op]) -> list[int]:
        needed = set(saved)
        for op in reversed(step.forward) if dropped else ():
            for value in op.outputs:
                if value in needed and value in dropped:
                    needed.update(op.inputs)
        kept = {roots.get(value, value) for value in needed - dropped.keys()}
        return [sum(map(pricer.nbytes, kept.intersection(values))) for values in made]

    levels = (_dropped(parts, full, weights, passed_on) for full in (0, len(parts)))
    return np.array([held({}), *map(held, levels)])


def recomputed_in_backward(step: Program, dropped: dict[Value, Op]) -> Program:
    """Returns the step with each dropped value computed again, just before backward first reads it."""
    position_of = {op: position for position, op in enumerate(step.forward)}
    backward: list[Op] = []
    remade: dict[Value, Value] = {}
    for op in step.backward:
        if dropped.keys().isdisjoint(op.inputs):
            backward.append(op)
            continue
        for source in sorted(_sources(op, dropped, remade), key=position_of.__getitem__):
            copy = copied(source, remade)
            remade.update((v, new) for v, new in zip(source.outputs, copy.outputs) if v in dropped)
            backward.append(copy)
        backward.append(substituted(op, remade))
    return without_dead_ops(replace(step, backward=tuple(backward)))


def _sources(op: Op, dropped: dict[Value, Op], remade: dict[Value, Value]) -> set[Op]:
    """Returns the forward ops that must be recomputed before `op` can run, and have not been yet."""
    found: set[Op] = set()
    todo = [op]
    while todo:
        new = {
            dropped[value] for value in todo.pop().inputs if value in dropped and value not in remade
        } - found
        found |= new
        todo += new
    return found


def segments(step: Program, context: Context) -> list[list[Op]]:
    """Returns the runs of forward's ops that are recomputed as units.

    These are the repeated blocks. A model with none is cut into runs of about `sqrt(n)` of its `n` matmuls.
    The last run is left out, since backward needs its activations at once.
    """
    blocks = [list(ops) for block, ops in itertools.groupby(step.forward, context.block_of) if block]
    # Blocks of one layer each would gain nothing, since each segment saves its input.
    if any(sum(map(is_matmul, ops)) > 1 for ops in blocks):
        return blocks
    starts = [position for position, op in enumerate(step.forward) if is_matmul(op)]
    edges = [0, *starts[:: math.isqrt(len(starts)) or 1][1:]]
    return [list(step.forward[start:end]) for start, end in itertools.pairwise(edges)]
