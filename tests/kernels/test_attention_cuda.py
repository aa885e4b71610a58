"""CUDA's kernels on `meta`, which checks their arguments with no GPU. tests/gpu checks their values."""

import pytest
import torch

from meshwright.kernels.attention import cuda as kernels


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("kernel", [kernels.CUDNN, kernels.FLASH, kernels.EFFICIENT])
def test_results_have_the_shapes_of_the_operands(kernel, dim):
    with torch.device("meta"):
        q, k, v = (torch.empty(3, 27, heads, dim).half().transpose(1, 2) for heads in (4, 2, 2))
        mask = None if kernel == kernels.FLASH else torch.empty(1, 1, 27, 27).half()
    inputs = [q, k, v, mask] if kernel == kernels.EFFICIENT else [q, k, v]
    call = kernels.prepare(q, k, v, mask, False, 0.2, kernel=kernel)
    out, lse, *drawn = kernels.forward(call, dim)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    for state in (drawn, None):
        grads = kernels.backward(call, out, out, lse, inputs, state)
        assert [grad.shape for grad in grads] == [x.shape for x in inputs]
