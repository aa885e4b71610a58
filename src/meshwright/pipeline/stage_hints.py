"""Turns stage hints into the stages that each forward op may be on, and orders the ops to suit them."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshwright.errors import HintError, UsageError
from meshwright.ir.hints import matches
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Value
from meshwright.pipeline.dataflow import Dataflow
from meshwright.schedules.actions import Schedule

_PLACE_IT = "Give mw.parallelize a batch of this kind, or place the module with `stages`."


class Pin(NamedTuple):
    """A constraint on an op's stage. `cause` says where it comes from, for error messages."""

    stages: frozenset[int]  # Those that the op may be on.
    cause: str


def named_pin(hints: Mapping[str, int], name: str) -> Pin | None:
    """Returns the pin that the option `stages` puts on a module or a parameter, if any.

    A hint on a module holds for everything inside it, unless a deeper module has its own.
    """
    found = {stage: pattern for pattern, stage in hints.items() if matches(name, pattern)}
    if len(found) > 1:
        claims = " and ".join(f"{pattern!r} on stage {stage}" for stage, pattern in found.items())
        raise HintError(f"Two stage hints match {name}: {claims}. Drop one, or narrow its pattern.")
    for stage in found:
        return Pin(frozenset([stage]), f"the hint for {name} says stage {stage}")
    return named_pin(hints, name.rpartition(".")[0]) if name else None


def hinted_pins(flow: Dataflow, hints: Mapping[str, int], mesh: Mesh, schedule: Schedule) -> dict[Op, Pin]:
    """Returns the pins of forward ops that follow from `stages` and from sub-meshes given to `mw.shard`."""
    of_name = functools.cache(functools.partial(named_pin, hints))

    @functools.cache
    def of_ranks(ranks: tuple[int, ...], module: str) -> Pin:
        where = f"mw.shard in {module or 'the model'}"
        for index in range(mesh.pp_size):
            if set(ranks) == set(mesh.stage(index).ranks):
                stages = frozenset(stage for stage, pp_rank in enumerate(schedule.homes) if pp_rank == index)
                return Pin(stages, f"{where} says the sub-mesh pp={index}")
        raise HintError(
            f"{where} names ranks {list(ranks)}, which are no stage of {mesh}. Give mesh.submesh(pp=i)."
        )

    reads = Counter(name for op in flow.forward for name in flow.parameters(op))

    def owns(module: str, name: str) -> bool:
        """Returns whether a hint on the weight `name` holds for an op of `module` that reads it.

        A submodule's weight counts only if no other op reads it, since a tied one may be on two stages.
        """
        is_inside = not module or name.startswith(f"{module}.")
        return name.rpartition(".")[0] == module or (is_inside and reads[name] == 1)

    pins: dict[Op, Pin] = {}
    handed_on: dict[Value, Pin] = {}  # A rebuilt value has no stage, so its hint goes to its readers.
    for op in flow.program.forward:
        pin = of_ranks(op.ranks, op.module) if op.ranks else None
        if op.output not in flow.on_one_stage:
            pin = pin or next((handed_on[value] for value in op.inputs if value in handed_on), None)
            if pin and op.output in flow.weights:
                handed_on.update(dict.fromkeys(op.outputs, pin))
            continue
        owned = [name for name in flow.parameters(op) if owns(op.module, name)]
        claims = [pin, of_name(owned[0] if owned else op.module), *map(handed_on.get, op.inputs)]
        for claim in filter(None, claims):
            pins[op] = _narrowed(pins.get(op, claim), claim, op)
    return pins


def _narrowed(first: Pin, second: Pin, op: Op) -> Pin:
    """Returns the pin that satisfies both, or raises if they contradict each other."""
    if first.stages.isdisjoint(second.stages):
        raise HintError(
            f"Two hints disagree on {op.name} in {op.module or 'the model'}: {first.cause}, and "
            f"{second.cause}. Drop one of the two."
        )
    return Pin(first.stages & second.stages, second.cause)


def held_pins(flow: Dataflow, holders: Mapping[str, frozenset[int]]) -> dict[Op, Pin]:
    """Returns pins that put each op on a stage that holds its weights, once those have been placed."""
    pins = {}
    for op in flow.forward:
        if names := flow.parameters(op):
            stages = frozenset.intersection(*(holders[name] for name in names))
            if not stages:
                raise misplaced(names[0])
            pins[op] = Pin(stages, f"{names[0]} lies on stage {min(stages)}")
    return pins


def misplaced(parameter: str) -> UsageError:
    """Returns the error for a later call that uses a parameter on a stage that does not hold it."""
    return UsageError(f"This call uses {parameter} where its stage cannot. {_PLACE_IT}")


def in_stage_order(flow: Dataflow, ops: Sequence[Op], pins: Mapping[Op, Pin], is_first: bool) -> list[Op]:
    """Returns `ops`, the forward ops, sorted by the earliest stage that each can be on.

    Values only flow to later stages, so that is the stage of the latest pin that the op depends on. In this
    order, any split into consecutive runs that keeps the pins is a valid pipeline. `is_first` says whether
    this is the model's first program, where a contradiction is the fault of the hints.
    """
    earliest: dict[Op, tuple[int, str]] = {}
    for op in flow.forward:
        sources = [earliest[flow.maker[value]] for value in op.inputs if value in flow.on_one_stage]
        earliest[op] = stage, cause = max(sources, default=(0, ""))
        if pin := pins.get(op):
            if stage > max(pin.stages) and not is_first:
                raise UsageError(
                    f"This call does not suit the plan's stages: {pin.cause}, and it reads what comes from a "
                    f"later one, since {cause}. {_PLACE_IT}"
                )
            if stage > max(pin.stages):
                raise HintError(
                    f"The stages contradict the data flow: {pin.cause}, and it reads what comes from a later "
                    f"one, since {cause}. Number the stages in the order in which the modules run."
                )
            first = min(allowed for allowed in pin.stages if allowed >= stage)
            earliest[op] = first, pin.cause if first > stage else cause
    return sorted(ops, key=lambda op: earliest[op][0])
