"""The bytes of a trained parameter, by formula and in compiled plans."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.cost import memory
from meshwright.cost.parameters import OPTIMIZERS, Precision, parameter_bytes

MIXED = Precision.of(torch.bfloat16, is_mixed=True)


@pytest.mark.parametrize(
    ("precision", "optimizer", "zero", "replicas", "expected"),
    [
        (Precision.of(torch.float32), "adamw", 0, 4, 16),
        (Precision.of(torch.bfloat16), "sgd", 0, 4, 4),
        (MIXED, "adamw", 0, 4, 16),
        (MIXED, "adamw", 1, 4, 12 / 4 + 2 + 4),
        (MIXED, "adamw", 2, 4, 16 / 4 + 2),
        (MIXED, "adamw", 2, 1, 16),  # With one replica, ZeRO shards nothing and gathers no copy.
    ],
)
def test_bytes_per_element_while_gradients_accumulate(precision, optimizer, zero, replicas, expected):
    found = parameter_bytes(precision, OPTIMIZERS[optimizer], zero, replicas)
    assert found.resting + found.accumulated_gradient == expected


@pytest.mark.parametrize("zero", [0, 1])
def test_a_compiled_plan_holds_what_the_formula_says(zero):
    with torch.device("meta"):
        model, batch = nn.Linear(256, 256, bias=False), (torch.empty(8, 256),)
    options = {"cluster": "1x4xH100", "mesh": mw.Mesh(dp=4), "precision": "bf16", "search": False}
    held = mw.plan(model, batch, zero=zero, **options).prediction.memory
    per_element = parameter_bytes(MIXED, OPTIMIZERS["adamw"], zero, replicas=4)
    assert held[memory.WEIGHTS] == per_element.weight * 256**2
    assert held[memory.OPTIMIZER] == per_element.optimizer_state * 256**2
