"""What a decomposition needs from the tracer that runs it."""

from collections.abc import Sequence
from typing import Any, Protocol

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
