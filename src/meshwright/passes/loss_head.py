"""Finds the head of a loss: output projections, and the row-wise ops between them and small results.

It starts from a projection's logits, and follows every tensor that is about as large, in both directions. So
it finds the gradient of the logits, and a second model's projection that a KL divergence compares them with.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from meshwright.ir.analysis import Flow, is_relabelling, same_contents
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Program, Value
from meshwright.kernels.linear import linear, matmul, outer_sum
from meshwright.kernels.loss import sum_exp
from meshwright.passes.blocks import BlockOf
from meshwright.passes.rows import NotRowwise, Rows, leading_rows, local_shape, rows_through, width
from meshwright.rules.registry import is_matmul

aten = torch.ops.aten

SOFTMAXES = (sum_exp, aten.logsumexp.default, aten._log_softmax.default, aten._softmax.default)
# These make a large tensor from nothing or from a small one. Each loop makes its own.
BROADCASTS = (aten.full.default, aten.expand.default)
_WIDENING = 2  # With no softmax, a projection must widen its input more than this to be worth a loop.


@dataclass
class Projection:
    """A matmul that makes logits, and the two that compute its gradients, where backward has them."""

    op: Op
    x_gradient: Op | None = None
    weight_gradient: Op | None = None

    @property
    def x(self) -> Value:
        return self.op.inputs[0]

    @property
    def weight(self) -> Value:
        return self.op.inputs[1]

    @property
    def gradient_ops(self) -> list[Op]:
        return [op for op in (self.x_gradient, self.weight_gradient) if op is not None]


@dataclass
class Head:
    """Output projections, with the ops on their logits and on the gradients of those."""

    small: int  # The most elements for each row that a result may have, and still leave the loop.
    projections: list[Projection] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # In the program's order, without the projections' matmuls.
    # The rows of every large value: the logits, what is computed from them, and the gradients.
    logits: dict[Value, Rows] = field(default_factory=dict)

    @property
    def gradient_ops(self) -> list[Op]:
        return [op for projection in self.projections for op in projection.gradient_ops]

    def large_tensors(self, op: Op, known: Value, rows: Rows, mesh: Mesh) -> list[tuple[Value, Rows]]:
        """Returns an op's inputs and outputs that are not `small`, with their rows, given those of one."""
        found = zip(op.inputs + op.outputs, rows_through(op, known, rows, mesh))
        return [(v, own) for v, own in found if isinstance(own, Rows) and width(v, own) > self.small]

    def gradient_read_by(self, op: Op) -> Value:
        """Returns the gradient of the logits that one of `gradient_ops` reads."""
        return next(value for value in op.inputs if value in self.logits)


def candidates(step: Program, block_of: BlockOf) -> Iterator[Op]:
    """Yields the matmuls that may be output projections. One in a block, such as a router, is not."""
    flow = Flow(step, [op for op in step.forward if not block_of(op)])
    for op in step.forward:
        if _is_projection(op) and op.output in flow.maker:
            features, classes = op.inputs[0].shape[-1], op.output.shape[-1]
            if classes > _WIDENING * features or _reaches_softmax(op.output, flow):
                yield op


def _is_projection(op: Op) -> bool:
    if op.target not in (linear, matmul) or op.inputs[1].ndim != 2 or op.output.dtype.is_complex:
        return False
    is_fixed = all(isinstance(size, int) and size > 1 for size in op.inputs[1].shape)
    return is_fixed and bool(leading_rows(op.output).dims)


def _reaches_softmax(logits: Value, flow: Flow) -> bool:
    """Whether a softmax reads the logits, with only views and element-wise ops between."""
    todo, seen = [logits], set[Op]()
    while todo:
        for op in set(flow.readers[todo.pop()]) - seen:
            if op.target in SOFTMAXES:
                return True
            seen.add(op)
            if is_relabelling(op) or torch.Tag.pointwise in getattr(op.target, "tags", ()):
                todo += op.outputs
    return False


