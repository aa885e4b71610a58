"""Packed sequences on CUDA's path, where their lengths are on the host and their rows are not."""

import copy

import pytest
import torch

import meshwright as mw
from tests.capture.test_packed_sequences import MODELS, batch


def check_a_step(name):
    torch.manual_seed(0)
    single, example = MODELS[name](), batch(2, 4, 1, 3)
    on_gpu = tuple(x.cuda() for x in example)
    options = {"mesh": mw.Mesh(fsdp=2), "search": False, "compile": False, "eager": False}
    parallel = mw.parallelize(copy.deepcopy(single).cuda(), on_gpu, **options)
    ours, theirs = parallel(*on_gpu), single(*example)
    torch.testing.assert_close(ours.cpu(), theirs)
    ours.backward()
    theirs.backward()
    grads = [p.grad.full_tensor().cpu() for p in parallel.parameters()]
    torch.testing.assert_close(grads, [p.grad for p in single.parameters()])


@pytest.mark.full
@pytest.mark.parametrize("name", ["lstm", "rebuilt"])
def test_a_step_equals_the_cpus(rig, name):
    rig(2).run(check_a_step, name)
