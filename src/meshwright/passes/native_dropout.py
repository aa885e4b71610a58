"""Joins a dropout's three ops into one kernel: the random mask, the masking and the scaling.

Capture keeps them separate, so that each can have its own layout.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.program import Op, Program, Role, Value
from meshwright.kernels.dropout import dropout

aten = torch.ops.aten


class _Masking(NamedTuple):
    """The two multiplications of `x * kept * scale`, in either order. `kept` is the boolean mask."""

    ops: tuple[Op, Op]
    x: Value
    kept: Value
    scale: float


def fused_dropouts(step: Program, flow: Flow, whole_draws: bool) -> dict[Op, list[Op]]:
    """Returns the replacements that fuse each dropout, in forward and in backward.

    With `whole_draws` the random op stays separate, so that it gives the same mask under every plan.
    """
    random_ops: dict[tuple[int, ...], list[Op]] = defaultdict(list)  # By id. Recomputation makes copies.
    for op in step.ops:
        if op.target is aten.bernoulli.p and op.output.dtype == torch.bool:
            random_ops[op.draws].append(op)
    if not random_ops:
        return {}
    maskings = [
        masking for op in step.ops if op.target is aten.mul.Tensor and (masking := _masking(op, flow))
    ]
    new = {}
    for found in maskings:
        last = found.ops[1]
        args = {"grad_output": found.x, "mask": found.kept, "scale": found.scale}
        new[last] = [last.with_args(aten.native_dropout_backward.default, **args)]
    if whole_draws:
        return new
    by_op = {op: masking for masking in maskings for op in masking.ops}
    position, gradients = {op: index for index, op in enumerate(step.ops)}, _gradients(step)

    def first_use(random_op: Op) -> _Masking | None:
        """Returns the masking that can generate this mask itself, or None."""
        readers = flow.readers[random_op.output]
        if not readers or random_op.output in flow.returned or not all(reader in by_op for reader in readers):
            return None
        masking = by_op[readers[0]]
        if not math.isclose(masking.scale * random_op["p"], 1, rel_tol=1e-12):
            return None
        is_early = all(position[reader] > position[masking.ops[1]] for reader in readers[1:])
        # An op on a gradient may be pruned, so it must not generate a mask that other ops read.
        return masking if is_early and not (masking.x in gradients and readers[1:]) else None

    for copies in random_ops.values():
        uses = [masking for masking in map(first_use, copies) if masking]
        # All copies must match, and the kernel's mask differs from `bernoulli`'s and between dtypes.
        if len(uses) < len(copies) or len({masking.x.dtype for masking in uses}) > 1:
            continue
        for random_op, use in zip(copies, uses):
            last = use.ops[1]
            fused = last.with_args(dropout, x=use.x, rate=1 - random_op["p"])
            new[random_op] = []
            new[last] = [replace(fused, outputs=(last.output, use.kept), slots=(0, 1), draws=random_op.draws)]
    return new


def _masking(last: Op, flow: Flow) -> _Masking | None:
    """Returns the masking that ends with this multiplication, or None."""
    first = flow.made_by(last["self"], aten.mul.Tensor) if isinstance(last["self"], Value) else None
    if first is None:
        return None
    x, kept, scale = first["self"], first["other"], last["other"]
    if isinstance(kept, float):
        kept, scale = scale, kept
    if not (isinstance(x, Value) and isinstance(kept, Value) and isinstance(scale, float)):
        return None
    fits = kept.dtype == torch.bool and x.dtype.is_floating_point and x.shape == kept.shape
    return _Masking((first, last), x, kept, scale) if fits and flow.only_reader(first.output) else None


def _gradients(step: Program) -> set[Value]:
    """Returns the values that depend on a cotangent."""
    found = {port.value for port in step.ports(Role.COTANGENT, Role.RECEIVED) if port.is_backward}
    for op in step.backward:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found
