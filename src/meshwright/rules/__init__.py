"""All that is known about each op. Importing a family's module registers its rules."""

from meshwright.rules import (
    attention,
    contractions,
    experts,
    factories,
    indexing,
    losses,
    matrices,
    normalization,
    pointwise,
    recurrent,
    reductions,
    shapes,
    spatial,
    user,
)

__all__ = [
    "attention",
    "contractions",
    "experts",
    "factories",
    "indexing",
    "losses",
    "matrices",
    "normalization",
    "pointwise",
    "recurrent",
    "reductions",
    "shapes",
    "spatial",
    "user",
]
