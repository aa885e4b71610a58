"""Pipelines on real ranks, under the loops that people write."""

import copy

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.errors import UsageError
from meshwright.torch_internals import local_part
from tests.models import pairs
from tests.passes.subjects import Language, sentences
from tests.pipeline.subjects import SCHEDULES, Chain
from tests.training.decoder import HINTS, Decoder, assert_equal, counting_captures, is_absent, text, twins


def pipelined(mesh, model=None, **options):
    hints = HINTS if "tp" in mesh else None
    return twins(mesh, model or Decoder(layers=4), text(8), hints=hints, **{"microbatches": 3, **options})


def train(parallel, single, batches, optimizer=torch.optim.SGD, accumulate=1, norm_type=2.0):
    optimizers = [optimizer(model.parameters(), lr=0.02) for model in (parallel, single)]
    for number, batch in enumerate(batches, 1):
        losses = [model(**batch).loss for model in (parallel, single)]
        assert_equal(*losses)
        for loss in losses:
            (loss / accumulate).backward()
        if number % accumulate == 0:
            norm = torch.nn.utils.clip_grad_norm_(single.parameters(), 0.5, norm_type)
            assert_equal(mw.clip_grad_norm_(parallel, 0.5, norm_type), norm)
            for stepper in optimizers:
                stepper.step()
                stepper.zero_grad(set_to_none=number % 4 != 0)
    assert_equal(mw.full_state_dict(parallel), dict(single.state_dict()))


def three_steps(mesh, schedule):
    parallel, single = pipelined(mesh, schedule=schedule)
    held = [name for name, parameter in parallel.named_parameters() if not is_absent(parameter)]
    assert 0 < len(held) < 0.7 * len(list(single.parameters()))
    assert [name for name, _ in parallel.named_parameters()] == [
        name for name, _ in single.named_parameters()
    ]
    train(parallel, single, [text(8) for _ in range(6)], accumulate=2)
    train(parallel, single, [text(8) for _ in range(3)], torch.optim.AdamW, norm_type=float("inf"))
    tied = parallel.head.weight
    return None if is_absent(tied) else local_part(tied).tolist()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_with_accumulation_and_clipping(two_ranks, schedule):
    first, second = two_ranks.run(three_steps, {"pp": 2}, schedule)
    assert first and second == (None if schedule == "zero-bubble-v" else first)


@pytest.mark.parametrize(
    "mesh", [{"pp": 2, "dp": 2}, {"fsdp": 2, "pp": 2}, {"pp": 2, "tp": 2}, {"pp": 4}], ids=str
)
@pytest.mark.sampled(2)
def test_on_four_ranks(four_ranks, mesh):
    four_ranks.run(three_steps, mesh, "zero-bubble" if "tp" in mesh else "1f1b")


def changing_shapes():
    parallel, single = pipelined({"pp": 2, "dp": 2})
    with counting_captures() as capture:
        train(parallel, single, [text(rows, length) for rows, length in [(8, 13), (3, 5), (2, 13), (17, 4)]])
        assert not capture.called
    train(parallel, single, [text(8, 1), text(1), text(8, padded=True)])


def test_lengths_change_and_the_last_batch_is_short(four_ranks):
    four_ranks.run(changing_shapes)


def evaluation_and_unfreezing():
    model = Decoder(layers=4)
    for module in (model.embed, *model.blocks[:2]):
        module.requires_grad_(False)
    parallel, single = pipelined({"pp": 2}, model, stages={"blocks.1": 0, "blocks.2": 1})
    train(parallel, single, [text(8)])
    for each in (parallel, single):
        each.eval()
    with torch.no_grad():
        for batch in (text(1), text(11, 3)):
            assert_equal(vars(parallel(**batch)), vars(single(**batch)))
    for each in (parallel, single):
        each.train().requires_grad_(True)
    train(parallel, single, [text(8), text(5)])


def test_evaluation_and_a_frozen_stage(two_ranks):
    two_ranks.run(evaluation_and_unfreezing)


def two_calls_and_one_backward():
    parallel, single = pipelined({"pp": 2})
    batches = text(8), text(5)
    for model in (parallel, single):
        first, second = (model(**batch).loss for batch in batches)
        (first - second).sigmoid().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_equal(mw.full_state_dict(parallel), dict(single.state_dict()))


def test_two_calls_share_one_backward(two_ranks):
    two_ranks.run(two_calls_and_one_backward)


class Rescaled(Chain):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x, y):
        return super().forward(x, y) * (1 if self.training else self.scale)


def a_weight_for_evaluation():
    batch = {name: x.double() for name, x in pairs().items()}
    unplaced, _ = twins({"pp": 2}, Rescaled(), batch)
    parallel, single = twins({"pp": 2}, Rescaled(), batch, stages={"scale": 1})
    with pytest.raises(UsageError, match=r"scale lies on stage 0.*place the module with `stages`"):
        unplaced.eval()(**batch)
    assert_equal(parallel.eval()(**batch), single.eval()(**batch))


def test_a_hint_places_a_weight_that_only_other_calls_read(two_ranks):
    two_ranks.run(a_weight_for_evaluation)


def whole_model_code():
    model = Decoder(layers=4)
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    parallel, single = pipelined({"pp": 2}, model)
    parallel(**text(8)).loss.backward()
    with pytest.raises(UsageError, match="Build the optimizer after"):
        early.step()
    assert_equal(*(sum(p.norm() for p in model.parameters()).item() for model in (parallel, single)))
    with torch.random.fork_rng():
        for parameter in parallel.parameters():
            torch.nn.init.normal_(parameter)
    parallel.zero_grad()
    parallel.load_state_dict(parallel.state_dict())
    torch.nn.init.normal_(single.blocks[3].up.weight)
    parallel.load_state_dict(single.state_dict())
    train(copy.deepcopy(parallel), single, [text(8)], torch.optim.Adagrad)


def test_code_that_needs_every_weight_is_right(two_ranks):
    two_ranks.run(whole_model_code)


def overflow():
    parallel = mw.parallelize(Decoder(layers=2), text(), mesh=mw.Mesh(pp=2), precision="fp16")
    optimizer, before = torch.optim.SGD(parallel.parameters(), lr=0.1), mw.full_state_dict(parallel)
    parallel(**text()).loss.backward()
    if dist.get_rank() == 1:
        parallel.head.bias.grad.to_local()[0] = torch.inf
    optimizer.step()
    assert_equal(mw.full_state_dict(parallel), before)


def test_an_overflow_on_one_stage_skips_the_step_on_all(two_ranks):
    two_ranks.run(overflow)


def local_dropout():
    model, batch = Language(layers=3, dropout=0.3).double(), sentences((11, 11, 11, 11))

    def gradients(batch, **options):
        parallel = mw.parallelize(copy.deepcopy(model), batch, mesh=mw.Mesh(pp=2), **options)
        torch.manual_seed(1)
        (loss := parallel(**batch)).backward()
        return loss, parallel.embed.weight.grad

    assert_equal(gradients(batch, microbatches=2), gradients(batch, microbatches=2, recompute="full"))
    # Were the masks of two microbatches alike, their order would not matter.
    orders = [{name: x[order] for name, x in batch.items()} for order in ([0, 1], [1, 0])]
    first, second = (gradients(rows, microbatches=2)[0] for rows in orders)
    assert abs(first - second) > 1e-6


def test_dropout_differs_between_microbatches_and_replays(two_ranks):
    two_ranks.run(local_dropout)
