"""Finds how much a sub-mesh must recompute to fit in memory, in as few runs of the passes as it can."""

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
_DOUBTFUL_LEVELS = 2  # A step that is foreseen to need no more may well fit as it is.
_SEGMENTS_PER_SPARE_LEVEL = 64  # Recomputing one in so many without need costs under 0.5% of a step.


class Sample(NamedTuple):
    """The skeleton of a step that has one stage."""

    make: Callable[[], Optimised]
    has_sums: bool  # Whether gradients are held throughout, as they are under microbatches.


def optimise(
    stages: Optimised,
    options: Options,
    excess: Callable[[list[Program]], int],
    sample: Sample | None,
    in_flight: Sequence[int] = (1,),
    guess: int = 0,
) -> tuple[Optimised, int]:
    """For the stages of one sub-mesh. `recompute="auto"` finds, and returns, the least level that fits."""
    attempt = functools.partial(run_passes, stages, options)
    has_backward = any(programs.step.backward for programs, _ in stages)
    if options.recompute != "auto" or options.lists(Recompute) or not has_backward:
        return attempt(None), 0
    if (reason := _bars_recomputation(options)) is not None:
        for _, context in (done := attempt(None)):
            context.skipped[Recompute.name] = reason
        return done, 0
    count = max(len(segments(programs.step, context)) for programs, context in stages)
    saved = functools.cache(lambda: _saved(stages, in_flight, count))
    tried: dict[int, tuple[Optimised, int]] = {}

    def at_level(level: int) -> Pass | None:
        """Levels make each segment selective in turn, and then each full."""
        return Recompute(selective=min(level, count), full=max(level - count, 0)) if level else None

    def excess_at(level: int) -> int:
        # A little more recomputation costs less than fetching no weights ahead, so passes get all they want.
        done = attempt(at_level(level), memory_limit=UNLIMITED)
        tried[level] = done, excess([programs.step for programs, _ in done])
        return tried[level][1]

    def freed() -> np.ndarray:
        return np.cumsum([0, *(-np.diff(saved(), axis=0)).clip(min=0).ravel()])

    spare = count // _SEGMENTS_PER_SPARE_LEVEL
    # Users' passes and watchers see only the real step.
    listed = {each.name for each in options.passes.passes}
    is_ours = options.passes.watch is None and listed <= {*STANDARD, Compile.name}
    if sample and is_ours and count > _FEW_SEGMENTS:
        over = _foreseen(stages, sample, options, excess, in_flight) + saved()[0].sum()
        level = int(np.searchsorted(freed(), over))
        guess = level + spare // 2 if level > _DOUBTFUL_LEVELS else 0
    done, over = tried[level := _least_that_fits(excess_at, freed, min(guess, 2 * count), spare)]
    return done if over <= 0 else attempt(at_level(level)), level


def _saved(stages: Optimised, in_flight: Sequence[int], count: int) -> np.ndarray:
    total = np.zeros((3, count))
    for (programs, context), copies in zip(stages, in_flight):
        own = saved_bytes(programs.step, context)
        total[:, : own.shape[1]] += copies * own
    return total


def _foreseen(
    stages: Optimised,
    sample: Sample,
    options: Options,
    excess: Callable[[list[Program]], int],
    in_flight: Sequence[int],
) -> float:
    """The excess but for what segments save: the skeleton's, and the weights' state that it leaves out."""
    ((whole, _),), ((part, context),) = stages, (short := sample.make())
    state = [sum(state_bytes(own.step, context, options, sample.has_sums).values()) for own in (whole, part)]
    ((done, _),) = run_passes(short, options, None, memory_limit=UNLIMITED)
    return excess([done.step]) - in_flight[0] * saved_bytes(part.step, context)[0].sum() + state[0] - state[1]


def state_bytes(step: Program, context: Context, options: Options, has_sums: bool = True) -> dict[str, float]:
    """What each weight brings with it, once the passes have run. Its gradient counts if `has_sums`."""
    pricer, trained = context.pricer(step), {port.name for port in step.ports(Role.GRADIENT)}
    replicas = context.mesh.size("dp") if "dp" in context.mesh else 1
    found: dict[str, float] = {}
    for port in step.ports(Role.PARAMETER):
        if port.name not in trained:
            found[port.name] = pricer.nbytes(port.value)
            continue
        precision = Precision.of(port.value.dtype, is_mixed=options.precision is not None)
        per_element = parameter_bytes(precision, OPTIMIZERS[options.optimizer], options.zero, replicas)
        gradient = per_element.accumulated_gradient if has_sums else 0
        found[port.name] = math.prod(pricer.shape(port.value)) * (per_element.resting + gradient)
    return found


def _bars_recomputation(options: Options) -> str | None:
    """What "auto" adds must not displace a pass that was asked for, and has prepared the program."""
    order = manager_for(options).order()[0]
    manager = PassManager([*order, Recompute()], required=[chosen.name for chosen in order])
    return manager.order()[1].get(Recompute.name)


def _least_that_fits(
    excess: Callable[[int], int], freed: Callable[[], np.ndarray], guess: int, spare: int
) -> int:
    """`freed` gives about how many bytes each level frees, in all. If nothing fits, the smallest.

    Each try costs a run of the passes, so a level that fits is kept if at most `spare` below it may.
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
        last, guess = guess, int(np.searchsorted(savings, savings[guess] + found[guess] / scale)) + spare // 2
        guess = min(max(guess, low + 1), high - 1)
        found[guess] = excess(guess)
        gain, expected = found[last] - found[guess], savings[guess] - savings[last]
        # Where the peak lies out of these levels' reach, stride on.
        scale = gain / expected if gain * expected > 0 else scale / 4
