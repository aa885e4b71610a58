"""Hand-written modules equal themselves on one device, with rows and features split unevenly."""

import copy
import dataclasses
import itertools
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.models import COLUMN, MLP, Lambda, pairs, plain_plan, randomised, verified_plan


def check(function, **members):
    """`function` takes the module and a [5, 7, 6] tensor whose rows and features are both split."""
    model = Lambda(lambda m, x: function(m, m.first(x) * 1), first=nn.Linear(4, 6), **members)
    batch = {"x": torch.randn(5, 7, 4)}
    plan = verified_plan(randomised(model), batch, {"dp": 2, "tp": 2}, {"first.weight": COLUMN})
    assert plan.layout("x")[0] == "dp"
    return plan


def write_through_views(m, h):
    flat, column = h.view(-1, 6), h[..., 1]
    h[:, 1:3] *= 2
    h.transpose(1, 2)[:, 0].add_(1)
    h[0, :, ::2] = 0
    return flat.sum(0) + column.sum()


def fill_an_empty_tensor(m, h):
    out = h.new_empty(h.shape)
    out[..., :3], out[..., 3:] = h[..., 3:].sin(), h[..., :3]
    return out


def write_by_mask_and_index(m, h):
    h[h < 0] = 0.5
    h[:, [0, 2]] = h[:, [2, 0]]
    h[:, :, torch.tensor([1, 4])] += 3
    return h


def write_without_grad(m, h):
    with torch.no_grad():
        h[:, 0].clamp_(-0.1, 0.1)
    h.data.mul_(2)
    return h.sin()


def write_to_a_clone(m, h):
    kept = h.clone()
    h.mul_(3).unsqueeze_(1).transpose_(0, 1)
    return kept + h[0]


def write_to_a_split(m, h):
    whole = h.detach().clone()
    whole.chunk(2, -1)[1].zero_()
    whole.unbind(1)[2].fill_(3)
    whole[:, :6].diagonal(dim1=1, dim2=2).neg_()
    return whole * h


def write_to_out(m, h):
    out = torch.empty(0)
    torch.add(h.detach(), 1, out=out)
    return out * h


def penalise_a_gradient(m, h):
    (slope,) = torch.autograd.grad(m.first(h[..., :4]).tanh().sum(), h, create_graph=True)
    return slope.square().mean()


def hook_a_tensor(m, h):
    h.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return h.sin()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.round(), x.argmax(-1)

    @staticmethod
    def backward(ctx, grad, _):
        return -ctx.scale * grad * ctx.saved_tensors[0].cos() + grad.mean(), None


Pair = namedtuple("Pair", "loss total")


@dataclasses.dataclass(frozen=True)
class Result:
    loss: torch.Tensor
    parts: list


