"""The `cp` role equals one device by either method, with every kind of mask, and gathers no activations."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from torch import nn

import meshwright as mw
from meshwright.errors import MeshError
from meshwright.kernels.attention import tiles
from meshwright.sharding import sequence
from meshwright.torch_internals import TorchDispatchMode
from meshwright.verification import reference as comparison
from meshwright.verification.simulator import Simulator
from tests.models import MLP, Lambda, llama, pairs, plain_plan, randomised, tokens, verified_plan
from tests.sharding.test_experts import SIZES, compiled, mixtral, train_alike

sdpa = nn.functional.scaled_dot_product_attention


@pytest.fixture(params=["by_heads", "by_ring"])
def method(request, monkeypatch):
    monkeypatch.setattr(sequence, "METHODS", (getattr(sequence, request.param),))
    return request.param


@pytest.fixture
def ring(monkeypatch):
    monkeypatch.setattr(sequence, "METHODS", (sequence.by_ring,))


def along_cp(plan):
    return {collective.op for collective in plan.collectives if "cp" in collective.axes}


def packed(length=13):
    starts = torch.tensor([[5], [9]])
    positions = torch.arange(length).expand(2, -1)
    return {
        **tokens(2, length),
        "position_ids": torch.where(positions < starts, positions, positions - starts),
    }


def mistral():
    config = hf.MistralConfig(
        **SIZES, intermediate_size=6, num_hidden_layers=1, sliding_window=4, use_cache=False
    )
    return hf.MistralForCausalLM(config)


@pytest.mark.parametrize(
    ("method", "build", "make_batch", "mesh"),
    [
        ("by_ring", lambda: llama(layers=1), lambda: tokens(3, 11, padded=True), {"dp": 2, "cp": 3}),
        ("by_heads", mistral, packed, {"cp": 2, "tp": 2}),
    ],
    ids=["padding", "packed documents in a sliding window"],
    indirect=["method"],
)
def test_a_decoder_equals_one_device(method, build, make_batch, mesh):
    plan = verified_plan(randomised(build()), make_batch(), mesh)
    assert plan.layout("input_ids")[1] == plan.layout("lm_head")[1] == "cp"
    assert ("send" in along_cp(plan)) == (method == "by_ring")
    assert "all_gather" not in along_cp(plan)


class Attend(nn.Module):
    """`rule` gives the mask from the queries' positions, the keys', and each token's tag."""

    def __init__(self, rule=None, value_dim=4, **options):
        super().__init__()
        self.rule, self.options = rule, options
        self.q, self.k, self.v = nn.Linear(3, 16), nn.Linear(3, 8), nn.Linear(3, 2 * value_dim)

    def forward(self, x, tags):
        q, k, v = (
            f(x).unflatten(2, (n, -1)).transpose(1, 2) for f, n in ((self.q, 4), (self.k, 2), (self.v, 2))
        )
        steps = torch.arange(x.shape[1])
        mask = self.rule and self.rule(steps[:, None], steps, tags[:, None, None])
        return sdpa(q, k, v, mask, enable_gqa=True, **self.options).square().mean()


def tagged(rows=2, length=14):
    tags = torch.randint(3, (rows, length)).sort().values
    return torch.randn(rows, length, 3, dtype=torch.float64), tags


MASKS = {
    "none": {},
    "causal": {"is_causal": True},
    "causal, with other value features": {"is_causal": True, "value_dim": 3},
    "padding alone": {"rule": lambda q, k, tags: tags > 0},
    "rows that see no key": {"rule": lambda q, k, tags: (k <= q) & (tags > 0)},
    "documents": {"rule": lambda q, k, tags: (tags == tags.mT) & (q - k < 5), "value_dim": 3},
    "a triangle": {"rule": lambda q, k, tags: torch.ones(q.shape[0], k.shape[0], dtype=torch.bool).triu(-2)},
}


@pytest.mark.parametrize("name", MASKS)
def test_every_mask(method, name, monkeypatch):
    monkeypatch.setattr(tiles, "MASK_TILE", 2)
    plan = verified_plan(Attend(**MASKS[name]).double(), tagged(), {"cp": 3})
    assert ("send" in along_cp(plan), "all_gather" in along_cp(plan)) == (method == "by_ring", False)


def test_ranks_with_no_positions_or_no_rows(method):
    plan = verified_plan(Attend(is_causal=True).double(), tagged(2, 5), {"dp": 3, "cp": 4})
    assert plan.layout("x") == ("dp", "cp", None)


class LargestMask(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


def simulated(monkeypatch, around):
    """Makes `mw.verify` run each rank inside `around(rank)`. Returns the list that its simulator joins."""
    simulators = []

    class Watched(Simulator):
        def run(self, task):
            def watched(rank):
                with around(rank):
                    return task(rank)

            simulators.append(self)
            return super().run(watched)

    monkeypatch.setattr(comparison, "Simulator", Watched)
    return simulators


def test_no_rank_builds_the_whole_mask(method, monkeypatch):
    watchers = [LargestMask() for _ in range(2)]
    simulated(monkeypatch, lambda rank: watchers[rank.number])
    model, batch = Attend(**MASKS["documents"]).double(), tagged(1, 32)
    assert mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(cp=2)))
    assert all(0 < watcher.elements <= 32 * 32 / 4 for watcher in watchers)


