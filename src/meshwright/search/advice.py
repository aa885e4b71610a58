"""Builds the error for when no plan fits in memory, with advice on what would help."""

import contextlib
import math
from dataclasses import replace

import sympy

from meshwright.compiler.compile import shard_step
from meshwright.compiler.step import CompiledPlan
from meshwright.cost import memory
from meshwright.errors import FitError, MeshwrightError
from meshwright.formatting import size
from meshwright.ir.program import Role
from meshwright.search.problem import SearchProblem

_TRIES = 3  # Of a smaller batch, each half of the last.


def nothing_fits(smallest: CompiledPlan, problem: SearchProblem, ran_out_of_time: bool) -> FitError:
    """Returns the error that gives the smallest plan's memory, and the changes that could make it fit."""
    options, held, limit = smallest.options, smallest.prediction.memory, smallest.prediction.memory_limit
    peak, devices = sum(held.values()), len(options.mesh)
    helps = [f"about {math.ceil(devices * peak / limit):,} devices or more, in place of {devices:,}"]
    if ran_out_of_time:
        helps.insert(0, "a larger time_budget, since the search was cut short")
    else:
        helps += _smaller_batch(smallest, problem)
    if options.precision is None:
        helps.append("precision='bf16', if the model is in fp32")
    if options.recompute in ("none", "selective"):
        helps.append("recompute='auto'")
    if held[memory.OPTIMIZER] > peak - limit:
        helps.append("freezing weights, as LoRA does")
    return FitError(
        f"No plan fits in {size(limit)} a device. The smallest found needs {size(peak)}, on {options.mesh}. "
        f"What would help: {'; '.join(helps)}; or a higher memory_limit, to ask what if."
    )


def _smaller_batch(smallest: CompiledPlan, problem: SearchProblem) -> list[str]:
    """Returns advice on a smaller batch size, or else on shorter sequences, if one is found to fit.

    Not all temporaries shrink with the batch, so a size is compiled before it is advised.
    """
    options, prediction, rows = smallest.options, smallest.prediction, problem.captured.rows
    activations = prediction.memory[memory.ACTIVATIONS] + prediction.memory[memory.TEMPORARIES]
    if activations <= prediction.excess:
        return []
    shares = [(1 - prediction.excess / activations) / 2**halvings for halvings in range(_TRIES)]
    program, parts = problem.captured.trace.program, options.mesh.replicas * options.microbatches
    sizes, together = program.sizes, -(-problem.batch_size // parts)  # The rows that a rank runs at a time.
    if isinstance(rows, sympy.Symbol) and together > 1:
        for count in dict.fromkeys(max(int(together * share), 1) * parts for share in shares):
            if _fits_at(smallest, problem, {rows: count}):
                return [f"a batch of {count:,} rows"]
        return []
    lengths = {n for port in program.ports(Role.BATCH) for n in port.value.shape[1:] if n in sizes} - {rows}
    for percent in filter(None, (int(100 * share) for share in shares if lengths)):
        if _fits_at(smallest, problem, {n: max(sizes[n] * percent // 100, 2) for n in lengths}):
            return [f"rows {percent}% as long"]
    return []


def _fits_at(compiled: CompiledPlan, problem: SearchProblem, sizes: dict[sympy.Symbol, int]) -> bool:
    """Whether the plan compiles and fits in memory at other sizes of the batch."""
    trace = problem.captured.trace
    program = replace(trace.program, sizes={**trace.program.sizes, **sizes})
    with contextlib.suppress(MeshwrightError):
        step = shard_step(replace(problem.captured, trace=replace(trace, program=program)), compiled.options)
        return step.prediction is not None and step.prediction.excess <= 0
    return False
