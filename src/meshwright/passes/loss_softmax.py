"""Rewrites the softmaxes in a loss's head, before layouts are chosen, so that its classes may be sharded.

The log-probability of a chosen token also gets the kernels of cross-entropy, which make no other token's.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from meshwright.decompositions import softmax
from meshwright.decompositions.graph import Graph
from meshwright.ir.analysis import Flow
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Program, Value, without_dead_ops
from meshwright.ir.rewrite import map_phases, substituted
from meshwright.kernels.loss import at_target, softmax_loss_backward
from meshwright.passes.loss_head import find_head
from meshwright.passes.rows import NotRowwise

aten = torch.ops.aten

REWRITTEN = (*softmax.OVER_SHARDED_CLASSES, aten.scatter_add.default)


def with_shardable_softmaxes(program: Program, projections: Sequence[Op], mesh: Mesh) -> Program:
    """Returns the one-device program with these projections' heads rewritten, or itself if none needs it."""
    flow, in_heads = Flow(program), set[Op]()
    for projection in projections:
        with contextlib.suppress(NotRowwise):
            in_heads.update(find_head(projection, program, flow, mesh).ops)
    if not any(op.target in REWRITTEN for op in in_heads):
        return program
    return without_dead_ops(map_phases(program, _Rewriter(in_heads, flow).rewrite))


class _Rewriter:
    def __init__(self, in_heads: set[Op], flow: Flow) -> None:
        self._in_heads, self._flow = in_heads, flow
        self._statistics: dict[Value, softmax.Statistics] = {}  # By the result of a `log_softmax`.

    def rewrite(self, ops: Sequence[Op]) -> Iterator[Op]:
        """Yields the new ops. Every old value keeps its identity, since hints and probes refer to values."""
        for op in ops:
            graph = Graph(lambda op=op: op.module)  # type: ignore[misc]
            graph.ranks = op.ranks
            result = self._replacement(op, graph) if op in self._in_heads and _is_along_last_dim(op) else None
            if result is None:
                yield op
                continue
            for new in graph.ops:
                new = substituted(new, {result: op.output})
                yield new.with_inputs(new.inputs, outputs=op.outputs) if new.output is result else new

    def _replacement(self, op: Op, graph: Graph) -> Value | None:
        out, made_by = op.output, self._flow.made_by
        last = op.inputs[0].ndim - 1
        if op.target is aten._log_softmax.default:
            rows = self._statistics[out] = softmax.statistics(graph, op["self"], last)
            return softmax.log_probabilities(graph, op["self"], rows, out.dtype)
        if op.target is aten.gather.default and op["self"] in self._statistics:
            logits = self._flow.maker[op["self"]]["self"]
            picked = graph.emit(op.target, Value(out.shape, logits.dtype), **{**op.args, "self": logits})
            return softmax.log_probabilities(graph, picked, self._statistics[op["self"]], out.dtype)
        if self._is_one_hot(op):
            return graph.emit(
                at_target, out, values=op["src"], target=op["index"], start=0, classes=out.shape[-1]
            )
        if op.target is aten._log_softmax_backward_data.default and op["output"] in self._statistics:
            scatter = made_by(op["grad_output"], aten.scatter_add.default)
            logits, (top, total) = self._flow.maker[op["output"]]["self"], self._statistics[op["output"]]
            if scatter is not None and self._is_one_hot(scatter) and logits.dtype == out.dtype:
                grad = graph.emit(aten.neg.default, top, self=graph.cast(scatter["src"], top.dtype))
                args = {
                    "grad": grad,
                    "logits": logits,
                    "top": top,
                    "total": total,
                    "target": scatter["index"],
                }
                return graph.emit(softmax_loss_backward, out, **args, start=0)
        decompose = softmax.OVER_SHARDED_CLASSES.get(op.target)
        return decompose(graph, dict(op.args), out, last) if decompose else None

    def _is_one_hot(self, op: Op) -> bool:
        """Whether the op is the gradient of a gather of one class from each row."""
        if op.target is not aten.scatter_add.default or not _is_along_last_dim(op):
            return False
        zeros, column = self._flow.made_by(op["self"], aten.full.default), (*op.output.shape[:-1], 1)
        return (
            zeros is not None and zeros["fill_value"] == 0 and op["index"].shape == op["src"].shape == column
        )


def _is_along_last_dim(op: Op) -> bool:
    if op.target not in (*REWRITTEN, aten.gather.default):
        return False
    return softmax.class_dim(dict(op.args), op.inputs[0].ndim) == op.inputs[0].ndim - 1
