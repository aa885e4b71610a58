"""Gathers the data of a plan's HTML report, for the template `assets/plan.html`."""

from typing import Any, NamedTuple

import numpy as np

from meshwright.cost.memory import KINDS
from meshwright.formatting import joined
from meshwright.plans.details import Details, TimelineSpan
from meshwright.plans.record import PlanRecord
from meshwright.report import text as plan_text
from meshwright.report.page import Page, render
from meshwright.report.tree import module_tree

_TICK = 1e-8  # Of a step.
_ROLES = {
    "pp": "the model into stages",
    "dp": "the batch",
    "fsdp": "the batch, and stored weights",
    "ep": "experts, and the batch",
    "cp": "the sequence",
    "tp": "weights and features",
}


class Axis(NamedTuple):
    """A mesh axis, and how it lies on the machines."""

    name: str
    size: int
    role: str
    machines: int  # The most that one group along it spans.
    grid: list[list[int | None]]  # Each device's index along it, by its place in its machine and by machine.


def plan_page(plan: PlanRecord) -> Page:
    """Returns the HTML report of a plan."""
    details, prediction = plan.details, plan.prediction
    traffic = details.traffic if details else plan_text.folded_collectives(plan)
    machines, axes = _axes(plan)
    step_time = sum(prediction.time.values())
    data: dict[str, Any] = {
        "kinds": KINDS,
        "machines": machines,
        "axes": [axis._asdict() for axis in axes],
        "stepTime": step_time,
        **(_timeline(details, step_time * _TICK or 1.0) if details else {"tasks": [], "tracks": []}),
    }
    return render(
        "plan.html",
        plan=plan,
        prediction=prediction,
        data=data,
        axes=axes,
        parameters=plan_text.parameter_count(plan.subject),
        batch=plan_text.batch_text(plan.subject),
        eager_note=plan.eager and plan_text.eager_note(plan),
        remedies=list(plan_text.remedies(plan)),
        stages=plan_text.stage_rows(plan),
        settings=dict(plan_text.pass_settings(plan)),
        fallbacks=plan_text.fallback_rows(plan),
        tree=module_tree(plan),
        traffic=[(joined(each.modules), each) for each in traffic],
    )


def _timeline(details: Details, tick: float) -> dict[str, Any]:
    """Returns the timeline as the page's script reads it, with times in whole ticks.

    A large step has very many turns and spans, so each is written as three small numbers.
    """
    captions: dict[tuple[str, str, str], int] = {}

    def numbers(span: TimelineSpan) -> tuple[int, int, int]:
        caption = captions.setdefault((span.activity, span.label, span.axes), len(captions))
        return caption, round(span.start / tick), round((span.end - span.start) / tick)

    tasks: list[dict[str, Any]] = [{"spans": list(map(numbers, spans))} for spans in details.tasks]
    tracks = []
    for track in details.tracks:
        clock, turns = 0, []
        for turn in track.turns:
            start, ticks = round(turn.start / tick), round((turn.end - turn.start) / tick)
            tasks[turn.task].update(phase=turn.phase, stage=turn.stage, ticks=ticks)
            turns.append((turn.task, turn.microbatch, start - clock))
            clock = start + ticks
        tracks.append({"turns": turns, "memory": track.memory, "limit": track.memory_limit})
    return {"tick": tick, "captions": list(captions), "tasks": tasks, "tracks": tracks}


def _axes(plan: PlanRecord) -> tuple[list[int], list[Axis]]:
    """Returns the machines that the mesh uses, and how each axis lies on them."""
    mesh = plan.mesh
    _, machine_ids, seats = plan.cluster.topology.seats(list(mesh.ranks))
    machines, columns = np.unique(machine_ids, return_inverse=True)
    axes = []
    for dim, (name, indices) in enumerate(zip(mesh.axes, np.indices(mesh.shape))):
        grid = np.full((seats.max() + 1, len(machines)), None)
        grid[seats, columns] = indices.ravel()
        along = np.sort(columns.reshape(mesh.shape), axis=dim)
        spanned = int(np.count_nonzero(np.diff(along, axis=dim), axis=dim).max()) + 1
        axes.append(
            Axis(name, mesh.size(name), _ROLES.get(name, "as hinted or searched"), spanned, grid.tolist())
        )
    return machines.tolist(), axes
