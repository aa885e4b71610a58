"""Groups a model's parameters into units, such as one block's, that are gathered and reduced together."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshwright.capture.guards.attributes import Place, tensor_places
from meshwright.capture.scopes import blocks_of
from meshwright.runtime.eager.distribution import Distribution

_SMALL = 1 << 16  # A unit with fewer elements is not worth collectives of its own.


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, with its distributions between steps and in use."""

    name: str
    parameter: Tensor
    stored: Distribution
    in_use: Distribution
    places: tuple[Place, ...]  # Where the model refers to it.

    def dtype_in_use(self, compute_dtype: torch.dtype | None) -> torch.dtype:
        return compute_dtype if compute_dtype and self.parameter.is_floating_point() else self.parameter.dtype


Unit = tuple[Weight, ...]


def units_of(
    model: nn.Module, stored: Mapping[str, Distribution], in_use: Mapping[str, Distribution]
) -> list[Unit]:
    """Returns a unit for each block and for each other module that has parameters, in the model's order.

    Small units that are neighbours are joined.
    """
    places: dict[int, list[Place]] = {}
    for place, tensor in tensor_places(model):
        places.setdefault(id(tensor), []).append(place)
    blocks, by_owner = blocks_of(model), dict[str, list[Weight]]()
    for name, parameter in model.named_parameters():
        module = name.rpartition(".")[0]
        weight = Weight(name, parameter, stored[name], in_use[name], tuple(places[id(parameter)]))
        by_owner.setdefault(blocks.get(module, module), []).append(weight)
    units: list[list[Weight]] = []
    for weights in by_owner.values():
        if units and max(_elements(units[-1]), _elements(weights)) < _SMALL:
            units[-1] += weights
        else:
            units.append(weights)
    return list(map(tuple, units))


def _elements(weights: list[Weight]) -> int:
    return sum(weight.stored.numel for weight in weights)
