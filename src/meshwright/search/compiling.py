"""Compiles one choice of options in full, which gives the prediction that estimates only approach."""

from meshwright.compiler.compile import shard_step
from meshwright.compiler.options import Options
from meshwright.compiler.step import Captured, CompiledPlan


def compile_options(captured: Captured, options: Options) -> CompiledPlan:
    """Compiles the step under options that are all decided, and predicts its time and memory."""
    step = shard_step(captured, options)
    assert step.prediction is not None
    return CompiledPlan(options, step, step.prediction)


def seconds_of(compiled: CompiledPlan) -> float:
    return sum(compiled.prediction.time.values())
