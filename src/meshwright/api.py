"""Plan, verify and parallelize: the whole pipeline on one page."""

import contextlib
import gc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.checkpoint.huggingface.revisions import Place, pinned
from meshwright.checkpoint.loading import WeightLoader, check_has_values
from meshwright.cluster import Cluster
from meshwright.compiler.compile import as_in_job, capture_for_planning, capture_step, warn_of_stale_choices
from meshwright.compiler.options import Options
from meshwright.compiler.step import Captured
from meshwright.distributed.handshakes import check_same_plan, decide_on_first_rank, plan_on_all
from meshwright.distributed.job import Job
from meshwright.distributed.process_group import job_size, local_cluster
from meshwright.errors import PlanError, UsageError
from meshwright.ir.mesh import ROLES, Mesh
from meshwright.plans.build import plan_of
from meshwright.report.plan import Plan
from meshwright.search.planner import choose_plan
from meshwright.torch_internals import local_part
from meshwright.training.calibration import cluster_for_planning
from meshwright.training.module import ParallelModule
from meshwright.training.parameters import storage_of
from meshwright.training.sharded_state import shard_module
from meshwright.training.step_cache import StepCache
from meshwright.verification.verify import verify_step


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes millions of objects and few cycles, so the collector would only rescan them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def plan(model: nn.Module, batch: Any, **options: Any) -> Plan:
    """Work out how to split a model, and predict a step. The model and the batch may be on `meta`."""
    _check_model(model)
    chosen = Options.parse(options, job_size(), local_cluster)
    example = Batch.of_example(model, batch)
    captured = capture_for_planning(model, example, chosen)
    compiled, decision = choose_plan(captured, chosen, _is_order_free(options))
    return Plan.from_record(plan_of(model, example, compiled, decision.rivals))


def verify(model: nn.Module, batch: Any, plan: Plan) -> dict[str, float]:
    """Simulate a step on every rank, and compare it with the unmodified model, which is left untouched.

    Returns the relative error of each output, buffer and gradient. Raises `VerificationError` past the
    tolerance.
    """
    _check_model(model)
    _check_plan(plan, model)
    with as_in_job(plan.options):
        return verify_step(model, Batch.of_example(model, batch), plan.options)


def parallelize(
    model: nn.Module,
    batch: Any,
    plan: Plan | None = None,
    *,
    weights: Place | None = None,
    **options: Any,
) -> ParallelModule:
    """Shard a model over the job's ranks, in place, and return the module to train. Call it on each rank.

    It follows `plan`, or else makes a plan from `options`, which are those of `mw.plan`. `weights` names
    safetensors, in a folder or on the hub, of which each rank reads only its shards.
    """
    module = model if isinstance(model, nn.Module) else None  # Anything else is refused on all ranks, below.
    job = Job.join(module)
    weights = pinned(weights, job)
    cluster = cluster_for_planning(job, module, needs_timings=plan is None and _needs_timings(options))

    chosen = plan_on_all(job, lambda: _options_for_job(job, cluster, model, plan, options))
    loader = plan_on_all(job, lambda: WeightLoader(model, weights))
    example, captured = plan_on_all(job, lambda: _capture_for_job(job, model, batch, chosen))
    compiled, decision = decide_on_first_rank(
        job,
        decide=lambda: choose_plan(captured, chosen, plan is None and _is_order_free(options)),
        follow=lambda decision: decision.compile(captured, chosen),
    )
    made = plan_on_all(job, lambda: Plan.from_record(plan_of(model, example, compiled, decision.rivals)))
    step = compiled.step
    if plan is not None and job.rank == 0:
        warn_of_stale_choices(step, chosen)
    check_same_plan(
        job,
        batch=(example.signature, made.subject.batch),
        plan=(chosen.mesh, made.subject.parameters, storage_of(step.setup), step.homes),
    )

    rank = job.on(made.mesh)
    shards = loader.shards(step.setup, step.homes, job, rank)
    state = shard_module(model, step, made.options, job, rank, shards)
    step_cache = StepCache(model, made.options, step.fixed_decisions, job.device)
    step_cache.add(step, example, training=True)
    return ParallelModule(state, plan if made == plan else made, step_cache)


def _options_for_job(
    job: Job, cluster: Cluster, model: nn.Module, plan: Plan | None, options: dict[str, Any]
) -> Options:
    """Check the arguments of `parallelize`, and return the options to compile with."""
    _check_model(model)
    if plan is not None:
        _check_plan(plan, model, options)
    chosen = Options.parse(options, job.size, lambda ranks: cluster) if plan is None else plan.options
    job.check_mesh(chosen.mesh)
    return chosen


def _capture_for_job(job: Job, model: nn.Module, batch: Any, options: Options) -> tuple[Batch, Captured]:
    """Capture the step for the job's device. Unlike `plan`, it needs the values of constants."""
    example = Batch.of_example(model, batch)
    captured = capture_step(model, example, options, Request(device=job.device), is_first=True)
    check_has_values(captured.trace.constants)
    return example, captured


def _is_order_free(options: dict[str, Any]) -> bool:
    return not isinstance(options.get("mesh"), Mesh)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise PlanError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(model, ParallelModule) or any(local_part(p) is not p for p in model.parameters()):
        raise UsageError("The model is already parallel. Give one that was built for one device.")


def _check_plan(plan: Any, model: nn.Module, options: Collection[str] = ()) -> None:
    if options:
        raise PlanError(f"A plan fixes every option. Drop {', '.join(options)}, or pass them to mw.plan.")
    if not isinstance(plan, Plan):
        raise PlanError(f"The plan is a {type(plan).__name__}. Give the result of mw.plan or mw.Plan.load.")
    plan.check_model(model)


def _needs_timings(options: dict[str, Any]) -> bool:
    """Whether the search will choose the mesh or its axes' roles, on a cluster that the user did not give."""
    if options.get("cluster") is not None or options.get("search") is False:
        return False
    mesh = options.get("mesh")
    axes = mesh.axes if isinstance(mesh, Mesh) else mesh if isinstance(mesh, Mapping) else [None]
    return not set(axes) <= set(ROLES)
