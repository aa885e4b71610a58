"""What `mw.export` writes, stock libraries load to the same logits."""

import resource

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import meshwright as mw
from meshwright.errors import DataError, UsageError
from tests import models
from tests.checkpoint.runs import assert_identical


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 11}
    config = hf.MixtralConfig(
        vocab_size=models.VOCABULARY, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    return hf.MixtralForCausalLM(config)


def trained(model, batch, **options):
    model = mw.parallelize(model, batch, **options)
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


@torch.no_grad()
def assert_same_logits(ours, theirs, batch):
    torch.testing.assert_close(ours.eval()(**batch).logits, theirs.eval()(**batch).logits)


def test_transformers_loads_the_same_logits(tmp_path):
    batch = models.tokens()
    model = trained(models.llama(layers=1), batch)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    mw.export(tmp_path, model)
    assert {x.name for x in tmp_path.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_logits(model, loaded, batch)


@pytest.mark.parametrize("build", [mixtral, models.vit], ids=["fused", "renamed"])
def test_files_are_those_of_save_pretrained_in_the_original_dtype(tmp_path, build):
    model = build().bfloat16()
    model.save_pretrained(tmp_path / "theirs")
    batch = models.images() if build is models.vit else models.tokens()
    model = mw.parallelize(model, batch, precision="bf16")
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    mw.export(tmp_path / "ours", model)
    ours, theirs = (tmp_path / name for name in ("ours", "theirs"))
    assert_identical(load_file(ours / "model.safetensors"), load_file(theirs / "model.safetensors"))
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()


def test_peft_loads_the_adapters(tmp_path):
    batch, base = models.tokens(), models.llama(layers=1)
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], modules_to_save=["input_layernorm"])
    model = trained(peft.get_peft_model(base, config), batch)
    mw.export(tmp_path / "tuned", model)
    assert len(load_file(tmp_path / "tuned" / "adapter_model.safetensors")) == 5
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_same_logits(model, peft.PeftModel.from_pretrained(base, tmp_path / "tuned"), batch)
    model.get_parameter("base_model.model.model.norm.weight").requires_grad_()
    with pytest.raises(DataError, match=r"model\.norm\.weight is trained"):
        mw.export(tmp_path / "tuned", model)


def test_an_export_survives_odd_settings_and_names_an_earlier_adapter(tmp_path):
    model = mw.parallelize(models.llama(layers=1), models.tokens())
    model.generation_config.temperature = 0.9  # With no do_sample, as in many published models.
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="earlier model's adapter_config"):
        mw.export(tmp_path, model)
    assert hf.GenerationConfig.from_pretrained(tmp_path).temperature == 0.9


def test_a_failed_export_leaves_the_last_one(tmp_path):
    with pytest.raises(UsageError, match=r"mw\.export takes"):
        mw.export(tmp_path, models.MLP())
    first, second = (mw.parallelize(models.MLP(hidden=50_000), models.pairs()) for _ in range(2))
    mw.export(tmp_path, first)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(DataError, match="File too large"):
            mw.export(tmp_path, second)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [x.name for x in tmp_path.iterdir()] == ["model.safetensors"]
    assert_identical(load_file(tmp_path / "model.safetensors"), mw.full_state_dict(first))
