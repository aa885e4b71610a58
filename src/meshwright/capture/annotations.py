"""Sharding hints that are written inside a model's code. On one device they change nothing."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from meshwright.capture.custom_ops.functions import FunctionCall
from meshwright.capture.recorder import TracedTensor
from meshwright.errors import HintError
from meshwright.ir.hints import check_ndim, parse_spec
from meshwright.ir.layout import Spec
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Symbolic
from meshwright.kernels.library import tensors_of
from meshwright.kernels.local_map import LocalFunction, OnShards
from meshwright.torch_internals import pytree
from meshwright.trees import named_tensors

SpecLike = Sequence[str | Sequence[str] | None]


def shard(x: torch.Tensor, *spec: str | Sequence[str] | None, mesh: Mesh | None = None) -> torch.Tensor:
    """Pins the layout of `x`, and returns `x`.

    `spec` has an entry for each dim: `None`, a mesh axis, or a tuple of axes. `mesh`, such as
    `mesh.submesh(pp=1)`, pins the pipeline stage that computes `x`. With `mesh` and no spec, only the stage
    is pinned.
    """
    if isinstance(x, TracedTensor) and mesh is not None:
        x.alias.value = x.recorder.graph.place(x.recorder.value_of(x), _ranks(mesh))
    if isinstance(x, TracedTensor) and (spec or mesh is None):
        parsed = parse_spec(spec, "mw.shard")
        check_ndim(parsed, x.shape, "mw.shard")
        x.recorder.pin(x, parsed)
    if spec and hasattr(x, "take_hint") and not isinstance(x, torch.nn.Parameter):  # In an eager call.
        check_ndim(parsed := parse_spec(spec, "mw.shard"), x.shape, "mw.shard")
        x.take_hint(parsed)
    return x


def _ranks(mesh: Mesh) -> tuple[int, ...]:
    if not isinstance(mesh, Mesh):
        raise HintError(f"A hint has mesh={mesh!r}. Give a stage of the plan's mesh, as mesh.submesh(pp=1).")
    return mesh.ranks


def shard_call(
    function: Callable[..., Any],
    inputs: Sequence[SpecLike | None] | None = None,
    outputs: Sequence[SpecLike | None] | None = None,
    *,
    mesh: Mesh | None = None,
) -> Callable[..., Any]:
    """Wraps `function` so that the layouts of the tensors that it takes and returns are pinned.

    `inputs` and `outputs` have a spec for each tensor, in order, or `None` to leave one free. `mesh`, such as
    `mesh.submesh(pp=1)`, pins the pipeline stage on which the whole call runs.
    """

    def pin(side: str, specs: Sequence[SpecLike | None] | None, given: Any) -> None:
        tensors = list(named_tensors(given).values())
        if specs is not None and len(specs) != len(tensors):
            raise HintError(
                f"mw.shard_call has {len(specs)} specs for the {len(tensors)} {side} of {function}. "
                "Give one for each tensor, and None for one that is free."
            )
        for tensor, spec in zip(tensors, specs or ()):
            if spec is not None:
                shard(tensor, *parse_spec(spec, "mw.shard_call"))

    @functools.wraps(function, updated=())
    def pinned(*args: Any, **kwargs: Any) -> Any:
        pin("inputs", inputs, (args, kwargs))
        traced = [x for x in named_tensors((args, kwargs)).values() if isinstance(x, TracedTensor)]
        with (
            traced[0].recorder.graph.placed_on(_ranks(mesh)) if traced and mesh is not None else nullcontext()
        ):
            result = function(*args, **kwargs)
        pin("outputs", outputs, result)
        return result

    return pinned


def local_map(
    function: Callable[..., Any], inputs: Sequence[SpecLike], outputs: Sequence[SpecLike]
) -> Callable[..., Any]:
    """Wraps `function` so that each rank calls `function(ranks, *args)` on its own shards.

    `inputs` and `outputs` have a spec for each tensor, in order. The argument `ranks` provides the
    collectives. On one device, the function gets full tensors.
    """
    if not all(isinstance(specs, list | tuple) for specs in (inputs, outputs)):
        raise HintError("mw.local_map takes a list of specs for the inputs, and one for the outputs.")
    local = LocalFunction(
        function, *(tuple(parse_spec(spec, "mw.local_map") for spec in specs) for specs in (inputs, outputs))
    )

    def pinned(side: str, specs: Sequence[Spec], given: Any) -> Any:
        if len(specs) != (count := len(tensors_of(given))):
            raise HintError(
                f"mw.local_map has {len(specs)} specs for the {count} {side} of {local.__name__}. "
                "Give one for each tensor."
            )
        remaining = iter(specs)
        return pytree.tree_map_only(torch.Tensor, lambda x: shard(x.clone(), *next(remaining)), given)

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        traced = [x for x in tensors_of((args, kwargs)) if isinstance(x, TracedTensor)]
        if not traced:
            return local(*args, **kwargs)
        args, kwargs = pinned("inputs", local.inputs, (args, kwargs))
        call = FunctionCall(
            traced[0].recorder, OnShards(local), args, kwargs, rank=Symbolic.RANK, axes=local.axes
        )
        return pinned("outputs", local.outputs, call.as_one_op(call.traced_results(local)))

    return mapped
