"""A plan's memory against what torch's own CUDA branches allocate, and what calibration leaves behind."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import meshwright as mw
from meshwright.distributed.job import Job
from meshwright.training import calibration

GIB = 1 << 30


def parallel(**options):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(32)))
    batch = torch.randn(2, 128)
    return mw.parallelize(model, (batch,), mesh=mw.Mesh(fsdp=2), search=False, **options), batch


def predicted_and_measured_peak(name, settings):
    gc.collect()  # What earlier tests left must not be freed meanwhile.
    before = torch.cuda.memory_allocated()
    model, batch = parallel(optimizer=name)
    optimizer = (torch.optim.SGD if name == "sgd" else torch.optim.AdamW)(model.parameters(), **settings)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).sum().backward()
        torch.cuda.reset_peak_memory_stats()
        optimizer.step()
    shards = 32 * 128 * 128 * 4 // 2
    return model.plan.peak_memory / shards, (torch.cuda.max_memory_allocated() - before) / shards


@pytest.mark.parametrize(
    ("name", "settings", "copies"), [("adamw", {}, 5), ("fused_adamw", {"fused": True}, 4), ("sgd", {}, 2)]
)
def test_the_plan_covers_the_optimizers_step(rig, name, settings, copies):
    for predicted, measured in rig(2).run(predicted_and_measured_peak, name, settings):
        assert measured == pytest.approx(copies, abs=0.1)
        assert predicted >= copies


def memory_planned_for():
    free = (60 * GIB, 20 * GIB + 12345)[dist.get_rank()]
    with mock.patch("torch.cuda.mem_get_info", lambda device: (free, 80 * GIB)):
        return parallel()[0].plan.options.cluster.device(0).memory


def test_a_job_plans_for_what_is_free_on_its_fullest_gpu(rig):
    assert rig(2).run(memory_planned_for) == [20 * GIB] * 2


def groups_of_a_calibration():
    tiny = calibration._Sizes((torch.float32,), (), (), (), (), (), sent=(64,), pool=64)
    job, used, exchange = Job.join(), set(), dist.all_to_all_single

    def noted(*args, **kwargs):
        used.add(args[4])
        return exchange(*args, **kwargs)

    with (
        mock.patch.object(calibration, "_GPU_SIZES", tiny),
        mock.patch.object(dist, "all_to_all_single", noted),
    ):
        calibration.calibrate(job, seconds=0)
    alive = dist.distributed_c10d._world.pg_map
    return len(used), sum(group in alive for group in used)


def test_calibration_destroys_the_groups_that_ran_all_to_all(rig):
    assert rig(2).run(groups_of_a_calibration) == [(1, 0)] * 2
