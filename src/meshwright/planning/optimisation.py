"""Chooses the passes that the options ask for, and runs them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from meshwright.errors import PassError
from meshwright.ir.layout import Layout
from meshwright.ir.program import Port, Program, Reshard, Role, Value
from meshwright.passes import Context, Pass, PassManager, Programs
from meshwright.passes.editing import owner, reshard_op
from meshwright.passes.recompute import Recompute, segments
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


def optimise(
    stages: Optimised, options: Options, recompute: Pass | None, excess: Callable[[list[Program]], int] | None
) -> Optimised:
    """For the stages of one sub-mesh. Given `excess`, `recompute="auto"` finds the least that fits."""

    def attempt(recompute: Pass | None) -> Optimised:
        done = []
        for programs, context in stages:
            own = replace(
                context, applied=[], skipped={}, facts=dict(context.facts), constants=dict(context.constants)
            )
            done.append((manager_for(options, recompute).run(programs, own), own))
        return done

    has_backward = any(programs.step.backward for programs, _ in stages)
    if options.recompute != "auto" or options.lists(Recompute) or excess is None or not has_backward:
        return attempt(recompute)
    if (reason := _bars_recomputation(options)) is not None:
        for _, context in (done := attempt(None)):
            context.skipped[Recompute.name] = reason
        return done
    count = max(len(segments(programs.step, context)) for programs, context in stages)
    tried: dict[int, Optimised] = {}

    def excess_at(level: int) -> int:
        """Levels make each segment selective in turn, and then each full."""
        tried[level] = attempt(
            Recompute(selective=min(level, count), full=max(level - count, 0)) if level else None
        )
        return excess([programs.step for programs, _ in tried[level]])

    return tried[_least_that_fits(excess_at, [0, count, 2 * count])]


def _bars_recomputation(options: Options) -> str | None:
    """What "auto" adds must not displace a pass that was asked for, and has prepared the program."""
    order = manager_for(options).order()[0]
    manager = PassManager([*order, Recompute()], required=[chosen.name for chosen in order])
    return manager.order()[1].get(Recompute.name)


def _least_that_fits(excess: Callable[[int], int], corners: list[int]) -> int:
    """Memory falls about linearly between the corners, so interpolate. If nothing fits, the smallest."""
    found: dict[int, int] = {}
    for corner in dict.fromkeys(corners):
        found[corner] = excess(corner)
        if found[corner] <= 0:
            break
    else:
        return min(found, key=found.__getitem__)
    low, high = max((level for level in found if found[level] > 0), default=-1), max(found)
    while high - low > 1:
        guess = low + round((high - low) * found[low] / (found[low] - found[high]))
        guess = min(max(guess, low + 1), high - 1) if len(found) < 6 else (low + high) // 2
        found[guess] = excess(guess)
        low, high = (guess, high) if found[guess] > 0 else (low, guess)
    return high
