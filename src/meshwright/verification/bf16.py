"""Checks a bf16 step against fp32, allowing a multiple of the error that one device has in bf16.

No fixed tolerance suits bf16. One that is loose enough for every correct plan lets a gradient be 5% off.
"""

import copy
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from meshwright.capture.batch import Batch
from meshwright.compiler.step import Step
from meshwright.errors import VerificationError
from meshwright.verification.differences import describe, differences, relative_error, scale_error
from meshwright.verification.reference import Outcome, nudged, run_eagerly

MARGIN = 2.5  # A result may have this many times one device's error.
FLOOR = 2.0**-6  # An error up to this always passes. It is four roundings to bf16.
# The error in a small tensor is partly luck. So before a step fails, one device runs again with its weights
# perturbed by each of these, which makes it round differently.
_NUDGES = (0.0, 2.0**-9, -(2.0**-9), 2.0**-8)


def check_against_own_error(
    model: nn.Module, batch: Batch, step: Step, ours: Outcome, casts_weights: bool, seed: int
) -> None:
    """Raises `VerificationError` if a result in `ours` is much further from fp32 than one device's is.

    One device's error is taken to be that of the same result, or the median over all results if that is
    larger. `casts_weights` says that bf16 comes from `precision="bf16"`, and not from the model's own dtypes.
    """
    measures = (relative_error, scale_error)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            exact = run_eagerly(*_in_float32(model, batch), step, seed)
        errors = {measure: differences(ours, exact, step, measure) for measure in measures}
        # The error allowed so far, for each measure and result that still exceeds it.
        limits = {(m, name): FLOOR for m in measures for name, error in errors[m].items() if error > FLOOR}
        for theirs in _on_one_device(model, batch, step, casts_weights, seed) if limits else ():
            theirs = replace(theirs, outputs={name: theirs.outputs[name] for name in ours.outputs})
            for measure in measures:
                own = differences(theirs, exact, step, measure)
                usual = statistics.median(own.values())
                for key in [key for key in limits if key[0] is measure]:
                    limits[key] = max(limits[key], MARGIN * max(own.get(key[1], 0.0), usual))
            limits = {(m, name): limit for (m, name), limit in limits.items() if errors[m][name] > limit}
            if not limits:
                break
    except RuntimeError:  # The model may not run in both dtypes. Then only the fixed tolerance applies.
        return
    for (measure, name), limit in limits.items():
        raise VerificationError(
            f"The plan does not give the results of one device. In bf16, {describe(name)} is "
            f"{errors[measure][name]:.2g} from its float32 value, and one device's own error allows "
            f"{limit:.2g}. If you registered a rule or a pass that acts there, check it."
        )


def _in_float32(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
    """Returns float32 copies of the model and the batch."""
    upcast = {
        name: x.detach().float().requires_grad_(x.requires_grad)
        for name, x in batch.tensors.items()
        if x.is_floating_point()
    }
    return copy.deepcopy(model).float(), replace(batch, tensors={**batch.tensors, **upcast})


def _on_one_device(
    model: nn.Module, batch: Batch, step: Step, casts_weights: bool, seed: int
) -> Iterator[Outcome]:
    """Yields the outcomes of eager runs in bf16, one for each of `_NUDGES`.

    With `casts_weights`, they have bf16 weights under autocast, as `precision="bf16"` does.
    """
    for share in _NUDGES:
        own = nudged(model, share)
        if not casts_weights:
            yield run_eagerly(own, batch, step, seed)
            continue
        for parameter in filter(torch.Tensor.is_floating_point, own.parameters()):
            parameter.data = parameter.data.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            outcome = run_eagerly(own, batch, step, seed)
        yield outcome
