"""Wraps the `torch.library` ops that write to their arguments, or that have no fake kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Program, Value
from meshwright.kernels.library import OnCopies
from meshwright.kernels.user import Opaque
from meshwright.torch_internals import OpOverload, has_fake_kernel, pytree, schema


def check_only_tensors(op: OpOverload, results: Any) -> None:
    """Raises `CaptureError` if an op returns a Python value, which would be frozen into the program."""
    if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(results)):
        raise CaptureError(f"{op} returns a Python value, which capture cannot know. Return a tensor.")


def opaque_call(function: OpOverload | OnCopies, named: dict[str, Any], outputs: Sequence[Value]) -> Op:
    """Returns an op that calls `function`, and checks the shapes of its results on each run."""
    op = function.op if isinstance(function, OnCopies) else function
    leaves, structure = pytree.tree_flatten(schema(op).unbind(named))
    shapes = tuple(value.shape for value in outputs)
    args = {"leaves": tuple(leaves), "structure": structure, "autocast": None, "shapes": shapes}
    return Op(Opaque(function), args, tuple(outputs), slots=tuple(range(len(outputs))))


def with_shapes_checked(program: Program) -> Program:
    """Wraps the ops that have no fake kernel in an `opaque_call`, which checks their results' shapes.

    Those shapes came from a run on zeros, and real data may give others.
    """

    def checked(op: Op) -> Op:
        if not isinstance(op.target, OpOverload) or has_fake_kernel(op.target):
            return op
        if not op.inputs or op.draws or torch.Tag.pointwise in op.target.tags:
            return op
        return replace(opaque_call(op.target, dict(op.args), op.outputs), module=op.module, ranks=op.ranks)

    forward, backward = (tuple(map(checked, phase)) for phase in (program.forward, program.backward))
    return replace(program, forward=forward, backward=backward)
