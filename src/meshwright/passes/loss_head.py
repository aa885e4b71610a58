"""Finds the head of a loss: the ops on an output projection's logits, and on their gradient.

The logits have the classes as their last dim, and each index into the other dims is a row. A head can run in
chunks only if its ops are row-wise, so that no row's result depends on another row.
"""

from dataclasses import dataclass

import torch

from meshwright.ir.analysis import Flow, is_relabelling
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Program, Reshard, Value
from meshwright.ir.row_loop import RowWindow
from meshwright.ir.sizes import product
from meshwright.kernels.indexing import gather_shard
from meshwright.kernels.linear import linear, matmul, outer_sum
from meshwright.kernels.loss import softmax_loss_backward, sum_exp

aten = torch.ops.aten

SOFTMAXES = (sum_exp, aten.logsumexp.default, aten._log_softmax.default)
RENAMING = (aten.reshape.default, aten.contiguous.default, aten.slice.Tensor)
# These give one number for each row.
PER_ROW = (
    sum_exp,
    gather_shard,
    aten.gather.default,
    aten.amax.default,
    aten.amin.default,
    aten.argmax.default,
    aten.max.dim,
    aten.logsumexp.default,
    aten.sum.dim_IntList,
)
_ALONG_CLASSES = (
    aten.scatter_add.default,
    aten._softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
)
_SOURCES = (aten.full.default, aten.expand.default)
_GRADIENT_MATMULS = (matmul, outer_sum)  # They give the gradients of the projection's input and weight.


class NotRowwise(Exception):
    """Raised where a loss cannot run in chunks, as when an op mixes rows of the logits."""


@dataclass(frozen=True)
class Head:
    """An output projection, with the ops on its logits and on their gradient."""

    projection: Op
    ops: list[Op]  # In the program's order, without the projection and the matmuls.
    logits: set[Value]  # Every value with one number for each row and class, gradients included.
    matmuls: dict[object, Op]  # The projection's backward, by kernel.
    window: RowWindow | None  # The slice of the rows that the loss reads, if it takes one.

    @property
    def gradient(self) -> Value | None:
        """The gradient of the logits, or None if the projection has no backward."""
        return next((op.inputs[0] for op in self.matmuls.values()), None)

    def rows(self) -> set[object]:
        """Returns the row counts that occur in the head: that of all rows, and that of the window."""
        return {product(value.shape[:-1]) for value in self.logits}


def is_elementwise(op: Op) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(op.target, "tags", ())
    return not op.draws and (is_tagged or op.target in (cast, softmax_loss_backward, aten.masked_fill.Scalar))


def sums_rows(op: Op) -> bool:
    """Whether the op sums over every dim of rows, as the gradient of a bias does."""
    return op.target is aten.sum.dim_IntList and _dims(op) >= set(range(op.inputs[0].ndim - 1))


def projection_before(softmax: Op, flow: Flow) -> Op | None:
    """Returns the linear layer whose result reaches a softmax through cheap ops."""
    op: Op | None = softmax
    while op is not None and op.target is not linear:
        if not op.inputs or not (op is softmax or is_relabelling(op) or is_elementwise(op)):
            return None
        op = flow.maker.get(next((v for v in op.inputs if v.ndim > 1 and v.shape[-1] != 1), op.inputs[0]))
    return op


def find_head(projection: Op, step: Program, flow: Flow) -> Head:
    """Returns the head of a projection, by following its logits. Raises `NotRowwise` if it has none."""
    logits, found, todo = {projection.output}, set[Op](), [projection.output]
    matmuls: dict[object, Op] = {}
    while todo:
        value = todo.pop()
        if value in flow.returned or value not in flow.maker or value.layout.partial or value.ndim < 2:
            raise NotRowwise
        for op in (flow.maker[value], *flow.readers[value]):
            if op.target in _GRADIENT_MATMULS and op.inputs[0] is value:
                if matmuls.setdefault(op.target, op) is not op:
                    raise NotRowwise
            elif op is not projection and op not in found:
                found.add(op)
                new = set(_logits_of(op, projection.output)) - logits
                logits |= new
                todo += new
    ops = [op for op in step.ops if op in found]
    head = Head(projection, ops, logits, matmuls, _window(ops, projection.output))
    _check_matmuls(head, step, flow)
    return head


