"""Unmodified mixtures of experts equal one device, and `ep` moves tokens, not weights."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import use_experts_implementation

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from meshwright.cost.pricing import Pricer
from meshwright.errors import MeshError, PlanError
from meshwright.kernels.moe.experts import EXPERTS
from meshwright.sharding.experts import expert_count
from meshwright.verification import reference as comparison
from meshwright.verification.simulator import Simulator
from tests.models import MLP, VOCABULARY, Lambda, pairs, plain_plan, randomised, tokens, verified_plan

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}


def mixtral(layers=1, experts=4, inner=12, **config):
    sizes = {**SIZES, "intermediate_size": inner, "num_hidden_layers": layers, "num_local_experts": experts}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, router_aux_loss_coef=0.5, **config))


def qwen3(**config):
    sizes = {**SIZES, "moe_intermediate_size": 12, "num_hidden_layers": 1, "head_dim": 4}
    routing = {"num_experts": 7, "num_experts_per_tok": 3, "router_aux_loss_coef": 0.5}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **routing, **config))


def deepseek(**config):
    sizes = {**SIZES, "num_key_value_heads": 4, "intermediate_size": 10, "moe_intermediate_size": 12}
    ranks = {"kv_lora_rank": 6, "q_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 2}
    routing = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "v_head_dim": 5}
    return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**sizes, **ranks, **routing, **layers, **config))


def gpt_oss(**config):
    """Its experts have biases, transposed weights and an interleaved gate."""
    sizes = {**SIZES, "intermediate_size": 12, "num_hidden_layers": 1, "head_dim": 4}
    return hf.GptOssForCausalLM(
        hf.GptOssConfig(**sizes, num_local_experts=4, num_experts_per_tok=2, **config)
    )


def compiled(model, batch, plan):
    return compile_step(model, Batch.of_example(model, batch), plan.options, Request())


CASES = [
    (mixtral, {"output_router_logits": True, "layers": 2}, {"ep": 2, "tp": 2}, False),
    (qwen3, {"output_router_logits": True, "experts_implementation": "eager"}, {"dp": 2, "ep": 3}, True),
    (deepseek, {"experts_implementation": "batched_mm"}, {"ep": 2, "tp": 2}, False),
    (gpt_oss, {"experts_implementation": "eager"}, {"ep": 2, "tp": 3}, False),
]


@pytest.mark.parametrize(("build", "config", "mesh", "padded"), CASES, ids=[c[0].__name__ for c in CASES])
@pytest.mark.sampled(2)
def test_equals_one_device_with_no_gathering(build, config, mesh, padded):
    model = randomised(build(**config))
    plan = verified_plan(model, tokens(padded=padded), mesh)
    assert not plan.fallbacks
    inner = "tp" if "tp" in mesh else None
    up, down = (("ep", inner, None), ("ep", None, inner))[:: -1 if build is gpt_oss else 1]
    experts = f"model.layers.{model.config.num_hidden_layers - 1}.mlp.experts"
    assert (plan.layout(f"{experts}.gate_up_proj"), plan.layout(f"{experts}.down_proj")) == (up, down)
    assert {c.op for c in plan.collectives if "ep" in c.axes} == {"all_to_all", "all_reduce"}


@use_experts_implementation
class Experts(nn.Module):
    def __init__(self, config, count, activation):
        super().__init__()
        self.num_experts, self.act_fn = count, activation
        self.gate_up_proj = nn.Parameter(torch.randn(count, 10, 6) / 3)
        self.down_proj = nn.Parameter(torch.randn(count, 6, 5) / 3)

    def forward(self, x, index, weights):
        hidden = torch.einsum("tkoi,ti->tko", self.gate_up_proj[index], x)
        return torch.einsum("tkoi,tki,tk->to", self.down_proj[index], self._apply_gate(hidden), weights)


class Layer(nn.Module):
    """Experts whose routing is given."""

    def __init__(self, count=4, activation=None):
        super().__init__()
        self.before, self.router = nn.Linear(6, 6), nn.Linear(6, 2)
        config = hf.PretrainedConfig(experts_implementation="eager")
        self.experts = Experts(config, count, activation or nn.SiLU())

    def forward(self, x, index):
        return self.experts(self.before(x), index, self.router(x).sigmoid()).square().mean()


def routed(rows=7, among=4, dtype=torch.float64):
    return torch.randn(rows, 6, dtype=dtype), torch.rand(rows, among).argsort(1)[:, :2].contiguous()


@pytest.mark.parametrize(
    ("count", "rows", "among", "mesh", "hints"),
    [
        (8, 7, 2, {"ep": 4}, None),
        (5, 2, 5, {"ep": 4}, None),
        (4, 1, 4, {"ep": 2}, None),
        (4, 7, 4, {"fsdp": 2, "tp": 6}, None),
        (5, 7, 5, {"ep": 2, "tp": 2}, {"experts.*_proj": (("ep", "tp"), None, None)}),
        (4, 7, 4, {"dp": 2, "ep": 2}, {"experts.gate_up_proj": (("dp", "ep"), None, None)}),
        (4, 7, 4, {"ep": 2, "tp": 2}, {"experts": ("tp", None), "experts.down_proj": ("ep", None, "tp")}),
    ],
    ids=[
        "all tokens go to one rank",
        "ranks with no rows or no experts",
        "a batch that is not split",
        "ranks with no features",
        "experts cut where tokens are not",
        "hints that disagree",
        "a result in another layout",
    ],
)
def test_awkward_routing(count, rows, among, mesh, hints):
    plan = verified_plan(Layer(count).double(), routed(rows, among), mesh, hints)
    assert any(plan.layout("experts.gate_up_proj"))


def test_the_collectives_that_run_are_those_of_the_plan(monkeypatch):
    simulators = []
    monkeypatch.setattr(comparison, "Simulator", lambda m: simulators.append(Simulator(m)) or simulators[-1])
    balanced = torch.randn(16, 6), torch.arange(32).view(16, 2) % 4
    plan = verified_plan(Layer(), balanced, {"ep": 4})
    planned = Counter()
    for collective in plan.collectives:
        planned[collective.op, collective.bytes, collective.axes] += collective.count
    assert Counter(simulators[0].log) == planned
    assert planned["all_to_all", 2 * 2 * 6 * 4, ("ep",)] == 8  # Four exchanges, each in two waves.


def test_a_token_costs_the_arithmetic_of_its_own_experts():
    def flops(count, mesh):
        model, batch = Layer(count), routed(32, dtype=torch.float32)
        plan = plain_plan(model, batch, mesh)
        step = compiled(model, batch, plan)
        assert expert_count(step.network) == count
        prices = Pricer(
            step.program, plan.mesh, plan.options.cluster, plan.options.cluster.device(0)
        ).prices()
        return sum(price.flops for op, price in zip(step.program.ops, prices) if op.target in EXPERTS)

    assert flops(4, {"dp": 1}) == flops(16, {"dp": 1}) == 4 * flops(8, {"ep": 4}) == 6 * 32 * 2 * 90


@pytest.mark.parametrize(
    "options",
    [{"microbatches": 3, "recompute": "full"}, {"precision": "bf16", "recompute": "selective", "zero": 1}],
    ids=str,
)
def test_with_fsdp_and_the_standard_passes(options):
    model, batch = Layer(), routed(13, dtype=torch.float32)
    mesh = mw.Mesh(dp=2, ep=2) if "zero" in options else mw.Mesh(fsdp=2, ep=2)
    assert mw.verify(model, batch, mw.plan(model, batch, mesh=mesh, **options))


def test_the_models_own_checkpointing_with_frozen_experts():
    model = Lambda(lambda m, *batch: checkpoint(m.layer, *batch, use_reentrant=False), layer=Layer().double())
    model.layer.experts.gate_up_proj.requires_grad_(False)
    assert verified_plan(model, routed(), {"ep": 2}).layout("layer.experts.down_proj")[0] == "ep"


def test_experts_that_are_parametrized_for_one_call_are_not_gathered():
    def forward(m, *batch):  # As peft does for LoRA on experts.
        parametrize.register_parametrization(m.layer.experts, "down_proj", nn.Tanh())
        loss = m.layer(*batch)
        parametrize.remove_parametrizations(m.layer.experts, "down_proj", leave_parametrized=False)
        return loss

    plan = verified_plan(Lambda(forward, layer=Layer().double()), routed(), {"ep": 2})
    assert {collective.op for collective in plan.collectives} == {"all_to_all", "all_reduce"}


def test_a_balancing_loss_refuses_microbatches():
    with pytest.raises(PlanError, match="cannot run in microbatches: aten"):
        plain_plan(mixtral(output_router_logits=True), tokens(), {"ep": 2}, microbatches=2)


class StraightThrough(nn.Module):
    def forward(self, x):
        return x + (x.tanh() - x).detach()


@pytest.mark.parametrize("activation", [StraightThrough(), nn.LeakyReLU()], ids=str)
def test_an_activation_keeps_its_own_gradient(activation):
    plan = verified_plan(Layer(activation=activation).double(), routed(), {"ep": 2, "tp": 2})
    assert plan.layout("experts.down_proj") == ("ep", None, "tp")


@pytest.mark.parametrize("activation", [nn.Softmax(-1), nn.PReLU()], ids=str)
def test_experts_that_mix_features_or_learn_their_gate_run_their_own_code(activation):
    model = Layer(activation=activation).double()
    assert verified_plan(model, routed(), {"dp": 2}).layout("x") == ("dp", None)
    with pytest.raises(MeshError, match="'ep' splits experts"):
        plain_plan(model, routed(), {"ep": 2})


def test_ep_is_refused_for_a_dense_model():
    with pytest.raises(MeshError, match="no experts module"):
        plain_plan(MLP(), pairs(), {"ep": 2})


def train_alike(single, parallel, batches):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (single, parallel)]
    for batch in batches:
        for model, optimizer in zip((single, parallel), optimizers):
            model(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(mw.full_state_dict(parallel), dict(single.state_dict()))
    with torch.no_grad():
        torch.testing.assert_close(parallel(*batch), single(*batch))


def train_on_real_ranks(mesh):
    single = Layer(8).double()
    parallel = mw.parallelize(copy.deepcopy(single), routed(9, 8), mesh=mw.Mesh(**mesh))
    train_alike(single, parallel, [routed(9, 8), routed(3, 2), routed(14, 8)])
    return {name: p.to_local().numel() / p.numel() for name, p in parallel.named_parameters()}


def test_on_four_real_ranks_each_holds_a_quarter_of_the_experts(four_ranks):
    for held in four_ranks.run(train_on_real_ranks, {"ep": 4}):
        assert held["experts.gate_up_proj"] == held["experts.down_proj"] == 1 / 4
        assert held["before.weight"] == 1
    held = four_ranks.run(train_on_real_ranks, {"fsdp": 2, "ep": 2})[0]
    assert (held["experts.down_proj"], held["before.weight"]) == (1 / 4, 2 / 6)
