"""Runs the program that turns whole parameters into what a rank stores."""

import torch
from torch import Tensor

from meshwright.decompositions.graph import run_op
from meshwright.distributed.rank import Rank
from meshwright.distributed.reshard import Move, Transfer
from meshwright.ir.primitives import cast
from meshwright.ir.program import Program, Reshard, Symbolic, Value, live_ops


def set_up(setup: Program, name: str, whole: Tensor, rank: Rank) -> Tensor:
    """One parameter at a time, so that only one is ever whole on the device."""
    source, result = (
        next(port.value for port in ports if port.name == name) for ports in (setup.inputs, setup.outputs)
    )
    known: dict[object, object] = {source: whole, Symbolic.DEVICE: rank.device}
    stored = whole
    for op in live_ops(setup.forward, {result}):
        if isinstance(op.target, Reshard):
            stored = Transfer(Move.of(op), rank.mesh, rank.number, rank.device, {}).apply(stored)
        else:
            (stored,) = run_op(op, lambda leaf: known[leaf] if isinstance(leaf, Value | Symbolic) else leaf)
        known[op.output] = stored
    return stored if stored is whole else stored.clone(memory_format=torch.contiguous_format)


def only_slices_and_casts(setup: Program) -> bool:
    return all(op.target in (Reshard.SLICE, cast) for op in setup.forward)
