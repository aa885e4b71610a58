"""The usual recipes, each at its best, to set beside the plan."""

import math
from collections.abc import Iterator
from dataclasses import replace

import sympy

from meshwright.planning.options import Options
from meshwright.search.estimate import Estimate, rank
from meshwright.search.links import Shape
from meshwright.search.profile import Profile
from meshwright.search.space import Space
from meshwright.search.survey import Survey

_MAX_TP = 8
NEEDS = {
    "DDP": "the options rule it out",
    "FSDP": "it needs two devices",
    "hybrid FSDP": "it needs several machines",
    "FSDP with TP": "it needs two axes of two devices or more",
    "3-D": "it needs three axes of two devices or more, and a model that runs in stages",
}


def _shapes(devices: int, per_machine: int, may_stage: bool) -> Iterator[tuple[str, dict[str, int]]]:
    yield "DDP", {"dp": devices}
    if devices > 1:
        yield "FSDP", {"fsdp": devices}
    if 1 < per_machine < devices and devices % per_machine == 0:
        yield "hybrid FSDP", {"dp": devices // per_machine, "fsdp": per_machine}
    for width in (
        n for n in sympy.divisors(math.gcd(devices, per_machine)) if 1 < n <= _MAX_TP and n < devices
    ):
        yield "FSDP with TP", {"fsdp": devices // width, "tp": width}
        for depth in sympy.divisors(devices // width)[1:-1] if may_stage else ():
            yield "3-D", {"pp": depth, "dp": devices // width // depth, "tp": width}


def best_recipes(survey: Survey, options: Options, space: Space) -> dict[str, Estimate]:
    """The fastest form of each that fits, or else its smallest. 3-D shards its optimizer."""
    meshes: dict[str, list[tuple[Profile, Shape]]] = {}
    for name, sizes in _shapes(len(options.mesh), survey.links.per_machine, space.may_stage):
        shape: Shape = tuple(sizes.items())
        if space.allows(shape) and (profile := survey.plain((1, 1, sizes.get("tp", 1)))):
            meshes.setdefault(name, []).append((profile, shape))
    found = {}
    for name, own in meshes.items():
        zero = int(name == "3-D") if "zero" in options.open else options.zero
        fixed = space.narrowed(
            replace(options, zero=zero, open=options.open - {"zero", "schedule", "chunks"})
        )
        if estimates := survey.best_first(own, fixed):
            found[name] = min(estimates, key=rank)
    return found
