"""Judges whether a plan gives the results of one device, and finds where it first does not."""

import copy
import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn

from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from meshwright.compiler.options import Options
from meshwright.compiler.step import Step
from meshwright.errors import PlanError, VerificationError
from meshwright.ir.program import Role
from meshwright.verification.reference import (
    Outcome,
    in_float64,
    nudged,
    run_eagerly,
    run_simulated,
    state_of,
)

# Relative errors, for the narrowest float type in the program.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# A gradient that is zero in exact arithmetic is all rounding, so none is measured against less than
# this share of the largest.
_GRADIENT_FLOOR = 1e-2
_SEED = 0
# A few roundings of a weight, either way: enough to take a ReLU's input across zero wherever ours may have.
_NUDGES = 2.0**-22, -(2.0**-22)
_ROUNDING_MARGIN = 4


def verify_step(model: nn.Module, batch: Batch, options: Options) -> dict[str, float]:
    tensors = state_of(model) | batch.tensors
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise VerificationError(
                f"{name} is on the meta device. Verify a small model and batch with real values."
            )
    if options.precision:  # The oracle is the model as its trainable weights are kept.
        model = copy.deepcopy(model).float()
        wide = {name: x.float() for name, x in batch.tensors.items() if x.is_floating_point()}
        batch = replace(batch, tensors={**batch.tensors, **wide})
    if not all(tensor.is_cpu for tensor in tensors.values()):
        model = copy.deepcopy(model).cpu()
        batch = replace(batch, tensors={name: tensor.cpu() for name, tensor in batch.tensors.items()})
    options = replace(options, rng="global")

    errors, ours, step = _compare(model, batch, options, Request())
    tolerance = _tolerance(step)
    failed = [name for name, error in errors.items() if not error <= tolerance]
    if not failed:
        return errors
    if tolerance == TOLERANCES[torch.float32] and _is_rounding(model, batch, options, ours, step):
        warnings.warn(
            f"In float32 the plan differs from one device by up to {max(errors.values()):.2g}. That is this "
            "model's own rounding: one device is about as far from a float64 run, in which the two agree.",
            stacklevel=3,
        )
        return errors
    del ours
    try:
        probed = _compare(model, batch, options.in_one_piece(), Request(probe=True))[0]
    except PlanError:  # A pass may be unable to return every module's output.
        probed = {}
    first = next((name for name, error in probed.items() if not error <= tolerance), failed[0])
    raise VerificationError(
        f"The plan does not give the results of one device. The first to differ is {_describe(first)}, by "
        f"{(errors | probed)[first]:.2g}, where the tolerance is {tolerance:g}. {len(failed)} of "
        f"{len(errors)} results differ. If you registered a rule or a pass that acts there, check it."
    )


def _compare(
    model: nn.Module, batch: Batch, options: Options, request: Request
) -> tuple[dict[str, float], Outcome, Step]:
    step = compile_step(model, batch, options, request)
    ours = run_simulated(model, batch, step, options.mesh, _SEED)
    return _errors(ours, run_eagerly(model, batch, step, _SEED), step), ours, step


def _tolerance(step: Step) -> float:
    dtypes = {value.dtype for op in step.ops for value in op.inputs + op.outputs} & TOLERANCES.keys()
    return max((TOLERANCES[dtype] for dtype in dtypes), default=TOLERANCES[torch.float32])


def _is_rounding(model: nn.Module, batch: Batch, options: Options, ours: Outcome, step: Step) -> bool:
    """Whether we are about as near to a float64 run as one device is, and the plan in float64 gives that run.

    The first alone would let a real fault hide in a sensitive model's noise, and the second alone would
    miss a formula that is right but loses digits.
    """

    def distance(outcome: Outcome) -> float:
        outcome = replace(outcome, outputs={name: outcome.outputs[name] for name in ours.outputs})
        return max(math.inf if math.isnan(e) else e for e in _errors(outcome, exact, step).values())

    wide = in_float64(model, batch)
    try:
        exact = run_eagerly(*wide, step, _SEED)
        noise = max(distance(run_eagerly(nudged(model, by), batch, step, _SEED)) for by in (0, *_NUDGES))
        if not distance(ours) <= _ROUNDING_MARGIN * noise < math.inf:
            return False
        wide_step = compile_step(*wide, options, Request())
        errors = _errors(run_simulated(*wide, wide_step, options.mesh, _SEED), exact, wide_step)
    except Exception:  # The model need not run in float64. The verdict in float32 then stands.
        return False
    tolerance = _tolerance(wide_step)
    return all(error <= tolerance for error in errors.values())


def _describe(name: str) -> str:
    if name.startswith("@"):
        return f"the output of module {name[1:] or 'the model'}"
    if name.endswith(".grad"):
        module = name.removesuffix(".grad").rpartition(".")[0]
        return f"{name}, in the backward of module {module or 'the model'}"
    return name


def _errors(ours: Outcome, theirs: Outcome, step: Step) -> dict[str, float]:
    """In the order in which the step computes them."""
    errors = {}
    for name in sorted(ours.outputs, key=lambda name: not name.startswith("@")):
        errors[name or ("loss" if step.trace.loss == "" else "output")] = _error(
            ours.outputs[name], theirs.outputs[name]
        )
    changed = [port.key for port in step.ports(Role.BUFFER)] + [p.name for p in step.ports(Role.UPDATE)]
    errors |= {key: _error(ours.state[key], theirs.state[key]) for key in changed if key in theirs.state}
    norms = [_norm(gradient.nan_to_num(0, 0, 0)) for gradient in theirs.gradients.values()]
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
        errors[f"{key}.grad"] = _error(*pair, floor=_GRADIENT_FLOOR * max(norms, default=0))
    return errors


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.to(torch.promote_types(x.dtype, torch.float64))))


def _error(ours: Tensor | None, theirs: Tensor | None, floor: float = 0.0) -> float:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    wide = torch.promote_types(ours.dtype, torch.float64)
    ours, theirs = ours.detach().to(wide), theirs.detach().to(wide)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if same.all():
        return 0.0
    # Masks hold the lowest float, which would drown every other element.
    ordinary = theirs.abs() < 1e30
    scale = max(_norm(theirs[ordinary]), floor)
    return _norm((ours - theirs)[~same]) / scale if scale else math.inf
