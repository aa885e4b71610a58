"""What real ranks run in the tests of loading, apart so that they import no transformers."""

import torch

import meshwright as mw
from tests.checkpoint.runs import Model, listed, parallel


def from_meta(mesh, options):
    """Memory that nothing writes holds NaN, and each rank has its own seed."""
    torch.manual_seed(torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
    with torch.device("meta"):
        model = Model(blocks=1)
    torch.use_deterministic_algorithms(True)
    try:
        model = parallel(model, mesh, **options)
    finally:
        torch.use_deterministic_algorithms(False)
    assert model.head.weight is model.embed.weight
    return listed(mw.full_state_dict(model))
