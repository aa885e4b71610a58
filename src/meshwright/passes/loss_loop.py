"""Builds the `RowLoop` op that runs a loss's head on one chunk of rows at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.decompositions.aten import wide_type
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Port, Program, Role, Symbolic, Value, live_ops
from meshwright.ir.rewrite import cast_op, in_dependency_order
from meshwright.ir.row_loop import CHUNK, LoopProjection, PortKind, PortRows, RowLoop, Window
from meshwright.ir.sizes import Bindings, product
from meshwright.kernels.linear import matmul
from meshwright.passes.loss_head import BROADCASTS, Head, Projection
from meshwright.passes.rows import (
    Lacking,
    NotRowwise,
    Rows,
    local_shape,
    rows_through,
    sections_rows,
    width,
    with_row_counts,
)
from meshwright.rules.reductions import COMBINED_BY, reduced_dims
from meshwright.rules.registry import op_info, rule_for
from meshwright.rules.rule import RuleKind

aten = torch.ops.aten


def loop_ops(
    head: Head,
    ops: Sequence[Op],
    results: Collection[Value],
    gradients: Mapping[Op, Value],
    makers: Mapping[Value, Op],
    sizes: Bindings,
    mesh: Mesh,
) -> list[Op]:
    """Returns a loop op, and small ops around it, that compute `results` and the projections' gradients.

    `ops` are the head's ops, and the per-row ops between them. `gradients` maps each of the head's gradient
    matmuls that is wanted to the value that the loop is to make for it.
    """
    read = {value for op in ops for value in op.inputs}
    projections = [
        each for each in head.projections if each.op.output in read or gradients.keys() & each.gradient_ops
    ]
    body = _Body(head, projections, makers, mesh)
    for op in ops:
        body.add(op)
    made = [body.output(value) for value in results]
    shapes = tuple(local_shape(value, mesh) for value in made)
    described = []
    for number, projection in enumerate(projections):
        own = (projection.x_gradient, projection.weight_gradient)
        for kind, matmul_op in zip((PortKind.X_GRADIENT, PortKind.WEIGHT_GRADIENT), own):
            if matmul_op is not None and matmul_op in gradients:
                body.gradient_output(kind, head.gradient_read_by(matmul_op), number)
                made.append(gradients[matmul_op])
        window = body.window_number(head.logits[projection.op.output].window)
        wanted = own[0] in gradients, own[1] in gradients
        described.append(LoopProjection(projection.op.target is matmul, window, wanted))
    args = {
        "xs": tuple(projection.x for projection in projections),
        "weights": tuple(projection.weight for projection in projections),
        "operands": tuple(body.operands),
        "rows": _row_count(head, mesh),
        "windows": tuple(tuple(map(tuple, window)) for window in body.windows),
        "shapes": shapes,
        "sizes": tuple(sizes),
        "rank": Symbolic.RANK,
    }
    loop = RowLoop(body.program(sizes), tuple(described), tuple(body.inputs.values()), body.output_rows())
    return [*body.before, Op(loop, args, tuple(made), body.module, tuple(range(len(made)))), *body.after]


def _row_count(head: Head, mesh: Mesh) -> Any:
    """Returns the number of rows that a rank loops over."""
    value, rows = next((value, rows) for value, rows in head.logits.items() if not rows.window)
    return product(local_shape(value, mesh)[dim] for dim in rows.dims)


def _chunk_of(value: Value, rows: Rows) -> Value:
    """Returns a new value for one chunk of this one. It keeps its dims, so ops keep their arguments."""
    sizes = dict.fromkeys(rows.dims, 1) | {rows.dims[-1]: CHUNK}
    shape = tuple(sizes.get(dim, size) for dim, size in enumerate(value.shape))
    dims = tuple(() if dim in sizes else cuts for dim, cuts in enumerate(value.layout.dims))
    return Value(shape, value.dtype, replace(value.layout, dims=dims))


class _Body:
    """Builds the loop's body, by rewriting ops to work on one chunk.

    `before` and `after` collect the small ops that must run outside the loop.
    """

    def __init__(
        self, head: Head, projections: Sequence[Projection], makers: Mapping[Value, Op], mesh: Mesh
    ) -> None:
        self._head, self._makers, self._mesh = head, makers, mesh
        self.module = head.projections[0].op.module
        self.inputs: dict[Port, PortRows] = {}
        self.operands: list[Value] = []
        self.windows: list[Window] = [()]
        self.before: list[Op] = []
        self.after: list[Op] = []
        self._ops: list[Op] = []
        self._outputs: list[tuple[Port, PortRows]] = []
        self._rows: dict[Value, Rows] = {}  # Of the step's values that the loop computes.
        self._inner: dict[tuple[Value, Rows | None], Value] = {}  # The body's value for one of the step's.
        self._sums: dict[Value, Value] = {}  # For a sum over all rows, the body's term of it.
        self._reductions: dict[Value, Op] = {}  # For another reduction over rows, what is left of it to do.
        self._inner_makers: dict[Value, Op] = {}
        for number, projection in enumerate(projections):
            logits = projection.op.output
            rows = self._rows[logits] = head.logits[logits]
            self._inner[logits, rows] = self._input(PortKind.LOGITS, _chunk_of(logits, rows), rows, number)

    def add(self, op: Op) -> None:
        """Adds an op's form for one chunk. Raises `NotRowwise` if it has none."""
        if any(value in self._sums or value in self._reductions for value in op.inputs):
            raise NotRowwise
        for value in op.inputs + op.outputs:
            if (rows := self._rows.get(value) or self._head.logits.get(value)) is not None:
                if op not in self._head.ops and self._head.large_tensors(op, value, rows, self._mesh):
                    raise NotRowwise  # It belongs to another head, which could then not have a loop.
                self._rows.update(self._add(op, value, rows))
                return
        raise NotRowwise

    def _add(self, op: Op, known: Value, rows: Rows) -> list[tuple[Value, Rows]]:
        """Does the work of `add`, given the rows of one tensor. Returns the results that have rows."""
        found = rows_through(op, known, rows, self._mesh)
        given, made = found[: len(op.inputs)], found[len(op.inputs) :]
        made_rows = [(value, own) for value, own in zip(op.outputs, made) if isinstance(own, Rows)]
        if len(made_rows) < len(made):
            self._add_reduction(op, rows)
            return []
        inputs = [self._operand(op, value, own, made_rows[0][1]) for value, own in zip(op.inputs, given)]
        if sections_rows(op, rows):
            results = self._sections(op, inputs, [own for own in given if isinstance(own, Rows)])
        else:
            results = [_chunk_of(value, own) for value, own in made_rows]
            new, counts = op.with_inputs(inputs, outputs=tuple(results)), [1] * (len(rows.dims) - 1) + [CHUNK]
            self._append(with_row_counts(new, op, known, rows, counts, self._mesh))
        self._inner.update(zip(made_rows, results))
        return made_rows

    def _operand(self, op: Op, value: Value, rows: Rows | Lacking, result_rows: Rows) -> Value:
        """Returns the body's value for an operand of an op."""
        if isinstance(rows, Rows):
            return self._read(value, rows)
        if value in self._rows or value in self._head.logits:
            raise NotRowwise
        if not rows.lacks_all:
            return self._read(self._expanded(op, value, result_rows), result_rows)
        if (value, None) not in self._inner:
            self.operands.append(value)
            self._inner[value, None] = self._input(PortKind.SHARED, value.twin())
        return self._inner[value, None]

    def _read(self, value: Value, rows: Rows) -> Value:
        """Returns the body's value for a tensor with rows. One from outside the loop becomes an input."""
        if (value, rows) not in self._inner:
            if value in self._rows or value in self._head.logits:
                raise NotRowwise  # It is read with other rows than it was made with.
            maker = self._makers.get(value)
            if maker is not None and maker.target in BROADCASTS and width(value, rows) > 1:
                self._add(maker, value, rows)
            else:
                self.operands.append(value)
                self._inner[value, rows] = self._input(PortKind.ROWS, _chunk_of(value, rows), rows)
        return self._inner[value, rows]

    def _expanded(self, op: Op, value: Value, rows: Rows) -> Value:
        """Returns an operand that is shared by some rows, as a sequence's weight is, with one for each."""
        rule, result = rule_for(op), op.output
        is_broadcast = op.target is aten.expand.default or (rule and rule.kind is RuleKind.POINTWISE)
        shape = (1,) * (result.ndim - value.ndim) + value.shape
        if not is_broadcast or any(size != 1 for dim, size in enumerate(shape) if dim not in rows.dims):
            raise NotRowwise
        shape = tuple(size if dim in rows.dims else 1 for dim, size in enumerate(result.shape))
        dims = tuple(cuts if dim in rows.dims else () for dim, cuts in enumerate(result.layout.dims))
        full = Value(shape, value.dtype, replace(value.layout, dims=dims))
        args = {"self": value, "size": local_shape(full, self._mesh)}
        self.before.append(Op(aten.expand.default, args, (full,), op.module))
        return full

    def _sections(self, op: Op, inputs: list[Value], given: list[Rows]) -> list[Value]:
        """Returns the results of an op that slices, pads, splits or joins rows. The body has all rows."""
        if op.target in (aten.slice.Tensor, aten.split_with_sizes.default):
            return inputs * len(op.outputs)
        if op.target is aten.slice_backward.default:
            return [self._zero_outside(inputs[0], given[0])]
        joined = inputs[0]
        for part, rows in zip(inputs[1:], given[1:]):
            outside = self._outside(part, rows)
            joined = self._emit(aten.where.self, part.twin(), condition=outside, self=joined, other=part)
        return [joined]

    def _outside(self, like: Value, rows: Rows) -> Value:
        shape = tuple(CHUNK if dim == rows.dims[-1] else 1 for dim in range(like.ndim))
        return self._input(PortKind.OUTSIDE, Value(shape, torch.bool, Layout.replicated(like.ndim)), rows)

    def _zero_outside(self, x: Value, rows: Rows) -> Value:
        if not rows.window:
            return x
        return self._emit(aten.masked_fill.Scalar, x.twin(), self=x, mask=self._outside(x, rows), value=0)

    def _add_reduction(self, op: Op, rows: Rows) -> None:
        """Adds a reduction over rows. If it also reduces the classes, the loop does only that part."""
        if op.target not in COMBINED_BY:
            raise NotRowwise
        source, result, reduced = op["self"], op.output, set(reduced_dims(op))
        x, own = self._read(source, rows), sorted(reduced - set(rows.dims))
        dtype = (
            wide_type(result.dtype) if "dtype" in op.args and result.dtype.is_floating_point else result.dtype
        )
        options = {"keepdim": True} | ({"dtype": dtype} if "dtype" in op.args else {})

        def reduced_over(value: Value, dims: Collection[int]) -> Value:
            shape = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
            cuts = tuple(() if dim in dims else cuts for dim, cuts in enumerate(value.layout.dims))
            kept = {cut.axis for each in cuts for cut in each}
            partial = [(axis, kind) for axis, kind in result.layout.partial if axis not in kept]
            return Value(shape, dtype, Layout(cuts, tuple(partial)))

        if width(per_row := reduced_over(source, own), rows) == 1 and own:
            inner = Op(op.target, {"self": x, "dim": tuple(own), **options}, (_chunk_of(per_row, rows),))
            self._inner[per_row, rows] = self._append(replace(inner, module=op.module, extents=op.extents))
            self._rows[per_row] = rows
            self._reductions[result] = op.with_inputs([per_row])
        elif op.target is aten.sum.dim_IntList and reduced.issuperset(rows.dims):
            args = {"self": self._zero_outside(x, rows), "dim": tuple(sorted(reduced)), **options}
            self._sums[result] = self._emit(op.target, reduced_over(x, reduced), **args)
        else:
            raise NotRowwise

    def output(self, value: Value) -> Value:
        """Makes the body return what is needed for a value of the step. Returns the loop's result for it."""
        if value in self._reductions:
            rest = self._reductions[value]
            if rest["self"].dtype == value.dtype:
                self.after.append(rest)
            else:
                wide = replace(value, dtype=rest["self"].dtype)
                self.after.append(replace(rest.with_args(dtype=wide.dtype), outputs=(wide,)))
                self.after.append(cast_op(wide, value.dtype, rest.module, value))
            value = rest["self"]
        if value not in self._sums:
            rows = self._rows[value]
            self._output(PortKind.ROWS, self._inner[value, rows], rows)
            return value
        self._outputs.append((Port(Role.OUTPUT, PortKind.SUM, term := self._sums[value]), PortRows()))
        if term.dtype == value.dtype:
            return value
        self.after.append(cast_op(wide := replace(value, dtype=term.dtype), value.dtype, self.module, value))
        return wide

    def gradient_output(self, kind: PortKind, gradient: Value, projection: int) -> None:
        """Makes the body return a gradient of the logits, for one of a projection's gradient matmuls."""
        rows = self._head.logits[gradient]
        self._output(kind, self._zero_outside(self._read(gradient, rows), rows), rows, projection)

    def _output(self, kind: PortKind, inner: Value, rows: Rows, projection: int = 0) -> None:
        place = PortRows(rows.dims, self.window_number(rows.window), projection)
        self._outputs.append((Port(Role.OUTPUT, kind, inner), place))

    def output_rows(self) -> tuple[PortRows, ...]:
        return tuple(place for _, place in self._outputs)

    def program(self, sizes: Bindings) -> Program:
        outputs = tuple(port for port, _ in self._outputs)
        live = live_ops(self._ops, {port.value for port in outputs})
        # Look-ups are never compiled, so they go first, where they do not split the fused region.
        ordered = in_dependency_order(sorted(live, key=lambda op: not op_info(op.target).is_look_up))
        return Program(tuple(self.inputs), tuple(ordered), (), outputs, {**sizes, CHUNK: 1})

    def window_number(self, window: Window) -> int:
        if window not in self.windows:
            self.windows.append(window)
        return self.windows.index(window)

    def _input(self, kind: PortKind, inner: Value, rows: Rows | None = None, projection: int = 0) -> Value:
        place = PortRows(rows.dims, self.window_number(rows.window), projection) if rows else PortRows()
        self.inputs[Port(Role.BATCH, kind, inner)] = place
        return inner

    def _emit(self, target: object, result: Value, /, **args: object) -> Value:
        return self._append(Op(target, args, (result,), self.module))

    def _append(self, op: Op) -> Value:
        """Adds an op to the body. A look-up in a cast tensor looks up first, and casts what it picked."""
        source = self._inner_makers.get(op.inputs[0]) if op_info(op.target).is_look_up else None
        views = []
        while source is not None and source.target in (aten.reshape.default, aten.contiguous.default):
            views.append(source)
            source = self._inner_makers.get(source.inputs[0])
        if source is not None and source.target is cast:
            table = source["x"]
            for view in reversed(views):
                table = self._append(
                    view.with_inputs([table], outputs=(replace(view.output, dtype=table.dtype),))
                )
            picked = replace(op.output, dtype=table.dtype)
            self._append(op.with_inputs([table, *op.inputs[1:]], outputs=(picked,)))
            return self._emit(cast, op.output, x=picked, dtype=op.output.dtype)
        self._ops.append(op)
        self._inner_makers.update(dict.fromkeys(op.outputs, op))
        return op.output