FUNCTIONS = {
    **{
        function.__name__: function
        for function in (
            write_through_views,
            fill_an_empty_tensor,
            write_by_mask_and_index,
            write_without_grad,
            write_to_a_clone,
            write_to_a_split,
            write_to_out,
            penalise_a_gradient,
            hook_a_tensor,
        )
    },
    "in_place_activations": lambda m, h: F.dropout(F.silu(F.relu(h, True) - 1, True), 0.3, inplace=True),
    "custom_function": lambda m, h: Reversed.apply(h, 0.5)[0],
    "einsum": lambda m, h: torch.einsum("bsd,btd,de->bste", h, h, m.first.weight),
    "vector_products": lambda m, h: h @ m.first.bias + F.linear(m.first.bias, h[0]),
    "contrastive": lambda m, h: F.cross_entropy(h[:, 0] @ h[:, 1].T, torch.arange(len(h))),
    "statistics": lambda m, h: h.var(0) + h.std((0, 2))[:, None] + h.max(0).values + h.logsumexp(0),
    "sizes_as_numbers": lambda m, h: h / h.shape[1] ** 0.5 + torch.tensor(h.shape[0]) + h.numel(),
    "linspace": lambda m, h: h * torch.linspace(0, 1, h.shape[1])[:, None] + torch.eye(h.shape[1], 6),
    "one_hot": lambda m, h: F.one_hot(h.argmax(-1), 6) * h,
    "noise": lambda m, h: h * torch.randn_like(h) + torch.rand(h.shape[0], 1, 1) + F.dropout1d(h, 0.4),
    "random_choices": lambda m, h: F.gumbel_softmax(h, hard=True)[torch.randperm(h.shape[0])],
    "alpha_dropout": lambda m, h: F.alpha_dropout(h, 0.3, True),
    "distribution": lambda m, h: torch.distributions.Normal(h, h.exp()).log_prob(h.sin()),
    "complex": lambda m, h: torch.view_as_real(torch.view_as_complex(h.unflatten(-1, (3, 2))).conj() * 1j),
    "resampling": lambda m, h: F.interpolate(F.pad(h, (1, 2), "reflect"), scale_factor=2, mode="linear"),
    "windows": lambda m, h: h.unfold(1, 3, 2).roll(1, 0).flip(1),
    "vmap": lambda m, h: torch.vmap(lambda row: row.sin().sum(0))(h),
    "dataclass": lambda m, h: Result(h.square().mean(), [h, h.sum(), None]),
    "named_tuple": lambda m, h: Pair(h.square().mean(), h.sum()),
    "tuple": lambda m, h: (h.sin(), {"same": h, "again": h, "best": h.argmax(-1)}, m.first.weight),
    "max_result": lambda m, h: h.max(-1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    check(FUNCTIONS[name])


def padding(h):
    return torch.arange(h.shape[1]) > torch.arange(h.shape[0])[:, None] + 1


def encoder(**options):
    layer = nn.TransformerEncoderLayer(6, 2, 10, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def causal(h):
    return nn.Transformer.generate_square_subsequent_mask(h.shape[1])


def images(m, h):
    return m.layer(h.unflatten(-1, (2, 3)).transpose(1, 2))


def applied(m, h):
    return m.layer(h)


LAYERS = {
    "attention": (lambda: nn.MultiheadAttention(6, 2, 0.2), lambda m, h: m.layer(h, h, h)),
    "cross_attention": (
        lambda: nn.MultiheadAttention(6, 2, batch_first=True, add_bias_kv=True),
        lambda m, h: m.layer(h[:, :3], h, h, key_padding_mask=padding(h), need_weights=False)[0],
    ),
    "encoder": (encoder, lambda m, h: m.layer(h, src_key_padding_mask=padding(h))),
    "causal_encoder": (lambda: encoder(dropout=0.0), lambda m, h: m.layer(h, mask=causal(h))),
    "lstm": (lambda: nn.LSTM(6, 3, batch_first=True, bidirectional=True), lambda m, h: m.layer(h[:, :3])),
    "gru": (lambda: nn.GRU(6, 3, 2, batch_first=True, dropout=0.2), lambda m, h: m.layer(h[:, :3])),
    "lstm_cell": (lambda: nn.LSTMCell(6, 3), lambda m, h: m.layer(h[:, 0])),
    "conv1d": (lambda: nn.Conv1d(6, 4, 3, padding="same", groups=2), lambda m, h: m.layer(h.mT)),
    "conv2d": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)),
        images,
    ),
    "upsampling": (
        lambda: nn.Sequential(nn.ConvTranspose2d(2, 4, 2, 2), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2)),
        images,
    ),
    "batch_norm": (lambda: nn.BatchNorm1d(7), lambda m, h: m.layer(m.layer(h).sin())),
    "frozen_batch_norm": (lambda: nn.BatchNorm1d(7), lambda m, h: m.layer.eval()(h)),
    "instance_norm": (lambda: nn.InstanceNorm1d(7, affine=True, track_running_stats=True), applied),
    "norms": (lambda: nn.Sequential(nn.RMSNorm(6), nn.PReLU(), nn.LayerNorm((7, 6))), applied),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), applied),
    "spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), applied),
    "hooked_spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(6, 3)), applied),
    "bilinear": (lambda: nn.Bilinear(6, 6, 3), lambda m, h: m.layer(h, h.sin())),
    "embedding": (
        lambda: nn.Embedding(6, 3, padding_idx=2, scale_grad_by_freq=True),
        lambda m, h: m.layer(h.argmax(-1)),
    ),
    "embedding_bag": (lambda: nn.EmbeddingBag(6, 3), lambda m, h: m.layer(h.argmax(-1))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    build, function = LAYERS[name]
    check(function, layer=build())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    layer = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.4), nn.Tanh())

    def twice(m, h):
        return checkpoint(m.layer, checkpoint(m.layer, h, use_reentrant=reentrant), use_reentrant=reentrant)

    check(twice, layer=layer)


def test_module_hooks():
    layer = nn.Linear(6, 6)
    layer.register_forward_pre_hook(lambda module, args: (args[0].sin(),))
    layer.register_forward_hook(lambda module, args, result: result * args[0])
    layer.register_full_backward_hook(lambda module, before, after: (before[0] * 3,))
    check(applied, layer=layer)


def test_autocast_inside_the_model():
    def mixed(m, h):
        with torch.autocast("cpu", torch.bfloat16):
            h = m.layer(h)
            assert h.dtype == torch.bfloat16
            h = F.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0]
            return h, F.cross_entropy(m.layer(h)[:, 0], torch.arange(len(h)))

    check(mixed, layer=nn.Linear(6, 6))


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("written", "assigned", "through_data", "queue"):
            self.register_buffer(name, torch.randn(6))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, h):
        result, mean = h * self.assigned + self.written, h.detach().mean((0, 1))
        self.written.lerp_(mean, 0.1)
        self.assigned = 0.9 * self.assigned + mean
        self.through_data.data = self.through_data + mean
        self.queue[1:] = self.queue[:-1].clone()
        self.calls += 1
        return result * self.calls + self.assigned


def test_buffers_updated_in_place_or_by_assignment():
    check(applied, layer=Averages())


