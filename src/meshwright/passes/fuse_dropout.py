"""Moves attention's dropout into its kernel, so that nothing the size of the scores exists."""

from collections import defaultdict
from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.layout import Layout
from meshwright.ir.program import Op, Program, Value
from meshwright.ir.rewrite import with_ops_replaced
from meshwright.kernels.attention.dropout import (
    drawing_attention,
    drawing_attention_backward,
    dropped_attention,
    dropped_attention_backward,
)


def with_dropout_in_kernels(step: Program) -> Program:
    """Only where every reader takes the draw as it was made, and so works on the same shard."""
    draws: dict[tuple[int, ...], list[Value]] = defaultdict(list)  # Recomputation repeats a draw.
    for op in step.ops:
        if op.target is torch.ops.aten.bernoulli.p:
            draws[op.draws].append(op.output)
    if not draws:
        return step
    flow, position = Flow(step), {op: index for index, op in enumerate(step.ops)}
    new: dict[Op, list[Op]] = {}
    for draw, copies in draws.items():
        readers = sorted(
            (op for survivors in copies for op in flow.readers[survivors]), key=position.__getitem__
        )
        is_private = flow.returned.isdisjoint(copies) and all(
            op.target in (dropped_attention, dropped_attention_backward) and op["mask"] not in copies
            for op in readers
        )
        if is_private and readers and readers[0].target is dropped_attention:
            new |= _drawing(readers, draw)
    return with_ops_replaced(step, new) if new else step


def _drawing(readers: list[Op], draw: tuple[int, ...]) -> dict[Op, list[Op]]:
    mask_grad = any(op.args.get("mask_grad") for op in readers)  # Not every kernel gives it.
    new = {}
    for op in readers:
        args = {name: argument for name, argument in op.args.items() if name != "survivors"}
        if op.target is dropped_attention:
            drawn = tuple(Value((), torch.int64, Layout.whole(0)) for _ in range(3))
            made = op.with_args(drawing_attention, **args, mask_grad=mask_grad)
            made = replace(made, outputs=(*op.outputs, *drawn), slots=tuple(range(5)))
        else:
            made = op.with_args(drawing_attention_backward, **args, drawn=drawn)
        new[op] = [replace(made, draws=draw)]
    return new
