"""The warning for a plan in which gathering the outputs takes much of the memory."""

import math
import warnings

from meshwright.compiler.step import CompiledPlan
from meshwright.formatting import size
from meshwright.ir.program import Role
from meshwright.ir.sizes import evaluate_shape

_LARGE_SHARE = 0.15  # Of the predicted peak.
_LEAST_BYTES = 64 * 2**20


def warn_of_gathered_outputs(compiled: CompiledPlan, stacklevel: int) -> None:
    """Warns if `gather_outputs=False` would save a large part of the peak memory."""
    options, step, prediction, _ = compiled
    if not options.gather_outputs or not step.captured.is_predicted:
        return
    program, added = step.network.program, dict[str, float]()
    for port in program.ports(Role.OUTPUT):
        if axes := step.sharding.layouts[step.network.tensor(port.value)].cut_axes:
            nbytes = math.prod(evaluate_shape(port.value.shape, program.sizes)) * port.value.dtype.itemsize
            added[port.name] = nbytes * (1 - 1 / options.mesh.size(*axes))
    total, peak = sum(added.values()), sum(prediction.memory.values())
    if total >= max(_LEAST_BYTES, _LARGE_SHARE * peak):
        largest = max(added, key=added.__getitem__)
        warnings.warn(
            f"Every rank gathers the whole batch's {repr(largest) if largest else 'output'}, which takes "
            f"{size(total)} of a predicted peak of {size(peak)}. Pass gather_outputs=False to "
            "get it split, or compute the loss inside the model.",
            stacklevel=stacklevel + 1,
        )
