"""FlexAttention is split by batch and heads, and its mods see the global indices."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)
from transformers import AutoModelForCausalLM, LlamaConfig

import meshwright as mw
from tests.training.decoder import counting_captures

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")
HINTS = {"[qkv].weight": ("tp", None), "out.weight": (None, "tp")}


class Attention(nn.Module):
    """`attend` takes the model, the queries, keys and values, and each token's document."""

    def __init__(self, attend, kv_heads=2):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(6, 3 * heads, bias=False) for heads in (4, kv_heads, kv_heads))
        self.out, self.attend = nn.Linear(12, 2), attend
        self.slopes, self.table = nn.Parameter(torch.rand(4)), nn.Parameter(torch.randn(16, 4))

    def forward(self, x, documents):
        q, k, v = (layer(x).unflatten(2, (-1, 3)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(self.attend(self, q, k, v, documents).transpose(1, 2).flatten(2)).square().mean()


def batch(rows=3, length=5):
    return torch.randn(rows, length, 6), torch.randint(2, (rows, length))


def causal(b, h, query, key):
    return query >= key


def by_documents(m, q, k, v, documents):
    def score_mod(score, b, h, query, key):
        score += m.slopes[h] * (key - query) / q.shape[2] + m.table[query - key, h]
        return score * (1 + b + h / 2) + documents[b][key] * m.slopes.exp()[3 - h]

    def same_document(b, h, query, key):
        return (documents[b, query] == documents[b, key]) & (query + b + h != 2)  # Some queries see no key.

    mask = create_block_mask(and_masks(causal, same_document), *q.shape[:3], k.shape[2], "cpu")
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)


def with_statistics(m, q, k, v, documents):
    bias = (q[..., :1] * k[:, :1, None, :, 0]).tanh()

    def score_mod(score, b, h, query, key):
        return torch.where(key > 1, score, bias[b][h][query, key]) + m.table.T[h].softmax(0)[key]

    request = AuxRequest(lse=True, max_scores=m.training)  # On a CPU, PyTorch's own has no maxima.
    out, (lse, top) = flex_attention(q, k, v, score_mod, scale=0.3, enable_gqa=True, return_aux=request)
    return out * (lse if top is None else lse - top).unsqueeze(-1)


COMPILED = torch.compile(flex_attention, backend="eager")
PREBUILT = create_block_mask(lambda b, h, query, key: query + h >= key, None, 4, 5, 5, "cpu", BLOCK_SIZE=2)


def prebuilt(m, q, k, v, documents):
    return COMPILED(q, k, v, block_mask=PREBUILT, enable_gqa=True)


@pytest.mark.parametrize("attend", [by_documents, with_statistics, prebuilt])
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.sampled(5)
def test_the_loss_is_that_of_pytorchs_own_function(attend, eager):
    single, example = Attention(attend).eval(), batch()
    with torch.no_grad():
        torch.testing.assert_close(
            mw.parallelize(copy.deepcopy(single), example, eager=eager)(*example), single(*example)
        )


@pytest.mark.parametrize("kv_heads", [2, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "attend",
    [
        by_documents,
        pytest.param(with_statistics, marks=pytest.mark.full),
        pytest.param(prebuilt, marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("eager", [False, True])
def test_shards_give_the_results_of_one_device(attend, eager, kv_heads):
    model, example = Attention(attend, kv_heads), batch()
    hints = HINTS if kv_heads > 1 else {"q.weight": ("tp", None)}
    plan = mw.plan(model, example, mesh=mw.Mesh(fsdp=2, tp=2), hints=hints, search=False, eager=eager)
    assert not plan.fallbacks
    assert not [each for each in plan.collectives if each.op == "all_to_all"]
    mw.verify(model, example, plan)


@pytest.mark.full
@pytest.mark.parametrize("attend", [by_documents, with_statistics, prebuilt])
def test_microbatches_see_the_global_rows(attend):
    model, example = Attention(attend), batch(5, 5)
    mw.verify(model, example, mw.plan(model, example, mesh=mw.Mesh(pp=2, dp=2), microbatches=2, eager=False))


def test_new_sizes_take_no_capture():
    single = Attention(by_documents)
    parallel, given = mw.parallelize(copy.deepcopy(single), batch(), eager=False), batch(2, 7)
    with counting_captures() as compile_step, torch.no_grad():
        expected = single(*given)
        with torch.enable_grad():
            torch.testing.assert_close(parallel(*given), expected)
    assert compile_step.call_count == 0


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_mask_in_the_batch_may_change_without_a_capture(eager):
    def with_mask():
        x, documents = batch(4, 6)
        mask = create_block_mask(
            lambda b, h, i, j: documents[b, i] == documents[b, j], 4, None, 6, 6, "cpu", 2
        )
        return x, mask

    single = Attention(lambda m, q, k, v, mask: flex_attention(q, k, v, block_mask=mask, enable_gqa=True))
    example, given = with_mask(), with_mask()
    mw.verify(single, given, mw.plan(single, example, mesh=mw.Mesh(pp=2, dp=2), microbatches=2, eager=eager))
    parallel = mw.parallelize(copy.deepcopy(single), example, eager=eager)
    with torch.no_grad():
        expected = single(*given)
    with counting_captures() as compile_step:
        torch.testing.assert_close(parallel(*given), expected)
    assert compile_step.call_count == 0


def test_blocks_that_a_mask_does_not_list_are_hidden():
    diagonal = BlockMask.from_kv_blocks(
        torch.ones(3).int(), torch.arange(3).int()[:, None].repeat(1, 3), BLOCK_SIZE=2
    )
    dense = torch.block_diag(*torch.ones(3, 2, 2)).bool()
    single = Attention(lambda m, q, k, v, _: nn.functional.scaled_dot_product_attention(q, k, v, dense), 4)
    model, example = copy.deepcopy(single), batch(3, 6)
    model.attend = lambda m, q, k, v, _: COMPILED(q, k, v, block_mask=diagonal)
    torch.testing.assert_close(mw.parallelize(model, example, eager=False)(*example), single(*example))


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{"mesh": {"fsdp": 2, "tp": 2}}, {"mesh": {"pp": 2}, "microbatches": 2}], ids=str
)
@pytest.mark.parametrize("eager", [False, True])
def test_transformers_flex_attention_trains_as_its_sdpa_does(options, eager):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    flex, sdpa = (
        AutoModelForCausalLM.from_config(
            LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes), attn_implementation=kind
        )
        for kind in ("flex_attention", "sdpa")
    )
    sdpa.load_state_dict(flex.state_dict())
    ids = torch.randint(20, (4, 6))
    example = {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": torch.arange(6) < torch.tensor([[6], [3], [5], [2]]),
    }
    mw.verify(flex, example, mw.plan(flex, example, eager=eager, **options))
    parallel = mw.parallelize(flex, example, eager=eager)
    for model in (parallel, sdpa):
        model(**example).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (parallel, sdpa)))
