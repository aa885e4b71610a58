"""Jobs of several ranks against one device, and NCCL with a world of one."""

import math

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.distributed.checksums import checksum
from meshwright.distributed.collectives import COMBINE, NativeTransport
from meshwright.distributed.job import Job
from tests.gpu.twins import BUILDERS, Case, slope_under_local_dropout, train

# A model, a mesh of two or four ranks, and options. Meshes of two axes need subgroups.
AXES = [
    ("shallow llama", {"dp": 2}, {}),
    ("shallow llama", {"dp": 2}, {"zero": 2, "microbatches": 2}),
    ("llama", {"fsdp": 2}, {}),
    ("llama", {"tp": 2}, {}),
    ("llama", {"pp": 2}, {}),
    ("llama", {"cp": 2}, {}),
    ("mixtral", {"ep": 2}, {}),
    ("llama", {"fsdp": 2, "tp": 2}, {}),
    ("llama", {"pp": 2, "dp": 2}, {"zero": 1}),
    ("shallow llama", {"fsdp": 2, "cp": 2}, {}),
    ("mixtral", {"dp": 2, "ep": 2}, {}),
]
MORE_AXES = [
    ("llama", {"dp": 2, "fsdp": 2}, {}),
    ("llama", {"pp": 2, "tp": 2}, {}),
    ("llama", {"pp": 2, "fsdp": 2}, {}),
    ("llama", {"pp": 2, "cp": 2}, {}),
    ("llama", {"cp": 2, "tp": 2}, {}),
    ("llama", {"cp": 4}, {}),
    ("deep llama", {"pp": 4}, {"microbatches": 4}),
    ("gpt2", {"pp": 2}, {"precision": "bf16"}),
    ("mixtral", {"ep": 2}, {"precision": "bf16"}),
    ("mixtral", {"pp": 2, "ep": 2}, {}),
]
# Every model trains under each.
PLANS = [
    ({"dp": 2}, {"zero": 2, "microbatches": 2}),
    ({"fsdp": 2}, {"precision": "fp16"}),
    ({"tp": 2}, {}),
    ({"fsdp": 2, "tp": 2}, {"precision": "bf16", "recompute": "full"}),
]


@pytest.fixture
def ranks(gpu_ranks, mesh):
    return gpu_ranks(math.prod(mesh.values()))


@pytest.mark.parametrize(("model", "mesh", "options"), AXES, ids=str)
def test_a_step_under_every_axis(ranks, model, mesh, options):
    ranks.run(train, Case(model, mesh, options, is_brief=True))


@pytest.mark.full
@pytest.mark.parametrize(("model", "mesh", "options"), AXES + MORE_AXES, ids=str)
def test_steps_of_several_shapes(ranks, model, mesh, options):
    ranks.run(train, Case(model, mesh, options))


@pytest.mark.full
@pytest.mark.parametrize(("model", "mesh", "options"), AXES[1:], ids=str)
def test_a_compiled_step(ranks, model, mesh, options):
    ranks.run(train, Case(model, mesh, options | {"compile": "auto"}, is_brief=True))


@pytest.mark.parametrize(
    ("model", "mesh", "options"),
    [
        ("llama", {"fsdp": 2}, {}),
        pytest.param("llama", {"tp": 2}, {"precision": "bf16"}, marks=pytest.mark.full),
        pytest.param("llama", {"pp": 2}, {}, marks=pytest.mark.full),
        pytest.param("vit", {"fsdp": 2}, {"precision": "fp16", "recompute": "full"}, marks=pytest.mark.full),
        pytest.param("mixtral", {"fsdp": 2, "tp": 2}, {}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_eager_steps(ranks, model, mesh, options):
    ranks.run(train, Case(model, mesh, options | {"eager": True}))


@pytest.mark.full
@pytest.mark.parametrize("model", BUILDERS)
@pytest.mark.parametrize(("mesh", "options"), PLANS, ids=str)
def test_every_model(ranks, mesh, options, model):
    ranks.run(train, Case(model, mesh, options))


@pytest.mark.full
@pytest.mark.parametrize("mesh", [{"fsdp": 2}, {"pp": 2}], ids=str)
def test_ranks_that_share_a_gpu(gpu_ranks, mesh):
    gpu_ranks(2, share=True).run(train, Case("llama", mesh, is_brief=True))


@pytest.mark.full
@pytest.mark.parametrize("mesh", [{"dp": 2}, {"tp": 2}], ids=str)
def test_dropout(ranks, mesh):
    ranks.run(train, Case("gpt2", mesh, {"rng": "global"}, dropout=0.2))
    ranks.run(slope_under_local_dropout, Case("gpt2", mesh, dropout=0.3))


def resuming(folder):
    losses = []
    for mesh in ({"fsdp": 2}, {"tp": 2}):
        case = Case("llama", mesh)
        model, batch = case.parallelize(case.build()), case.batch(4, 9)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        if losses:
            mw.load(folder, model, optimizer)
        for _ in range(2 if losses else 4):
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if len(losses) == 2:
                mw.save(folder, model, optimizer)
    return losses


@pytest.mark.full
def test_a_checkpoint_resumes_under_another_mesh(gpu_ranks, tmp_path):
    losses, _ = gpu_ranks(2).run(resuming, tmp_path / "checkpoint")
    assert losses[4:] == pytest.approx(losses[2:4], rel=1e-4)


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_nccl_takes_every_call_of_the_transport(nccl):
    transport, axes = NativeTransport(mw.Mesh(dp=1)), ("dp",)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool):
        for length in (0, 1, 9001):
            x, counts = torch.randint(-99, 50, (length,), device="cuda").to(dtype), [length]
            results = [transport.all_gather(x, counts, axes), transport.all_to_all(x, counts, counts, axes)]
            for reduction in COMBINE:
                results.append(transport.all_reduce(x.clone(), reduction, axes))
                results.append(transport.reduce_scatter(x, counts, reduction, axes))
            assert all(torch.equal(wait(), x) for wait in results)


def test_a_job_that_started_nccl_itself_trains_on_the_gpu(nccl):
    assert Job.join().device.type == "cuda"
    train(Case("shallow llama", {"fsdp": 1}, is_brief=True))


def test_a_large_batch_has_one_checksum_on_either_device():
    images = torch.randn(7, 3, 225, 225)
    assert checksum("", [images]) == checksum("", [images.cuda()]) != checksum("", [images.flip(0).cuda()])
