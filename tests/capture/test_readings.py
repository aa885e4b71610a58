"""Python may read the batch's integers, and each call checks what was read."""

import copy

import pytest
import torch

import meshwright as mw
from meshwright.errors import CaptureError
from tests.models import Lambda, plain_plan, verified_plan
from tests.training.decoder import counting_captures


def write_rows(m, h, mask):
    h[mask] = m.w
    h[~mask] = h[~mask].tanh()
    return h.square().sum()


def ragged_sums(m, h, mask):
    return sum(row[:length].sum().square() for row, length in zip(h, mask.sum(1).tolist()))


def weighted_by_distinct_lengths(m, h, mask):
    lengths, inverse, counts = mask.sum(1).unique(return_inverse=True, return_counts=True)
    runs, places = (mask.sum(1) // 4).unique_consecutive(return_inverse=True)
    return (h.square().sum((1, 2)) * (lengths / counts)[inverse] * (places + 1)).sum() * (runs + 1).sum()


# The captures that two more batches take: one with other counts, and one that hides nothing.
MODELS = {
    "branch": (lambda m, h, mask: h.sum() if mask.all() else (h * mask[..., None]).square().sum(), [0, 1]),
    "count": (lambda m, h, mask: h.square().sum() / mask.sum().item(), [0, 0]),
    "selection": (lambda m, h, mask: h[mask].cumsum(0).square().mean(), [0, 0]),
    "rows": (lambda m, h, mask: h[mask[:, 1]].cumsum(0).square().mean(), [0, 0]),
    "nonzero": (lambda m, h, mask: (h[mask.nonzero(as_tuple=True)].cumsum(0) ** 2).sum(), [0, 0]),
    "masked_select": (lambda m, h, mask: h.masked_select(mask[..., None]).square().mean(), [0, 0]),
    "unique": (weighted_by_distinct_lengths, [1, 1]),
    "bincount": (lambda m, h, mask: (h.sum() * mask.sum(1).bincount(minlength=5).cumsum(0)).sum(), [1, 0]),
    "write": (write_rows, [0, 1]),
    "lengths": (ragged_sums, [1, 1]),
}


def batch(*lengths):
    return torch.randn(len(lengths), 5, 2), torch.arange(5) < torch.tensor(lengths)[:, None]


def model_of(function):
    return Lambda(lambda m, x, mask: function(m, x * m.w, mask), w=torch.randn(2))


@pytest.mark.parametrize("name", MODELS)
def test_each_batch_gets_the_path_and_the_counts_that_it_would_get_on_one_device(name):
    function, captures = MODELS[name]
    single = model_of(function)
    verified_plan(single, batch(1, 4, 2), {"dp": 2})
    parallel = mw.parallelize(copy.deepcopy(single), batch(1, 4, 2))
    for given, expected in zip((batch(3, 1, 5), batch(5, 5, 5)), captures):
        with counting_captures() as compile_step:
            ours, theirs = parallel(*given), single(*given)
        assert compile_step.call_count == expected
        torch.testing.assert_close(ours, theirs)
        for model, loss in ((parallel, ours), (single, theirs)):
            model.zero_grad()
            loss.backward()
        torch.testing.assert_close(next(parallel.parameters()).grad, single.w.grad)


def test_choices_that_follow_from_weights_are_counted_into_the_given_bins():
    model = model_of(lambda m, h, mask: (h.argmax(-1).flatten().bincount(minlength=2) * h.mean((0, 1))).sum())
    plan = verified_plan(model, batch(1, 4, 2), {"dp": 2})
    assert {collective.op for collective in plan.collectives} == {"all_reduce"}


def test_sizes_that_turn_out_to_be_equal_are_not_taken_for_state():
    def forward(m, h, mask):
        m.last = h.detach()
        steps = torch.arange(h.shape[0])
        return (h.square().sum((1, 2)) * steps.expand(len(mask))).sum()

    verified_plan(model_of(forward), batch(1, 4, 2), {"dp": 2})


def test_a_batch_on_meta_has_nothing_to_read():
    with pytest.raises(CaptureError, match="branches on the values"):
        plain_plan(model_of(MODELS["branch"][0]), tuple(x.to("meta") for x in batch(1, 4)), {"dp": 2})


def test_a_batch_that_is_refilled_in_place_is_read_again():
    single = Lambda(lambda m, x, powers: sum(x * m.w**n for n in powers.tolist()).sum(), w=torch.randn(2))
    given = torch.randn(3, 2), torch.tensor([1, 2])
    parallel = mw.parallelize(copy.deepcopy(single), given)
    with pytest.warns(UserWarning, match="each new answer costs a capture"):
        for _ in range(3):
            given[1].add_(1)
            torch.testing.assert_close(parallel(*given), single(*given))
