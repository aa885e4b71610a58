"""`MaskRecipe`: how to compute an attention mask, so that any tile of it can be built without the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from meshwright.kernels.formula import Formula

QUERY, KEY = 2, 3  # Among the dims of the scores, after batch and heads.
Places = tuple[int | None, ...]  # For each dim of a tensor, the dim of the scores that it lies along.


@dataclass(frozen=True)
class MaskRecipe:
    """An element-wise formula that computes a mask from its *parts*.

    The parts are small tensors, such as positions and padding. None varies along both queries and keys.
    `places` says how each part broadcasts against the scores, which are `[batch, heads, queries, keys]`.
    """

    formula: Formula
    places: tuple[Places, ...]

    def varies_along(self, dim: int) -> bool:
        """Whether some part varies along this dim of the scores."""
        return any(dim in places for places in self.places)

    def operands(self, parts: Sequence[Tensor], queries: slice, keys: slice) -> list[Tensor]:
        """Returns the parts, sliced to one tile. Each has the four dims of the scores, or is a scalar."""
        operands = []
        for part, places in zip(parts, self.places):
            sizes = dict(zip(places, part.shape))
            picks = [pick if dim in sizes else slice(None) for dim, pick in ((QUERY, queries), (KEY, keys))]
            shape = [sizes.get(dim, 1) for dim in range(4)]
            operands.append(part.reshape(shape)[..., picks[0], picks[1]] if places else part)
        return operands

    def tile(self, parts: Sequence[Tensor], queries: slice, keys: slice) -> Tensor:
        """Builds one tile of the mask. It has four dims, of size 1 where it does not vary."""
        (mask,) = self.formula(*self.operands(parts, queries, keys))
        return mask if mask.ndim else mask.view(1, 1, 1, 1)


def built_mask(parts: Sequence[Tensor], recipe: MaskRecipe, first_query: int, queries: int) -> Tensor:
    """Builds the mask for so many `queries` from `first_query` on, against all the keys."""
    return recipe.tile(parts, slice(first_query, first_query + queries), slice(None))
