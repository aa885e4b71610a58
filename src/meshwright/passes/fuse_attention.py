"""The `fuse_attention` pass, which lets attention use its fastest kernels."""

from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.program import Op, Program, Value
from meshwright.ir.rewrite import with_ops_replaced
from meshwright.kernels.attention.sdpa import attention, attention_backward
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.fuse_dropout import with_dropout_in_kernels
from meshwright.passes.mask_forms import with_mask_forms
from meshwright.rules.registry import op_info

aten = torch.ops.aten


@register
class FuseAttention(Pass):
    """Passes grouped KV heads without copies, moves dropout into the kernel, and drops needless masks.

    Each boolean mask is classified once in a step, for all layers. One that turns out to be causal, packed or
    all true need not be given to the kernel.
    """

    name = "fuse_attention"
    kind = Kind.FUSION
    fusion_order = 10

    def prepare(self, captured: Program, context: Context) -> Program:
        flow = Flow(captured)
        new: dict[Op, list[Op]] = {}
        for op in captured.forward:
            if op.target is attention:
                new |= _with_grouped_heads(op, flow)
        return with_ops_replaced(captured, new) if new else captured

    def why_not(self, programs: Programs, context: Context) -> str | None:
        has_attention = any(op_info(op.target).is_attention for op in programs.step.ops)
        return None if has_attention else "there is no attention op"

    def run(self, programs: Programs, context: Context) -> Programs:
        step = programs.step
        # A CPU has no attention kernel with dropout, and would only generate the mask twice.
        if not context.whole_draws and context.cluster.device(context.mesh.ranks[0]).type != "cpu":
            step = with_dropout_in_kernels(step)
        return replace(programs, step=with_mask_forms(step, context.mesh))


def _with_grouped_heads(op: Op, flow: Flow) -> dict[Op, list[Op]]:
    """Returns the replacements that give an attention op its KV heads unrepeated, as `enable_gqa` does.

    They undo the model's `repeat_kv`, and the sum over the copies in backward. There are none if the pattern
    does not match.
    """
    sources = [_unrepeated(op[name], flow) for name in "kv"]
    if not sources[0] or not sources[1] or sources[0].shape[1] != sources[1].shape[1]:
        return {}
    views = [_reshape(x, Value((*x.shape[:2], *x.shape[3:]), x.dtype), op) for x in sources if x]
    grouped = {name: view.output for name, view in zip("kv", views)}
    new = {op: [*views, op.with_args(**grouped)]}
    for backward in (reader for reader in flow.readers[op.outputs[1]] if reader.target is attention_backward):
        grads = [value.twin() for value in grouped.values()]
        new[backward] = [
            replace(backward.with_args(**grouped), outputs=(backward.output, *grads, *backward.outputs[3:]))
        ]
        for old, grad, source in zip(backward.outputs[1:3], grads, views):
            if not flow.readers[old] and old not in flow.returned:
                continue
            view = flow.only_reader(old, aten.reshape.default)
            total = view and flow.only_reader(view.output, aten.sum.dim_IntList)
            if not view or not total or total["dim"] != (2,) or total.output.shape != source["self"].shape:
                return {}
            new[view], new[total] = [], [_reshape(grad, total.output, total)]
    return new


def _unrepeated(heads: Value, flow: Flow) -> Value | None:
    """Returns the `[batch, kv, 1, length, dim]` tensor that was expanded into `heads`, or None."""
    view = flow.made_by(heads, aten.reshape.default)
    copy = view and flow.made_by(view["self"], aten.contiguous.default)
    expand = view and flow.made_by((copy or view)["self"], aten.expand.default)
    if not expand or expand["self"].ndim != 5:
        return None
    batch, kv, _, length, dim = expand.output.shape
    expands_only_heads = expand["self"].shape == (batch, kv, 1, length, dim)
    merges_only_heads = (heads.shape[0], *heads.shape[2:]) == (batch, length, dim)
    return expand["self"] if expands_only_heads and merges_only_heads else None


def _reshape(x: Value, result: Value, near: Op) -> Op:
    return Op(aten.reshape.default, {"self": x, "shape": result.shape}, (result,), near.module)
