"""Rules whose factors and arguments are the batch's symbols, with both rows and length cut unevenly."""

import pytest
import torch
import torch.nn.functional as F
from torch import arange

from tests.models import Lambda, verified_plan
from tests.rules.samples import real

FUNCTIONS = {
    "joined and sliced": lambda h: torch.cat([h, h * 2], 1)[:, h.shape[1] :],
    "joined and folded": lambda h: torch.cat([h, h * 2]).view(2, -1, 6).sum(0),
    "half of the rows": lambda h: h[: h.shape[0] // 2],
    "from the end": lambda h: h[:, -2:].sum(1) + h[-2:].sum((0, 1)),
    "repeated": lambda h: h[:1].repeat(h.shape[0], h.shape[1], 1),
    "counted down": lambda h: h * arange(h.shape[0], 0, -1)[:, None, None],
    "rows as a table": lambda h: F.embedding(arange(h.shape[0] * h.shape[1]).flip(0), h.flatten(0, 1)),
    "rows as classes": lambda h: F.cross_entropy(h[:, 0] @ h[:, 1].T, arange(h.shape[0])),
    "a diagonal": lambda h: (h[:, 0] @ h[:, 1].T)[arange(h.shape[0]), arange(h.shape[0])],
    "length as channels": lambda h: F.interpolate(F.max_pool1d(h, 2), scale_factor=2, mode="linear"),
    "groups": lambda h: F.group_norm(h.mT, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(6)
def test_an_op_on_symbolic_sizes(name):
    model = Lambda(lambda m, x: FUNCTIONS[name](x @ m.weight).sin().sum(), weight=real(6, 6))
    plan = verified_plan(model, (real(5, 4, 6),), {"a": 2, "b": 3}, {"x": ("a", "b", None)})
    assert plan.fallbacks == []
