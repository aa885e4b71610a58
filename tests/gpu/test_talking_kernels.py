"""The kernels of `ep` and `cp` on a GPU, against the same work in fp64."""

import copy

import pytest
import torch

import meshwright as mw
from meshwright.ir.program import Op, Value
from meshwright.kernels.attention.masks import KEY, QUERY, MaskRecipe
from meshwright.kernels.attention.sdpa import attention, attention_backward
from meshwright.kernels.attention.tiled import tiled_attention, tiled_attention_backward
from meshwright.kernels.formula import Formula
from meshwright.kernels.moe import grouped
from meshwright.verification.simulator import Simulator
from meshwright.verification.verify import TOLERANCES
from tests.gpu.twins import assert_close, gradients
from tests.models import randomised, tokens
from tests.sharding.test_experts import mixtral
from tests.sharding.test_sequence import MASKS


@pytest.mark.parametrize("is_transposed", [False, True])
def test_grouped_products_with_empty_and_odd_runs(is_transposed):
    ends = torch.tensor([0, 3, 3, 24, 37, 37], dtype=torch.int32, device="cuda")
    rows, grad, weights = (
        torch.randn(s, device="cuda").bfloat16() for s in ((37, 16), (37, 24), (6, 16, 24))
    )
    weights = weights.mT.contiguous().mT if is_transposed else weights
    assert grouped._has_grouped_kernel(rows, grad, weights)

    def results(dtype):
        torch.full((6, 16, 24), torch.nan, dtype=dtype, device="cuda")  # Memory that a result may reuse.
        outer = grouped.grouped_outer_sum(rows.to(dtype), grad.to(dtype), ends)
        return {"outer": outer, "product": grouped.grouped_product(rows.to(dtype), weights.to(dtype), ends)}

    assert_close(results(torch.bfloat16), results(torch.float64), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_mixture_of_experts_trains(precision):
    single = randomised(mixtral(experts=2, inner=24, experts_implementation="eager")).cuda()
    batch = {name: x.cuda() for name, x in tokens(4, 19).items()}
    parallel = mw.parallelize(copy.deepcopy(single), batch, precision=precision, compile=False)
    for model in (single, parallel):
        model(**batch).loss.backward()
    expected = {name: p.grad for name, p in single.named_parameters()}
    assert_close(gradients(parallel), expected, TOLERANCES[torch.bfloat16 if precision else torch.float32])


def left_padded(length):
    """Causal, with the first keys later than every query."""
    queries, keys, mask = (Value((), torch.int64) for _ in range(3))
    compare = Op(torch.ops.aten.le.Tensor, {"self": keys, "other": queries}, (mask,))
    recipe = MaskRecipe(Formula.of([queries, keys], [compare], [mask]), ((QUERY,), (KEY,)))
    steps = torch.arange(length, device="cuda")
    return {"parts": [steps, steps.masked_fill(steps < 70, length)], "recipe": recipe}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "name", ["none", "causal", "causal, with other value features", "rows that see no key"]
)
def test_a_ring_of_three_in_one_process(name, dtype):
    length, mesh, options = 301, mw.Mesh(cp=3), MASKS[name]
    how = {"causal": "is_causal" in options, "scale": 0.2}
    if "rule" in options:
        how |= left_padded(length)
    sizes = [(4, 32), (2, 32), (2, 16 if "value_dim" in options else 32)]
    q, k, v, grad = (
        torch.randn(2, heads, length, dim, device="cuda").to(dtype)
        for heads, dim in (*sizes, (4, sizes[2][1]))
    )
    wide = [x.double() for x in (q, k, v)]
    out, lse = attention(*wide, None, **how)
    expected = out, *attention_backward(grad.double(), *wide, None, out, lse, mask_grad=False, **how)

    def run(rank):
        own_grad, *own = (x.chunk(3, 2)[rank.number] for x in (grad, q, k, v))
        ring = {**how, "length": length, "pieces": 6, "axes": ("cp",), "rank": rank}
        results = tiled_attention(*own, **ring)
        return results[0], *tiled_attention_backward(own_grad, *own, *results, **ring)

    found = [torch.cat(shards, 2) for shards in zip(*map(Simulator(mesh).run(run).get, mesh))]
    assert_close(dict(enumerate(found)), dict(enumerate(expected)), TOLERANCES[dtype])
