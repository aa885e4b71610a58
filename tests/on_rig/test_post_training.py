"""DPO and distillation on CUDA's code paths."""

import copy

import pytest

import meshwright as mw
from tests import post_training
from tests.gpu.twins import assert_close, gradients
from tests.pipeline.test_several_models import PLANS


def compare(kind, name):
    single, batch = post_training.tiny(kind)
    single, batch = single.cuda(), {key: ids.cuda() for key, ids in batch.items()}
    parallel = mw.parallelize(copy.deepcopy(single), batch, search=False, compile=False, **PLANS[name])
    losses = [model(**batch) for model in (parallel, single)]
    for loss in losses:
        loss.backward()
    assert_close(*({"loss": loss} for loss in losses), 1e-5)
    trained = {path: p.grad for path, p in single.named_parameters() if p.requires_grad}
    assert_close(gradients(parallel), trained, 1e-4)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("kind", ["preferences", "distillation"])
def test_a_step_equals_one_device(rig, kind, name):
    rig(2).run(compare, kind, name)
