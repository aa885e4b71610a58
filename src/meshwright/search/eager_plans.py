"""Turns the one-stage plan that was searched for an eager model into the plan that the user asked for."""

from dataclasses import replace

from torch import nn

from meshwright.compiler.eager_fallback import with_stages
from meshwright.compiler.options import Options
from meshwright.compiler.step import CompiledPlan
from meshwright.passes.keep_gathered import KeepGathered
from meshwright.search.auto_compile import fusion_for


def finish_if_eager(compiled: CompiledPlan, model: nn.Module, requested: Options) -> CompiledPlan:
    """Returns an eager plan with its `pp` axis, and with the passes for any part that is captured later.

    Its figures stay those of the step with no fusion, since at least the first call runs wholly op by op.
    """
    if compiled.step.captured.eager is None:
        return compiled
    compiled = with_stages(compiled, model, requested)
    if requested.eager is True:
        return compiled
    options = replace(compiled.options, passes=requested.unsplit().passes, compile=requested.compile)
    if options.compile == "auto":
        options = options.with_compile(fusion_for(compiled))
    for chosen in compiled.options.passes.passes:
        if isinstance(chosen, KeepGathered) and not options.lists(KeepGathered):
            options = options.with_pass(chosen)
    return compiled._replace(options=options)
