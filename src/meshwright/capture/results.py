"""The result of a forward call: which tensor is the loss, which are gathered, and which are withheld.

Gathering an output such as the logits is expensive, so a training call returns only the loss, other scalars
and the outputs that the user asked for.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from meshwright import torch_internals as internals
from meshwright.errors import PlanError, UsageError
from meshwright.ir.sizes import Bindings, Shape, Size, evaluate, evaluate_shape
from meshwright.trees import has_attributes, is_record, map_nested, named_tensors

ALL_OUTPUTS = "*"  # Among the names of the wanted outputs, it stands for every one.


class ResultSlot:
    """A placeholder in a `Template` for a tensor, or for a number that depends on the batch's sizes.

    For a number, `dtype` is None and `shape` holds just its expression.
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: torch.dtype | None) -> None:
        self.shape, self.dtype = shape, dtype


class Withheld(torch.Tensor):
    """Stands for a tensor that was never gathered. It has a shape and a dtype, and any use raises."""

    __torch_function__ = internals.NO_TORCH_FUNCTION
    advice: str

    @staticmethod
    def make(advice: str, shape: Shape, dtype: torch.dtype) -> "Withheld":
        tensor = internals.stand_in(Withheld, shape, None, dtype, torch.device("cpu"))
        tensor.advice = advice
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<withheld tensor of shape {list(self.shape)}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(self.advice)

    tolist = numpy = backward = __array__ = __reduce_ex__ = _refuse

    def __deepcopy__(self, memo: Any) -> "Withheld":
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = internals.pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, Withheld))._refuse()


def withheld_output(name: str, shape: Shape, dtype: torch.dtype) -> Withheld:
    """Returns what a training call gives in place of a large output."""
    field = name.split(".")[0]
    advice = (
        f"A training call does not gather {field!r}. Pass outputs=[{field!r}] to mw.parallelize or mw.plan, "
        "or call the model under torch.no_grad()."
    )
    return Withheld.make(advice, shape, dtype)


def _opens(item: Any) -> bool:
    return is_record(item) or has_attributes(item)


def result_tensors(result: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors in a model's result, by dotted name. A bare tensor has the empty name."""
    return named_tensors(result, _opens)


def loss_name(tensors: Mapping[str, torch.Tensor], wanted: Collection[str] | None) -> str | None:
    """Returns the name of the loss: "loss" if there is one, "" if the result is a bare scalar, or None.

    The only floating scalar of a tuple or list is its loss too, but only if `wanted` is empty and not None.
    Nothing else says that the caller trains on that scalar alone, and has no use for the other outputs.
    """
    if "loss" in tensors:
        return "loss"
    if "" in tensors:
        return "" if tensors[""].ndim == 0 else None
    scalars = [name for name, x in tensors.items() if name.isdigit() and not x.ndim and x.is_floating_point()]
    return scalars[0] if len(scalars) == 1 and wanted is not None and not wanted else None


def returned_names(
    tensors: Mapping[str, torch.Tensor], wanted: Collection[str] | None, training: bool
) -> list[str]:
    """Returns the names of the tensors that a call gathers and returns.

    In training these are the loss, the scalars and those in `wanted`. In evaluation, or with no loss, they
    are all of them.
    """
    loss, wanted = loss_name(tensors, wanted), wanted or ()
    if not training or loss is None or ALL_OUTPUTS in wanted:
        return list(tensors)
    asked = [name for name in tensors if any(f"{name}.".startswith(f"{want}.") for want in wanted)]
    for want in wanted:
        if not any(f"{name}.".startswith(f"{want}.") for name in asked):
            known = ", ".join(dict.fromkeys(name.split(".")[0] for name in tensors))
            raise PlanError(f"outputs names {want!r}, which the model does not return. It returns {known}.")
    return [name for name, tensor in tensors.items() if name == loss or name in asked or _is_scalar(tensor)]


def _is_scalar(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) and size == 1 for size in tensor.shape)


@dataclass(frozen=True)
class Template:
    """The structure of a model's result, with a `ResultSlot` for each tensor and symbolic number."""

    skeleton: Any

    @classmethod
    def of(cls, result: Any, size_of: Callable[[Any], Size]) -> "Template":
        """Returns the template of a traced result. `size_of` converts traced sizes to the program's."""

        def slot(name: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return ResultSlot(tuple(map(size_of, leaf.shape)), leaf.dtype)
            if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
                return ResultSlot((size_of(leaf),), None)
            return leaf

        return cls(map_nested(slot, result, _opens))

    def fill(self, tensors: Mapping[str, torch.Tensor], sizes: Bindings) -> Any:
        """Returns a result with a step's real outputs, and a `Withheld` for each one not in `tensors`."""

        def contents(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, ResultSlot):
                return leaf
            if leaf.dtype is None:
                return evaluate(leaf.shape[0], sizes)
            if name in tensors:
                return tensors[name]
            return withheld_output(name, evaluate_shape(leaf.shape, sizes), leaf.dtype)

        return map_nested(contents, self.skeleton, _opens)
