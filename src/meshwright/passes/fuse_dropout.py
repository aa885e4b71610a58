"""Moves attention's dropout into its kernel, so that no tensor the size of the scores is stored."""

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
    """Returns the step with attention kernels that generate their own dropout masks.

    A mask moves only if attention ops are its only readers. Then no reshard lies between, and forward and
    backward work on the same shard.
    """
    masks: dict[tuple[int, ...], list[Value]] = defaultdict(
        list
    )  # By random op id. Recomputation makes copies.
    for op in step.ops:
        if op.target is torch.ops.aten.bernoulli.p:
            masks[op.draws].append(op.output)
    if not masks:
        return step
    flow, position = Flow(step), {op: index for index, op in enumerate(step.ops)}
    new: dict[Op, list[Op]] = {}
    for random_id, copies in masks.items():
        readers = sorted(
            (op for survivors in copies for op in flow.readers[survivors]), key=position.__getitem__
        )
        is_private = flow.returned.isdisjoint(copies) and all(
            op.target in (dropped_attention, dropped_attention_backward) and op["mask"] not in copies
            for op in readers
        )
        if is_private and readers and readers[0].target is dropped_attention:
            new |= _with_kernel_dropout(readers, random_id)
    return with_ops_replaced(step, new) if new else step


def _with_kernel_dropout(readers: list[Op], random_id: tuple[int, ...]) -> dict[Op, list[Op]]:
    """Returns replacements for the attention ops that read one mask, which are in program order.

    Forward gains three results, the kernel's number, seed and offset, from which backward makes the same
    mask.
    """
    mask_grad = any(op.args.get("mask_grad") for op in readers)  # It limits forward's choice of kernel.
    new = {}
    for op in readers:
        args = {name: argument for name, argument in op.args.items() if name != "survivors"}
        if op.target is dropped_attention:
            rng_state = tuple(Value((), torch.int64, Layout.replicated(0)) for _ in range(3))
            made = op.with_args(drawing_attention, **args, mask_grad=mask_grad)
            made = replace(made, outputs=(*op.outputs, *rng_state), slots=tuple(range(5)))
        else:
            made = op.with_args(drawing_attention_backward, **args, drawn=rng_state)
        new[op] = [replace(made, draws=random_id)]
    return new