def _dims(op: Op) -> set[int]:
    """Returns the dims along which an op works, as non-negative numbers."""
    ndim, given = op.inputs[-1 if op.target is sum_exp else 0].ndim, op.args.get("dim", -1)
    dims = [given] if isinstance(given, int) else given or range(ndim)
    return {dim % ndim for dim in dims}


def _logits_of(op: Op, first: Value) -> list[Value]:
    """Returns the op's operands and results that are shaped like logits. `first` is the projection's.

    Raises `NotRowwise` if the op is not row-wise.
    """
    classes, target = first.shape[-1], op.target
    if target is aten.sum.dim_IntList and sums_rows(op) and op.inputs[0].shape[-1:] == (classes,):
        if product(op.inputs[0].shape) != product(first.shape):
            raise NotRowwise
        return [op.inputs[0]]
    if target in (*PER_ROW, *_ALONG_CLASSES) and _dims(op) != {op.inputs[0].ndim - 1}:
        raise NotRowwise
    if target in PER_ROW:
        full, results = [op.args.get("logits", op.inputs[0])], op.outputs
    elif target in (*RENAMING, aten.slice_backward.default) or _moves_classes(op):
        full, results = [*op.inputs, *op.outputs], ()
    elif is_elementwise(op) or target in (*_ALONG_CLASSES, *_SOURCES):
        full, results = [v for v in op.inputs + op.outputs if v.shape == op.output.shape], ()
    else:
        raise NotRowwise
    rows = full[0].shape[:-1]
    others = [value for value in op.inputs if value not in full]
    fits = (
        all(value.shape[-1:] == (classes,) for value in full)
        and all(value.shape == (*rows, 1) or product(value.shape[:-1]) == 1 for value in others)
        and all(product(value.shape) == product(rows) for value in results)
    )
    if not fits:
        raise NotRowwise
    return full


def _moves_classes(op: Op) -> bool:
    """Whether the op gathers or slices only the class dim."""
    if op.target not in (Reshard.ALL_GATHER, Reshard.SLICE) or len(op.inputs) > 1:
        return False
    return op["x"].layout.dims[:-1] == op.output.layout.dims[:-1]


def _window(ops: list[Op], logits: Value) -> RowWindow | None:
    """Returns the slice of rows that the ops take, as a next-token loss does, or None if they take none.

    Raises `NotRowwise` unless there is at most one, with fixed bounds, of the logits in their first shape,
    along an unsharded dim other than the classes.
    """
    windows = set()
    for op in ops:
        if op.target in (aten.slice.Tensor, aten.slice_backward.default):
            full = op.inputs[0] if op.target is aten.slice.Tensor else op.output
            window = RowWindow(op["dim"] % full.ndim, op["start"], op["end"])
            is_plain = op["step"] == 1 and all(end is None or type(end) is int for end in window[1:])
            if not is_plain or full.shape != logits.shape or full.layout.dims[window.dim]:
                raise NotRowwise
            windows.add(window)
    if len(windows) > 1 or any(window.dim == logits.ndim - 1 for window in windows):
        raise NotRowwise
    return next(iter(windows), None)


def _check_matmuls(head: Head, step: Program, flow: Flow) -> None:
    """Raises `NotRowwise` unless the head's matmuls are this projection's backward, in the same layouts.

    It also refuses logits with only one row or one class.
    """
    projection, backward = head.projection, set(step.backward)
    if product(projection.output.shape[:-1]) == 1 or projection.output.shape[-1] == 1:
        raise NotRowwise
    for kind, op in head.matmuls.items():
        other, grad = projection["weight" if kind is matmul else "x"], op.inputs[0]
        if grad is not head.gradient or flow.maker[grad] not in backward:
            raise NotRowwise
        if grad.token != projection.output.token or op.inputs[1].token != other.token:
            raise NotRowwise
