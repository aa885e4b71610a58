"""Builds the `RowLoop` op that runs a loss's head on one chunk of rows at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from meshwright.ir import row_loop
from meshwright.ir.layout import Layout, is_one_range, local_start
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Port, Program, Reshard, Role, Symbolic, Value, live_ops
from meshwright.ir.rewrite import cast_op, in_dependency_order, reshard_op
from meshwright.ir.row_loop import CHUNK, RowLoop
from meshwright.ir.sizes import Bindings, product
from meshwright.kernels.indexing import gather_shard
from meshwright.kernels.linear import matmul, outer_sum
from meshwright.kernels.loss import at_target, sum_exp
from meshwright.passes.loss_head import RENAMING, Head, NotRowwise, is_elementwise, sums_rows

aten = torch.ops.aten

_LOOK_UPS = (gather_shard, aten.gather.default)


def loop_ops(
    head: Head,
    ops: Sequence[Op],
    results: Collection[Value],
    gradients: dict[object, Value],
    sizes: Bindings,
    mesh: Mesh,
) -> list[Op]:
    """Returns the loop op, and any casts after it, that compute `results` and the projection's gradients.

    `ops` are the head's ops, and the per-row ops between them. `gradients` maps the kernel of each wanted
    gradient to the value that the loop is to make for it.
    """
    body, projection = _Body(head, mesh), head.projection
    for op in ops:
        body.add(op)
    outputs = [Port(Role.OUTPUT, body.kind(value), body.inner[value]) for value in results]
    made = [replace(value, dtype=port.value.dtype) for value, port in zip(results, outputs)]
    casts = [
        cast_op(new, v.dtype, projection.module, v) for v, new in zip(results, made) if new.dtype != v.dtype
    ]
    made = [value if new.dtype == value.dtype else new for value, new in zip(results, made)]
    if gradients:
        outputs.append(Port(Role.OUTPUT, row_loop.GRADIENT, body.inner[head.gradient]))  # type: ignore[index]
    live = live_ops(body.ops, {port.value for port in outputs})
    # Look-ups are never compiled, so they go first, where they do not split the fused region.
    ordered = in_dependency_order(sorted(live, key=lambda op: op.target not in _LOOK_UPS))
    program = Program(tuple(body.inputs), tuple(ordered), (), tuple(outputs), {**sizes, CHUNK: 1})
    args = {
        "x": projection["x"],
        "weight": projection["weight"],
        "operands": tuple(body.operands),
        "shapes": tuple(value.layout.local_shape(value.shape, mesh) for value in made),
        "sizes": tuple(sizes),
        "rank": Symbolic.RANK,
    }
    made += [gradients[kind] for kind in (matmul, outer_sum) if kind in gradients]
    loop = RowLoop(program, head.window, (matmul in gradients, outer_sum in gradients))
    return [Op(loop, args, tuple(made), projection.module, tuple(range(len(made)))), *casts]


class _Body:
    """Builds the loop's body, by rewriting ops to work on one chunk.

    Its tensors are `[CHUNK, classes]`, `[CHUNK, 1]`, `[classes]` or scalars, and `inner` maps the step's
    values to them. The loop covers all rows: those outside the window are computed too, and their gradient is
    then zeroed.
    """

    def __init__(self, head: Head, mesh: Mesh) -> None:
        self._head, self._mesh, self._own = head, mesh, set(head.ops)
        first = head.projection.output
        self.inner = {first: self._like(first)}
        self.inputs = [Port(Role.BATCH, row_loop.LOGITS, self.inner[first])]
        self.operands: list[Value] = []
        self.ops: list[Op] = []
        self._sums: set[Value] = set()
        self._maker: dict[Value, Op] = {}

    def kind(self, value: Value) -> str:
        """Returns what a per-row value or a sum is called as a port of the body: see `ir/row_loop.py`."""
        if value in self._sums:
            return row_loop.SUM
        has_all_rows = product(value.shape) == product(self._head.projection.output.shape[:-1])
        return row_loop.ROWS if has_all_rows else row_loop.WINDOW_ROWS

    def add(self, op: Op) -> None:
        """Adds an op's form for one chunk. Raises `NotRowwise` if it has none."""
        if not self._sums.isdisjoint(op.inputs) or not (op in self._own or self._is_rowwise(op)):
            raise NotRowwise
        inputs = [self._read(value) for value in op.inputs]
        results = [self._like(value) for value in op.outputs]
        if op.target in RENAMING:
            results = inputs
        elif op.target is aten.slice_backward.default:
            outside = Value((CHUNK, 1), torch.bool, Layout.replicated(2))
            self.inputs.append(Port(Role.BATCH, row_loop.OUTSIDE_WINDOW, outside))
            self._emit(aten.masked_fill.Scalar, results[0], self=inputs[0], mask=outside, value=0)
        elif op in self._own and sums_rows(op):
            results = [self._sum(op, inputs[0])]
        elif not self._add_cheaper(op, inputs, results[0]):
            changes = {"dim": -1 if isinstance(op.args.get("dim"), int) else (-1,), "keepdim": True}
            changes["size"] = results[0].layout.local_shape(results[0].shape, self._mesh)
            new = op.with_inputs(inputs, outputs=tuple(results))
            self._append(new.with_args(**{name: x for name, x in changes.items() if name in op.args}))
        self.inner.update(zip(op.outputs, results))

    def _is_rowwise(self, op: Op) -> bool:
        """Whether an op that is not the head's own works on one number per row, and mixes no rows."""
        shape = op.output.shape
        if product(shape) not in self._head.rows():
            return False
        if op.target in (
            aten.reshape.default,
            aten.contiguous.default,
            Reshard.ALL_REDUCE,
            Reshard.TO_PARTIAL,
        ):
            return True
        return is_elementwise(op) and all(v.shape == shape or product(v.shape) == 1 for v in op.inputs)

    def _like(self, value: Value) -> Value:
        """Returns a new value for one chunk of this one."""
        if value in self._head.logits:
            return Value(
                (CHUNK, value.shape[-1]), value.dtype, replace(value.layout, dims=((), value.layout.dims[-1]))
            )
        return Value((CHUNK, 1), value.dtype, replace(value.layout, dims=((), ())))

    def _read(self, value: Value) -> Value:
        """Returns the body's value for an operand. One from outside the loop becomes an input of the body."""
        if value not in self.inner:
            assert value not in self._head.logits
            has_classes = value.shape[-1:] == self._head.projection.output.shape[-1:]
            is_shared = product(value.shape) == 1 or (has_classes and product(value.shape[:-1]) == 1)
            if is_shared and product(value.shape) in self._head.rows():  # It could be shared or per row.
                raise NotRowwise
            shared = Value(value.shape[-1:], value.dtype, replace(value.layout, dims=value.layout.dims[-1:]))
            self.inner[value] = shared if is_shared else self._like(value)
            self.inputs.append(
                Port(Role.BATCH, row_loop.SHARED if is_shared else self.kind(value), self.inner[value])
            )
            self.operands.append(value)
        return self.inner[value]

    def _append(self, op: Op) -> Value:
        self.ops.append(op)
        self._maker.update(dict.fromkeys(op.outputs, op))
        return op.output

    def _emit(self, target: object, result: Value, /, **args: object) -> Value:
        return self._append(Op(target, args, (result,), self._head.projection.module))

    def _made_by(self, value: Value, target: object) -> Op | None:
        op = self._maker.get(value)
        return op if op is not None and op.target is target else None

    def _sum(self, op: Op, x: Value) -> Value:
        """Adds one chunk's term of a sum over rows, and returns it. A float sum is in at least fp32."""
        self._sums.add(op.output)
        kept = slice(1, 2) if product(op.output.shape) != 1 else slice(0)
        dtype = (
            torch.promote_types(op.output.dtype, torch.float32)
            if op.output.dtype.is_floating_point
            else op.output.dtype
        )
        total = Value(x.shape[kept], dtype, replace(op.output.layout, dims=x.layout.dims[kept]))
        dims = (0,) if total.ndim else (0, 1)
        return self._emit(aten.sum.dim_IntList, total, self=x, dim=dims, keepdim=False, dtype=dtype)

    def _add_cheaper(self, op: Op, inputs: list[Value], result: Value) -> bool:
        """Adds a cheaper form of the op if there is one, and returns whether it did.

        - A look-up in a cast tensor looks up first, and casts only what it picked.
        - A `logsumexp` of gathered logits works on the shards instead.
        - A shard of a scatter into zeros is computed without the full tensor.
        """
        if op.target in _LOOK_UPS and (cast_before := self._made_by(inputs[0], cast)):
            picked = replace(result, dtype=cast_before["x"].dtype)
            self._append(op.with_inputs([cast_before["x"], *inputs[1:]], outputs=(picked,)).with_args(dim=-1))
            self._emit(cast, result, x=picked, dtype=result.dtype)
            return True
        if op.target is aten.logsumexp.default and (gather := self._made_by(inputs[0], Reshard.ALL_GATHER)):
            self._split_logsumexp(gather, result)
            return True
        full = inputs[0] if op.target is Reshard.SLICE else None
        scatter = self._made_by(full, aten.scatter_add.default) if full else None
        zeros = scatter and self._made_by(scatter["self"], aten.full.default)
        cuts = result.layout.dims[-1]
        if scatter and zeros and zeros["fill_value"] == 0 and is_one_range(cuts, self._mesh):
            start = local_start(result.shape[-1], cuts, self._mesh)
            classes = result.layout.local_shape(result.shape, self._mesh)[-1]
            self._emit(
                at_target,
                result,
                values=scatter["src"],
                target=scatter["index"],
                start=start,
                classes=classes,
            )
            return True
        return False

    def _split_logsumexp(self, gather: Op, result: Value) -> None:
        """Adds a `logsumexp` that all-reduces each row's max and sum, in place of gathering the classes."""
        shard, axes = gather["x"], gather["axes"]
        upcast = replace(result, dtype=torch.promote_types(result.dtype, torch.float32))
        held = (shard.layout.local_shape(shard.shape, self._mesh)[-1],)

        def reduced(target: object, like: Value, reduction: str, /, **args: object) -> Value:
            layout = replace(like.layout, partial=tuple((axis, reduction) for axis in sorted(axes)))
            term = self._append(
                Op(target, args, (replace(like, layout=layout),), gather.module, extents=held)
            )
            return self._append(reshard_op(Reshard.ALL_REDUCE, axes, term, like.layout, gather.module))

        top = reduced(aten.amax.default, result, "max", self=shard, dim=(-1,), keepdim=True)
        top = self._emit(aten.nan_to_num.default, result.twin(), self=top, nan=0.0, posinf=0.0, neginf=0.0)
        if upcast.dtype != top.dtype:
            top = self._emit(cast, upcast.twin(), x=top, dtype=upcast.dtype)
        log = self._emit(
            aten.log.default, upcast.twin(), self=reduced(sum_exp, upcast, "sum", logits=shard, top=top)
        )
        total = self._emit(
            aten.add.Tensor, result if upcast.dtype == result.dtype else upcast, self=log, other=top, alpha=1
        )
        if total is not result:
            self._emit(cast, result, x=total, dtype=result.dtype)
