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
from meshwright.compiler.compile import as_in_job, capture_for_planning, capture_step, warn_of_stale_choices
from meshwright.compiler.options import Options
from meshwright.distributed.agreement import gather_or_raise, sharing_failure
from meshwright.distributed.job import Job, checksum, job_size, local_cluster
from meshwright.errors import PlanError, UsageError
from meshwright.ir.mesh import ROLES, Mesh
from meshwright.plans.build import plan_of
from meshwright.report.plan import Plan
from meshwright.search.planner import choose_plan
from meshwright.torch_internals import local_part
from meshwright.training.calibration import measured_cluster
from meshwright.training.module import ParallelModule, check_same_batch
from meshwright.training.parameters import distribute, storage_of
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
    """Shard a model over the job's ranks, in place, and return the module to train. Call it on each rank."""
    job = Job.join(model if isinstance(model, nn.Module) else None)
    weights = pinned(weights, job)
    is_searched = plan is None and options.get("cluster") is None and _searches_mesh(options)
    cluster = (
        measured_cluster(job) if all(job.gather_objects(is_searched)) and job.size > 1 else job.cluster()
    )
    cluster = job.with_free_memory(cluster, model if isinstance(model, nn.Module) else None)
    with sharing_failure(job):
        _check_model(model)
        weight_loader = WeightLoader(model, weights)
        if plan is not None:
            _check_plan(plan, model, options)
        chosen = Options.parse(options, job.size, lambda ranks: cluster) if plan is None else plan.options
        job.check_mesh(chosen.mesh)
        example, request = Batch.of_example(model, batch), Request(device=job.device)
        captured = capture_step(model, example, chosen, request, is_first=True)
        check_has_values(captured.trace.constants)
        # Rank 0 searches, and the others compile what it has decided.
        found = (
            choose_plan(captured, chosen, plan is None and _is_order_free(options)) if job.rank == 0 else None
        )
    decision = gather_or_raise(job, found and found[1])[0]
    with sharing_failure(job):
        compiled = found[0] if found else decision.compile(captured, chosen)
        made, step = Plan.from_record(plan_of(model, example, compiled, decision.rivals)), compiled.step
    if plan is not None and job.rank == 0:
        warn_of_stale_choices(step, chosen)
    storage = storage_of(step.setup)
    _check_ranks_agree(
        job,
        (example.signature, made.subject.batch),
        (chosen.mesh, made.subject.parameters, storage, step.homes),
    )

    rank = job.on(made.mesh)
    distribute(model, step.setup, step.homes, job, rank, weight_loader.shards(step.setup, step.homes, rank))
    step_cache = StepCache(model, made.options, step.fixed_decisions, job.device)
    step_cache.add(step, example, training=True)
    return ParallelModule(model, plan if made == plan else made, rank, storage, step.homes, step_cache)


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


def _searches_mesh(options: dict[str, Any]) -> bool:
    """Whether the mesh or its axes' roles are open, so that the plan rests on the machines' speeds."""
    mesh = options.get("mesh")
    axes = mesh.axes if isinstance(mesh, Mesh) else mesh if isinstance(mesh, Mapping) else [None]
    return options.get("search") is not False and not set(axes) <= set(ROLES)


def _check_ranks_agree(job: Job, batch: object, plan: object) -> None:
    verdicts = gather_or_raise(job, (checksum(repr(batch)), checksum(repr(plan))))
    check_same_batch([verdict[0] for verdict in verdicts])
    if len(set(verdicts)) > 1:
        raise UsageError("The ranks made different plans. Give every rank the same model and options.")
