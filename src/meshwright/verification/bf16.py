"""Judges a bf16 step by the error that one device has in bf16.

No fixed tolerance suits bf16: one that sound plans of every model meet lets a gradient be 5% off.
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

MARGIN = 2.5  # Times one device's error.
FLOOR = 2.0**-6  # Four roundings to bf16. No result is held to less.
# One run's error in a small tensor is partly luck, so a doubtful step gets more runs, which round otherwise.
_NUDGES = (0.0, 2.0**-9, -(2.0**-9), 2.0**-8)


def check_against_own_error(
    model: nn.Module, batch: Batch, step: Step, ours: Outcome, narrows_weights: bool, seed: int
) -> None:
    """Raises if a result is much further from the fp32 model's than one device's is."""
    measures = (relative_error, scale_error)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            exact = run_eagerly(*_in_float32(model, batch), step, seed)
        errors = {measure: differences(ours, exact, step, measure) for measure in measures}
        excess = {(m, name): FLOOR for m in measures for name, error in errors[m].items() if error > FLOOR}
        for theirs in _on_one_device(model, batch, step, narrows_weights, seed) if excess else ():
            theirs = replace(theirs, outputs={name: theirs.outputs[name] for name in ours.outputs})
            for measure in measures:
                own = differences(theirs, exact, step, measure)
                usual = statistics.median(own.values())
                for key in [key for key in excess if key[0] is measure]:
                    excess[key] = max(excess[key], MARGIN * max(own.get(key[1], 0.0), usual))
            excess = {(m, name): limit for (m, name), limit in excess.items() if errors[m][name] > limit}
            if not excess:
                break
    except RuntimeError:  # The model need not run in both types. The fixed tolerance then stands.
        return
    for (measure, name), limit in excess.items():
        raise VerificationError(
            f"The plan does not give the results of one device. In bf16, {describe(name)} is "
            f"{errors[measure][name]:.2g} from its float32 value, and one device's own error allows "
            f"{limit:.2g}. If you registered a rule or a pass that acts there, check it."
        )


def _in_float32(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
    wide = {
        name: x.detach().float().requires_grad_(x.requires_grad)
        for name, x in batch.tensors.items()
        if x.is_floating_point()
    }
    return copy.deepcopy(model).float(), replace(batch, tensors={**batch.tensors, **wide})


def _on_one_device(
    model: nn.Module, batch: Batch, step: Step, narrows_weights: bool, seed: int
) -> Iterator[Outcome]:
    """Yields eager runs in bf16. With `narrows_weights`, that is as `precision="bf16"` defines it."""
    for share in _NUDGES:
        own = nudged(model, share)
        if not narrows_weights:
            yield run_eagerly(own, batch, step, seed)
            continue
        for parameter in filter(torch.Tensor.is_floating_point, own.parameters()):
            parameter.data = parameter.data.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            outcome = run_eagerly(own, batch, step, seed)
        yield outcome
