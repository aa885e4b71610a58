"""Classifies each boolean attention mask once for all layers, on the host if it depends only on the batch.

A mask's form says whether it is causal, packed or all true, so that attention can choose a kernel that needs
no mask. A recipe is a formula for a mask in terms of small tensors, its parts.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.decompositions.graph import Graph
from meshwright.decompositions.mask_recipes import recipe_of
from meshwright.ir.analysis import Flow
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Program, Symbolic, Value
from meshwright.ir.rewrite import map_phases
from meshwright.ir.sizes import normal
from meshwright.kernels.attention.mask_form import BY_FORM, MaskForm, mask_form
from meshwright.kernels.attention.masks import KEY, QUERY
from meshwright.kernels.attention.tiled import TILED
from meshwright.kernels.attention.tiles import most_tile_runs, tile_forms
from meshwright.passes.host_values import HostValues, copy_to_host


def with_mask_forms(step: Program, mesh: Mesh) -> Program:
    """Returns the step with ops that compute each mask's form, and with attention ops that take it.

    Those that need nothing from the device go at the start of the step. The others go just before their first
    reader.
    """
    if not any(map(_has_boolean_mask, step.ops)):
        return step
    rewriter = _Rewriter(step, mesh)
    step = map_phases(step, rewriter.rewrite)
    inputs = (*step.inputs, *rewriter.host.ports.values())
    return replace(step, inputs=inputs, forward=(*rewriter.prologue, *step.forward))


def _has_boolean_mask(op: Op) -> bool:
    if op.target not in BY_FORM and op.target not in TILED:
        return False
    return "recipe" in op.args or (op.args.get("mask") is not None and op["mask"].dtype == torch.bool)


class _Rewriter:
    """Gives each attention op the form of its mask. Ops with the same mask share one."""

    def __init__(self, step: Program, mesh: Mesh) -> None:
        self._mesh = mesh
        self._graph = Graph(lambda: "")
        self._graph.producers = Flow(step).maker
        self.host = HostValues(step, self._graph.producers, mesh)
        self.prologue: list[Op] = []
        self._pending: list[Op] = []  # New ops that go just before the op being rewritten.
        self._early: set[Value] = set()  # The results of the prologue.
        self._made: dict[Hashable, tuple[Value, ...]] = {}
        self._traced: dict[Value, dict[str, Any]] = {}

    def rewrite(self, ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            if _has_boolean_mask(op):
                op = self._with_form(op)
                yield from self._pending
                self._pending.clear()
            yield op

    def _with_form(self, op: Op) -> Op:
        """Returns the attention op with its mask's form as an operand, or a form for each tile if tiled."""
        q, keys = op["q"], op["k"].shape[2]
        batch_size, _, queries, _ = q.layout.local_shape(q.shape, self._mesh)
        args = {**self._mask_of(op), "rows": batch_size}
        form = Value((len(MaskForm._fields),), torch.int64, Layout.replicated(1))
        edges = Value((q.shape[0], normal(keys + 1)), torch.int32, Layout((q.layout.dims[0], ())))
        if op.target not in TILED:
            form, edges = self._once(mask_form, args | {"queries": queries, "keys": keys}, (form, edges), op)
            return op.with_args(BY_FORM[op.target], **op.args, form=form, edges=edges)
        args |= {"length": op["length"], "pieces": op["pieces"], "is_ring": bool(op["axes"])}
        side = most_tile_runs(op["length"], op["pieces"])
        table = Value((side, side), torch.int8, Layout.replicated(2))
        return op.with_args(forms=self._once(tile_forms, args, (table, form, edges), op))

    def _mask_of(self, op: Op) -> dict[str, Any]:
        """Returns the arguments that describe the op's mask: a tensor, or a recipe with parts on the host."""
        if "recipe" in op.args:
            mask = {name: op[name] for name in ("parts", "recipe", "first_query") if name in op.args}
        else:
            mask = self._traced_back(op["mask"])
        return mask | {"parts": self._on_host(mask["parts"], op.module)} if "recipe" in mask else mask

    def _traced_back(self, mask: Value) -> dict[str, Any]:
        """Returns a recipe for a mask tensor if the host can compute its parts, and else the tensor.

        Attention with dropout is given its mask as a tensor, even where a recipe exists.
        """
        if mask not in self._traced:
            is_unsharded = not mask.layout.dims[QUERY] and not mask.layout.dims[KEY]
            parts, recipe = (recipe_of(self._graph, mask) if is_unsharded else None) or ((), None)
            is_on_host = recipe is not None and None not in map(self.host.number, parts)
            self._traced[mask] = {"parts": parts, "recipe": recipe} if is_on_host else {"mask": mask}
        return self._traced[mask]

    def _on_host(self, parts: tuple[Value, ...], module: str) -> tuple[Value, ...]:
        """Returns these values on the host: recomputed there if all can be, and else copied."""
        numbers = tuple(map(self.host.number, parts))
        key = parts if None in numbers else numbers
        if key not in self._made:
            op = copy_to_host(parts, module) if None in numbers else self.host.op_for(parts, module)
            self._made[key] = self._add(op, is_early=None not in numbers)
        return self._made[key]

    def _once(
        self, kernel: Any, args: dict[str, Any], outputs: tuple[Value, ...], near: Op
    ) -> tuple[Value, ...]:
        """Returns the results of `kernel(**args)`, and adds that op unless an equal one exists."""
        if (key := (kernel, *args.items())) not in self._made:
            slots = tuple(range(len(outputs)))
            op = Op(kernel, {**args, "device": Symbolic.DEVICE}, outputs, near.module, slots)
            self._made[key] = self._add(op, is_early=self._early.issuperset(op.inputs))
        return self._made[key]

    def _add(self, op: Op, is_early: bool) -> tuple[Value, ...]:
        """Adds an op to the prologue or before the op being rewritten, and returns its results."""
        if is_early:  # It belongs to no block, so that equal blocks stay equal.
            self.prologue.append(replace(op, module=""))
            self._early.update(op.outputs)
        else:
            self._pending.append(op)
        return op.outputs
