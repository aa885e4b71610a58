"""Rewrites a loss on `logits[mask]` to run on all rows, and to pick from its small results instead.

Picking rows moves them between ranks, so the logits would be gathered in full. After this rewrite only a few
numbers for each row are.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from meshwright.decompositions.aten import wide_type
from meshwright.decompositions.graph import Graph
from meshwright.ir.analysis import Flow, same_contents
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Program, Value, without_dead_ops
from meshwright.ir.rewrite import map_phases
from meshwright.ir.sizes import product
from meshwright.kernels.indexing import index, index_sum
from meshwright.passes.loss_head import BROADCASTS
from meshwright.passes.rows import NotRowwise, Rows, rows_through, width, with_row_counts
from meshwright.rules.op_info import Treatment
from meshwright.rules.reductions import COMBINED_BY, reduced_dims
from meshwright.rules.registry import is_matmul, op_info

aten = torch.ops.aten

_PICKED = Rows((0,))


def without_picked_logits(program: Program, projections: Sequence[Op], mesh: Mesh) -> Program:
    """Returns the one-device program with each such loss rewritten, or the same object if it has none."""
    small = {op.output.shape[-1]: min(op.inputs[0].shape[-1], op.output.shape[-1] // 2) for op in projections}
    for picked in [op.output for op in program.forward if op.target is index_sum]:
        if picked.ndim == 2 and picked.shape[1] in small:
            with contextlib.suppress(NotRowwise):
                program = _Widener(program, picked, small[picked.shape[1]], mesh).run()
    return program


def _selection(op: Op | None, flow: Flow) -> tuple[Value, Value] | None:
    """Returns the mask and each row's place among the picked ones, if capture made the op of `x[mask]`.

    Any other `index_sum` may add several rows into one. See `decompositions/selections.py`.
    """

    def operand(of: Value | None, target: object, name: str = "self", **args: object) -> Value | None:
        made = flow.made_by(of, target)
        return made[name] if made and all(made[key] == given for key, given in args.items()) else None

    if op is None or op.target is not index_sum or len(op["indices"]) != 1:
        return None
    (places,) = op["indices"]
    unpicked = operand(op["values"], aten.masked_fill.Scalar, "mask", value=0)
    mask = operand(operand(unpicked, aten.bitwise_not.default), aten.reshape.default)
    counts = operand(operand(places, aten.clamp.default, min=0, max=None), aten.sub.Tensor, other=1, alpha=1)
    if mask is not None and mask.ndim == 2:
        before = operand(operand(counts, aten.add.Tensor, "other", alpha=1), aten.reshape.default)
        counts = operand(counts, aten.add.Tensor)
        running = operand(operand(before, aten.sub.Tensor, alpha=1), aten.cumsum.default, dim=0)
        totals = running, operand(before, aten.sub.Tensor, "other")
        if any(operand(total, aten.select.int, dim=1, index=-1) is not counts for total in totals):
            return None
    is_selection = (
        mask is not None and mask.ndim <= 2 and operand(counts, aten.cumsum.default, dim=-1) is mask
    )
    return (mask, places) if is_selection and mask is not None else None


class _Widener:
    """Replaces each large tensor that has the picked rows by one that has all rows."""

    def __init__(self, program: Program, picked: Value, small: int, mesh: Mesh) -> None:
        self._program, self._flow, self._small, self._mesh = program, Flow(program), small, mesh
        if (selection := _selection(self._flow.maker.get(picked), self._flow)) is None:
            raise NotRowwise
        self._mask, self._places = selection
        self._count, self._all = picked.shape[0], product(self._mask.shape)
        self._widened: dict[Value, Value] = {}
        # The same for small tensors, which are picked as well. Large ops read these, and so stay row-wise.
        self._small_widened: dict[Value, Value] = {}
        self._graph = Graph(lambda: "")

    def run(self) -> Program:
        if isinstance(self._count, int):
            raise NotRowwise
        program = map_phases(self._program, lambda ops: [new for op in ops for new in self._rewritten(op)])
        program = without_dead_ops(program)
        kept = {value for op in program.ops for value in op.outputs}
        if not kept.isdisjoint(self._widened):
            raise NotRowwise
        return program

    def _is_large(self, value: Value) -> bool:
        return value.shape[:1] == (self._count,) and value.ndim > 1 and width(value, _PICKED) > self._small

    def _rewritten(self, op: Op) -> list[Op]:
        """Returns the ops in place of one. One that makes a large tensor stays, in case that is read."""
        large = [value for value in op.inputs + op.outputs if self._is_large(value)]
        if any(value in self._widened for value in op.inputs):
            return self._widen(op, large[0])
        if not large and (known := next(filter(self._small_widened.__contains__, op.inputs), None)):
            with contextlib.suppress(NotRowwise):
                self._graph = Graph(lambda: op.module)
                self._apply(op, known)
                return self._graph.ops
        if not large or any(map(self._is_large, op.inputs)) or is_matmul(op):
            return [op]
        # It makes a large tensor of small ones, as the first ops of a backward do.
        if op.target in BROADCASTS or op_info(op.target).treatment is Treatment.ELEMENTWISE:
            return self._widen(op, large[0]) if self._widened else [op]
        return self._widen(op, large[0]) if self._is_same_selection(op) else [op]

    def _is_same_selection(self, op: Op) -> bool:
        found = _selection(op, self._flow)
        return found is not None and same_contents(found[0], self._mask, self._flow)

    def _widen(self, op: Op, known: Value) -> list[Op]:
        self._graph = graph = Graph(lambda: op.module)
        if op.target is index_sum and self._is_same_selection(op):
            self._widened[op.output] = graph.reshape(op["values"], (self._all, *op.output.shape[1:]))
        elif op.target is index:
            self._put_back(op)
        elif op.target in COMBINED_BY and 0 in reduced_dims(op):
            self._reduce(op)
        else:
            self._apply(op, known)
        made = {value for new in graph.ops for value in new.outputs}
        if made.isdisjoint(op.outputs):
            return [*graph.ops, op]
        if not made.issuperset(op.outputs):
            raise NotRowwise
        return graph.ops

    def _apply(self, op: Op, known: Value) -> None:
        """Emits a row-wise op on all rows."""
        found = rows_through(op, known, _PICKED, self._mesh)
        given, made = found[: len(op.inputs)], found[len(op.inputs) :]
        if is_matmul(op) or any(own != _PICKED for own in made):
            raise NotRowwise
        if any(isinstance(own, Rows) and own != _PICKED for own in given):
            raise NotRowwise
        inputs = [self._on_all_rows(x) if own == _PICKED else x for x, own in zip(op.inputs, given)]
        results = [replace(value, shape=(self._all, *value.shape[1:])) for value in op.outputs]
        new = op.with_inputs(inputs, outputs=tuple(results))
        self._graph.append(with_row_counts(new, op, known, _PICKED, [self._all], self._mesh))
        for value, result in zip(op.outputs, results):
            if self._is_large(value):
                self._widened[value] = result
            else:
                self._small_widened[value] = result
                self._pick(result, value)

    def _reduce(self, op: Op) -> None:
        """Emits a reduction of the picked rows, as one of each row and then one of those results."""
        x, dims = self._widened[op["self"]], tuple(range(1, op["self"].ndim))
        if set(reduced_dims(op)) != {0, *dims}:
            raise NotRowwise
        is_float_sum = "dtype" in op.args and op.output.dtype.is_floating_point
        dtype = wide_type(op.output.dtype) if is_float_sum else op.output.dtype
        options = {"dtype": dtype} if "dtype" in op.args else {}
        column = Value((self._all, *[1] * len(dims)), dtype)
        per_row = self._graph.emit(op.target, column, self=x, dim=dims, keepdim=True, **options)
        picked = self._pick(per_row, replace(column, shape=(self._count, *column.shape[1:])))
        self._graph.append(op.with_inputs([picked]))

    def _put_back(self, op: Op) -> None:
        """Emits the gradient of the pick. Its unpicked rows change, so a `where` must discard them."""
        where = self._flow.only_reader(op.output, aten.where.self)
        view = where and self._flow.made_by(where["condition"], aten.reshape.default)
        if (
            not where
            or not view
            or where["self"] is not op.output
            or view.output.shape[: self._mask.ndim] != self._mask.shape
            or not same_contents(view["self"], self._mask, self._flow)
            or len(op["indices"]) != 1
            or not same_contents(op["indices"][0], self._places, self._flow)
        ):
            raise NotRowwise
        self._graph.add(
            aten.reshape.default, {"self": self._widened[op["x"]], "shape": op.output.shape}, op.outputs
        )

    def _on_all_rows(self, value: Value) -> Value:
        """Returns a tensor with all rows for one with the picked rows. An unpicked row repeats another."""
        if found := self._widened.get(value) or self._small_widened.get(value):
            return found
        if self._is_large(value):
            raise NotRowwise
        like = Value((*self._mask.shape, *value.shape[1:]), value.dtype)
        spread = self._graph.emit(index, like, x=value, indices=(self._places,))
        return self._graph.reshape(spread, (self._all, *value.shape[1:]))

    def _pick(self, widened: Value, result: Value) -> Value:
        """Emits the ops that make `result` from the picked rows of a small tensor, as capture would."""
        graph, rest = self._graph, result.shape[1:]
        rows = graph.reshape(widened, (*self._mask.shape, *rest))
        mask = graph.reshape(self._mask, (*self._mask.shape, *[1] * len(rest)))
        unpicked = graph.emit(aten.bitwise_not.default, mask, self=mask)
        values = graph.emit(aten.masked_fill.Scalar, rows, self=rows, mask=unpicked, value=0)
        graph.add(index_sum, {"values": values, "indices": (self._places,), "size": result.shape}, [result])
        return result
