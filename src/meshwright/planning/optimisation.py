"""Chooses the passes that the options ask for, and runs them."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from meshwright.errors import PassError
from meshwright.ir.layout import Layout
from meshwright.ir.program import Port, Program, Reshard, Role, Value
from meshwright.passes import Context, Pass, PassManager, Programs
from meshwright.passes.editing import owner, reshard_op
from meshwright.passes.recompute import Recompute, savings, segments
from meshwright.planning.options import Options


def manager_for(options: Options, recompute: Pass | None = None) -> PassManager:
    """The passes that other options ask for come first, and none of them may be left out."""
    listed = options.passes
    wanted = {chosen.name: chosen for chosen in (*options.asked_for.values(), recompute) if chosen}
    names = [chosen.name for chosen in listed.passes]
    added = [chosen for name, chosen in wanted.items() if name not in names]
    manager = PassManager([*added, *listed.passes], watch=listed.watch, required={*wanted, *listed.required})
    order, left_out = manager.order()
    for name in wanted.keys() - {chosen.name for chosen in order}:
        raise PassError(f"The options need the pass {name!r}, and {left_out[name]}. Drop that other pass.")
    if not listed.solve and listed.order()[0] != [chosen for chosen in order if chosen.name in names]:
        reason = "; ".join(f"{name}: {why}" for name, why in left_out.items()) or "they need another order"
        raise PassError(
            f"The passes cannot run as listed beside {', '.join(wanted)}, which the options need ({reason}). "
            "Reorder them, or drop one."
        )
    return manager


def first_setup(step: Program, loaded: Mapping[str, torch.dtype]) -> Program:
    """Each rank keeps its shard of each whole parameter."""
    inputs, ops, outputs = [], [], []
    for port in step.ports(Role.PARAMETER):
        value, layout = (
            Value(port.value.shape, loaded[port.name], Layout.whole(port.value.ndim)),
            port.value.layout,
        )
        inputs.append(replace(port, value=value))
        if layout.cut_axes:
            ops.append(reshard_op(Reshard.SLICE, layout.cut_axes, value, layout, owner(port.name)))
        outputs.append(Port(Role.OUTPUT, port.name, ops[-1].output if layout.cut_axes else value))
    return Program(tuple(inputs), tuple(ops), (), tuple(outputs), {})


Optimised = list[tuple[Programs, Context]]


def run_passes(stages: Optimised, options: Options, recompute: Pass | None, **changes: Any) -> Optimised:
    """`changes` are to the passes' context."""
    done = []
    for programs, context in stages:
        facts, constants = dict(context.facts), dict(context.constants)
        own = replace(context, applied=[], skipped={}, facts=facts, constants=constants, **changes)
        done.append((manager_for(options, recompute).run(programs, own), own))
    return done


def optimise(
    stages: Optimised,
    options: Options,
    excess: Callable[[list[Program]], int],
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
    tried: dict[int, tuple[Optimised, int]] = {}

    def at_level(level: int) -> Pass | None:
        """Levels make each segment selective in turn, and then each full."""
        return Recompute(selective=min(level, count), full=max(level - count, 0)) if level else None

    def excess_at(level: int) -> int:
        # A little more recomputation costs less than fetching no weights ahead, so passes get all they want.
        done = attempt(at_level(level), memory_limit=sys.maxsize)
        tried[level] = done, excess([programs.step for programs, _ in done])
        return tried[level][1]

    def freed() -> np.ndarray:
        steps = np.zeros((2, count))
        for (programs, context), copies in zip(stages, in_flight):
            own = np.reshape(savings(programs.step, context), (2, -1))
            steps[:, : own.shape[1]] += copies * own.clip(min=0)
        return np.cumsum([0, *steps.ravel()])

    done, over = tried[level := _least_that_fits(excess_at, freed, min(guess, 2 * count))]
    return done if over <= 0 else attempt(at_level(level)), level


def _bars_recomputation(options: Options) -> str | None:
    """What "auto" adds must not displace a pass that was asked for, and has prepared the program."""
    order = manager_for(options).order()[0]
    manager = PassManager([*order, Recompute()], required=[chosen.name for chosen in order])
    return manager.order()[1].get(Recompute.name)


def _least_that_fits(excess: Callable[[int], int], freed: Callable[[], np.ndarray], guess: int) -> int:
    """`freed` gives about how many bytes each level frees, in all. If nothing fits, the smallest.

    Each try costs a run of the passes, so a level that fits is kept if the one below is sure not to.
    """
    found = {guess: excess(guess)}
    if guess == 0 and found[0] <= 0:
        return 0
    savings, scale = freed(), 1.0
    low, high = -1, len(savings)
    while True:
        if found[guess] <= 0 and (
            not guess or found[guess] + scale * (savings[guess] - savings[guess - 1]) > 0
        ):
            return guess
        low, high = (guess, high) if found[guess] > 0 else (low, guess)
        if high - low == 1:
            return high if high in found else min(found, key=found.__getitem__)
        last, guess = guess, int(np.searchsorted(savings, savings[guess] + found[guess] / scale))
        guess = min(max(guess, low + 1), high - 1)
        found[guess] = excess(guess)
        gain, expected = found[last] - found[guess], savings[guess] - savings[last]
        # Where the peak lies out of these levels' reach, stride on.
        scale = gain / expected if gain * expected > 0 else scale / 4
