"""The eager executor on CUDA's code paths."""

import copy

import pytest

import meshwright as mw
from tests.gpu.twins import assert_close, gradients
from tests.models import llama, randomised, tokens
from tests.rig import counting


def second_step(model, batch):
    """Its loss, and how often the host waits in it."""
    for _ in range(2):
        model.zero_grad()
        with counting() as counts:
            (loss := model(**batch).loss).backward()
    return {"loss": loss}, counts.host_waits.total()


def extra_waits_of_a_llama_step(mesh):
    """Beyond one device's, for a batch on the host and on the GPU, once the results have been compared."""
    single, on_host = randomised(llama(use_cache=False)).cuda(), tokens(5, 9, padded=True)
    on_gpu = {name: x.cuda() for name, x in on_host.items()}
    parallel = mw.parallelize(copy.deepcopy(single), on_host, mesh=mw.Mesh(**mesh), eager=True, time_budget=0)
    (expected, own_waits), extra = second_step(single, on_gpu), []
    for batch in (on_host, on_gpu):
        loss, waits = second_step(parallel, batch)
        assert_close(loss, expected, 1e-5)
        assert_close(gradients(parallel), {name: p.grad for name, p in single.named_parameters()}, 1e-4)
        extra.append(waits - own_waits)
    return extra


@pytest.mark.parametrize("mesh", [{"fsdp": 2}, {"tp": 2}], ids=str)
def test_a_step_equals_one_device_and_waits_only_to_compare_a_batch_that_is_on_the_gpu(rig, mesh):
    assert rig(2).run(extra_waits_of_a_llama_step, mesh) == [[0, 1]] * 2
