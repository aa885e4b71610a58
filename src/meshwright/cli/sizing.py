"""The work of `meshwright size`: plans one step on clusters of several sizes, and tabulates them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from meshwright import api
from meshwright.capture.batch import Batch
from meshwright.cluster import Cluster
from meshwright.errors import FitError, MeshError, PlanError
from meshwright.formatting import seconds, size, table
from meshwright.plans.build import subject_of
from meshwright.plans.record import Subject
from meshwright.report.page import Page, render
from meshwright.report.plan import Plan
from meshwright.report.text import batch_text


@dataclass(frozen=True)
class Size:
    """The best plan's figures on one cluster."""

    machines: int
    devices: int
    fits: bool = False
    problem: str | None = None  # Why there is no plan that fits. The figures below may then be absent.
    mesh: dict[str, int] | None = None
    microbatches: int | None = None
    step_time: float | None = None
    rate: float | None = None  # Tokens, or else rows, a second.
    utilisation: float | None = None
    peak_memory: int | None = None
    efficiency: float | None = None  # The rate per device, relative to the smallest cluster that fits.

    @property
    def device_seconds(self) -> float:
        return self.devices * (self.step_time or 0.0)

    @property
    def cells(self) -> tuple[str, ...]:
        """This cluster's row of the table."""
        counts = f"{self.machines:,}", f"{self.devices:,}"
        if not self.fits:
            return *counts, *["-"] * 5, "none fits"
        assert self.step_time is not None and self.peak_memory is not None and self.mesh is not None
        plan = ", ".join(f"{axis}={count}" for axis, count in self.mesh.items())
        if self.microbatches != 1:
            plan += f", {self.microbatches} microbatches"
        shares = f"{self.efficiency:.0%}", f"{self.utilisation:.0%}"
        return *counts, seconds(self.step_time), f"{self.rate:,.0f}", *shares, size(self.peak_memory), plan


@dataclass(frozen=True)
class Sizing:
    """The result of `meshwright size`, as text, JSON or a page."""

    subject: Subject
    largest: str  # The largest cluster's summary.
    sizes: list[Size]  # From the smallest cluster to the largest.

    @property
    def smallest(self) -> Size | None:
        return next((each for each in self.sizes if each.fits), None)

    @property
    def head(self) -> tuple[str, ...]:
        return (
            "Machines",
            "Devices",
            "Step",
            f"{self.subject.unit}/s",
            "Efficiency",
            "Utilisation",
            "Memory",
            "Plan",
        )

    @property
    def setting(self) -> str:
        return f"Predicted for {batch_text(self.subject)}, on up to {self.largest}."

    @property
    def verdict(self) -> str:
        if (smallest := self.smallest) is None:
            return "None of these clusters fits."
        machines = "1 machine" if smallest.machines == 1 else f"{smallest.machines:,} machines"
        return f"The smallest of these clusters that fits has {machines}, with {smallest.devices:,} devices."

    @property
    def problems(self) -> list[str]:
        return [f"On {each.devices:,} devices: {each.problem}" for each in self.sizes if each.problem]

    def __str__(self) -> str:
        rows = table([self.head, *(each.cells for each in self.sizes)])
        return "\n".join(
            [f"Sizes for {self.subject.name}", self.setting, "", *rows, "", self.verdict, *self.problems]
        )

    def to_json(self) -> dict[str, Any]:
        names = {"rate": f"{self.subject.unit}_per_second"}
        return {
            "model": self.subject.name,
            "batch": self.subject.batch,
            "smallest": self.smallest and self.smallest.machines,
            "sizes": [{names.get(key, key): x for key, x in asdict(each).items()} for each in self.sizes],
        }

    def page(self) -> Page:
        return render("sizing.html", sizing=self, data=list(map(asdict, self.sizes)))


def sweep(
    model: nn.Module,
    batch: Any,
    clusters: Sequence[Cluster],
    options: Mapping[str, Any],
    tell: Callable[[str], None],
) -> Sizing:
    """Plans the step on each cluster, and calls `tell` with its progress.

    A cluster that the options do not suit gets a `problem`. If they suit no cluster, the first error is
    raised.
    """
    sizes, refusals = [], []
    for cluster in clusters:
        tell(f"planning on {cluster.summary}")
        try:
            sizes.append(_size_of(api.plan(model, batch, cluster=cluster, **options)))
        except (PlanError, MeshError) as error:
            sizes.append(Size(cluster.machine_count, len(cluster), problem=str(error)))
            if not isinstance(error, FitError):
                refusals.append(error)
    if len(refusals) == len(clusters):
        raise refusals[0]
    least = next((each.device_seconds for each in sizes if each.fits), 0.0)
    sizes = [
        replace(each, efficiency=least / (each.device_seconds or 1)) if each.fits else each for each in sizes
    ]
    return Sizing(subject_of(model, Batch.of_example(model, batch)), clusters[-1].summary, sizes)


def _size_of(plan: Plan) -> Size:
    return Size(
        plan.cluster.machine_count,
        len(plan.cluster),
        plan.fits,
        None if plan.fits else f"{plan.mesh} is {size(plan.prediction.excess)} over the memory limit.",
        dict(zip(plan.mesh.axes, plan.mesh.shape)),
        plan.options.microbatches,
        plan.step_time,
        plan.rate,
        plan.prediction.utilisation,
        plan.peak_memory,
    )
