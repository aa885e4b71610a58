"""The `native_kernels` pass, which uses PyTorch's own kernels for norms, dropout and recurrent layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.program import Op, Program, Role, Value
from meshwright.ir.rewrite import with_ops_replaced
from meshwright.kernels import batch_norm as bn
from meshwright.kernels import rms_norm as rms
from meshwright.kernels.recurrent import gru_gates, lstm_gates, recurrent_layer
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.native_dropout import fused_dropouts

Replacements = dict[Op, list[Op]]

_SUBJECTS = {
    bn.batch_normalize,
    rms.rms_normalize,
    torch.ops.aten.bernoulli.p,
    recurrent_layer,
    lstm_gates,
    gru_gates,
}


@register
class NativeKernels(Pass):
    """Joins the ops of a batch norm, an RMS norm or a dropout into one kernel, where layouts allow.

    Listing the pass also changes capture, which then keeps each recurrent layer as one op, and splits each
    norm into only a few steps. A norm's steps are joined here if no collective has come between them.
    """

    name = "native_kernels"
    kind = Kind.FUSION
    fusion_order = 30

    def why_not(self, programs: Programs, context: Context) -> str | None:
        if _SUBJECTS.isdisjoint([op.target for op in programs.step.ops]):
            return "there is no batch norm, RMS norm, dropout or recurrent layer"
        return None

    def run(self, programs: Programs, context: Context) -> Programs:
        step, flow = programs.step, Flow(programs.step)
        new = fused_dropouts(step, flow, context.whole_draws)
        for op in step.ops:
            if op.target in _NORM_FUSIONS:
                new |= _NORM_FUSIONS[op.target](op, flow)
        for update, members in _joined_updates(step, flow):
            step = replace(step, forward=(*step.forward, update))
            new |= {op: [] for op in members}
        return replace(programs, step=with_ops_replaced(step, new)) if new else programs


def _fused(op: Op, kernel: Any, outputs: Sequence[Value], **args: Any) -> Op:
    return replace(op, target=kernel, args=args, outputs=tuple(outputs), slots=tuple(range(len(outputs))))


def _share_operands(first: Op, second: Op) -> bool:
    """Whether two steps of one norm take their common operands in the same layouts.

    The values themselves may differ, since each step may have its own copy.
    """
    shared = [name for name, x in first.args.items() if isinstance(x, Value) and name in second.args]
    return all(first[name].layout == second[name].layout for name in shared)


def _steps_before(last: Op, statistic: str, flow: Flow, summing: Any, finishing: Any) -> tuple[Op, Op] | None:
    """Returns the ops that sum a norm's input and make statistics of the sums, if they can join `last`."""
    statistics = flow.made_by(last[statistic], finishing)
    sums = statistics and flow.made_by(statistics.inputs[0], summing)
    if not statistics or not sums or not _share_operands(sums, last):
        return None
    is_first_use = all(flow.readers[value][:1] == [last] for value in statistics.outputs)
    return (sums, statistics) if is_first_use and flow.returned.isdisjoint(statistics.outputs) else None


def _batch_norm(last: Op, flow: Flow) -> Replacements:
    if not (steps := _steps_before(last, "mean", flow, bn.batch_norm_sums, bn.batch_norm_statistics)):
        return {}
    sums, statistics = steps
    operands = {name: last[name] for name in ("x", "weight", "bias")}
    fused = _fused(last, bn.batch_norm, (last.output, *statistics.outputs), **operands, eps=sums["eps"])
    return {statistics: [], last: [fused]}


def _batch_norm_backward(last: Op, flow: Flow) -> Replacements:
    sums = flow.made_by(last["weight_grad"], bn.batch_norm_weight_backward)
    if not sums or sums.outputs[1] is not last["bias_grad"] or not _share_operands(sums, last):
        return {}
    return {sums: [_fused(sums, bn.batch_norm_backward, (last.output, *sums.outputs), **sums.args)], last: []}


def _rms_norm(last: Op, flow: Flow) -> Replacements:
    if not (steps := _steps_before(last, "rstd", flow, rms.rms_norm_sum, rms.rms_norm_rstd)):
        return {}
    total, rstd = steps
    args = {"x": last["x"], "weight": last["weight"], "dims": total["dims"], "eps": rstd["eps"]}
    return {rstd: [], last: [_fused(last, rms.rms_norm, (last.output, rstd.output), **args)]}


def _rms_norm_backward(last: Op, flow: Flow) -> Replacements:
    sums = flow.made_by(last["dot"], rms.rms_norm_sums_backward)
    if not sums or not flow.only_reader(last["dot"]) or not _share_operands(sums, last):
        return {}
    fused = _fused(sums, rms.rms_norm_backward, (last.output, *sums.outputs[1:]), **sums.args)
    return {sums: [fused], last: []}


# For the kernel of each norm's last step, a function that returns the replacements that fuse the norm.
_NORM_FUSIONS = {
    bn.batch_normalize: _batch_norm,
    bn.batch_norm_input_backward: _batch_norm_backward,
    rms.rms_normalize: _rms_norm,
    rms.rms_norm_input_backward: _rms_norm_backward,
}


def _joined_updates(step: Program, flow: Flow) -> Iterator[tuple[Op, list[Op]]]:
    """Yields one op that updates all batch norms' running statistics, and one for their batch counters.

    Each comes with the ops that it replaces. Only updates that no op reads are joined, so the new ops can go
    at the end of forward, where they split no block.
    """
    unread = [
        op
        for op in step.forward
        if op.target in (bn.running_statistics, torch.ops.aten.add.Tensor)
        and not op.extents
        and not any(flow.readers[value] for value in op.outputs)
    ]
    if ops := [op for op in unread if op.target is bn.running_statistics]:
        args = {name: tuple(op[name] for op in ops) for name in ops[0].args}
        outputs = tuple(op.outputs[position] for position in (0, 1) for op in ops)
        yield Op(bn.all_running_statistics, args, outputs, slots=tuple(range(len(outputs)))), ops
    counters = {p.value for p in step.ports(Role.BUFFER) if p.value.dtype == torch.int64 and not p.value.ndim}
    ops = [op for op in unread if op.args.get("self") in counters and op.output.dtype == torch.int64]
    ops = [op for op in ops if op["other"] == op["alpha"] == 1]
    if len(ops) > 1:
        args, outputs = {"counters": tuple(op["self"] for op in ops)}, tuple(op.output for op in ops)
        yield Op(bn.incremented, args, outputs, slots=tuple(range(len(outputs)))), ops
