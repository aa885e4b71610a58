"""Measures how far one outcome of a step is from another. `theirs` is always the reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from meshwright.compiler.step import Step
from meshwright.ir.program import Role
from meshwright.verification.reference import Outcome

# A gradient that should be zero holds only rounding error. So each gradient's error is relative to at
# least this share of the largest gradient's norm.
GRADIENT_FLOOR = 1e-2

Measure = Callable[[Tensor | None, Tensor | None, float], float]  # Takes `(ours, theirs, floor)`.


def norm_of(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.to(torch.promote_types(x.dtype, torch.float64))))


def relative_error(ours: Tensor | None, theirs: Tensor | None, floor: float = 0.0) -> float:
    """Returns `norm(ours - theirs) / max(norm(theirs), floor)`, or inf if one is None or the shapes differ.

    Elements that are NaN in both, or the same infinity, count as equal.
    """
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    dtype = torch.promote_types(torch.promote_types(ours.dtype, theirs.dtype), torch.float64)
    ours, theirs = ours.detach().to(dtype), theirs.detach().to(dtype)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if same.all():
        return 0.0
    # Additive masks hold the lowest float, which would dominate the norm.
    ordinary = theirs.abs() < 1e30
    scale = max(norm_of(theirs[ordinary]), floor)
    return norm_of((ours - theirs)[~same]) / scale if scale else math.inf


def scale_error(ours: Tensor | None, theirs: Tensor | None, floor: float = 0.0) -> float:
    """Returns the part of the relative error that lies along `theirs`.

    Rounding errors are nearly orthogonal to it and add little, while a wrong factor shows in full.
    """
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return 0.0
    if ours.is_complex() and theirs.is_complex():
        ours, theirs = (torch.view_as_real(x.resolve_conj()) for x in (ours, theirs))
    if not ours.is_floating_point():
        return 0.0
    ordinary = (theirs.abs() < 1e30) & ours.isfinite()
    ours, theirs = ours.detach()[ordinary].double(), theirs.detach()[ordinary].double()
    scale = max(norm_of(theirs), floor)
    return abs(float((ours - theirs) @ theirs)) / scale**2 if scale else 0.0


def differences(
    ours: Outcome, theirs: Outcome, step: Step, measure: Measure = relative_error
) -> dict[str, float]:
    """Returns the error of each result by name, roughly in the order in which the step computes them.

    Probed modules' outputs come first, as `@path`. Then come the step's outputs, its buffers and updates, and
    its gradients, as `name.grad`.
    """
    errors = {}
    for name in sorted(ours.outputs, key=lambda name: not name.startswith("@")):
        errors[name or ("loss" if step.trace.loss == "" else "output")] = measure(
            ours.outputs[name], theirs.outputs[name], 0.0
        )
    changed = [port.key for port in step.ports(Role.BUFFER)] + [p.name for p in step.ports(Role.UPDATE)]
    errors |= {
        key: measure(ours.state[key], theirs.state[key], 0.0) for key in changed if key in theirs.state
    }
    norms = [norm_of(gradient.nan_to_num(0, 0, 0)) for gradient in theirs.gradients.values()]
    position = {
        value: i
        for i, op in enumerate(op for program in step.rank_programs[::-1] for op in program.backward)
        for value in op.outputs
    }
    in_order = [
        port.name for port in sorted(step.ports(Role.GRADIENT), key=lambda p: position.get(p.value, 0))
    ]
    for key in dict.fromkeys([*in_order, *theirs.gradients]):
        pair = ours.gradients.get(key), theirs.gradients.get(key)
        errors[f"{key}.grad"] = measure(*pair, GRADIENT_FLOOR * max(norms, default=0))
    return errors


def describe(name: str) -> str:
    """Returns a name from `differences` as a phrase for an error message."""
    if name.startswith("@"):
        return f"the output of module {name[1:] or 'the model'}"
    if name.endswith(".grad"):
        module = name.removesuffix(".grad").rpartition(".")[0]
        return f"{name}, in the backward of module {module or 'the model'}"
    return name
