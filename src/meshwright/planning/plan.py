"""The plan, as users hold it."""

import difflib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from meshwright.cluster import Cluster
from meshwright.cost.prediction import Collective, Prediction, StageFigures
from meshwright.errors import PlanError
from meshwright.ir.layout import Spec
from meshwright.ir.mesh import Mesh
from meshwright.planning.details import Deferred, Details
from meshwright.planning.options import Options

if TYPE_CHECKING:
    from meshwright.report.page import Page


@dataclass(frozen=True)
class Fallback:
    """An op that every rank runs whole, for want of a rule."""

    op: str
    module: str
    count: int
    gathered_bytes: int  # What a rank must gather for it, in each step.


@dataclass(frozen=True)
class Subject:
    """The model and the batch that a plan was made for."""

    name: str
    parameters: dict[str, tuple[int, ...]]
    batch: dict[str, tuple[int, ...]]
    items: int  # Tokens in a step, or rows where the batch holds no tokens.
    unit: str


@dataclass(frozen=True)
class Rival:
    """One of the usual recipes, at its best, and how it fared."""

    name: str
    setting: str
    step_time: float | None  # None if it cannot be built.
    peak_memory: int | None
    fits: bool
    verdict: str


@dataclass(frozen=True, repr=False)
class Plan:
    """How a model is split, and what a step is predicted to cost. Make one with `mw.plan`."""

    options: Options
    subject: Subject
    layouts: dict[str, Spec]
    fallbacks: list[Fallback]
    passes: list[str]  # Those that ran, in order.
    pass_options: dict[str, dict[str, Any]]  # What each ran with, which shows what "auto" chose.
    skipped_passes: dict[str, str]  # Why each of the others did not.
    prediction: Prediction
    rivals: list[Rival] = field(default_factory=list, compare=False)
    _details: Deferred = field(default_factory=Deferred, compare=False)

    @property
    def mesh(self) -> Mesh:
        return self.options.mesh

    @property
    def cluster(self) -> Cluster:
        return self.options.cluster

    @property
    def step_time(self) -> float:
        """Predicted seconds, the optimizer included."""
        return sum(self.prediction.time.values())

    @property
    def rate(self) -> float:
        """Predicted tokens a second, or rows where the batch holds no tokens."""
        return self.subject.items / (self.step_time or math.inf)

    @property
    def peak_memory(self) -> int:
        """Predicted bytes on the fullest device."""
        return sum(self.prediction.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.prediction.memory_limit

    @property
    def collectives(self) -> list[Collective]:
        return list(self.prediction.collectives)

    @property
    def stages(self) -> list[StageFigures]:
        """Each stage's place, parameters and predicted figures. A plan with no pipeline lists none."""
        return list(self.prediction.stages)

    @property
    def details(self) -> Details | None:
        """What reports and explanations are made from. A file of version 1 has none."""
        return self._details.get()

    def layout(self, name: str) -> Spec:
        """The layout in use of a parameter, an input or a module's first output, as a hint would give it."""
        if name not in self.layouts:
            near = ", ".join(difflib.get_close_matches(name, self.layouts, cutoff=0))
            raise PlanError(f"The plan has no parameter, input or module {name!r}. The nearest are {near}.")
        return self.layouts[name]

    def explain(self, name: str) -> str:
        """Why a parameter, an input or a module's first output has its layout."""
        from meshwright.planning.explanation import explain

        return explain(self, name)

    def compare(self, other: "Plan") -> str:
        """The two plans' figures side by side, and the decisions in which they differ."""
        from meshwright.planning.comparison import compare

        return compare(self, other)

    def report(self, path: str | os.PathLike[str] | None = None) -> "Page":
        """Write one HTML file that works offline. The result shows in a notebook."""
        from meshwright.report import plan_page

        return plan_page(self).written(path)

    def chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the predicted timeline, for Perfetto or chrome://tracing."""
        from meshwright.report import write_trace

        write_trace(self, Path(path))

    def check_model(self, model: nn.Module) -> None:
        ours, theirs = self.subject.parameters, {name: tuple(p.shape) for name, p in model.named_parameters()}
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise PlanError(
                    f"The plan was made for another model: parameter {name} is {ours.get(name, 'absent')} "
                    f"there and {theirs.get(name, 'absent')} here. Make a plan for this model."
                )

    def save(self, path: str | os.PathLike[str]) -> None:
        from meshwright.planning import plan_file

        plan_file.write(self, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        from meshwright.planning import plan_file

        return plan_file.read(Path(path))

    def __str__(self) -> str:
        from meshwright.planning.plan_text import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.subject.name} on {self.mesh}>"
