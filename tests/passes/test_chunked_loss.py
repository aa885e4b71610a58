"""No loss that treats rows apart builds whole logits, and each gives the results of one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.ir.row_loop import RowLoop
from meshwright.kernels import loss as loss_kernels

CLASSES = 51
SPLIT = {"mesh": mw.Mesh(dp=2, tp=2), "hints": {"head.weight": ("tp", None)}}


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def z_loss(logits):
    return 0.01 * logits.logsumexp(-1).square().mean()


def capped(logits):
    return 3 * torch.tanh(logits / 3)


def everything(logits, labels):
    logits = capped(logits.float())
    return plain(logits[:, :-1], labels[:, 1:], label_smoothing=0.1) + z_loss(logits)


def by_row(logits, labels):
    return plain(logits, labels, reduction="none").view(labels.shape)


def chosen(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


ONE_LOOP = {
    "plain": lambda z, y: plain(z.float(), y),
    "smoothed": lambda z, y: plain(z, y, label_smoothing=0.1),
    "capped": lambda z, y: plain(capped(z), y),
    "z-loss": lambda z, y: plain(z, y) + z_loss(z),
    "shifted": lambda z, y: F.cross_entropy(
        z[..., :-1, :].contiguous().view(-1, CLASSES), y[:, 1:].flatten()
    ),
    "transposed": lambda z, y: F.cross_entropy(z[:, 2:].transpose(1, 2), y[:, :-2]),
    "log_softmax": lambda z, y: -z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).mean(),
    "focal": lambda z, y: ((1 - (-by_row(z, y)).exp()).square() * by_row(z, y)).mean(),
    "root": lambda z, y: plain(capped(z), y).sqrt(),
    "accuracy": lambda z, y: {"loss": plain(z, y), "right": (z.argmax(-1) == y).float().mean()},
    "everything": everything,
    "two shifts": lambda z, y: plain(z[:, :-1], y[:, 1:]) + plain(z[:, :-2], y[:, 2:]),
    "nested slices": lambda z, y: chosen(z[:, :-1][:, 1:] / 0.7, y[:, 2:]).mean(),
    "entropy": lambda z, y: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "no softmax": lambda z, y: F.softplus(z).mean() + z.square().sum((1, 2)).mean(),
    "weighted sequences": lambda z, y: (z.log_softmax(-1) * y[:, :1, None].abs().sqrt()).mean(),
    "top k": lambda z, y: z.log_softmax(-1).topk(3).values.mean(),
    "some classes": lambda z, y: plain(z[..., :40], y.clamp(max=39)),
    "length first": lambda z, y: F.nll_loss(z.log_softmax(-1).permute(1, 2, 0), y.T),
    "largest": lambda z, y: {"loss": plain(z, y), "top": z.detach().max()},
}
TWO_LOOPS = {
    "by sequence": lambda z, y: F.logsigmoid(-0.1 * by_row(z, y).sum(1)).mean(),
    "chosen tokens": lambda z, y: F.logsigmoid(0.1 * chosen(z[:, :-1], y[:, 1:]).sum(1)).mean(),
    "rare classes": lambda z, y: z[:, 1:].softmax(-1).mean((0, 1)).log().sum(),
}
NO_LOOP = {
    "centred": lambda z, y: plain(z - z.mean(1, keepdim=True), y),
    "differences": lambda z, y: plain(z[:, 1:] - z[:, :-1], y[:, 1:]),
}
LOSSES = ONE_LOOP | TWO_LOOPS | NO_LOOP


class Model(nn.Module):
    def __init__(self, loss, bias=False):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES, bias=bias), loss

    def forward(self, ids, labels):
        return self.loss(self.head(self.table(ids).tanh()), labels)


def batch(rows=5, length=7):
    ids, labels = torch.randint(CLASSES, (2, rows, length))
    return ids, labels.masked_fill(labels % 7 == 0, -100)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(loss_kernels, "loss_chunk_rows", lambda *_: 4)


def checked(model, **options):
    """Returns the ops of the step, once it is verified."""
    seen, example = [], batch()
    passes = mw.passes.PassManager(mw.passes.STANDARD, watch=lambda name, before, after: seen.append(after))
    plan = mw.plan(model, example, search=False, passes=passes, **options)
    ops = seen[-1].step.ops
    mw.verify(model, example, plan)
    return ops


def whole_logits(ops):
    return [v for op in ops for v in op.outputs if v.shape[-1:] == (CLASSES,) and any(map(is_batch, v.shape))]


def is_batch(size):
    return not isinstance(size, int)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layout", [{"mesh": mw.Mesh(fsdp=2)}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_builds_no_whole_logits(name, layout, bias):
    ops = checked(Model(LOSSES[name], bias), **layout)
    loops = sum(isinstance(op.target, RowLoop) or op.target is loss_kernels.projected_loss for op in ops)
    assert loops == (name in ONE_LOOP) + 2 * (name in TWO_LOOPS)
    assert bool(whole_logits(ops)) == (name in NO_LOOP)


@pytest.mark.parametrize(
    "options",
    [
        SPLIT | {"precision": "bf16"},
        SPLIT | {"precision": "fp16"},
        SPLIT | {"microbatches": 2, "zero": 2},
        {"mesh": mw.Mesh(dp=4, tp=2), "hints": SPLIT["hints"]},
        {"mesh": mw.Mesh(pp=2), "schedule": "zero-bubble", "microbatches": 2},
    ],
    ids=["bf16", "fp16", "microbatches", "an empty rank", "pipeline"],
)
def test_the_loop_suits_other_options(options):
    assert not whole_logits(checked(Model(everything, bias=True), **options))


def test_a_z_loss_over_split_classes_gathers_none():
    example = batch()
    plan = mw.plan(Model(LOSSES["z-loss"]), example, search=False, **SPLIT)
    assert {collective.op for collective in plan.collectives} == {"all_reduce"}


def test_the_weights_gradient_is_summed_over_chunks_in_fp32():
    x, weight = torch.ones(4096, 8).bfloat16(), torch.zeros(8, 8).bfloat16()
    projection = loss_kernels.Projection(x, weight, None, (False, True))
    for start in range(0, 4096, 4):
        projection.backward(slice(start, start + 4), torch.ones(4, 8).bfloat16())
    assert torch.equal(projection.gradients()[1], torch.full((8, 8), 4096.0).bfloat16())


def kl(student, teacher, **options):
    return F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), log_target=True, **options)


def jensen_shannon(student, teacher, labels):
    both = torch.stack([student.log_softmax(-1), teacher.log_softmax(-1)])
    return (both.exp() * (both - both.logsumexp(0))).sum(-1).mean()


def top_k(student, teacher, labels):
    values, indices = teacher.topk(3)
    return -(values.softmax(-1) * student.log_softmax(-1).gather(-1, indices)).mean()


BETWEEN_MODELS = {
    "kl": lambda s, t, y: F.kl_div((s / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="batchmean"),
    "masked": lambda s, t, y: (kl(s[:, :-1], t[:, :-1], reduction="none").sum(-1) * (y[:, 1:] > 0)).mean(),
    "reverse": lambda s, t, y: kl(t, s, reduction="sum") + plain(s, y),
    "soft labels": lambda s, t, y: F.cross_entropy(s.flatten(0, 1), t.flatten(0, 1).softmax(-1)),
    "squares": lambda s, t, y: F.mse_loss(s, t),
    "by sequence": lambda s, t, y: kl(s, t, reduction="none").sum((1, 2)).sqrt().mean(),
    "jensen-shannon": jensen_shannon,
    "top k": top_k,
}


class TwoModels(nn.Module):
    """The second model is wider, and multiplies by its own table."""

    def __init__(self, loss, trains_both=False):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES), loss
        self.other = nn.Embedding(CLASSES, 12).requires_grad_(trains_both)

    def forward(self, ids, labels):
        other = self.other(ids).sin() @ self.other.weight.T
        return self.loss(self.head(self.table(ids).tanh()), other, labels)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("trains_both", [False, True])
@pytest.mark.parametrize("layout", [{"mesh": mw.Mesh(fsdp=2)}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("name", BETWEEN_MODELS)
def test_a_loss_between_two_models_builds_the_logits_of_neither(name, layout, trains_both):
    assert not whole_logits(checked(TwoModels(BETWEEN_MODELS[name], trains_both), **layout))


@pytest.mark.parametrize("name", ["entropy", "chosen tokens"])
def test_softmaxes_over_split_classes_gather_none(name):
    plan = mw.plan(Model(LOSSES[name]), batch(), search=False, **SPLIT)
    assert {collective.op for collective in plan.collectives} == {"all_reduce"}


def test_a_model_that_only_an_unused_loss_reads_gets_no_gradient():
    model = TwoModels(
        lambda s, t, y: {"own": z_loss(s), "between": kl(s, t, reduction="sum")}, trains_both=True
    )
    single, example = copy.deepcopy(model), batch()
    parallel = mw.parallelize(model, example, search=False, compile=False)
    for each in (parallel, single):
        each(*example)["own"].backward()
    assert parallel.other.weight.grad is None
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (parallel, single)))


class FeedbackAlignment(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, feedback):
        ctx.save_for_backward(feedback)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        (feedback,) = ctx.saved_tensors
        return grad @ feedback, None, None


@pytest.mark.parametrize("name", ["plain", "smoothed"])
def test_a_backward_that_multiplies_by_another_matrix_is_kept(name):
    model = Model(LOSSES[name])
    model.head = Aligned(8, CLASSES, bias=False).requires_grad_(False)
    model.head.register_buffer("feedback", torch.randn(CLASSES, 8))
    assert whole_logits(checked(model, mesh=mw.Mesh(dp=2)))


class Aligned(nn.Linear):
    def forward(self, x):
        return FeedbackAlignment.apply(x, self.weight, self.feedback)


def answers(x, labels):
    return x[:, :-1][labels[:, 1:] > 0]


ON_PICKED_ROWS = {
    "cross-entropy": lambda s, t, y: F.cross_entropy(answers(s, y), y[:, 1:][y[:, 1:] > 0]),
    "kl": lambda s, t, y: kl(answers(s, y), answers(t, y), reduction="batchmean"),
    "picked late": lambda s, t, y: kl(s, t, reduction="none")[y > 0].sum() / (y > 0).sum(),
    "flattened": lambda s, t, y: s.flatten(0, 1)[y.flatten() > 0].softmax(-1).square().mean(),
}


@pytest.mark.parametrize("layout", [{"mesh": mw.Mesh(fsdp=2)}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("name", ON_PICKED_ROWS)
@pytest.mark.sampled(3)
def test_rows_that_a_mask_picks_are_never_gathered(name, layout):
    assert not whole_logits(checked(TwoModels(ON_PICKED_ROWS[name]), **layout))


def test_rows_that_are_added_together_are_no_selection():
    def pooled(logits, labels):
        mask = labels > 0
        places = (mask.cumsum(-1) - 1).clamp(min=0)
        total = logits.new_zeros(mask.sum().item(), CLASSES)
        return total.index_put((places,), logits.masked_fill(~mask[..., None], 0), True).logsumexp(-1).mean()

    assert whole_logits(checked(Model(pooled), mesh=mw.Mesh(fsdp=2)))


def test_the_head_of_a_sequential_is_no_block():
    model = Model(LOSSES["entropy"])
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model.head = nn.Sequential(block, model.head)
    assert not whole_logits(checked(model, mesh=mw.Mesh(fsdp=2)))
