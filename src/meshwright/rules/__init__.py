"""All that is known about each op. Importing a family's module registers its rules."""

from meshwright.rules import (
    attention,
    attention_dropout,
    attention_rule,
    contractions,
    experts,
    factories,
    indexing,
    matrices,
    normalization,
    pointwise,
    reductions,
    shapes,
    spatial,
)

__all__ = [
    "attention",
    "attention_dropout",
    "attention_rule",
    "contractions",
    "experts",
    "factories",
    "indexing",
    "matrices",
    "normalization",
    "pointwise",
    "reductions",
    "shapes",
    "spatial",
]
