"""Runs the setup program, which turns full parameters into the shards that a rank stores."""

import torch
from torch import Tensor

from meshwright.decompositions.graph import run_op
from meshwright.distributed.rank import Rank
from meshwright.distributed.reshard import Move, Transfer
from meshwright.ir.primitives import cast
from meshwright.ir.program import Program, Reshard, Symbolic, Value, live_ops


def set_up(setup: Program, name: str, full: Tensor, rank: Rank) -> Tensor:
    """Returns this rank's stored form of the parameter `name`, given its full tensor.

    It takes one parameter at a time, so that at most one full parameter is on the device.
    """
    source, result = (
        next(port.value for port in ports if port.name == name) for ports in (setup.inputs, setup.outputs)
    )
    known: dict[object, object] = {source: full, Symbolic.DEVICE: rank.device}
    stored = full
    for op in live_ops(setup.forward, {result}):
        if isinstance(op.target, Reshard):
            stored = Transfer(Move.of(op), rank.mesh, rank.number, rank.device, {}).apply(stored)
        else:
            (stored,) = run_op(op, lambda leaf: known[leaf] if isinstance(leaf, Value | Symbolic) else leaf)
        known[op.output] = stored
    return stored if stored is full else stored.clone(memory_format=torch.contiguous_format)


def only_slices_and_casts(setup: Program) -> bool:
    """Whether the setup program does nothing to parameters but take shards of them and cast them."""
    return all(op.target in (Reshard.SLICE, cast) for op in setup.forward)
