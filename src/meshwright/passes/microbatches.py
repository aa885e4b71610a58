"""Runs a step's rows in parts, each forward and backward in turn, and reduces their gradients once."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import pydantic
import sympy
import torch

from meshwright.errors import PlanError
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import BATCH_AXES
from meshwright.ir.program import (
    Op,
    Port,
    Program,
    Reshard,
    Role,
    Value,
    leaves,
    live_ops,
    map_leaves,
    without_dead_ops,
)
from meshwright.ir.sizes import Bindings, normal
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.editing import Flow, is_relabelling, ones_op, scaled_op, substituted, with_outputs
from meshwright.passes.linearity import check_linear
from meshwright.passes.microbatch_split import FIRST_ROW, ROWS, coupled, one_microbatch
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.passes.pruning import with_only_cotangents
from meshwright.passes.sharded_optimizer import SCATTERED_AT_ONCE
from meshwright.rules.pointwise import cast, over_microbatches
from meshwright.rules.work import is_product

aten = torch.ops.aten

MAX_MICROBATCHES = 128  # The program holds a copy of the step for each.
_WHOLE_ROWS = "the size of the batch that microbatches split"


@register
class Microbatches(Pass):
    """The forward call runs every part. Backward then only scales the waiting gradients."""

    name = "microbatches"
    kind = Kind.PARALLELISM
    runs_before = frozenset({"bucket", "overlap"})

    count: Annotated[int, pydantic.Field(ge=1, le=MAX_MICROBATCHES)] = 2

    def prepare(self, captured: Program, context: Context) -> Program:
        if self.count == 1 or not captured.backward or context.rows in (0, 1):
            return captured
        if context.loss is None:
            raise PlanError("A model that returns no loss runs as one microbatch. Use microbatches=1.")
        if not isinstance(context.rows, sympy.Symbol):
            raise PlanError(
                "The model's code fixes the batch size, so it runs as one microbatch. Use microbatches=1."
            )
        bounds = self._bounds(captured.sizes[context.rows], context)
        program = one_microbatch(captured, context, max(rows for _, rows in bounds))
        context.facts[_WHOLE_ROWS], context.rows = context.rows, ROWS
        return program

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if ROWS in programs.step.sizes else "the step has one part, one row or no backward"

    def _bounds(self, rows: int, context: Context) -> list[tuple[int, int]]:
        """Each part's first row and size. Parts are as equal as they can be with whole rounds of replicas."""
        replicas = math.prod(context.mesh.size(axis) for axis in BATCH_AXES if axis in context.mesh)
        rounds = -(-rows // replicas)
        edges = [min(rows, replicas * -(-rounds * part // self.count)) for part in range(self.count + 1)]
        return [(start, end - start) for start, end in itertools.pairwise(edges)]

    def run(self, programs: Programs, context: Context) -> Programs:
        assert context.loss is not None
        step = with_only_cotangents(programs.step, [context.loss], context.mesh)
        check_linear(step, "Microbatches", "Use microbatches=1, and recompute to save memory.")
        _check_needs_no_scale(step)
        step = _with_late_sums(_as_one_phase(step), {"fsdp", *context.facts.get(SCATTERED_AT_ONCE, ())})
        symbols = [
            tuple(sympy.Symbol(f"{s}{part}", **s.assumptions0) for s in (FIRST_ROW, ROWS))
            for part in range(self.count)
        ]
        whole = context.facts[_WHOLE_ROWS]

        def derive(sizes: Bindings) -> Bindings:
            return {
                s: n
                for pair, bounds in zip(symbols, self._bounds(sizes[whole], context))
                for s, n in zip(pair, bounds)
            }

        sizes = {s: n for s, n in step.sizes.items() if s not in (ROWS, FIRST_ROW)}
        step = replace(
            without_dead_ops(_Unroller(step, symbols).program()),
            sizes={**sizes, **derive(sizes)},
            derive=derive,
        )
        # The other cotangents stay as inputs that nothing reads, so that a backward through them is refused.
        unread = [port for port in programs.step.ports(Role.COTANGENT) if port.name != context.loss]
        return replace(programs, step=replace(_scaled_in_backward(step), inputs=(*step.inputs, *unread)))


def _check_needs_no_scale(step: Program) -> None:
    """Under fp16 autocast the caller scales the loss, but by then every part's backward has run."""
    is_mixed = any(port.value.dtype == torch.float32 for port in step.ports(Role.GRADIENT)) and any(
        is_product(op) and op.output.dtype == torch.float16 for op in step.backward
    )
    if is_mixed and not any(port.name == LOSS_SCALE for port in step.ports(Role.CONSTANT)):
        raise PlanError(
            "Under microbatches a GradScaler comes too late, and small fp16 gradients would be lost. "
            "Use precision='fp16' in place of autocast and the scaler."
        )


def _as_one_phase(step: Program) -> Program:
    """Backward joins forward, for a cotangent of one."""
    ones = {port.value: ones_op(port.value) for port in step.ports(Role.COTANGENT)}
    unit = {value: op.output for value, op in ones.items()}
    ops = (*ones.values(), *step.forward, *(substituted(op, unit) for op in step.backward))
    return with_outputs(replace(step, forward=ops, backward=()), unit)


def _scaled_in_backward(step: Program) -> Program:
    ops: list[Op] = []
    results = {}
    for cotangent in (port.value for port in step.ports(Role.COTANGENT)):
        scalar = Value((), cotangent.dtype, Layout.whole(0))
        ops.append(Op(aten.reshape.default, {"self": cotangent, "shape": ()}, (scalar,)))
        for port in step.ports(Role.GRADIENT):
            ops.append(scaled_op(aten.mul.Tensor, port.value, scalar, ""))
            results[port] = ops[-1].output
    outputs = tuple(replace(port, value=results.get(port, port.value)) for port in step.outputs)
    return replace(step, backward=tuple(ops), outputs=outputs)


def _with_late_sums(step: Program, scattered: set[str]) -> Program:
    """Sum after a gradient is widened and, where memory is sharded, after it is scattered."""
    flow = Flow(step)
    marks: dict[Value, Op] = {}  # The sums that are being moved, by the value that they gave.
    terms: dict[Value, Value] = {}
    ops: list[Op] = []

    def commutes(op: Op) -> bool:
        if _mentions_rows(op):  # It spreads the finished sum over a part's rows.
            return False
        if isinstance(op.target, Reshard):
            return op.target is Reshard.SLICE or (
                op.target is Reshard.REDUCE_SCATTER and not scattered.isdisjoint(op["axes"])
            )
        if op.target is cast:
            return op["dtype"].is_floating_point and op["dtype"].itemsize > op["x"].dtype.itemsize
        return is_relabelling(op) or (op.target is aten.add.Tensor and len(op.inputs) == 2)

    for op in step.forward:
        if op.target is over_microbatches and flow.only_reader(op.output):
            marks[op.output], terms[op.output] = op, op["x"]
        elif (
            op.inputs and all(value in marks for value in op.inputs) and len(op.outputs) == 1 and commutes(op)
        ):
            ops.append(replace(substituted(op, terms), outputs=(op.output.twin(),)))
            mark = marks[op.inputs[0]].with_inputs([ops[-1].output], outputs=op.outputs)
            marks[op.output], terms[op.output] = mark, ops[-1].output
            if not flow.only_reader(op.output):
                ops.append(marks.pop(op.output))
        else:
            ops += [*(marks.pop(value) for value in op.inputs if value in marks), op]
    return replace(step, forward=tuple(ops))


class _Unroller:
    def __init__(self, step: Program, symbols: Sequence[tuple[sympy.Symbol, ...]]) -> None:
        self._step = step
        self._ops: list[Op] = []
        self._parts = [_Part(number, *pair) for number, pair in enumerate(symbols)]
        self._once: dict[Value, Value] = {}
        self._inputs: list[Port] = []
        for port in step.inputs:
            if ROWS not in port.value.shape:
                self._inputs.append(port)
                self._once[port.value] = port.value
                continue
            for part in self._parts:
                part.inputs[port.value] = part.value(port.value)
                self._inputs.append(replace(port, value=part.inputs[port.value], first_row=part.first_row))

    def program(self) -> Program:
        step = self._step
        rounds, shared = self._rounds()
        for marks in rounds:
            ops = self._needed(op.output for op in marks)
            totals: dict[Value, Value] = {}
            for part in self._parts:
                self._run(ops, part, shared, totals)
            self._once.update(totals)
        rest = self._needed(port.value for port in step.outputs)
        self._run(rest, self._parts[0], set(rest), {})
        return with_outputs(replace(step, inputs=tuple(self._inputs), forward=tuple(self._ops)), self._once)

    def _rounds(self) -> tuple[list[list[Op]], set[Op]]:
        """Sums that need no weights, such as the count of labels, come first. Also the ops that run once."""
        weighted = {port.value for port in self._step.ports(Role.PARAMETER)}
        varying = set(self._parts[0].inputs)
        depth: dict[Value, int] = {}
        late: dict[Value, Op] = {}  # The weighted sum that a value waits for.
        rounds: dict[float, list[Op]] = {}
        shared = set()
        for op in self._step.forward:
            level = max((depth.get(value, 0) for value in op.inputs), default=0)
            is_weighted = not weighted.isdisjoint(op.inputs)
            cause = next((late[value] for value in op.inputs if value in late), None)
            is_varying = not varying.isdisjoint(op.inputs) or _mentions_rows(op)
            if is_varying and cause:
                raise coupled(cause["cause"], cause.module)
            if op.target is over_microbatches:
                rounds.setdefault(float("inf") if is_weighted else level, []).append(op)
                level, is_varying, cause = level + 1, False, op if is_weighted else None
            elif op.args.get("kept") or (level and not is_varying):
                shared.add(op)
            depth.update(dict.fromkeys(op.outputs, level))
            weighted.update(op.outputs if is_weighted else ())
            varying.update(op.outputs if is_varying else ())
            late.update(dict.fromkeys(op.outputs, cause) if cause else {})
        return [rounds[level] for level in sorted(rounds)], shared

    def _needed(self, values: Iterable[Value]) -> tuple[Op, ...]:
        return live_ops([op for op in self._step.forward if op.output not in self._once], set(values))

    def _run(self, ops: Sequence[Op], part: "_Part", shared: set[Op], totals: dict[Value, Value]) -> None:
        own = dict(part.inputs)
        for op in ops:
            if op.output in self._once:
                continue
            operands = [own.get(value) or self._once[value] for value in op.inputs]
            if op.target is not over_microbatches:
                self._ops.append(part.op(op, operands))
                (self._once if op in shared else own).update(zip(op.outputs, self._ops[-1].outputs))
            elif op.output in totals:
                args = {"self": totals[op.output], "other": operands[0], "alpha": 1}
                self._ops.append(Op(aten.add.Tensor, args, (op.output.twin(),), op.module))
                totals[op.output] = self._ops[-1].output
            else:
                totals[op.output] = operands[0]


def _mentions_rows(op: Op) -> bool:
    sizes = leaves([*op.args.values(), *(value.shape for value in op.inputs + op.outputs)])
    return any(isinstance(size, sympy.Basic) and size.has(ROWS, FIRST_ROW) for size in sizes)


class _Part:
    """Copies ops and values for one microbatch."""

    def __init__(self, number: int, first_row: sympy.Symbol, rows: sympy.Symbol) -> None:
        self.first_row = first_row
        self.inputs: dict[Value, Value] = {}
        self._number, self._rows = number, rows
        self._size: Callable[[Any], Any] = functools.cache(
            lambda n: normal(n.xreplace({FIRST_ROW: first_row, ROWS: rows}))
        )
        self._type = functools.cache(self._own_type)

    def _leaf(self, leaf: Any) -> Any:
        return self._size(leaf) if isinstance(leaf, sympy.Basic) else leaf

    def _own_type(self, shape: Any, layout: Layout) -> tuple[Any, Layout]:
        dims = [
            [c._replace(blocks=self._leaf(c.blocks), extent=self._leaf(c.extent)) for c in cuts]
            for cuts in layout.dims
        ]
        return tuple(map(self._leaf, shape)), Layout(tuple(map(tuple, dims)), layout.partial)

    def value(self, value: Value) -> Value:
        shape, layout = self._type(value.shape, value.layout)
        return Value(shape, value.dtype, layout)

    def op(self, op: Op, operands: Sequence[Value]) -> Op:
        outputs = tuple(map(self.value, op.outputs))
        has_rows = any(
            new.shape != old.shape for new, old in zip((*operands, *outputs), op.inputs + op.outputs)
        )
        given = iter(operands)

        def leaf(argument: Any) -> Any:
            return next(given) if type(argument) is Value else self._leaf(argument)

        return replace(
            op,
            args={name: map_leaves(leaf, argument) for name, argument in op.args.items()},
            outputs=outputs,
            draws=tuple(draw + (has_rows * (self._number + 1) << 32) for draw in op.draws),
            extents=(
                *map(self._leaf, op.extents),
                *[self._rows] * has_rows,
            ),  # A short batch leaves parts empty.
        )
