"""A call's arguments: their names, what a program fixes of them, and which sizes stay symbolic."""

import enum
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from meshwright.errors import BatchError
from meshwright.trees import map_nested

_PLAIN = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    np.generic,
    slice,
    range,
)

DimOf = tuple[str, int]  # A tensor's name and one of its dims.


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    names: tuple[str, ...]  # Of the positional arguments.
    tensors: dict[str, torch.Tensor]
    signature: str  # All but the tensors' sizes and contents.

    @classmethod
    def of_example(cls, model: torch.nn.Module, example: Any) -> "Batch":
        if isinstance(example, Mapping):
            return cls.of_call(model, (), dict(example))
        if isinstance(example, tuple | list | torch.Tensor):
            return cls.of_call(model, (example,) if isinstance(example, torch.Tensor) else tuple(example), {})
        raise BatchError(
            f"The batch is a {type(example).__name__}. Give a mapping of the model's keyword arguments, "
            "or a tuple of its positional ones."
        )

    @classmethod
    def of_call(cls, model: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Batch":
        signature = inspect.signature(model.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BatchError(f"The batch does not suit {type(model).__name__}.forward: {error}.") from None
        names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL][: len(args)]
        names += [f"args.{position}" for position in range(len(args) - len(names))]
        tensors: dict[str, torch.Tensor] = {}

        def describe(name: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                tensors[name] = leaf
                return f"tensor({leaf.ndim}, {leaf.dtype}, {leaf.requires_grad})"
            if not isinstance(leaf, _PLAIN):
                raise BatchError(
                    f"{name} in the batch is a {type(leaf).__name__}. A batch may hold tensors, numbers, "
                    "strings and None, in tuples, lists, mappings and dataclasses."
                )
            return leaf

        described = map_nested(describe, dict(sorted({**dict(zip(names, args)), **kwargs}.items())))
        return cls(args, kwargs, tuple(names), tensors, repr(described))

    def call(self, model: Callable[..., Any], tensors: Mapping[str, torch.Tensor]) -> Any:
        """Call the model with other tensors in place of this batch's."""
        named = map_nested(tensors.get, {**dict(zip(self.names, self.args)), **self.kwargs})
        positional = [named.pop(name) for name in self.names]
        return model(*positional, **named)

    @property
    def rows(self) -> int | None:
        """The batch size: the most common length of a first dim."""
        lengths = Counter(tensor.shape[0] for tensor in self.tensors.values() if tensor.ndim)
        return max(lengths, key=lambda rows: (rows > 1, lengths[rows]), default=None)

    def likely_to_vary(self) -> frozenset[DimOf]:
        """Rows and lengths. Features and pixels are taken as fixed until they change."""
        return frozenset(
            (name, dim)
            for name, tensor in self.tensors.items()
            for dim in range(tensor.ndim)
            if dim == 0 or not tensor.is_floating_point() or (dim, tensor.ndim) == (1, 3)
        )

    def symbol_names(self, varying: Collection[DimOf]) -> dict[DimOf, str]:
        """Dims of equal size share a symbol, but the batch size has its own. PyTorch fixes sizes 0 and 1."""
        names: dict[DimOf, str] = {}
        lengths: dict[int, str] = {}
        for name, tensor in self.tensors.items():
            for dim, size in enumerate(tensor.shape):
                if size > 1 and (name, dim) in varying:
                    is_rows = dim == 0 and size == self.rows
                    names[name, dim] = "B" if is_rows else lengths.setdefault(size, f"S{len(lengths) or ''}")
        return names
