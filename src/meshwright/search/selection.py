"""Compiles the most promising candidates, and keeps the one whose final program is fastest and fits."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

from meshwright.compiler.compile import hinted_axes, shard_step
from meshwright.compiler.options import Options
from meshwright.compiler.step import Captured, CompiledPlan
from meshwright.cost.communicators import communicator_bytes
from meshwright.cost.prediction import limit_of
from meshwright.errors import MeshwrightError
from meshwright.formatting import seconds
from meshwright.ir.mesh import ROLES, Mesh
from meshwright.passes.microbatches import Microbatches
from meshwright.passes.recompute import Recompute
from meshwright.plans.record import Baseline
from meshwright.search.advice import nothing_fits
from meshwright.search.baselines import baselines_of, best_recipes
from meshwright.search.candidates import MARGIN, CandidateSearch
from meshwright.search.estimate import Estimate, sort_key
from meshwright.search.free_axes import search_free_axes
from meshwright.search.problem import SearchProblem
from meshwright.search.space import Space

# Compiling costs by the op, so a small model can afford more finalists. Counts keep plans deterministic.
_OPS_COMPILED = 10_000
_MOST_FINALISTS = 4
_CLOSE = 1.02
_CLOSE_IF_ALIKE = 1.005  # Estimates for one split of the layers, with no stages, err together.
_BOUND_BY_TRAFFIC = 1 / 3  # Of a step, spent waiting.
_MOST_MISFITS = 5
_WORTH_NO_NAME = 1.03  # Axes give up their roles only for such a gain.


def has_choices(options: Options) -> bool:
    mesh = options.mesh
    is_open = {"mesh", "microbatches", "zero"} & options.open or (
        mesh.depth > 1 and "schedule" in options.open
    )
    return options.search and bool(options.open) and bool(is_open or _searched_axes(mesh))


def _searched_axes(mesh: Mesh) -> list[str]:
    return [axis for axis in mesh.axes if mesh.size(axis) > 1 and (axis == "tp" or axis not in ROLES)]


def compile_options(captured: Captured, options: Options) -> CompiledPlan:
    step = shard_step(captured, options)
    assert step.prediction is not None
    return CompiledPlan(options, step, step.prediction)


def seconds_of(compiled: CompiledPlan) -> float:
    return sum(compiled.prediction.time.values())


class Selection:
    def __init__(self, subject: SearchProblem, options: Options, show: Callable[[str], None]) -> None:
        self._subject, self._captured, self._options, self._show = subject, subject.captured, options, show
        self.ran_out_of_time = False
        self._deadline = time.monotonic() + (math.inf if options.time_budget is None else options.time_budget)
        self._entered: dict[object, CompiledPlan | MeshwrightError] = {}
        self._searched: set[object] = set()
        self._best: CompiledPlan | None = None
        self._bias = 1.0  # The least that a final program has taken, as a share of its estimate.
        self._affordable = min(
            _MOST_FINALISTS, max(_OPS_COMPILED // len(self._captured.trace.program.ops), 1)
        )
        self._has_free_axes = any(axis != "tp" for axis in _searched_axes(options.mesh))

    def _go_on(self, doing: str) -> bool:
        best = (
            f"; the best so far takes {seconds(seconds_of(self._best))}" if self._best and self._fits else ""
        )
        self._show(doing + best)
        self.ran_out_of_time = time.monotonic() >= self._deadline
        return not self.ran_out_of_time

    def run(self) -> tuple[CompiledPlan | None, list[Baseline]]:
        """With no result, the options' defaults are compiled, and say what is wrong."""
        subject, options = self._subject, self._options
        is_named = "mesh" not in options.open and not self._has_free_axes
        if is_named and not self._go_on("starting"):
            return None, []
        if self._needs_no_search():
            return self._best, []
        space = Space(subject, options)
        candidates = CandidateSearch(
            subject, options, space.on_any_mesh() if self._has_free_axes else space, self._go_on
        )
        recipes = {} if is_named else best_recipes(candidates, options, space.on_any_mesh())
        if self._has_free_axes:
            self._on_free_axes(candidates, space)
        else:
            candidates.run()
            self._among(candidates, list(recipes.values()))
        if self._best and self._best.prediction.excess > 0 and not is_named:
            raise nothing_fits(self._best, subject, self.ran_out_of_time)
        if self._best is None and not is_named and self._entered:
            raise next(iter(self._entered.values()))  # type: ignore[misc]
        exact = {name: self._entered.get(estimate.candidate) for name, estimate in recipes.items()}
        if self._best and self._best.options.mesh.depth > 1 and space.why_not_split:
            self._best = self._best._replace(reasons={Microbatches.name: space.why_not_split})
        return self._best, baselines_of(self._best, recipes, exact) if self._best and not is_named else []

    def _needs_no_search(self) -> bool:
        """Where only microbatches are open, one is fastest if it fits with no recomputation."""
        options, mesh = self._options, self._options.mesh
        has_zero = "zero" in options.open and "fsdp" not in mesh and "dp" in mesh and mesh.size("dp") > 1
        is_fixed = (
            ("mesh" not in options.open or len(mesh) == 1) and mesh.depth == 1 and not _searched_axes(mesh)
        )
        if has_zero or not is_fixed or len(self._captured.trace.program.ops) > _OPS_COMPILED:
            return False
        if hinted_axes(self._captured, options) - set(mesh.axes) or self._enter("as given", options) is None:
            return False
        assert self._best is not None
        has_recomputed = any(chosen.name == Recompute.name for chosen in self._best.step.context.applied)
        return self._fits and not (has_recomputed and options.recompute == "auto")

    def _enter(self, key: object, options: Options) -> CompiledPlan | None:
        if key not in self._entered:
            self._show(f"compiling {options.mesh}")
            try:
                compiled = compile_options(self._captured, options)
            except MeshwrightError as error:
                self._entered[key] = error
                return None
            self._best = min(self._best or compiled, compiled, key=_merit)
            # Only the winner's programs are needed, and they are large.
            self._entered[key] = compiled._replace(step=None)  # type: ignore[arg-type]
        found = self._entered[key]
        return found if isinstance(found, CompiledPlan) else None

    def _options_of(self, estimate: Estimate) -> Options:
        candidate, options = estimate.candidate, self._options
        mesh = Mesh(**dict(candidate.shape)) if "mesh" in options.open else options.mesh  # type: ignore[arg-type]
        count = candidate.microbatches if "microbatches" in options.open else options.microbatches
        options = replace(options, mesh=mesh, microbatches=count, choices=candidate.profile.options.choices)
        return replace(options, zero=candidate.zero, schedule=candidate.schedule, chunks=candidate.chunks)

    def _among(self, candidates: CandidateSearch, recipes: list[Estimate]) -> None:
        """Estimates are off by a few parts in a hundred, so as many are compiled as can be afforded."""
        queue = sorted([*candidates.estimates, *recipes], key=sort_key)
        ties = [recipe for recipe in recipes if recipe.fits and _compare(recipe, queue[0]) == "ties"]
        if ties and self._affordable == 1:  # It would have to be compiled too.
            queue.insert(0, min(ties, key=sort_key))
        fitting, misfits, was_surprised = 0, 0, False
        confirmed: list[Estimate] = []
        # Errors are only partly shared. Where compiling is cheap, a correction delays and does not rule out.
        uncorrected = {e.candidate: e.time for e in queue if self._affordable > 1}
        while queue and fitting < self._affordable + was_surprised and misfits < _MOST_MISFITS:
            estimate = queue.pop(0)
            if estimate.candidate in self._entered:
                continue
            hopeful = estimate._replace(time=uncorrected.get(estimate.candidate, estimate.time))
            if not self._could_win(hopeful) or (self._fits and not self._go_on("compiling")):
                break
            compiled = self._enter(estimate.candidate, self._options_of(estimate))
            queue = sorted(_corrected(queue, estimate, compiled), key=sort_key)
            if compiled is None or compiled.prediction.excess > 0:
                misfits += 1
                continue
            fitting += 1
            if seconds_of(compiled) <= estimate.time:
                confirmed.append(estimate)
            was_surprised |= seconds_of(compiled) > estimate.time * _CLOSE**2
            self._bias = min(self._bias, seconds_of(compiled) / estimate.time)
        for estimate in sorted(recipes, key=sort_key):
            has_lost = self._affordable == 1 and any(
                _compare(estimate, other) == "loses" for other in confirmed
            )
            # A narrow miss may be the estimate's, of memory or, where compiling is cheap, of time.
            doubt = MARGIN if self._affordable > 1 else 1
            hopeful = estimate._replace(time=estimate.time / doubt, memory=estimate.memory / MARGIN)
            if not has_lost and self._could_win(hopeful) and self._go_on("compiling a recipe"):
                self._enter(estimate.candidate, self._options_of(estimate))
        if "mesh" in self._options.open and self._best and (self._affordable > 1 or not self._fits):
            self._without_names(candidates, self._best.options)
            self._along_machines(candidates)

    @property
    def _fits(self) -> bool:
        return self._best is not None and self._best.prediction.excess <= 0

    def _could_win(self, estimate: Estimate) -> bool:
        if self._best is None or not self._fits:
            return self._best is None or estimate.memory < estimate.limit * MARGIN
        return estimate.fits and estimate.time * self._bias < seconds_of(self._best) * _CLOSE

    def _memory(self, candidates: CandidateSearch, mesh: Mesh) -> int:
        buffers = communicator_bytes(mesh)
        return min(limit_of(device, self._options.memory_limit, buffers) for device in candidates.links.kinds)

    def _without_names(self, candidates: CandidateSearch, best: Options) -> None:
        """Free the winner's axes from their roles, for a mix such as split tables under a split batch."""
        mesh = best.mesh
        named = [axis for axis in mesh.axes if axis in ("dp", "fsdp", "tp") and mesh.size(axis) > 1]
        if 0 < len(named) <= 2 and not set(mesh.axes) & {"ep", "cp"}:
            names = dict(zip(named, "xy"))
            free = Mesh(**{names.get(axis, axis): mesh.size(axis) for axis in mesh.axes})  # type: ignore[arg-type]
            self._mixed(candidates, replace(best, mesh=free, zero=0))

    def _along_machines(self, candidates: CandidateSearch) -> None:
        """Where the network sets the pace, it may pay to split little or nothing across it."""
        assert self._best is not None
        options, time, inside = self._options, self._best.prediction.time, candidates.links.per_machine
        machines, rest = divmod(len(options.mesh), inside)
        waits = time["communication"] + time.get("pipeline bubble", 0)
        may_be_flat = not options.stages and {"schedule", "chunks"} <= options.open
        if machines > 1 and not rest and may_be_flat and waits > _BOUND_BY_TRAFFIC * seconds_of(self._best):
            sizes = {"x": machines, "y": inside} if inside > 1 else {"x": machines}
            self._mixed(candidates, replace(options, mesh=Mesh(**sizes)))  # type: ignore[arg-type]

    def _mixed(self, candidates: CandidateSearch, options: Options) -> None:
        key = options.mesh, options.microbatches
        is_free = "zero" in options.open and not hinted_axes(self._captured, options)
        if is_free and key not in self._searched and self._go_on("searching mixed layouts"):
            self._searched.add(key)
            axes = _searched_axes(options.mesh)
            found = search_free_axes(
                candidates, options, axes, self._memory(candidates, options.mesh), self._go_on
            )
            for number, (choices, gain) in enumerate(found):
                if gain >= _WORTH_NO_NAME:
                    self._enter((key, number), replace(options, choices=choices))

    def _on_free_axes(self, candidates: CandidateSearch, space: Space) -> None:
        """With ever more microbatches, and a tighter bound on memory, until the final program fits."""
        options, memory = self._options, float(self._memory(candidates, self._options.mesh))
        axes, depth = _searched_axes(options.mesh), options.mesh.depth
        counts = space.counts(-(-candidates.subject.rows // options.mesh.replicas))
        counts = [count for count in counts if count >= min(4 * depth * (depth > 1), counts[-1])]
        count = counts[0]
        for attempt in range(_MOST_MISFITS):
            tried = replace(
                options, microbatches=count if "microbatches" in options.open else options.microbatches
            )
            found = search_free_axes(candidates, tried, axes, memory, self._go_on, self._affordable - 1)
            for number, (choices, _) in enumerate(found):
                compiled = self._enter((attempt, number), replace(tried, choices=choices))
            if compiled is None or self._fits:
                self._with_other_schedules(space)
                return
            held = compiled.prediction.memory
            memory *= 0.95 * compiled.prediction.memory_limit / sum(held.values())
            count = (
                next((more for more in counts if more >= count * 2 ** (attempt + 1)), counts[-1])
                if attempt
                else count
            )

    def _with_other_schedules(self, space: Space) -> None:
        """The best layouts so far, under as many more schedules as can be afforded."""
        if self._best is None:
            return
        best = self._best.options
        others = [pair for pair in space.schedules(best.mesh.depth) if pair != (best.schedule, best.chunks)]
        for schedule, chunks in others[: self._affordable]:
            if self._go_on("trying schedules"):
                self._enter((schedule, chunks), replace(best, schedule=schedule, chunks=chunks))


def _compare(recipe: Estimate, other: Estimate) -> Literal["ties", "loses", "unknown"]:
    first, second = recipe.candidate, other.candidate
    if first.profile is not second.profile or first.size("pp") * second.size("pp") > 1:
        return "unknown"
    return "loses" if recipe.time > other.time * _CLOSE_IF_ALIKE else "ties"


def _merit(compiled: CompiledPlan) -> tuple[int, float]:
    return max(compiled.prediction.excess, 0), seconds_of(compiled)


def _corrected(queue: list[Estimate], tried: Estimate, compiled: CompiledPlan | None) -> Iterator[Estimate]:
    """Candidates like one that was compiled are off in the same way."""
    first = tried.candidate
    for estimate in queue:
        second = estimate.candidate
        has_its_mesh = (first.shape, first.zero) == (second.shape, second.zero)
        has_its_pipeline = first.size("pp") == second.size("pp") > 1 and first.chunks <= second.chunks
        if compiled is None:
            yield from [] if has_its_pipeline or (has_its_mesh and first.chunks == 1) else [estimate]
        elif compiled.prediction.excess > 0:
            error = sum(compiled.prediction.memory.values()) / tried.memory
            yield estimate._replace(memory=estimate.memory * error) if has_its_mesh else estimate
        else:
            error = max(seconds_of(compiled) / tried.time, 1)
            is_alike = has_its_mesh or has_its_pipeline
            yield estimate._replace(time=estimate.time * error) if is_alike else estimate
