"""Joins a dropout's draw, mask and scale, which capture keeps apart so that each may have its own layout."""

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
    """`x * kept * scale`, in either order."""

    ops: tuple[Op, Op]
    x: Value
    kept: Value
    scale: float


def fused_dropouts(step: Program, flow: Flow, whole_draws: bool) -> dict[Op, list[Op]]:
    """What replaces each op. A draw of the whole tensor stays an op apart, the same under every plan."""
    draws: dict[tuple[int, ...], list[Op]] = defaultdict(list)  # Recomputation repeats a draw.
    for op in step.ops:
        if op.target is aten.bernoulli.p and op.output.dtype == torch.bool:
            draws[op.draws].append(op)
    if not draws:
        return {}
    maskings = [
        masking for op in step.ops if op.target is aten.mul.Tensor and (masking := _masking(op, flow))
    ]
    new = {}
    for (_, last), x, kept, scale in maskings:
        new[last] = [
            last.with_args(aten.native_dropout_backward.default, grad_output=x, mask=kept, scale=scale)
        ]
    if whole_draws:
        return new
    by_op = {op: masking for masking in maskings for op in masking.ops}
    position, gradients = {op: index for index, op in enumerate(step.ops)}, _gradients(step)

    def first_use(draw: Op) -> _Masking | None:
        """The masking into which a draw can move."""
        readers = flow.readers[draw.output]
        if not readers or draw.output in flow.returned or not all(reader in by_op for reader in readers):
            return None
        masking = by_op[readers[0]]
        if not math.isclose(masking.scale * draw["p"], 1, rel_tol=1e-12):
            return None
        is_early = all(position[reader] > position[masking.ops[1]] for reader in readers[1:])
        # Whatever is made from a gradient is skipped when that gradient is not needed.
        return masking if is_early and not (masking.x in gradients and readers[1:]) else None

    for copies in draws.values():
        uses = [masking for masking in map(first_use, copies) if masking]
        # The kernel draws other numbers than `bernoulli`, and other ones for each dtype.
        if len(uses) < len(copies) or len({masking.x.dtype for masking in uses}) > 1:
            continue
        for draw, ((_, last), x, kept, _) in zip(copies, uses):
            fused = last.with_args(dropout, x=x, rate=1 - draw["p"])
            new[draw] = []
            new[last] = [replace(fused, outputs=(last.output, kept), slots=(0, 1), draws=draw.draws)]
    return new


def _masking(last: Op, flow: Flow) -> _Masking | None:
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
    """The values that depend on a cotangent."""
    found = {port.value for port in step.ports(Role.COTANGENT, Role.RECEIVED) if port.is_backward}
    for op in step.backward:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found
