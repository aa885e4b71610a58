"""Complex tensors give one device's results under every axis, in the simulator and on real ranks."""

import copy

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.distributed.collectives import NativeTransport, PairwiseTransport
from meshwright.errors import UsageError, VerificationError
from tests.models import COLUMN, ROW, UNSEARCHED, Lambda, verified_plan

HINTS = {"*.up.weight": COLUMN, "*.down.weight": ROW}


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64)


class Block(nn.Module):
    """Complex layers, a real weight that is viewed as complex, and a Fourier transform."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7, dtype=torch.complex64), nn.Linear(7, 5, dtype=torch.complex64)
        self.gain, self.filter = nn.Parameter(torch.rand(5) + 1), nn.Parameter(torch.randn(5, 2))

    def forward(self, x):
        hidden = self.up(x.conj())
        hidden = torch.polar(hidden.abs().tanh(), hidden.angle() + hidden.imag)
        spectrum = torch.fft.fft(self.down(hidden) * self.gain) * torch.view_as_complex(self.filter)
        return x + torch.fft.ifft(spectrum).conj()


class Model(nn.Module):
    def __init__(self, loss=lambda z: (z.real * z.imag + z.abs()).mean()):
        super().__init__()
        self.blocks, self.loss = nn.Sequential(Block(), Block()), loss

    def forward(self, x):
        return self.loss(self.blocks(x))


def options_for(mesh, **options):
    return {"mesh": mw.Mesh(**mesh), "hints": HINTS if "tp" in mesh else None, **UNSEARCHED, **options}


def test_the_gradient_is_the_conjugate():
    model = Lambda(lambda m, x: (x @ m.w).real.sum(), w=torch.tensor([[1 + 2j]]))
    x = torch.tensor([[3 + 4j], [0]])
    mw.parallelize(model, (x,), mesh=mw.Mesh(dp=1))(x).backward()
    assert model.w.grad.item() == 3 - 4j


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        pytest.param({"fsdp": 2, "tp": 2}, {}, marks=pytest.mark.full),
        pytest.param({"dp": 3}, {"zero": 2, "microbatches": 2}, marks=pytest.mark.full),
        ({"pp": 2, "dp": 2}, {"microbatches": 2, "recompute": "full"}),
    ],
    ids=str,
)
def test_plans_verify_with_a_lazily_conjugated_batch(mesh, options):
    model, batch = Model(), {"x": noise(7, 5).conj()}
    assert max(mw.verify(model, batch, mw.plan(model, batch, **options_for(mesh, **options))).values()) < 1e-4


@pytest.mark.sampled(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_precision_leaves_complex_weights_alone(precision):
    def loss(m, x):
        return (torch.fft.fft(m.layer(x).float()) @ m.w).abs().mean()

    model, batch = Lambda(loss, layer=nn.Linear(4, 6), w=noise(6, 3)), {"x": torch.randn(5, 4)}
    plan = mw.plan(model, batch, **options_for({"fsdp": 2}, precision=precision))
    assert mw.verify(model, batch, plan)["w.grad"] < 2e-2


def test_a_conjugate_is_a_view():
    def write_to_the_base(m, x):
        hidden = x * m.w
        view = hidden.conj()
        hidden.mul_(2j)
        return view.imag.sum()

    verified_plan(Lambda(write_to_the_base, w=noise(5)), {"x": noise(4, 5)}, {"dp": 2})


def test_a_complex_view_of_a_copy_from_an_odd_offset():
    def loss(m, x):
        return torch.view_as_complex((x * m.w).flatten()[1:7].clone().view(3, 2)).abs().sum()

    verified_plan(Lambda(loss, w=torch.randn(3, 2)), {"x": torch.randn(4, 3, 2)}, {"dp": 2})


def test_verify_sees_a_fault_that_only_an_imaginary_cotangent_shows():
    def drop_imaginary_parts(m, x):
        hidden = x * m.w
        if type(hidden) is not torch.Tensor:  # Only under capture.
            hidden.register_hook(lambda grad: grad.real + 0j)
        return hidden

    with pytest.raises(VerificationError, match=r"w\.grad"):
        verified_plan(Lambda(drop_imaginary_parts, w=noise(5)), {"x": noise(4, 5)}, {"dp": 2})


def train_and_resume(mesh, options, folder):
    single, x = Model(), noise(7, 5)
    fresh = copy.deepcopy(single)
    model = mw.parallelize(copy.deepcopy(single), (x,), **options_for(mesh, **options))
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, single)]
    for _ in range(2):
        for each, optimizer in zip((model, single), optimizers):
            optimizer.zero_grad()
            (3 * each(x.conj())).backward()
            optimizer.step()
    mw.save(folder, model, optimizers[0])
    resumed = mw.parallelize(fresh, (x,), **options_for({"fsdp": 2}))
    mw.load(folder, resumed, torch.optim.AdamW(resumed.parameters()))
    for each in (model, resumed):
        torch.testing.assert_close(dict(mw.full_state_dict(each)), dict(single.state_dict()))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"tp": 2}, {}),
        pytest.param({"fsdp": 2}, {}, marks=pytest.mark.full),
        pytest.param({"pp": 2}, {"microbatches": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_training_and_checkpoints_on_two_ranks(two_ranks, tmp_path, mesh, options):
    two_ranks.run(train_and_resume, mesh, options, tmp_path / "run")


@pytest.mark.full
@pytest.mark.parametrize("mesh", [{"fsdp": 2}, {"tp": 2}, {"pp": 2}], ids=str)
def test_training_on_nccl(rig, tmp_path, mesh):
    rig(2).run(train_and_resume, mesh, {"compile": False}, tmp_path / "run")


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_complex_loss(microbatches):
    single, x = Model(torch.mean), noise(4, 5)
    model = mw.parallelize(copy.deepcopy(single), (x,), mesh=mw.Mesh(dp=1), microbatches=microbatches)
    for each in (model, single):
        (each(x).real * 2 if microbatches > 1 else each(x).conj().abs()).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, single)))
    if microbatches > 1:
        with pytest.raises(UsageError, match="Return a real loss"):
            model(x).abs().backward()


def lazy_bits(is_native):
    rank, mesh, axes = torch.distributed.get_rank(), mw.Mesh(a=2), ("a",)
    transport = NativeTransport(mesh) if is_native else PairwiseTransport(mesh, rank)
    both = noise(2, 4)
    for lazy in (torch.conj, lambda z: torch._neg_view(z.imag.contiguous())):
        values = lazy(both).clone()

        def own(lazy=lazy):
            return lazy(both[rank].clone())

        pairs = [
            (transport.all_reduce(own(), "sum", axes)(), values.sum(0)),
            (transport.all_gather(own(), [4, 4], axes)(), values.flatten()),
            (transport.reduce_scatter(own(), [3, 1], "sum", axes)(), values.sum(0).split([3, 1])[rank]),
            (transport.all_to_all(own(), [2, 2], [2, 2], axes)(), values.chunk(2, 1)[rank].flatten()),
        ]
        if rank:
            pairs.append((transport.receive(torch.empty_like(values[0]), 0)(), values[0]))
        else:
            transport.send(own(), 1)()
        for ours, expected in pairs:
            assert torch.equal(ours, expected)


@pytest.mark.parametrize("is_native", [True, False], ids=["native", "pairwise"])
def test_transports_send_values_and_not_memory(two_ranks, is_native):
    two_ranks.run(lazy_bits, is_native)
