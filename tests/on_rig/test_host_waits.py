"""The host runs ahead of the GPU, and packed rows need no mask."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.cli import training_loop
from meshwright.errors import BatchError
from meshwright.kernels.attention import cuda
from meshwright.sharding import sequence
from tests.cli.conftest import Command
from tests.models import Lambda, llama, randomised, tokens
from tests.rig import counting
from tests.sharding.test_sequence import mistral, packed

PLAIN = {"search": False, "compile": False}


def three_steps(mesh, options, config, device="cpu", method=None):
    """The waits of steps whose lengths are new, once the loss has been found to be one device's."""
    torch.manual_seed(0)
    single = randomised(llama(use_cache=False, **config))

    def batch(length):
        return {name: x.to(device) for name, x in tokens(4, length, padded=True).items()}

    with pytest.MonkeyPatch.context() as patch:
        if method:
            patch.setattr(sequence, "METHODS", (getattr(sequence, method),))
        model = mw.parallelize(copy.deepcopy(single), batch(12), mesh=mw.Mesh(**mesh), **PLAIN, **options)
    optimizer, waits = torch.optim.AdamW(model.parameters(), lr=0, fused=True), []
    for each in map(batch, (12, 9, 14)):
        with counting() as counts:
            loss = model(**each).loss
            loss.backward()
            mw.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        waits.append(dict(counts.host_waits))
        if not config:
            expected = single(**{name: x.cpu() for name, x in each.items()}).loss
            assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    return waits[1:]


@pytest.mark.parametrize(
    ("mesh", "options", "config", "method"),
    [
        ({"fsdp": 2}, {"recompute": "full"}, {}, None),
        ({"pp": 2}, {"microbatches": 4}, {"attention_dropout": 0.1}, None),
        ({"cp": 2}, {}, {}, "by_ring"),
        pytest.param({"cp": 2}, {}, {}, "by_heads", marks=pytest.mark.full),
    ],
    ids=["fsdp", "pp with dropout", "a ring", "cp by heads"],
)
def test_a_batch_on_the_host_makes_it_wait_for_nothing(rig, mesh, options, config, method):
    assert rig(2).run(three_steps, mesh, options, config, "cpu", method) == [[{}, {}]] * 2


def test_a_batch_on_the_gpu_makes_it_wait_once(rig):
    for waits in rig(2).run(three_steps, {"pp": 2}, {"microbatches": 4}, {}, "cuda"):
        assert [sum(step.values()) for step in waits] == [1, 1]


def checked_steps():
    """The waits of calls 2 to 4, of which two trace again a model that has constants on the GPU."""

    def forward(m, x, y):
        return (x * m.w * m.plain * torch.tensor([2.0], device=x.device) * y[:, None]).sum()

    model = Lambda(forward, w=torch.randn(4))
    model.plain = torch.ones(4, device="cuda")
    batch = torch.ones(2, 4, device="cuda"), torch.arange(2, device="cuda")
    parallel = mw.parallelize(model, batch, **PLAIN)
    parallel(*batch).backward()
    with warnings.catch_warnings(action="error"), counting() as counts:
        for _ in range(3):
            parallel(*batch).backward()
    return dict(counts.host_waits)


def test_tracing_again_makes_it_wait_for_nothing(rig):
    assert rig(1).run(checked_steps) == [{}]


def a_batch_that_differs():
    torch.manual_seed(0)
    batch = tokens(4, 6)
    model = mw.parallelize(llama(layers=1), batch, mesh=mw.Mesh(dp=2), **PLAIN)
    batch["labels"][3, 5] += dist.get_rank()
    for device in ("cpu", "cuda"):
        with pytest.raises(BatchError, match="passed different batches"):
            model(**{name: x.to(device) for name, x in batch.items()})


def test_a_batch_that_differs_is_refused_before_its_step(rig):
    rig(2).run(a_batch_that_differs)


def packed_step(name, mesh, precision, method="by_heads", compiles=False):
    """The kernels that ran, the host's waits, and the gradients' error."""
    torch.manual_seed(0)
    single = randomised(mistral() if name == "mistral" else llama(layers=1, use_cache=False))
    batch = packed()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sequence, "METHODS", (getattr(sequence, method),))
        options = {"mesh": mw.Mesh(**mesh), "precision": precision, "search": False, "compile": compiles}
        model = mw.parallelize(copy.deepcopy(single), batch, **options)
    with counting() as counts:
        model(**batch).loss.backward()
    single(**batch).loss.backward()
    found, expected = (torch.cat([p.grad.cpu().flatten() for p in m.parameters()]) for m in (model, single))
    return set(counts.kernels), counts.host_waits.total(), float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("name", "mesh", "method"),
    [("mistral", {"dp": 2}, "by_heads"), ("llama", {"cp": 2}, "by_heads"), ("llama", {"cp": 2}, "by_ring")],
)
def test_packed_rows_run_flash_attention_with_no_mask(rig, name, mesh, method):
    results = rig(2).run(packed_step, name, mesh, "fp16", method)
    assert {"_flash_attention_forward", "_flash_attention_backward"} <= results[1][0]
    for kernels, waits, error in results:
        assert all("flash" in name for name in kernels if "attention" in name)
        assert "bitwise_and" not in kernels
        assert waits == 0
        assert error < 5e-3


@pytest.mark.full
def test_packed_rows_in_fp32_get_a_mask(rig):
    for kernels, waits, error in rig(2).run(packed_step, "mistral", {"dp": 2}, None):
        assert {"_scaled_dot_product_efficient_attention", "bitwise_and"} <= kernels
        assert waits == 0
        assert error < 1e-5


@pytest.mark.full
def test_a_compiled_block_takes_the_masks_form_from_the_host(rig):
    for kernels, waits, error in rig(2).run(packed_step, "mistral", {"dp": 2}, "fp16", "by_heads", True):
        assert "_flash_attention_forward" in kernels
        assert any(name.startswith("triton") for name in kernels)
        assert waits == 0
        assert error < 5e-3


def chosen_kernels():
    def kernel(length, is_masked):
        x = torch.zeros(1, 2, length, 16, dtype=torch.bfloat16, device="cuda")
        mask = x.new_ones(1, 1, length, length, dtype=torch.bool) if is_masked else None
        return cuda.prepare(x, x, x, mask, not is_masked, 1.0).kernel

    kernels = [kernel(*case) for case in [(256, False), (192, False), (192, True), (256, True)]]
    return kernels, torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_gets_only_whole_tiles_and_no_mask(rig):
    assert rig(2).run(chosen_kernels)[0] == ([cuda.CUDNN, cuda.FLASH, cuda.EFFICIENT, cuda.EFFICIENT], True)


def diverging_run(data):
    """The waits between the starts of the steps from the second on, and the error."""
    step, waits = training_loop._Training._step, []

    def counted(self, number, rows):
        waits.append(counts.host_waits.total())
        unread = step(self, number, rows)
        nan = torch.tensor(torch.nan)
        return unread._replace(figures=lambda: [nan, nan]) if number == 3 else unread

    with pytest.MonkeyPatch.context() as patch, counting() as counts:
        patch.setattr(training_loop._Training, "_step", counted)
        error = Command().error("train", "tiny-llama", "--data", data, "--seq", 8, "--no-compile")
    return [after - before for before, after in itertools.pairwise(waits[1:])], error


def test_the_train_command_reads_each_loss_a_step_late(rig):
    waits, error = rig(1).run(diverging_run, __file__)[0]
    assert waits == [1, 1]  # Step 4 was started, and no later one.
    assert "diverged at step 3" in error
