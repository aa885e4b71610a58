"""Jobs that start from each launcher's variables, on pretend GPUs. They meet over loopback."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from meshwright.cli import launch
from meshwright.distributed.job import Job
from meshwright.distributed.process_group import local_cluster
from tests.rig.ranks import RigRanks

SRUN = "SLURM_JOB_ID=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank}"
SRUN_ON_ONE = f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0 SLURM_LOCALID={{rank}}"
SRUN_ON_TWO = f"{SRUN} SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID={{rank}} SLURM_LOCALID=0"
PLAIN = "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1"
TORCHRUN = f"{PLAIN} LOCAL_RANK={{rank}} LOCAL_WORLD_SIZE=2"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK={rank} "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
MPICH = "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2"


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """Their own, since the test replaces their process group."""
    with contextlib.closing(RigRanks(2, tmp_path_factory.mktemp("joining"))) as ranks:
        yield ranks


def join(environment, port, own_group):
    rank = dist.get_rank()
    dist.destroy_process_group()
    torch.cuda.set_device(0)
    variables = dict(pair.split("=") for pair in environment.format(rank=rank).split())
    # The test holds the store, as torchrun would, so that nothing listens beyond loopback.
    variables |= {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    hosts = mock.patch("socket.gethostname", lambda: f"node{variables.get('SLURM_NODEID', 0)}")
    with mock.patch.dict(os.environ, variables), hosts, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if own_group is not None:
            dist.init_process_group(**own_group, init_method="env://")
        job = Job.join()
        assert Job.join() == job and (job.rank, job.size) == (rank, 2)
        assert job.from_first_rank(torch.tensor([rank + 5])).item() == 5
        backend = "nccl" if "nccl" in dist.get_backend_config() else "gloo"
        is_warned = any("share a GPU" in str(warning.message) for warning in warned)
        return str(job.device), backend, local_cluster(2).machine_count, is_warned


@pytest.mark.parametrize(
    ("environment", "own_group", "devices", "backend", "machines"),
    [
        (TORCHRUN, None, "cuda:0 cuda:1", "nccl", 1),
        (PLAIN, None, "cuda:0 cuda:1", "nccl", 1),
        (f"{TORCHRUN} CUDA_VISIBLE_DEVICES={{rank}}", None, "cuda:0 cuda:0", "nccl", 1),
        (f"{TORCHRUN} CUDA_VISIBLE_DEVICES=0", None, "cuda:0 cuda:0", "gloo", 1),
        (SRUN_ON_ONE, None, "cuda:0 cuda:1", "nccl", 1),
        (f"{SRUN_ON_TWO} MASTER_ADDR=127.0.0.1", None, "cuda:0 cuda:0", "nccl", 2),
        (OPEN_MPI, None, "cuda:0 cuda:1", "nccl", 1),
        (MPICH, None, "cuda:0 cuda:1", "nccl", 1),
        (f"{MPICH} ACCELERATE_USE_CPU=True", None, "cpu cpu", "gloo", 1),
        (TORCHRUN, {}, "cuda:0 cuda:1", "nccl", 1),
        (PLAIN, {"backend": "nccl"}, "cuda:0 cuda:1", "nccl", 1),
        (PLAIN, {"backend": "cpu:gloo,cuda:nccl"}, "cuda:0 cuda:1", "nccl", 1),
        (f"{PLAIN} SLURM_NODEID={{rank}}", {"backend": "nccl"}, "cuda:0 cuda:0", "nccl", 2),
        (TORCHRUN, {"backend": "gloo"}, "cpu cpu", "gloo", 1),
    ],
)
def test_ranks_find_their_device_and_back_end(processes, environment, own_group, devices, backend, machines):
    with launch._store() as port:
        results = processes.run(join, environment, port, own_group)
    assert [result[:3] for result in results] == [(device, backend, machines) for device in devices.split()]
    assert results[0][3] == (backend == "gloo" and "cuda" in devices)