class Listed(nn.Module):
    """Reaches a parameter and a buffer through plain containers too."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6))
        self.register_buffer("total", torch.zeros(()))
        self.weights, self.named = [self.weight], {"total": self.total}

    def forward(self, h):
        self.named["total"].add_(1)
        return h * self.weights[0] * self.total + self.weight


def test_parameters_reached_through_plain_containers():
    check(applied, layer=Listed())


def test_cross_entropy_options():
    def losses(m, h):
        hard = torch.arange(35).view(5, 7) * 5 % 6
        found = []
        for weight, smoothing, reduction in itertools.product(
            (None, torch.arange(1.0, 7)), (0.0, 0.2), ("mean", "sum", "none")
        ):
            options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
            found.append(F.cross_entropy(h.mT, hard, ignore_index=2, **options))
        return [
            *found,
            F.cross_entropy(h.mT, h.mT.cos().softmax(1), torch.arange(1.0, 7), label_smoothing=0.1),
            F.cross_entropy(h[0, 0], hard[0, 1]),
            F.nll_loss(h.log_softmax(-1).flatten(0, 1), hard.flatten(), torch.arange(1.0, 7), ignore_index=0),
        ]

    check(losses)


def test_other_losses():
    def losses(m, h):
        target = h.detach().cos().abs()
        return [
            F.binary_cross_entropy_with_logits(h, target, pos_weight=torch.arange(6.0)),
            F.binary_cross_entropy(h.sigmoid(), target, torch.arange(6.0)),
            F.kl_div(h.log_softmax(-1), target, reduction="batchmean"),
            F.smooth_l1_loss(h, h.sin() * 3),
            F.huber_loss(h, target, reduction="sum"),
            F.l1_loss(h, target),
            F.cosine_similarity(h, target, dim=0).mean(),
        ]

    check(losses)


ATTENTION = {
    "causal_and_short": lambda q, k: {"query": q[:, :, :4], "is_causal": True},
    "scale": lambda q, k: {"scale": 0.7},
    "grouped": lambda q, k: {"key": k[:, :1], "value": k[:, 1:], "enable_gqa": True},
    "grouped_dropout": lambda q, k: {
        "key": k[:, :1],
        "value": k[:, 1:],
        "enable_gqa": True,
        "dropout_p": 0.3,
    },
    "causal_dropout": lambda q, k: {"dropout_p": 0.3, "is_causal": True},
    "broadcast_keys": lambda q, k: {"key": k[:1], "value": k[:1]},
    "narrow_values": lambda q, k: {"value": k[..., :2]},
    "three_dims": lambda q, k: {"query": q[:, 0], "key": k[:, 0], "value": k[:, 1]},
    "empty_rows": lambda q, k: {"attn_mask": torch.ones(7, 7).tril(-1).bool()},
    "padding": lambda q, k: {"attn_mask": ~padding(q[:, 0])[:, None, None]},
    "learned_bias": lambda q, k: {"attn_mask": (q @ k.mT).mean(0)},
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_options(name):
    def attend(m, h):
        q = h.unflatten(-1, (2, 3)).transpose(1, 2)
        k = q.sin()
        return F.scaled_dot_product_attention(**{"query": q, "key": k, "value": k, **ATTENTION[name](q, k)})

    assert not check(attend).fallbacks


@torch.library.custom_op("meshwright_tests::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean()


centred.register_fake(torch.empty_like)
centred.register_autograd(lambda ctx, grad: centred(grad))


def test_an_op_with_no_rule_is_right_and_reported():
    plan = check(lambda m, h: centred(h).sin())
    assert {fallback.op for fallback in plan.fallbacks} == {"meshwright_tests.centred.default"}


@pytest.mark.parametrize(
    "pinned",
    [
        lambda layer, x: mw.shard(layer(x), None, "model"),
        lambda layer, x: mw.shard_call(layer, inputs=[(None, None)], outputs=[(None, "model")])(x),
    ],
)
def test_hints_inside_the_model(pinned):
    model = Lambda(lambda m, x: m.down(pinned(m.up, x).relu()), up=nn.Linear(6, 9), down=nn.Linear(9, 4))
    plan = verified_plan(model, (torch.randn(5, 6),), {"model": 2}, search=False)
    assert (plan.layout("up.weight"), plan.layout("down.weight")) == (("model", None), (None, "model"))


def test_a_meta_model_gets_the_plan_of_a_real_one():
    with torch.device("meta"):
        model, batch = MLP(), pairs()
    options = {"fsdp": 2, "tp": 2}, {"up.weight": COLUMN}
    plan, real = plain_plan(model, batch, *options), plain_plan(MLP(), pairs(), *options)
    assert (plan.layouts, plan.collectives) == (real.layouts, real.collectives)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_planning_leaves_the_model_and_the_generator_alone():
    model = nn.Sequential(Averages(), nn.Dropout(0.5), nn.LSTM(6, 3))
    batch, before = (torch.randn(3, 2, 6),), copy.deepcopy(model.state_dict())
    tensors, generator = model.state_dict(keep_vars=True), torch.get_rng_state()
    plain_plan(model, batch, {"dp": 2})
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(now is tensors[name] for name, now in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model(*batch)[0]) is torch.Tensor
