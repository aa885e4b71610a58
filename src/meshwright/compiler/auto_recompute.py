"""Finds the least recomputation with which a pp rank fits in memory, for `recompute="auto"`.

Each attempt costs a run of all passes, so the search makes as few as it can.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.compiler.options import Options
from meshwright.compiler.run_passes import Optimised, manager_for, run_passes
from meshwright.cost.parameters import OPTIMIZERS, Precision, parameter_bytes
from meshwright.ir.program import Program, Role
from meshwright.passes import STANDARD, Context, Pass, PassManager
from meshwright.passes.base import UNLIMITED
from meshwright.passes.compile import Compile
from meshwright.passes.recompute import Recompute, saved_bytes, segments

_FEW_SEGMENTS = 16  # Up to here, a run of the passes costs about as much as one on the skeleton.
_DOUBTFUL_LEVELS = 2  # A step that is estimated to need no more levels may well fit with none.
_SEGMENTS_PER_SPARE_LEVEL = 64  # Needlessly recomputing one segment in so many costs under 0.5% of a step.


class SkeletonStep(NamedTuple):
    """A one-stage step with most of its repeated blocks left out, on which the passes run quickly."""

    make: Callable[[], Optimised]
    accumulates: bool  # Whether gradients are held throughout, as they are under microbatches.


def run_passes_to_fit(
    stages: Optimised,
    options: Options,
    excess: Callable[[list[Program]], int],
    skeleton_step: SkeletonStep | None,
    in_flight: Sequence[int] = (1,),
    guess: int = 0,
) -> tuple[Optimised, int]:
    """Runs the passes on the stages of one pp rank. Returns the result and its level of recomputation.

    Under `recompute="auto"`, that is the least level that fits, or the one with the least memory if none
    does. Otherwise it is 0. `excess` returns by how many bytes some programs exceed the memory limit,
    `in_flight` gives the microbatches that each stage holds at once, and `guess` is the level to try first.
    """
    attempt = functools.partial(run_passes, stages, options)
    has_backward = any(programs.step.backward for programs, _ in stages)
    if options.recompute != "auto" or options.lists(Recompute) or not has_backward:
        return attempt(None), 0
    if (reason := _why_not_recompute(options)) is not None:
        for _, context in (done := attempt(None)):
            context.skipped[Recompute.name] = reason
        return done, 0
    count = max(len(segments(programs.step, context)) for programs, context in stages)
    fused_share = 1.0  # Of a segment's saved bytes, what is left after the passes. The skeleton shows it.
    saved = functools.cache(lambda: _saved(stages, in_flight, count, fused_share))
    tried: dict[int, tuple[Optimised, int]] = {}

    def at_level(level: int) -> Pass | None:
        """Returns the pass for a level.

        Each level makes one more segment selective. Once all are, each makes one more segment full.
        """
        return Recompute(selective=min(level, count), full=max(level - count, 0)) if level else None

    def excess_at(level: int) -> int:
        # A little more recomputation costs less than fetching no weights ahead, so passes get no limit.
        done = attempt(at_level(level), memory_limit=UNLIMITED)
        tried[level] = done, excess([programs.step for programs, _ in done])
        return tried[level][1]

    def freed() -> np.ndarray:
        """Returns about how many bytes each level frees, compared with no recomputation."""
        return np.cumsum([0, *(-np.diff(saved(), axis=0)).clip(min=0).ravel()])

    spare = count // _SEGMENTS_PER_SPARE_LEVEL
    # Users' passes and watchers see only the real step.
    listed = {each.name for each in options.passes.passes}
    has_only_standard_passes = options.passes.watch is None and listed <= {*STANDARD, Compile.name}
    if skeleton_step and has_only_standard_passes and count > _FEW_SEGMENTS:
        rest, fused_share = _excess_without_activations(stages, skeleton_step, options, excess, in_flight)
        over = rest + saved()[0].sum()
        level = int(np.searchsorted(freed(), over))
        guess = level + spare // 2 if level > _DOUBTFUL_LEVELS else 0
    level = _least_that_fits(excess_at, freed, min(guess, 2 * count), spare)
    done, over = tried[level]
    return done if over <= 0 else attempt(at_level(level)), level


def _saved(stages: Optimised, in_flight: Sequence[int], count: int, fused_share: float) -> np.ndarray:
    """Returns the bytes that each segment saves for backward, over all stages and microbatches in flight.

    The three rows are for no, selective and full recomputation.
    """
    total = np.zeros((3, count))
    for (programs, context), copies in zip(stages, in_flight):
        own = saved_bytes(programs.step, context)
        total[:, : own.shape[1]] += copies * own
    return np.minimum(total, fused_share * total[0])


def _excess_without_activations(
    stages: Optimised,
    skeleton_step: SkeletonStep,
    options: Options,
    excess: Callable[[list[Program]], int],
    in_flight: Sequence[int],
) -> tuple[float, float]:
    """Estimates by how many bytes the full model exceeds the memory limit, not counting saved activations.

    It runs the passes on the skeleton only, and adds the state of the weights that the skeleton leaves out.
    It also returns the share of their bytes that the blocks still save after the passes, as fusion lowers it.
    """
    short_stages = skeleton_step.make()
    full, _ = stages[0]
    short, context = short_stages[0]
    full_state, short_state = (
        sum(state_bytes(programs.step, context, options, skeleton_step.accumulates).values())
        for programs in (full, short)
    )
    optimised, _ = run_passes(short_stages, options, None, memory_limit=UNLIMITED)[0]
    before, after = (saved_bytes(programs.step, context)[0].sum() for programs in (short, optimised))
    share = min(after / before, 1.0) if before else 1.0
    return excess([optimised.step]) - in_flight[0] * share * before + full_state - short_state, share


def state_bytes(
    step: Program, context: Context, options: Options, accumulates: bool = True
) -> dict[str, float]:
    """Returns the bytes that a rank will hold for each parameter, once the passes have run.

    That is the weight and, if it is trained, the optimizer's state. The gradient counts only if
    `accumulates`, since it is then held throughout the step.
    """
    pricer, trained = context.pricer(step), {port.name for port in step.ports(Role.GRADIENT)}
    replicas = context.mesh.size("dp") if "dp" in context.mesh else 1
    found: dict[str, float] = {}
    for port in step.ports(Role.PARAMETER):
        if port.name not in trained:
            found[port.name] = pricer.nbytes(port.value)
            continue
        precision = Precision.of(port.value.dtype, is_mixed=options.precision is not None)
        per_element = parameter_bytes(precision, OPTIMIZERS[options.optimizer], options.zero, replicas)
        gradient = per_element.accumulated_gradient if accumulates else 0
        found[port.name] = math.prod(pricer.shape(port.value)) * (per_element.resting + gradient)
    return found


def _why_not_recompute(options: Options) -> str | None:
    """Returns why "auto" may not add the recompute pass, or None if it may.

    It must not displace a pass that was asked for, which has already prepared the program.
    """
    order = manager_for(options).order()[0]
    manager = PassManager([*order, Recompute()], required=[chosen.name for chosen in order])
    return manager.order()[1].get(Recompute.name)


def _least_that_fits(
    excess: Callable[[int], int], freed: Callable[[], np.ndarray], guess: int, spare: int
) -> int:
    """Returns the least level whose `excess` is not positive. If none is, returns the one with the least.

    `freed` estimates how many bytes each level frees, and the estimate is rescaled by what the attempts show.
    Each attempt costs a run of the passes, so a level that fits is accepted if at most `spare` lower ones
    might fit too.
    """
    found = {guess: excess(guess)}
    if guess == 0 and found[0] <= 0:
        return 0
    savings, scale = freed(), 1.0
    low, high = -1, len(savings)
    while True:
        below = guess - spare - 1
        if found[guess] <= 0 and (below < 0 or found[guess] + scale * (savings[guess] - savings[below]) > 0):
            return guess
        low, high = (guess, high) if found[guess] > 0 else (low, guess)
        if high - low == 1:
            if high in found:
                return high
            if 0 not in found:
                found[0] = excess(0)
            return min(sorted(found), key=found.__getitem__)
        last = guess
        guess = int(np.searchsorted(savings, savings[last] + found[last] / scale)) + spare // 2
        guess = min(max(guess, low + 1), high - 1)
        found[guess] = excess(guess)
        gain, expected = found[last] - found[guess], savings[guess] - savings[last]
        # If these levels did not lower the peak, take longer strides.
        scale = gain / expected if gain * expected > 0 else scale / 4
