"""Unmodified transformers equal one device in the simulator, with the layouts and collectives one expects."""

import copy
from collections import Counter

import peft
import pytest
import torch
import transformers as hf

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from tests import models
from tests.models import (
    COLUMN,
    LLAMA_HINTS,
    ROW,
    TRANSFORMERS,
    Lambda,
    llama,
    plain_plan,
    randomised,
    tokens,
    verified_plan,
)
from tests.training.decoder import counting_captures

# For each model, a weight with no hint that must follow its block's hints, and the layout that it must take.
FOLLOWERS = {
    "llama": ("model.layers.1.self_attn.o_proj.weight", ROW),
    "gpt2": ("transformer.h.1.attn.c_proj.weight", COLUMN),
    "bert": ("bert.encoder.layer.1.attention.output.dense.weight", ROW),
    "t5": ("decoder.block.1.layer.1.EncDecAttention.o.weight", ROW),
    "vit": ("vit.layers.1.attention.o_proj.weight", ROW),
}
CASES = [
    ("llama", {"dp": 2}, True),
    ("llama", {"fsdp": 2, "tp": 3}, False),
    ("llama", {"dp": 2, "tp": 2}, True),
    ("gpt2", {"fsdp": 3}, False),
    ("gpt2", {"dp": 2, "tp": 3}, True),
    ("bert", {"tp": 2}, False),
    ("bert", {"fsdp": 2, "tp": 3}, True),
    ("t5", {"dp": 2, "tp": 3}, False),
    ("t5", {"fsdp": 2, "tp": 2}, True),
    ("vit", {"dp": 2, "fsdp": 2}, False),
    ("vit", {"fsdp": 2, "tp": 3}, False),
]


def traffic(plan, within=""):
    """How many collectives of each kind a step runs inside the modules whose paths contain `within`."""
    counts = Counter()
    for collective in plan.collectives:
        if within in collective.module:
            counts[collective.op] += collective.count
    return dict(counts)


@pytest.mark.parametrize(("name", "mesh", "padded"), CASES, ids=str)
@pytest.mark.sampled(2)
def test_equals_one_device(name, mesh, padded):
    build, make_batch, hints = TRANSFORMERS[name]
    batch = make_batch(padded=padded)
    plan = verified_plan(randomised(build()), batch, mesh, hints if "tp" in mesh else None, search=False)
    assert not plan.fallbacks
    rows = tuple(axis for axis in mesh if axis != "tp")
    assert plan.layout(next(iter(batch)))[0] == (rows if len(rows) > 1 else next(iter(rows), None))
    follower, layout = FOLLOWERS[name]
    assert plan.layout(follower) == (layout if "tp" in mesh else (None, None))
    if "fsdp" in mesh:
        assert {c.op for c in plan.collectives if "fsdp" in c.axes} >= {"all_gather", "reduce_scatter"}


def test_two_hints_give_megatron():
    plan = verified_plan(randomised(llama()), tokens(), {"tp": 2}, LLAMA_HINTS, search=False)
    for layer in ("model.layers.0", "model.layers.1"):
        for name in (
            "self_attn.q_proj",
            "self_attn.k_proj",
            "self_attn.v_proj",
            "mlp.gate_proj",
            "mlp.up_proj",
        ):
            assert plan.layout(f"{layer}.{name}.weight") == COLUMN
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            assert plan.layout(f"{layer}.{name}.weight") == ROW
    # One for attention and one for the MLP, in each direction, of one hidden state each.
    assert traffic(plan) == {"all_reduce": 2 * 4}
    assert {collective.bytes for collective in plan.collectives} == {5 * 7 * 24 * 4}


def test_a_split_vocabulary_never_gathers_logits_or_its_tied_table():
    ids = torch.arange(35).view(5, 7) % 13  # A target on every shard's edge.
    model, hints = randomised(llama(vocabulary=13, layers=1)), {"lm_head.weight": COLUMN}
    plan = verified_plan(model, {"input_ids": ids, "labels": ids}, {"tp": 4}, hints, search=False)
    assert plan.layout("model.embed_tokens.weight") == COLUMN
    assert plan.layout("lm_head") == (None, None, "tp")
    assert set(traffic(plan)) == {"all_reduce"}
    assert {collective.bytes for collective in plan.collectives} == {35 * 4, 35 * 24 * 4}


def test_a_hint_on_layer_outputs_gives_sequence_parallelism():
    hints = {**LLAMA_HINTS, "model.layers.?": ("dp", "tp", None)}
    plan = verified_plan(randomised(llama()), tokens(padded=True), {"dp": 2, "tp": 2}, hints, search=False)
    assert plan.layout("model.layers.1.input_layernorm") == ("dp", "tp", None)
    assert plan.layout("model.layers.1.mlp.down_proj.weight") == ROW
    large = [c for c in plan.collectives if c.axes == ("tp",) and "layers" in c.module and c.bytes > 24 * 4]
    assert {collective.op for collective in large} == {"all_gather", "reduce_scatter"}