class Scores(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.count += args[0].shape[2] * args[1].shape[2] / (2 if args[4:] == (True,) else 1)
        return func(*args, **kwargs or {})


def test_a_causal_ring_is_balanced_and_moves_the_bytes_of_its_plan(ring, monkeypatch):
    watchers = [Scores() for _ in range(4)]
    simulators = simulated(monkeypatch, lambda rank: watchers[rank.number])
    plan = verified_plan(Attend(is_causal=True).double(), tagged(2, 16), {"cp": 4})
    assert [watcher.count for watcher in watchers] == [16 * 16 / 2 / 4] * 4
    planned = Counter()
    for c in plan.collectives:  # A send is an all-to-all with one peer.
        planned["all_to_all" if c.op == "send" else c.op, c.bytes, c.axes] += c.count
    assert Counter(simulators[0].log) == planned


@pytest.mark.parametrize(("kv_heads", "length", "is_ring"), [(8, 4096, False), (2, 65536, True)])
def test_the_cost_model_picks(kv_heads, length, is_ring):
    def forward(self, x):
        x = self.layer(x)
        return sdpa(x, x[:, :kv_heads] * 2, x[:, :kv_heads] * 3, is_causal=True, enable_gqa=True).sum()

    with torch.device("meta"):
        model, batch = Lambda(forward, layer=nn.Linear(128, 128)), (torch.randn(2, 8, length, 128),)
    plan = plain_plan(model, batch, {"cp": 8}, cluster="1x8xH100", precision="bf16")
    assert ("send" in along_cp(plan)) == is_ring
    assert sequence.sequence_length(compiled(model, batch, plan).network) == length


def test_a_shift_of_the_logits_gathers_nothing():
    def forward(self, x, y):
        logits = self.head(self.table(x))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())

    model, ids = Lambda(forward, table=nn.Embedding(9, 4), head=nn.Linear(4, 9)), torch.randint(9, (2, 11))
    plan = verified_plan(model, (ids, ids), {"cp": 3})
    gathered = [c.bytes for c in plan.collectives if c.op == "all_gather"]
    assert "all_to_all" in along_cp(plan)
    assert max(gathered, default=0) <= ids.nbytes


@pytest.mark.parametrize(
    ("attend", "moves"),
    [
        (lambda x, y, bias: sdpa(x, x * 2, x * 3, dropout_p=0.3, is_causal=True), "all_to_all"),
        (lambda x, y, bias: sdpa(x, y, y * 2), "all_to_all"),
        (
            lambda x, y, bias: sdpa(x, y[:, :1], y[:, 1:], torch.ones(7, 9).tril(1) > 0, enable_gqa=True),
            "all_gather",
        ),
        (lambda x, y, bias: sdpa(x, y, y * 2, bias), "all_gather"),
    ],
    ids=["dropout", "two lengths", "two lengths and one KV head under a mask", "a learned bias"],
)
def test_attention_that_no_ring_takes(attend, moves):
    def forward(self, x, y):
        return attend(self.layer(x), self.layer(y), self.bias).square().mean()

    model = Lambda(forward, layer=nn.Linear(4, 4), bias=torch.randn(2, 7, 9))
    plan = verified_plan(model, (torch.randn(3, 2, 7, 4), torch.randn(3, 2, 9, 4)), {"cp": 2})
    assert plan.layout("x") == (None, None, "cp", None)
    assert moves in along_cp(plan)


def test_attention_that_is_written_out_never_moves_its_scores():
    model = randomised(llama(layers=1, attn_implementation="eager"))
    assert "all_to_all" not in along_cp(verified_plan(model, tokens(2, 40, padded=True), {"cp": 2}))


@pytest.mark.full
def test_with_experts_and_sharded_weights_in_a_pipeline(ring):
    model, batch, mesh = (
        randomised(mixtral(layers=2)),
        tokens(6, 9, padded=True),
        mw.Mesh(pp=2, fsdp=1, ep=2, cp=2),
    )
    plan = mw.plan(model, batch, mesh=mesh, microbatches=3, schedule="zero-bubble", recompute="full")
    assert mw.verify(model, batch, plan)
    assert {("send", ("cp",)), ("all_to_all", ("ep",))} <= {(c.op, c.axes) for c in plan.collectives}
    assert {"all_gather", "reduce_scatter"} <= along_cp(plan)


def test_in_bf16(method):
    model, batch = Attend(**MASKS["rows that see no key"]), tagged()
    batch = batch[0].float(), batch[1]
    assert mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(cp=2), precision="bf16"))


def test_cp_is_refused_with_no_sequence():
    with pytest.raises(MeshError, match="'cp' splits a sequence"):
        plain_plan(MLP(), pairs(), {"cp": 2})


def train_on_real_ranks(name, mesh):
    methods, sequence.METHODS = sequence.METHODS, (getattr(sequence, name),)
    single = Attend(**MASKS["rows that see no key"]).double()
    parallel = mw.parallelize(copy.deepcopy(single), tagged(), mesh=mw.Mesh(**mesh))
    sequence.METHODS = methods
    train_alike(single, parallel, [tagged(2, 14), tagged(3, 5), tagged(2, 33)])
    return along_cp(parallel.plan)


def test_on_real_ranks_with_changing_lengths(four_ranks):
    assert "send" in four_ranks.run(train_on_real_ranks, "by_ring", {"cp": 4})[0]
    assert "send" not in four_ranks.run(train_on_real_ranks, "by_heads", {"fsdp": 2, "cp": 2})[0]
