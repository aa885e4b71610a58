"""Training loops on real ranks equal the same loops on one device."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn

import meshwright as mw
from meshwright.errors import UsageError
from meshwright.torch_internals import local_part
from tests.training.decoder import (
    Decoder,
    assert_equal,
    assert_same_gradients,
    assert_same_step,
    counting_captures,
    text,
    twins,
    whole,
)

DP, FSDP, TP = {"dp": 2}, {"fsdp": 2}, {"tp": 2}


def train(parallel, single, optimizer):
    optimizers = [optimizer(model) for model in (parallel, single)]
    for _ in range(3):
        batch = text()
        losses = [model(**batch).loss for model in (parallel, single)]
        assert_equal(*losses)
        for loss, stepper in zip(losses, optimizers):
            loss.backward()
            stepper.step()
            stepper.zero_grad()
    assert_equal(mw.full_state_dict(parallel), dict(single.state_dict()))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def three_steps(mesh):
    parallel, single = twins(mesh)
    weight = parallel.get_parameter("blocks.0.qkv.weight")
    assert (local_part(weight).numel() < weight.numel()) == (set(mesh) != {"dp"})
    assert parallel.head.weight is parallel.embed.weight
    train(parallel, single, sgd)
    for options in ({}, {"foreach": True}, {"fused": True}):
        train(
            parallel, single, lambda model, options=options: torch.optim.AdamW(model.parameters(), **options)
        )


@pytest.mark.parametrize("mesh", [DP, FSDP, TP], ids=str)
def test_sgd_and_adamw(two_ranks, mesh):
    two_ranks.run(three_steps, mesh)


def test_sgd_and_adamw_on_two_axes(four_ranks):
    four_ranks.run(three_steps, {"fsdp": 2, "tp": 2})


def test_one_process_alone():
    three_steps({"dp": 1})


def changing_shapes(mesh):
    parallel, single = twins(mesh)
    # Size 1 and a new argument each need a capture, once.
    calls = [(5, 8), (5, 13), (5, 5), (5, 1), (5, 13), (3, 13), (2, 2), (1, 6), (4, 1), (1, 9)]
    calls += [(5, 8, True), (3, 11, True), (5, 8)]
    captured = []
    for call in calls:
        with counting_captures() as compile_step:
            assert_same_step(parallel, single, text(*call))
        captured += [call] * compile_step.call_count
    assert captured == [(5, 1), (1, 6), (5, 8, True)]


@pytest.mark.parametrize("mesh", [FSDP, TP], ids=str)
def test_new_lengths_short_batches_and_padding(two_ranks, mesh):
    two_ranks.run(changing_shapes, mesh)


def outputs(mesh):
    (parallel, single), batch = twins(mesh), text()
    assert inspect.signature(parallel.forward) == inspect.signature(single.forward)
    logits = parallel(**batch).logits
    assert logits.shape == (5, 8, 13)
    for use in (torch.sum, torch.Tensor.detach, lambda x: x[0], lambda x: x.tolist(), lambda x: 1 + x):
        with pytest.raises(UsageError, match=r"outputs=\['logits'\]"):
            use(logits)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = parallel(**batch)
            assert type(result.logits) is torch.Tensor
            assert_equal(vars(result), vars(single(**batch)))
    assert_same_step(parallel, single, batch)

    parallel, single = twins(mesh, outputs=["logits"])
    for objective in (lambda r: r.logits.sin().mean(), lambda r: r.loss * 3 + r.logits.mul_(2).std()):
        for model in (parallel, single):
            objective(model(**batch)).backward()
        assert_same_gradients(parallel, single)


@pytest.mark.parametrize("mesh", [DP, TP], ids=str)
def test_outputs(two_ranks, mesh):
    two_ranks.run(outputs, mesh)


def no_loss():
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    parallel, single = twins(FSDP, model, (x,))
    slopes = []
    for model in (parallel, single):
        (model(x) * model(x[:3] * 2).sum()).sum().backward()
        slopes.append(x.grad)
        x.grad = None
    assert_equal(*slopes)
    assert_same_gradients(parallel, single)
    assert_equal(parallel.eval()(x), single.eval()(x))
    assert_equal(mw.full_state_dict(parallel), dict(single.state_dict()))


def test_a_model_with_no_loss_between_other_code(two_ranks):
    two_ranks.run(no_loss)


def accumulation_and_clipping(mesh):
    parallel, single = twins(mesh)
    for model in (parallel, single):
        model.blocks[0].down.requires_grad_(False)
    stock = torch.nn.utils.clip_grad_norm_
    for clip in (mw.clip_grad_norm_, lambda model, *args: whole(stock(model.parameters(), *args))):
        for order in (2.0, float("inf")):
            for batch in (text(), text(3, 4)):
                for model in (parallel, single):
                    loss = model(**batch).loss
                    (loss / 2).backward(retain_graph=True)
                    loss.backward()
            norm = clip(parallel, 0.01, order)
            assert norm > 0.01
            assert_equal(norm, stock(single.parameters(), 0.01, order))
            assert parallel.unused.weight.grad is None
            assert_same_gradients(parallel, single)


@pytest.mark.parametrize("mesh", [DP, FSDP, TP], ids=str)
def test_accumulation_and_clipping(two_ranks, mesh):
    two_ranks.run(accumulation_and_clipping, mesh)


def test_clipping_counts_replicas_once(four_ranks):
    four_ranks.run(accumulation_and_clipping, {"dp": 2, "tp": 2})


def early_optimizer():
    for mesh in (DP, FSDP):
        model = Decoder().double()
        optimizer = sgd(model)
        parallel, single = twins(mesh, model, text())
        optimizers = {parallel: optimizer, single: sgd(single)}
        if mesh == DP:
            train(parallel, single, optimizers.get)
        else:
            with pytest.raises(UsageError, match="Build the optimizer after"):
                train(parallel, single, optimizers.get)


def test_an_earlier_optimizer_trains_or_raises(two_ranks):
    two_ranks.run(early_optimizer)


def changes():
    model = Decoder()
    model.embed.requires_grad_(False)
    parallel, single = twins(FSDP, model, text())
    for change in (
        lambda model: model.eval(),
        lambda model: model.train(),
        lambda model: model.embed.requires_grad_(True),
        lambda model: setattr(model, "temperature", 0.5),
        lambda model: setattr(model.blocks[0].norm, "eps", 0.1),
        lambda model: model.blocks[0].register_forward_hook(lambda module, args, h: h * 2),
    ):
        change(parallel)
        change(single)
        assert_same_step(parallel, single, text())
    parallel.head = nn.Linear(12, 13).double()
    with pytest.raises(UsageError, match="added, removed or replaced"):
        parallel(**text())


def test_changes_to_the_model_take_effect(two_ranks):
    two_ranks.run(changes)


def copies_and_loading(mesh):
    parallel, single = twins(mesh)
    teacher, single_teacher = copy.deepcopy(parallel).eval(), copy.deepcopy(single).eval()
    start = mw.full_state_dict(parallel)
    train(parallel, single, sgd)
    assert_same_step(teacher, single_teacher, text())
    for state in (start, teacher.state_dict()):
        parallel.load_state_dict(state)
        single.load_state_dict(start)
        train(parallel, single, sgd)


@pytest.mark.parametrize("mesh", [FSDP, TP], ids=str)
def test_a_copy_is_independent_and_whole_weights_load(two_ranks, mesh):
    two_ranks.run(copies_and_loading, mesh)


def recurrent():
    x = torch.randn(3, 2, 4, dtype=torch.float64)
    parallel, single = twins(FSDP, nn.GRU(4, 3, batch_first=True), (x,))
    for batch in (x, x.repeat(2, 2, 1)):
        for model in (parallel, single):
            model(batch)[0].sin().sum().backward()
        assert_same_gradients(parallel, single)


def test_a_module_that_keeps_its_weights_in_a_list_too(two_ranks):
    two_ranks.run(recurrent)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(200))

    def forward(self, x):
        return nn.functional.dropout(x * self.scale, 0.3)


def dropout_masks(mesh):
    torch.manual_seed(dist.get_rank())
    x = torch.ones(2, 200)
    model = mw.parallelize(Noisy(), (x,), mesh=mw.Mesh(**mesh), search=False)
    results = [model(x) for _ in range(2)]
    results[0].sum().backward()
    torch.testing.assert_close(model.scale.grad, results[0].sum(0))
    return [(row > 0).tolist() for result in results for row in result]


@pytest.mark.parametrize("mesh", [DP, {"replicas": 2}], ids=str)
def test_dropout_is_equal_on_replicas_and_differs_across_shards_and_steps(two_ranks, mesh):
    first, second = two_ranks.run(dropout_masks, mesh)
    assert first == second
    assert len(set(map(tuple, first))) == 4
    assert all(110 < sum(row) < 170 for row in first)


def different_weights(mesh):
    single, batch = Decoder().double(), text()
    model = Decoder().double() if dist.get_rank() else copy.deepcopy(single)
    assert_same_step(mw.parallelize(model, batch, mesh=mw.Mesh(**mesh)), single, batch)


@pytest.mark.parametrize("mesh", [DP, FSDP], ids=str)
def test_every_rank_starts_from_the_first_ranks_weights(two_ranks, mesh):
    two_ranks.run(different_weights, mesh)