def test_tp_needs_no_hints():
    plan = verified_plan(randomised(llama()), tokens(), {"tp": 2})
    assert plan.layout("model.layers.1.self_attn.q_proj.weight") == COLUMN
    assert plan.layout("model.layers.1.mlp.down_proj.weight") == ROW
    assert plan.layout("input_ids") == (None, None)


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (8, 2), (6, 3)])
def test_heads_that_do_not_divide_among_the_ranks(heads, kv_heads):
    model = randomised(llama(heads, kv_heads, layers=1))
    plan = verified_plan(model, tokens(), {"tp": 4}, LLAMA_HINTS, search=False)
    assert plan.layout("model.layers.0.self_attn.o_proj.weight") == ROW
    assert not plan.fallbacks


@pytest.mark.parametrize(
    ("build", "hints"),
    [
        (models.gpt2, {"*.c_attn.weight": ROW, "*.c_fc.weight": ROW}),
        (models.phi3, {"*.qkv_proj.weight": COLUMN, "*.gate_up_proj.weight": COLUMN}),
    ],
    ids=["gpt2", "phi3"],
)
def test_fused_projections_gather_no_activations(build, hints):
    plan = verified_plan(randomised(build()), tokens(), {"tp": 2}, hints, search=False)
    assert traffic(plan) == {"all_reduce": 2 * 4}


def test_lora_on_column_and_row_split_layers():
    adapters = peft.LoraConfig(r=3, target_modules=["q_proj", "o_proj", "up_proj", "down_proj"])
    model = randomised(peft.get_peft_model(llama(layers=1), adapters))
    hints = {"*.q_proj.base_layer.weight": COLUMN, "*.up_proj.base_layer.weight": COLUMN}
    plan = verified_plan(model, tokens(), {"dp": 2, "tp": 2}, hints, search=False)
    mlp = "base_model.model.model.layers.0.mlp"
    assert plan.layout(f"{mlp}.up_proj.lora_B.default.weight") == COLUMN
    assert plan.layout(f"{mlp}.down_proj.lora_A.default.weight") == ROW


def test_the_models_own_checkpointing_with_dropout_and_a_frozen_layer():
    model = randomised(llama(attention_dropout=0.3))
    model.gradient_checkpointing_enable()
    model.model.layers[0].requires_grad_(False)
    plan = verified_plan(model, tokens(), {"fsdp": 2, "tp": 2}, LLAMA_HINTS, search=False)
    assert not plan.fallbacks


@pytest.mark.parametrize("ranks", [3, 5])
def test_the_loss_is_no_mean_of_means(ranks):
    counted = torch.arange(12) <= torch.tensor([[1], [2], [7], [11], [0]])
    batch = tokens(length=12)
    batch["labels"].masked_fill_(~counted, -100)
    assert verified_plan(randomised(llama(layers=1)), batch, {"dp": ranks}).layout("labels") == ("dp", None)
    masked_mean = Lambda(lambda m, x, mask: ((x * m.w).square() * mask).sum() / mask.sum(), w=torch.randn(12))
    assert verified_plan(masked_mean, (torch.randn(5, 12), counted), {"dp": ranks}).layout("x") == (
        "dp",
        None,
    )


def test_a_repeated_block_is_held_once():
    def ops_held_and_run(layers):
        with torch.device("meta"):
            model, batch = llama(layers=layers), tokens()
        options = plain_plan(model, batch, {"fsdp": 2, "tp": 2}, LLAMA_HINTS).options
        step = compile_step(model, Batch.of_example(model, batch), options, Request())
        return sum(len(function.ops) for function in step.network.program.functions), len(step.program.ops)

    (held, run), (held_deep, run_deep) = ops_held_and_run(3), ops_held_and_run(6)
    assert held_deep == held
    assert run_deep > 1.5 * run


def test_a_real_model_past_its_sliding_window_and_under_no_grad():
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MistralConfig(vocab_size=models.VOCABULARY, num_hidden_layers=1, sliding_window=8, **sizes)
    single = randomised(hf.MistralForCausalLM(config))
    parallel = mw.parallelize(copy.deepcopy(single), tokens(length=4))
    for batch, captures in ((tokens(3, 5), 0), (tokens(3, 20), 1), (tokens(4, 6), 0)):
        with counting_captures() as compile_step:
            ours, theirs = parallel(**batch), single(**batch)
        assert compile_step.call_count == captures
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours.loss, theirs.loss)
    with torch.no_grad():
        torch.testing.assert_close(parallel(**batch).logits, theirs.logits)
