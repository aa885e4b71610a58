"""Gives attention its fastest kernel: grouped heads without copies, and no mask where causal will do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Program, Value
from meshwright.ir.rewrite import map_phases, with_ops_replaced
from meshwright.kernels.attention.mask_form import BY_FORM, mask_form
from meshwright.kernels.attention.masks import built_mask
from meshwright.kernels.attention.sdpa import attention, attention_backward
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.fuse_dropout import with_dropout_in_kernels
from meshwright.rules.work import ATTENTIONS

aten = torch.ops.aten


@register
class FuseAttention(Pass):
    """A boolean mask is looked at once in each step, since a batch with no padding needs none."""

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
        return (
            None if any(op.target in ATTENTIONS for op in programs.step.ops) else "there is no attention op"
        )

    def run(self, programs: Programs, context: Context) -> Programs:
        step = _with_masks_built(programs.step, context.mesh)
        # A CPU has no kernel with dropout, and would only draw twice.
        if not context.whole_draws and context.cluster.device(context.mesh.ranks[0]).type != "cpu":
            step = with_dropout_in_kernels(step)
        forms: dict[object, Value] = {}

        def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
            for op in ops:
                if op.args.get("mask") is None or op.target not in BY_FORM or op["mask"].dtype != torch.bool:
                    yield op
                    continue
                queries, keys = (
                    op[name].layout.local_shape(op[name].shape, context.mesh)[2] for name in "qk"
                )
                if (key := (op["mask"], queries, keys)) not in forms:
                    forms[key] = Value((), torch.int64, Layout.whole(0))
                    yield Op(
                        mask_form,
                        {"mask": op["mask"], "queries": queries, "keys": keys},
                        (forms[key],),
                        op.module,
                    )
                yield op.with_args(BY_FORM[op.target], **op.args, form=forms[key])

        return replace(programs, step=map_phases(step, rewrite))


def _with_masks_built(step: Program, mesh: Mesh) -> Program:
    """A mask that attention needs in one piece is built once for all the layers."""
    masks: dict[object, Value] = {}

    def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            if "recipe" not in op.args or op.target not in BY_FORM:
                yield op
                continue
            q, args = op["q"], dict(op.args)
            how = {name: args.pop(name, 0) for name in ("parts", "recipe", "first_query")}
            scores = zip((*q.shape[:3], op["k"].shape[2]), (*q.layout.dims[:3], ()))
            shape, dims = zip(
                *(pair if op["recipe"].varies_along(d) else (1, ()) for d, pair in enumerate(scores))
            )
            if (key := (*how.values(), shape, dims)) not in masks:
                masks[key] = Value(shape, torch.bool, Layout(dims))
                queries = q.layout.local_shape(q.shape, mesh)[2]
                yield Op(built_mask, {**how, "queries": queries}, (masks[key],), op.module)
            yield replace(op, args={**args, "mask": masks[key]})

    return map_phases(step, rewrite)


def _with_grouped_heads(op: Op, flow: Flow) -> dict[Op, list[Op]]:
    """Undo the copying of each KV head for its group of queries, and the sum that follows in backward."""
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
    """The `[batch, kv, 1, length, dim]` tensor of which `heads` is copies."""
    view = flow.made_by(heads, aten.reshape.default)
    copy = view and flow.made_by(view["self"], aten.contiguous.default)
    expand = view and flow.made_by((copy or view)["self"], aten.expand.default)
    if not expand or expand["self"].ndim != 5:
        return None
    batch, kv, _, length, dim = expand.output.shape
    fits = expand["self"].shape == (batch, kv, 1, length, dim) and (heads.shape[0], *heads.shape[2:]) == (
        batch,
        length,
        dim,
    )
    return expand["self"] if fits else None


def _reshape(x: Value, result: Value, near: Op) -> Op:
    return Op(aten.reshape.default, {"self": x, "shape": result.shape}, (result,), near.module)