def find_head(projection: Op, step: Program, flow: Flow, mesh: Mesh) -> Head:
    """Returns the head that a projection is part of. Raises `NotRowwise` if its logits are needed in full."""
    return _HeadFinder(projection, step, flow, mesh).run()


class _HeadFinder:
    def __init__(self, first: Op, step: Program, flow: Flow, mesh: Mesh) -> None:
        self._step, self._flow, self._mesh, self._forward = step, flow, mesh, set(step.forward)
        self._head = Head(small=min(first.inputs[0].shape[-1], first.output.shape[-1] // 2))
        self._found, self._matmuls = set[Op](), set[Op]()
        self._todo = [(first.output, leading_rows(first.output))]

    def run(self) -> Head:
        head = self._head
        self._follow()
        for projection in head.projections:  # It grows.
            self._todo += [
                (value, head.logits[projection.op.output]) for value in self._gradients(projection)
            ]
            self._follow()
        position = {op: position for position, op in enumerate(self._step.ops)}
        head.projections.sort(key=lambda projection: position[projection.op])
        head.ops = sorted(self._found, key=position.__getitem__)
        for op in sorted(self._matmuls, key=position.__getitem__):
            self._assign(op)
        return head

    def _follow(self) -> None:
        while self._todo:
            value, rows = self._todo.pop()
            if value not in self._head.logits:
                self._visit(value, rows)
            elif self._head.logits[value] != rows:
                raise NotRowwise

    def _gradients(self, projection: Projection) -> list[Value]:
        """Returns the gradient of the logits. That of a top-k, for one, is not computed from them."""
        side = int(projection.op.target is matmul)
        return [
            op.inputs[side]
            for op in self._flow.readers[projection.x]
            if op.target is outer_sum and op.inputs[1 - side] is projection.x
            if op.inputs[side].token == projection.op.output.token and op.module == projection.op.module
        ]

    def _visit(self, value: Value, rows: Rows) -> None:
        """Adds a large value with the ops around it, unless the loop must take it as it is."""
        maker = self._flow.maker.get(value)
        if maker is None or maker.target in BROADCASTS:
            return
        if maker in self._forward and _is_projection(maker) and rows.dims == leading_rows(value).dims:
            self._head.projections.append(Projection(maker))
        elif maker not in self._found:
            try:
                self._add(maker, value, rows)
            except NotRowwise:
                return
        if value in self._flow.returned:
            raise NotRowwise
        self._head.logits[value] = rows
        for op in self._flow.readers[value]:
            if op.target in (linear, matmul, outer_sum) and op not in self._forward:
                self._matmuls.add(op)
            elif op not in self._found:
                self._add(op, value, rows)

    def _add(self, op: Op, known: Value, rows: Rows) -> None:
        if is_matmul(op):
            raise NotRowwise
        self._todo += self._head.large_tensors(op, known, rows, self._mesh)
        self._found.add(op)

    def _assign(self, op: Op) -> None:
        """Finds the projection whose backward a matmul is: the one whose weight or input it reads."""
        logits = self._head.logits
        gradients = [value for value in op.inputs if value in logits]
        if len(gradients) != 1 or logits[gradient := gradients[0]].dims != leading_rows(gradient).dims:
            raise NotRowwise
        other = next(value for value in op.inputs if value is not gradient)
        for projection in self._head.projections:
            made, is_linear = projection.op.output, projection.op.target is linear
            if self._type(made) != self._type(gradient) or logits[made] != logits[gradient]:
                continue
            if op.target is outer_sum:
                is_in_order = (gradient is op.inputs[0]) == is_linear
                if is_in_order and not projection.weight_gradient and self._same(other, projection.x):
                    projection.weight_gradient = op
                    return
            elif (
                gradient is op.inputs[0]
                and op.target is (matmul if is_linear else linear)
                and not projection.x_gradient
                and self._same(other, projection.weight)
            ):
                projection.x_gradient = op
                return
        raise NotRowwise

    def _type(self, value: Value) -> object:
        return local_shape(value, self._mesh), value.dtype, value.layout and value.layout.dims

    def _same(self, first: Value, second: Value) -> bool:
        return same_contents(first, second, self._flow)
