"""What the eager executor takes from a plan."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from meshwright.capture.scopes import blocks_of
from meshwright.compiler.step import CompiledPlan
from meshwright.cost import memory
from meshwright.ir.hints import spec_for
from meshwright.ir.layout import Layout, Spec, axes_of
from meshwright.ir.mesh import DATA_AXES
from meshwright.ir.program import Role
from meshwright.passes.mixed_precision import DTYPES
from meshwright.passes.recompute import Recompute


@dataclass(frozen=True)
class EagerSettings:
    """Layouts and pp ranks are by the names of parameters, and the rest by the paths of modules."""

    stored: Mapping[str, Layout]
    in_use: Mapping[str, Layout]
    pp_ranks: Mapping[str, tuple[int, ...]]
    batch_axes: tuple[str, ...]
    compute_dtype: torch.dtype | None
    has_loss_scale: bool
    draws_locally: bool
    outputs: Collection[str] | None
    gathers_outputs: bool
    per_rank: bool
    hints: Mapping[str, Spec]  # For each module's first output.
    recomputed: frozenset[str]
    keeps_for_backward: bool  # Whether gathered weights stay until backward, as under ZeRO.
    room: int  # The bytes that are free for gathered weights when no step runs.

    @classmethod
    def of(cls, compiled: CompiledPlan, model: nn.Module) -> "EagerSettings":
        """Reads the settings off any plan. The axes `cp` and `ep` split the batch here, as `dp` does."""
        options, step, prediction, _ = compiled
        stored = {port.name: port.value.layout for port in step.setup.outputs}
        rows = [step.sharding.in_use[port.key].dims[:1] for port in step.prepared.ports(Role.BATCH)]
        over_rows = {cut.axis for dims in rows for cuts in dims for cut in cuts}
        batch_axes = tuple(a for a in options.mesh.axes if a in DATA_AXES or (a in over_rows and a != "tp"))
        private = options.mesh.replica_axes if options.per_rank else ()
        state = sum(prediction.memory[kind] for kind in (memory.WEIGHTS, memory.GRADIENTS, memory.OPTIMIZER))
        hints = {
            path: spec_for([path], options.hints)
            for path, _ in model.named_modules()
            if path and options.hints
        }
        return cls(
            stored=stored,
            in_use={name: step.sharding.in_use[name].without(batch_axes) for name in stored},
            pp_ranks=step.pp_ranks,
            batch_axes=tuple(axis for axis in batch_axes if axis not in private),
            compute_dtype=DTYPES.get(options.precision),
            has_loss_scale=options.precision == "fp16",
            draws_locally=options.rng == "local",
            outputs=options.wanted_outputs,
            gathers_outputs=options.gather_outputs,
            per_rank=options.per_rank,
            hints={path: _without_axes(spec, private) for path, spec in hints.items() if spec is not None},
            recomputed=_recomputed_blocks(compiled, model),
            keeps_for_backward=bool(options.zero),
            room=prediction.memory_limit - state,
        )


def _without_axes(spec: Spec, axes: Collection[str]) -> Spec:
    return tuple(tuple(axis for axis in axes_of(entry) if axis not in axes) or None for entry in spec)


def _recomputed_blocks(compiled: CompiledPlan, model: nn.Module) -> frozenset[str]:
    """Returns as many of the first blocks as the plan recomputes. Python can recompute one only in full."""
    blocks, chosen = (
        list(dict.fromkeys(blocks_of(model).values())),
        compiled.step.fixed_decisions.recompute[0],
    )
    if compiled.options.recompute in ("full", "selective"):
        return frozenset(blocks)
    if not isinstance(chosen, Recompute):
        return frozenset()
    return frozenset(blocks[: chosen.full] + blocks[: chosen.selective])
