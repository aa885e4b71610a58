"""Compares two plans side by side, as text."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from meshwright.errors import PlanError
from meshwright.formatting import grouped, seconds, size, table
from meshwright.plans.record import PlanRecord
from meshwright.report.text import batch_text, parameter_count, pass_settings

Row = tuple[str, str, str, str]
_OPTIONS = ("precision", "zero", "microbatches", "schedule", "chunks", "optimizer", "rng")


def compare(first: PlanRecord, second: PlanRecord) -> str:
    """Returns tables of the two plans' predicted figures, and of the decisions and layouts that differ."""
    if not isinstance(second, PlanRecord):
        raise PlanError(f"Cannot compare a plan with a {type(second).__name__}. Give another plan.")
    plans = first, second
    rates = ({f"{p.subject.unit}/s": p.rate} for p in plans)
    times = ({"step": p.step_time, **p.prediction.time} for p in plans)
    memories = ({"peak": p.peak_memory, **p.prediction.memory} for p in plans)
    ours, theirs = map(_decisions, plans)
    sections: dict[str, list[Row]] = {
        "Decisions that differ": [
            (name, ours.get(name, "-"), theirs.get(name, "-"), "")
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
        ],
        "Predicted time": [*_figures(seconds, *times), *_figures("{:,.0f}".format, *rates)],
        "Predicted memory of the fullest device": list(_figures(size, *memories)),
        "The average device's time in collectives, hidden or not": list(
            _figures(seconds, *map(_traffic, plans))
        ),
        "Weights whose layouts differ": list(_layouts(first, second)),
    }
    blocks = ["\n".join([title, *table(rows)]) for title, rows in sections.items() if rows]
    return "\n\n".join(["In each row, the first plan and then the second.", *blocks])


def _decisions(plan: PlanRecord) -> dict[str, str]:
    return {
        "model": plan.subject.name,
        "parameters": f"{parameter_count(plan.subject):,}",
        "batch": batch_text(plan.subject),
        "cluster": plan.cluster.summary,
        "mesh": str(plan.mesh),
        "fits": "yes" if plan.fits else "no",
        "memory limit": size(plan.prediction.memory_limit),
        **{name: str(getattr(plan.options, name)) for name in _OPTIONS},
        **{f"pass {name}": "runs" for name in plan.passes},
        **{f"pass {name}": settings for name, settings in pass_settings(plan)},
    }


def _figures(show: Callable[[float], str], *both: Mapping[str, float]) -> Iterator[Row]:
    """Yields a row for each figure that either plan has: its name, both values and the relative change."""
    ours, theirs = both
    for name in {**ours, **theirs}:
        old, new = ours.get(name, 0), theirs.get(name, 0)
        if old or new:
            change = f"{new / old - 1:+,.1%}" if old and new and round(new / old - 1, 3) else ""
            yield name, show(old) if old else "-", show(new) if new else "-", change


def _traffic(plan: PlanRecord) -> dict[str, float]:
    """Returns an average device's seconds in collectives, by op and axes."""
    times: dict[str, float] = defaultdict(float)
    for each in plan.collectives:
        times[f"{each.op} over {', '.join(each.axes)}"] += each.time * each.count / plan.mesh.pp_size
    return times


def _layouts(first: PlanRecord, second: PlanRecord) -> Iterator[Row]:
    """Yields a row for each group of like weights whose layout differs."""
    ours, theirs = first.layouts, second.layouts
    changed = (name for name in first.subject.parameters if theirs.get(name, ours[name]) != ours[name])
    for name, alike in grouped(changed, lambda name: (name, (ours[name], theirs[name]))):
        yield name, str(ours[alike[0]]), str(theirs[alike[0]]), ""
