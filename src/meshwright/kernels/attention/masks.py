"""An attention mask as a recipe, from which any tile of it can be built."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from meshwright.kernels.formula import Formula

QUERY, KEY = 2, 3  # Among the dims of the scores, after batch and heads.
Places = tuple[int | None, ...]  # For each dim of a tensor, the dim of the scores that it lies along.


@dataclass(frozen=True)
class MaskRecipe:
    """A formula over *parts*, such as positions and padding, none of which has both queries and keys."""

    formula: Formula
    places: tuple[Places, ...]

    def varies_along(self, dim: int) -> bool:
        return any(dim in places for places in self.places)

    def operands(self, parts: Sequence[Tensor], queries: slice, keys: slice) -> list[Tensor]:
        """Those of the formula, for one tile. Each has the four dims of the scores, or none."""
        operands = []
        for part, places in zip(parts, self.places):
            sizes = dict(zip(places, part.shape))
            picks = [pick if dim in sizes else slice(None) for dim, pick in ((QUERY, queries), (KEY, keys))]
            shape = [sizes.get(dim, 1) for dim in range(4)]
            operands.append(part.reshape(shape)[..., picks[0], picks[1]] if places else part)
        return operands

    def tile(self, parts: Sequence[Tensor], queries: slice, keys: slice) -> Tensor:
        """It has four dims, of size 1 where it does not vary."""
        (mask,) = self.formula(*self.operands(parts, queries, keys))
        return mask if mask.ndim else mask.view(1, 1, 1, 1)


def built_mask(parts: Sequence[Tensor], recipe: MaskRecipe, first_query: int, queries: int) -> Tensor:
    """The mask of a run of queries against all keys."""
    return recipe.tile(parts, slice(first_query, first_query + queries), slice(None))
