"""Why each of the usual recipes lost."""

from collections.abc import Mapping

from meshwright.planning.plan import Rival
from meshwright.planning.plan_text import size
from meshwright.planning.summary import Compiled
from meshwright.search.estimate import LAYERS, Estimate
from meshwright.search.recipes import NEEDS, best_recipes
from meshwright.search.space import Space
from meshwright.search.subject import Subject
from meshwright.search.survey import Survey

_SAME = 1e-6


def rivals_of(winner: Compiled, recipes: Mapping[str, Estimate], exact: Mapping[str, object]) -> list[Rival]:
    """A recipe that came close was compiled. The others' figures are estimates."""
    rivals, best = [], sum(winner.prediction.time.values())
    for name, need in NEEDS.items():
        estimate, compiled = recipes.get(name), exact.get(name)
        if estimate is None or isinstance(compiled, Exception):
            rivals.append(Rival(name, "", None, None, False, str(compiled or need)))
            continue
        candidate, seconds, held, limit = estimate.candidate, estimate.time, estimate.memory, estimate.limit
        parts, ours = estimate.parts, dict(winner.prediction.time)
        ours[LAYERS] = ours["compute"] + ours["host"]
        if isinstance(compiled, Compiled):
            prediction = compiled.prediction
            seconds, held, limit = (
                sum(prediction.time.values()),
                sum(prediction.memory.values()),
                prediction.memory_limit,
            )
            parts = prediction.time
        cause = max(parts, key=lambda part: parts[part] - ours.get(part, 0))
        if held > limit:
            verdict = f"does not fit: {size(held - limit)} over"
        elif abs(seconds / best - 1) < _SAME:
            verdict = "chosen"
        else:
            how = f"slower: more {cause}" if seconds > best else "faster"
            verdict = f"{abs(seconds / best - 1):.1%} {how}"
        setting = ", ".join(f"{axis}={count}" for axis, count in candidate.shape)
        setting += f", {candidate.microbatches} microbatches" * (candidate.microbatches > 1)
        rivals.append(
            Rival(
                name,
                setting,
                seconds,
                int(held),
                bool(held <= limit),
                verdict + " (estimated)" * (compiled is None),
            )
        )
    return rivals


def rivals_of_given(given: Compiled, subject: Subject) -> list[Rival]:
    """The recipes beside a mesh that the user chose. They are only estimated, unless one is that plan."""
    options, settled = subject.options, given.options
    space = Space(subject, options).on_any_mesh()
    recipes = best_recipes(Survey(subject, options, space, lambda doing: True), options, space)
    own = tuple(zip(settled.mesh.axes, settled.mesh.shape)), settled.zero, settled.microbatches
    same = {
        name: given
        for name, (candidate, *_) in recipes.items()
        if (candidate.shape, candidate.zero, candidate.microbatches) == own
    }
    return rivals_of(given, recipes, same)
