"""The arguments of a forward call: their names, which of them a program fixes, and which sizes may vary."""

import enum
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from meshwright.decompositions.block_masks import MaskOutline
from meshwright.errors import BatchError, CaptureError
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
_OF_MASK = ".mask_mod."  # In the names of the tensors that a `BlockMask` reads.

DimOf = tuple[str, int]  # A tensor's name and one of its dims.


class OpaqueBatchError(BatchError, CaptureError):
    """A batch holds an object that capture cannot look into."""


@dataclass(frozen=True)
class Batch:
    """The arguments of one forward call, with its tensors indexed by dotted name."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    names: tuple[str, ...]  # The names of the positional arguments.
    tensors: dict[str, torch.Tensor]
    signature: (
        str  # Describes everything but the tensors' sizes and contents. A program is for one signature.
    )
    opaque: tuple[str, ...] = ()  # Describes each object that capture cannot look into, such as a KV cache.
    # FlexAttention's masks, by name. The tensors that they read are among `tensors`.
    masks: Mapping[str, MaskOutline] = field(default_factory=dict)
    module: str = ""  # The path of the submodule that is called, if it is not the model itself.

    @classmethod
    def of_example(cls, model: torch.nn.Module, example: Any) -> "Batch":
        """Reads an example batch: a mapping of keyword arguments, a tuple of arguments, or one tensor."""
        if isinstance(example, Batch):
            return example
        if isinstance(example, Mapping):
            return cls.of_call(model, (), dict(example))
        if isinstance(example, tuple | list | torch.Tensor):
            return cls.of_call(model, (example,) if isinstance(example, torch.Tensor) else tuple(example), {})
        raise BatchError(
            f"The batch is a {type(example).__name__}. Give a mapping of the model's keyword arguments, "
            "or a tuple of its positional ones."
        )

    @classmethod
    def of_call(
        cls, model: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], module: str = ""
    ) -> "Batch":
        """Reads the arguments of a call of the model or a submodule. Raises unless they suit `forward`."""
        model = model.get_submodule(module)
        signature = inspect.signature(model.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BatchError(f"The batch does not suit {type(model).__name__}.forward: {error}.") from None
        names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL][: len(args)]
        names += [f"args.{position}" for position in range(len(args) - len(names))]
        tensors: dict[str, torch.Tensor] = {}
        opaque: list[str] = []
        masks: dict[str, MaskOutline] = {}

        def describe(name: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                tensors[name] = leaf
                return f"tensor({leaf.ndim}, {leaf.dtype}, {leaf.requires_grad})"
            if type(leaf) is BlockMask:
                masks[name], read = MaskOutline.of(leaf)
                return masks[name], [describe(f"{name}{_OF_MASK}{i}", x) for i, x in enumerate(read)]
            if not isinstance(leaf, _PLAIN):
                opaque.append(f"{name} in the batch is a {type(leaf).__name__}")
                return opaque[-1]
            return leaf

        described = map_nested(describe, dict(sorted({**dict(zip(names, args)), **kwargs}.items())))
        return cls(
            args, kwargs, tuple(names), tensors, module + repr(described), tuple(opaque), masks, module
        )

    def check_capturable(self) -> None:
        if self.opaque:
            raise OpaqueBatchError(
                f"{self.opaque[0]}. A captured step takes tensors, numbers, strings and None, in tuples, "
                "lists, mappings and dataclasses."
            )

    def call(self, model: Callable[..., Any], tensors: Mapping[str, torch.Tensor]) -> Any:
        """Calls the model with `tensors` in place of this batch's own."""

        def replaced(name: str, leaf: Any) -> Any:
            if (mask := self.masks.get(name)) is None:
                return tensors.get(name, leaf)
            return mask.fill([tensors[f"{name}{_OF_MASK}{i}"] for i in range(len(mask.mods.dims))])

        named = map_nested(replaced, {**dict(zip(self.names, self.args)), **self.kwargs})
        positional = [named.pop(name) for name in self.names]
        return model(*positional, **named)

    def without_floats(self, on_host: Mapping[str, torch.Tensor | None]) -> "Batch":
        """Returns a batch that traces alike: copies of the tensors `on_host`, and the rest on meta."""
        tensors = {
            name: torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
            if (contents := on_host[name]) is None
            else contents.clone()
            for name, x in self.tensors.items()
        }
        args, kwargs = self.call(lambda *args, **kwargs: (args, kwargs), tensors)
        return replace(self, args=args, kwargs=kwargs, tensors=tensors)

    @property
    def rows(self) -> int | None:
        """The batch size: the most common size of a first dim, and 1 only if there is no larger one."""
        lengths = Counter(x.shape[0] for name, x in self.tensors.items() if x.ndim and _OF_MASK not in name)
        return max(lengths, key=lambda rows: (rows > 1, lengths[rows]), default=None)

    def likely_to_vary(self) -> frozenset[DimOf]:
        """Returns the dims that look like a batch size or a sequence length.

        These are every first dim, every dim of a tensor that is not floating, and the middle dim of a 3-D
        one. Features and pixels are taken as fixed until they change.
        """
        return frozenset(
            (name, dim)
            for name, tensor in self.tensors.items()
            for dim in range(tensor.ndim)
            if dim == 0 or not tensor.is_floating_point() or (dim, tensor.ndim) == (1, 3)
        )

    def symbol_names(self, varying: Collection[DimOf]) -> dict[DimOf, str]:
        """Returns a symbol's name for each varying dim: `B` for the batch size, then `S`, `S1` and so on.

        Other dims of equal size share a symbol. Dims of size 0 or 1 get none, since PyTorch specialises on
        them.
        """
        names: dict[DimOf, str] = {}
        lengths: dict[int, str] = {}
        for name, tensor in self.tensors.items():
            for dim, size in enumerate(tensor.shape):
                if size > 1 and (name, dim) in varying:
                    is_batch_size = dim == 0 and size == self.rows
                    names[name, dim] = (
                        "B" if is_batch_size else lengths.setdefault(size, f"S{len(lengths) or ''}")
                    )
        return names
