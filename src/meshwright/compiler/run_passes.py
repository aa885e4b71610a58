"""Chooses the passes that the options ask for, and runs them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from meshwright.compiler.options import Options
from meshwright.errors import PassError
from meshwright.ir.analysis import owner
from meshwright.ir.layout import Layout
from meshwright.ir.program import Port, Program, Reshard, Role, Value
from meshwright.ir.rewrite import reshard_op
from meshwright.passes import Context, Pass, PassManager, Programs


def manager_for(options: Options, recompute: Pass | None = None) -> PassManager:
    """Returns the pass manager for these options, with `recompute` added if it is given.

    The passes that other options ask for come before the listed ones. It raises if one of them cannot run.
    """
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
    """Returns the setup program before any pass: it slices each full parameter to the rank's shard."""
    inputs, ops, outputs = [], [], []
    for port in step.ports(Role.PARAMETER):
        value = Value(port.value.shape, loaded[port.name], Layout.replicated(port.value.ndim))
        layout = port.value.layout
        inputs.append(replace(port, value=value))
        if layout.cut_axes:
            ops.append(reshard_op(Reshard.SLICE, layout.cut_axes, value, layout, owner(port.name)))
        outputs.append(Port(Role.OUTPUT, port.name, ops[-1].output if layout.cut_axes else value))
    return Program(tuple(inputs), tuple(ops), (), tuple(outputs), {})


# The programs of some stages, each with the context in which the passes run on it.
Optimised = list[tuple[Programs, Context]]


def run_passes(stages: Optimised, options: Options, recompute: Pass | None, **changes: Any) -> Optimised:
    """Runs the passes on each stage, with a copy of its context in which `changes` replace fields."""
    done = []
    for programs, context in stages:
        facts, constants = dict(context.facts), dict(context.constants)
        own = replace(context, applied=[], skipped={}, facts=facts, constants=constants, **changes)
        done.append((manager_for(options, recompute).run(programs, own), own))
    return done
