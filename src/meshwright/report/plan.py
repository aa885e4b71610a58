"""The plan as users hold it: its record, and the ways to show and store it."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

from meshwright.plans import file as plan_file
from meshwright.plans.record import PlanRecord
from meshwright.report.chrome_trace import write_trace
from meshwright.report.compare import compare
from meshwright.report.explain import explain
from meshwright.report.overview import plan_page
from meshwright.report.page import Page
from meshwright.report.text import describe


@dataclass(frozen=True, repr=False)
class Plan(PlanRecord):
    """How a model is split, and what a step is predicted to cost. Make one with `mw.plan`."""

    @classmethod
    def from_record(cls, record: PlanRecord) -> "Plan":
        return cls(**{field.name: getattr(record, field.name) for field in fields(record)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a plan that `save` wrote, in this or an earlier release."""
        return cls.from_record(plan_file.read(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. The file holds no code and no weights."""
        plan_file.write(self, Path(path))

    def explain(self, name: str) -> str:
        """Returns why a parameter, an input or a module's first output has its layout."""
        return explain(self, name)

    def compare(self, other: "Plan") -> str:
        """Returns the two plans' figures side by side, and the decisions in which they differ."""
        return compare(self, other)

    def report(self, path: str | os.PathLike[str] | None = None) -> Page:
        """Returns an HTML report that works offline and in a notebook. Writes it to `path`, if given."""
        return plan_page(self).written(path)

    def chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the predicted timeline, for Perfetto or chrome://tracing."""
        write_trace(self, Path(path))

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.subject.name} on {self.mesh}>"
