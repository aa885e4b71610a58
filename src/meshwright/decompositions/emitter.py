"""What a decomposition needs from the tracer that runs it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from meshwright.decompositions.graph import Graph
from meshwright.ir.program import Value


class Emitter(Protocol):
    """Adds ops to the graph that is being captured."""

    graph: Graph

    def define(self, results: Sequence[Any], kernel: Any, in_sequence: bool = False, **args: Any) -> None:
        """Say that some empty tensors hold what `kernel` returns for `args`."""

    def value_of(self, tensor: Tensor) -> Value:
        """The value of the graph that a traced tensor holds now."""

    def traced_size(self, size: Any) -> Any:
        """A size of the graph, as the model's code sees sizes."""


def emitter_of(tensor: Any) -> Emitter | None:
    """The emitter of a traced tensor, and None for anything else."""
    return getattr(tensor, "recorder", None) if isinstance(tensor, Tensor) else None


def defined_by(kernel: Callable[..., Any], result: Any, **args: Any) -> Any:
    """Say that an empty traced tensor, or a tuple of them, holds what `kernel` returns for `args`."""
    is_sequence = isinstance(result, tuple)
    results = result if is_sequence else (result,)
    results[0].recorder.define(results, kernel, in_sequence=is_sequence, **args)
    return result


def differentiable_gradients(
    plain: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """For a backward under `create_graph`: gradients through `plain`, the kernel in ordinary ops."""
    # An alias for each, so that no path from one input to another is counted.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    sources = [x for x in inputs if x is not None and x.requires_grad]
    if not sources:
        return [None] * len(inputs)
    results = plain(*inputs)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads)
    roots, seeds = zip(*((result, grad) for result, grad in pairs if result.requires_grad))
    found = iter(torch.autograd.grad(roots, sources, seeds, create_graph=True, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]
