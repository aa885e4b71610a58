import torch
from torch import nn

import meshwright as mw


def test_the_parallel_module_hides_none_of_the_models_attributes():
    model = nn.Linear(4, 4)
    names = [
        "state",
        "_state",
        "_inner",
        "_rank",
        "_storage",
        "_loss_scale",
        "_optimizers",
        "_run",
        "_inputs",
    ]
    for name in names:
        setattr(model, name, f"the user's {name}")
    parallel = mw.parallelize(model, torch.ones(2, 4), mesh={"dp": 1})
    assert [getattr(parallel, name) for name in names] == [f"the user's {name}" for name in names]
    added = set(dir(parallel)) - set(dir(nn.Module()))
    assert {name for name in added if not name.startswith(("_meshwright", "__"))} <= {
        "plan",
        "loader",
        "weight",
        "bias",
    }
