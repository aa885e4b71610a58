"""Each backward and each decomposition of our own equals PyTorch's, in every dtype that PyTorch supports."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import meshwright as mw
from meshwright.verification.verify import TOLERANCES
from tests.models import Lambda, plain_plan

REAL = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
ALL = (torch.complex128, torch.complex64, *REAL)
LABELS = torch.tensor([[0, 3, -100, 5]] * 3)
SLOTS = torch.tensor([[0, 1], [2, 0], [1, 2]])


def with_weights(function, *shapes):
    """A model that calls `function` on the batch, which is [3, 4, 6], and on weights of these shapes."""
    return lambda: Lambda(
        lambda m, x: function(x, *m.parameters()), **{f"w{i}": torch.empty(s) for i, s in enumerate(shapes)}
    )


def with_layer(layer, call=lambda layer, x: layer(x)):
    return lambda: Lambda(lambda m, x: call(m.layer, x), layer=copy.deepcopy(layer))


def two_steps(cell, x):
    return cell(x[:, 1], cell(x[:, 0]))


def attention(**options):
    def function(x, w, mask):
        q, k, v = (x.unsqueeze(1) * w).chunk(3, 1)
        return F.scaled_dot_product_attention(q, k, v, None if options else mask, **options)

    return with_weights(function, (6, 1, 6), (4, 4))


def ctc(x, w):
    lengths = torch.tensor([4, 4, 3]), torch.tensor([2, 1, 2])
    return F.ctc_loss((x * w).log_softmax(-1).transpose(0, 1), SLOTS + 1, *lengths)


def experts():
    config = MixtralConfig(hidden_size=6, intermediate_size=4, num_local_experts=3, hidden_act="tanh")
    config._experts_implementation = "batched_mm"
    return Lambda(lambda m, x: m.layer(x[:, 0], SLOTS, x[:, 1, :2]), layer=MixtralExperts(config))


CASES = {
    "linear": (with_weights(F.linear, (5, 6), (5,)), ALL),
    "matmul": (with_weights(torch.matmul, (6, 5)), ALL),
    "batched matmul": (with_weights(lambda x, w: (x * w) @ x.mT, (6,)), ALL),
    "broadcast matmul": (with_weights(lambda x, w: w @ x, (2, 1, 5, 4)), ALL),
    "addmm": (with_weights(lambda x, w, b: torch.addmm(b, x[:, 0], w, beta=2, alpha=3), (6, 5), (5,)), ALL),
    "bilinear": (with_weights(lambda x, w: F.bilinear(x, x.sin(), w), (2, 6, 6)), REAL),
    "convolution": (with_weights(F.conv1d, (5, 4, 3), (5,)), ALL),
    "mean": (with_weights(lambda x, w: (x * w).mean(0), (6,)), ALL),
    "variance": (with_weights(lambda x, w: torch.var_mean(x * w, (0, 2)), (6,)), ALL),
    "deviation": (with_weights(lambda x, w: (x * w).std(), (6,)), ALL),
    "dropout": (with_weights(lambda x, w: F.dropout(x * w, 0.5), (6,)), REAL),
    "pooling": (with_weights(lambda x, w: F.adaptive_avg_pool2d(x * w, 1), (6,)), ALL),
    "weight norm": (with_weights(lambda x, v, g: x * torch._weight_norm(v, g, 1), (3, 4, 6), (4, 1)), REAL),
    "rms norm": (with_weights(lambda x, w: F.rms_norm(x, (6,), w, 1e-3), (6,)), ALL),
    "layer norm": (with_layer(nn.LayerNorm(6)), REAL),
    "batch norm": (with_layer(nn.BatchNorm1d(4)), REAL),
    "frozen batch norm": (with_layer(nn.BatchNorm1d(4).eval()), REAL),
    "attention": (attention(), REAL),
    "causal attention": (attention(is_causal=True), REAL),
    "cross entropy": (with_weights(lambda x, w: F.cross_entropy((x * w).mT, LABELS), (6,)), REAL),
    "nll": (with_weights(lambda x, w: F.nll_loss((x * w).mT, LABELS), (6,)), REAL),
    "mse": (with_weights(lambda x, w: F.mse_loss(x * w, x), (6,)), REAL),
    "ctc": (with_weights(ctc, (6,)), REAL[:2]),
    "embedding bag": (with_weights(lambda x, w: F.embedding_bag(SLOTS, w) * x[:, 0], (3, 6)), REAL),
    "lstm": (with_layer(nn.LSTM(6, 5, batch_first=True, bidirectional=True)), ALL),
    "gru": (with_layer(nn.GRU(6, 5, batch_first=True)), ALL),
    "rnn": (with_layer(nn.RNN(6, 5, batch_first=True)), ALL),
    "lstm cell": (with_layer(nn.LSTMCell(6, 5), two_steps), ALL),
    "gru cell": (with_layer(nn.GRUCell(6, 5), two_steps), ALL),
    "experts": (experts, ALL),
}


def cases():
    for name, (_, dtypes) in CASES.items():
        for dtype in dtypes:
            marks = () if dtype is torch.complex128 else pytest.mark.full
            yield pytest.param(name, dtype, id=f"{name}-{dtype}", marks=marks)


@pytest.mark.parametrize(
    "passes", [pytest.param([], marks=pytest.mark.full), mw.passes.STANDARD], ids=["plain", "fused"]
)
@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_results_and_gradients_equal_autograds(name, dtype, passes):
    model = CASES[name][0]()
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, dtype=dtype) / 3
    for buffer in filter(torch.is_floating_point, model.buffers()):
        buffer.data = buffer.to(dtype)
    batch = {"x": torch.randn(3, 4, 6, dtype=dtype, requires_grad=True)}
    errors = mw.verify(model, batch, plain_plan(model, batch, {"dp": 2}, passes=passes))
    assert any(name.endswith(".grad") for name in errors)
    assert max(errors.values()) <= TOLERANCES[dtype.to_real()]
