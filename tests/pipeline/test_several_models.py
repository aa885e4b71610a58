"""A policy and a frozen model in one step equal one device, and neither builds its whole logits."""

import pytest
import torch

import meshwright as mw
from meshwright.capture.scopes import blocks_of
from tests import models, post_training

PLANS = {
    "fsdp": {"mesh": mw.Mesh(fsdp=2)},
    "tp": {"mesh": mw.Mesh(tp=2), "hints": {"*.lm_head.weight": ("tp", None), **models.LLAMA_HINTS}},
    "pp": {"mesh": mw.Mesh(pp=2), "microbatches": 2},
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(
    "kind", ["preferences", pytest.param("joined", marks=pytest.mark.full), "distillation"]
)
def test_it_equals_one_device_with_no_whole_logits(kind, name):
    model, batch = post_training.tiny(kind)
    seen = []
    passes = mw.passes.PassManager(
        mw.passes.STANDARD, watch=lambda name, _, after: name == "fuse_attention" and seen.append(after.step)
    )
    plan = mw.plan(model, batch, search=False, passes=passes, recompute="none", **PLANS[name])
    shapes = {value.shape for step in seen for op in step.ops for value in op.outputs}
    assert shapes and not [shape for shape in shapes if shape[2:] == (models.VOCABULARY,)]
    mw.verify(model, batch, plan)


@pytest.mark.parametrize("kind", ["preferences", "distillation"])
def test_a_pipeline_puts_the_layers_side_by_side(kind):
    model, batch = post_training.tiny(kind, layers=4)
    plan = mw.plan(model, batch, mesh=mw.Mesh(pp=2), search=False)
    holders = plan.options.choices.holders
    assert all(len(stages) == 1 for stages in holders.values())
    for tower in ("policy", "reference"):
        assert holders[f"{tower}.model.layers.0.mlp.up_proj.weight"] == (0,)
        assert holders[
            f"{tower}.model.layers.{len(getattr(model, tower).model.layers) - 1}.mlp.up_proj.weight"
        ] == (1,)
        assert holders[f"{tower}.lm_head.weight"] == (1,)


def test_a_model_that_is_called_twice_is_never_held_whole():
    def unsharded_bytes(layers):
        with torch.device("meta"):
            policy, reference = (models.llama(heads=64, kv_heads=64, layers=layers) for _ in range(2))
        batch = dict.fromkeys(("chosen", "rejected"), torch.zeros(64, 2, dtype=torch.long))
        options = {"cluster": "8x8xH100", "mesh": mw.Mesh(fsdp=64), "search": False, "recompute": "none"}
        memory = mw.plan(post_training.Preferences(policy, reference), batch, **options).prediction.memory
        return memory["gathered weights"] + memory["temporaries"]

    assert unsharded_bytes(12) < 1.3 * unsharded_bytes(4)


def test_models_in_a_module_dict_have_their_own_blocks():
    blocks = blocks_of(torch.nn.ModuleDict({"policy": models.llama(), "reference": models.llama()}))
    assert (
        blocks["reference.model.layers.1.mlp"] == "reference.model.layers.1"
        and "policy.lm_head" not in blocks
    )
