"""Experts on GPUs: what the host waits for, and what runs while tokens travel."""

import copy
from unittest import mock

import pytest
import torch

import meshwright as mw
from meshwright.distributed.collectives import NativeTransport
from meshwright.kernels.moe import dispatch, grouped
from tests.models import randomised, tokens
from tests.rig import counting
from tests.sharding.test_experts import mixtral


def one_step(experts, precision):
    """The order of exchanges, waits for them and matmuls; the host's waits; the gradients' error."""
    torch.manual_seed(0)
    single, batch, events = randomised(mixtral(experts=experts, inner=16)), tokens(4, 9), []
    model = mw.parallelize(
        copy.deepcopy(single), batch, mesh=mw.Mesh(ep=2), precision=precision, search=False, compile=False
    )
    all_to_all = NativeTransport.all_to_all

    def start(*args):
        events.append("s")
        pending = all_to_all(*args)
        return lambda: events.append("w") or pending()

    def product(*args, **kwargs):
        events.append("M")
        return grouped.grouped_product(*args, **kwargs)

    with (
        mock.patch.object(NativeTransport, "all_to_all", start),
        mock.patch.object(dispatch, "grouped_product", product),
        counting() as counts,
    ):
        model(**batch).loss.backward()
    single(**batch).loss.backward()
    found, expected = (m.model.layers[0].mlp.gate.weight.grad for m in (model, single))
    error = (found.full_tensor().cpu() - expected).norm() / expected.norm()
    return "".join(events), counts.host_waits.total(), float(error)


@pytest.mark.parametrize(("experts", "precision", "tolerance"), [(3, None, 1e-5), (2, "bf16", 5e-2)])
def test_one_wave_is_multiplied_while_the_other_travels(rig, experts, precision, tolerance):
    there, back = "sswMwM", "MsMsww"
    for events, waits, error in rig(2).run(one_step, experts, precision):
        # Before the tokens go their counts, and around them their weights and those weights' gradients.
        assert events == f"sws{there}w{back}{there}s{back}w"
        assert waits == 1
        assert error < tolerance


def gradient_of_an_empty_expert():
    rows = torch.ones(5, 8, dtype=torch.bfloat16, device="cuda")
    ends = torch.tensor([0, 2, 2, 5], dtype=torch.int32, device="cuda")
    kernel = grouped.grouped_mm

    def leaving_garbage(*args, **kwargs):
        result = kernel(*args, **kwargs)
        result[::2] = torch.nan
        return result

    with mock.patch.object(grouped, "grouped_mm", side_effect=leaving_garbage) as called:
        return grouped.grouped_outer_sum(rows, rows, ends).mean((1, 2)).tolist(), called.call_count


def test_an_empty_experts_gradient_is_zero_whatever_the_kernel_leaves(rig):
    assert rig(2).run(gradient_of_an_empty_expert)[0] == ([0, 2, 0, 3], 1)
