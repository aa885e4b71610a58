"""A module that holds several models is filled from several sources, and exports each by itself."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import meshwright as mw
from meshwright.errors import DataError, UsageError
from tests import models


class Pair(nn.Module):
    def __init__(self, policy, reference):
        super().__init__()
        self.policy, self.reference = policy, reference.requires_grad_(False)

    def forward(self, input_ids, labels):
        return (self.policy(input_ids).logits - self.reference(input_ids).logits).square().mean()


def saved_models(folder):
    for name, layers in (("policy", 2), ("reference", 3)):
        models.llama(layers=layers).save_pretrained(folder / name)
    return {name: folder / name for name in ("policy", "reference")}


def empty_pair(lora=False):
    with torch.device("meta"):
        policy = models.llama(layers=2)
        if lora:
            policy = peft.get_peft_model(policy, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        return Pair(policy, models.llama(layers=3))


def train_and_export(weights, out, axis, lora):
    batch = models.tokens()
    model = mw.parallelize(empty_pair(lora), batch, weights=weights, mesh=mw.Mesh(**{axis: 2}), search=False)
    (loss := model(**batch)).backward()
    torch.optim.SGD(model.policy.parameters(), lr=1.0).step()
    mw.export(out, model.policy)
    with torch.no_grad():
        return (
            batch,
            loss.item(),
            model.policy(batch["input_ids"]).logits,
            list(mw.full_state_dict(model.reference)),
        )


@pytest.mark.parametrize(("axis", "lora"), [("fsdp", False), ("pp", False), ("tp", True)])
def test_each_is_filled_and_the_policy_loads_alone(two_ranks, tmp_path, axis, lora):
    weights, load = saved_models(tmp_path), hf.AutoModelForCausalLM.from_pretrained
    batch, loss, logits, names = two_ranks.run(train_and_export, weights, tmp_path / "out", axis, lora)[0]
    plain = Pair(load(weights["policy"]), load(weights["reference"]))
    assert loss == pytest.approx(plain(**batch).item(), rel=1e-5)
    assert names == list(plain.reference.state_dict())
    assert not torch.allclose(plain.policy(batch["input_ids"]).logits, logits)
    tuned = peft.PeftModel.from_pretrained(plain.policy, tmp_path / "out") if lora else load(tmp_path / "out")
    torch.testing.assert_close(tuned(batch["input_ids"]).logits, logits)


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        ({"policy": "policy"}, UsageError, "fills nothing of reference.model.embed_tokens.weight"),
        ({"polcy": "policy"}, UsageError, "'polcy', which is no submodule. The model has policy, reference"),
        ({"policy": "policy", "policy.model": "policy"}, UsageError, "which is inside it"),
        ({"policy": "policy", "reference": "policy"}, DataError, "'reference'.*lack model.layers.2"),
    ],
)
def test_sources_that_do_not_suit_are_refused(tmp_path, sources, error, message):
    saved = saved_models(tmp_path)
    with pytest.raises(error, match=message):
        mw.parallelize(empty_pair(), models.tokens(), weights={k: saved[v] for k, v in sources.items()})
