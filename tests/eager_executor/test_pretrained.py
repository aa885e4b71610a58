"""Pretrained models generate one device's tokens on split weights. These tests download them."""

import copy

import pytest
import torch
import transformers as hf

import meshwright as mw

pytestmark = pytest.mark.full

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": (hf.AutoModelForCausalLM, ["The capital of France is", "def add(a, b):"]),
    "google-t5/t5-small": (
        hf.AutoModelForSeq2SeqLM,
        ["translate English to German: Good day.", "cola: He run."],
    ),
}


def greedy_before_and_after_a_step(name, axis):
    kind, texts = MODELS[name]
    single, tokenizer = (
        kind.from_pretrained(name, dtype=torch.float32),
        hf.AutoTokenizer.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = dict(tokenizer(texts, return_tensors="pt", padding=True, padding_side="left"))
    batch = prompts | {"labels": prompts["input_ids"].masked_fill(prompts["attention_mask"] == 0, -100)}
    for module in single.modules():  # So that both take the same step.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    options = {"mesh": mw.Mesh(**{axis: 2}), "time_budget": 0, "compile": False}
    parallel = mw.parallelize(copy.deepcopy(single).train(), batch, **options)
    tokens = []
    for model in (parallel, single):
        settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        before = model.eval().generate(**prompts, **settings)
        model.train()(**batch).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        tokens.append((before.tolist(), model.eval().generate(**prompts, **settings).tolist()))
    return tokens


@pytest.mark.parametrize("axis", ["fsdp", "tp", "pp"])
@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens(two_ranks, name, axis):
    for ours, theirs in two_ranks.run(greedy_before_and_after_a_step, name, axis):
        assert ours == theirs and ours[0] != ours[1]
