"""Compiles the direct calls of a split model's large submodules, such as `model.model(ids)`."""

import functools
from collections.abc import Callable
from typing import Any

from meshwright.capture.scopes import blocks_of
from meshwright.plans.record import PlanRecord
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.fallback import SubmoduleFallback
from meshwright.training.sharded_state import ShardedState
from meshwright.training.step_cache import StepCache
from meshwright.training.step_runner import StepRunner
from meshwright.training.weight_replicas import WeightReplicas


def compile_submodule_calls(
    state: ShardedState, plan: PlanRecord, step_cache: StepCache, eager: EagerRunner, replicas: WeightReplicas
) -> None:
    """Gives each submodule that holds blocks a runner of its own, if the plan is captured and has one stage.

    A smaller one, such as an embedding, would gain less than its capture costs.
    """
    if plan.eager is not None or plan.mesh.pp_size * plan.options.chunks > 1:
        return
    shared_cache = functools.cache(step_cache.for_submodules)

    @functools.cache
    def compiled_call(path: str) -> Callable[..., Any] | None:
        if not path or not any(block.startswith(f"{path}.") for block in blocks_of(state.module).values()):
            return None
        return StepRunner(state, shared_cache(), eager, replicas, SubmoduleFallback(plan), path).forward

    eager.compiled_call = compiled_call
