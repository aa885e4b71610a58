"""Reading launchers' variables, and placing ranks. Nothing here opens a connection."""

import pytest

from meshwright.distributed.launchers import Launch, read_launch
from meshwright.distributed.placement import Placement, RankReport, place
from meshwright.errors import UsageError


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


SBATCH = "SLURM_JOB_ID=41 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NNODES=2"
SRUN = (
    f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2) "
    "SLURM_STEP_NODELIST=gpu[07-08] SLURM_PROCID=11 SLURM_LOCALID=3 SLURM_NODEID=1"
)
ONE_TASK = f"{SBATCH} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1 SLURM_STEP_NODELIST=gpu07"
TASK_A_NODE = f"{SRUN} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=1 SLURM_LOCALID=0"
PLACE = "MASTER_ADDR=head MASTER_PORT=1234"
TORCHRUN = f"RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8 GROUP_RANK=1 {PLACE}"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=11 OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_RANK=3 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=8 PMIX_NAMESPACE=prterun-head-77@1"
)
MPICH = "PMI_RANK=11 PMI_SIZE=16 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=8"
ALONE = None, 0, 1


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", (*ALONE, None, None)),
        ("LOCAL_RANK=-1 WORLD_SIZE= RANK=", (*ALONE, None, None)),
        (TORCHRUN, ("torchrun", 11, 16, 3, 8)),
        (f"{TORCHRUN} ACCELERATE_MIXED_PRECISION=no", ("torchrun", 11, 16, 3, 8)),
        (f"RANK=11 WORLD_SIZE=16 {PLACE}", ("torchrun", 11, 16, None, None)),
        (SRUN, ("srun", 11, 16, 3, 8)),
        (f"{SRUN} PMI_RANK=11 PMI_SIZE=16", ("srun", 11, 16, 3, 8)),
        (f"{SRUN} WORLD_SIZE=16 {PLACE}", ("srun", 11, 16, 3, 8)),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2),5,3 SLURM_NODEID=2", ("srun", 11, 16, 3, 5)),
        (f"{SRUN} WORLD_SIZE=1", (*ALONE, None, None)),
        (SBATCH, (*ALONE, None, None)),
        (ONE_TASK, (*ALONE, None, None)),
        (f"{TASK_A_NODE} {TORCHRUN}", ("torchrun", 11, 16, 3, 8)),
        (OPEN_MPI, ("Open MPI", 11, 16, 3, 8)),
        (f"{TASK_A_NODE} {OPEN_MPI}", ("Open MPI", 11, 16, 3, 8)),
        (f"{OPEN_MPI} RANK=2 WORLD_SIZE=4", ("torchrun", 2, 4, None, None)),
        (MPICH, ("MPICH", 11, 16, 3, 8)),
        (f"{TASK_A_NODE} {MPICH}", ("MPICH", 11, 16, 3, 8)),
        ("PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1", (*ALONE, None, None)),
    ],
)
def test_the_innermost_launcher_gives_the_ranks(environment, expected):
    found = read_launch(variables(environment))
    assert (found.launcher, found.rank, found.size, found.local_rank, found.local_size) == expected


def test_a_shell_from_srun_is_one_rank_and_an_srun_inside_it_is_many():
    first = variables(f"{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=5")
    assert read_launch(first, has_terminal=True) == Launch()
    assert read_launch(first).size == 16


@pytest.mark.parametrize(("value", "expected"), [("True", True), ("False", False)])
def test_accelerate_may_ask_for_the_cpu(value, expected):
    assert read_launch({"ACCELERATE_USE_CPU": value}).wants_cpu is expected


@pytest.mark.parametrize(
    ("environment", "address"),
    [
        (TORCHRUN, "head"),
        (SRUN, "gpu07"),
        (f"{SRUN} SLURM_STEP_NODELIST=r[2,4]n[01-04,9]-ib,other", "r2n01-ib"),
        (f"{SRUN} SLURM_STEP_NODELIST=a,b[1-2]", "a"),
        (f"{SRUN} MASTER_ADDR=head", "head"),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=16 SLURM_NODEID=0", "127.0.0.1"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=16", "127.0.0.1"),
        (f"{OPEN_MPI} MASTER_ADDR=head", "head"),
        (f"{MPICH} MPI_LOCALNRANKS=16 MASTER_PORT=1234", "127.0.0.1"),
    ],
)
def test_ranks_meet_on_the_first_machine(environment, address):
    assert read_launch(variables(environment)).meeting_place()[0] == address


def test_the_ranks_of_a_step_share_a_port_that_other_steps_do_not():
    def port(changes):
        return read_launch(variables(f"{SRUN} {changes}")).port

    assert port("") == port("SLURM_PROCID=0 SLURM_NODEID=0")
    assert len({port(""), port("SLURM_STEP_ID=1"), port("SLURM_JOB_ID=42")}) == 3
    assert port("MASTER_PORT=1234") == 1234


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("WORLD_SIZE=4", "RANK is not set"),
        ("WORLD_SIZE=4 RANK=4", "RANK is 4.*from 0 to 3"),
        ("WORLD_SIZE=four RANK=0", "WORLD_SIZE is 'four'"),
        ("WORLD_SIZE=4 RANK=0", "MASTER_ADDR is not set.*export MASTER_ADDR="),
        ("WORLD_SIZE=4 RANK=0 MASTER_ADDR=head", "MASTER_PORT is not set"),
        (f"{SRUN} SLURM_PROCID=", "SLURM_PROCID is not set"),
        (f"{SRUN} SLURM_STEP_NODELIST=", "MASTER_ADDR is not set"),
        (OPEN_MPI, "MASTER_ADDR is not set.*mpirun -x MASTER_ADDR="),
        (f"{TASK_A_NODE} {MPICH}", "MASTER_ADDR is not set.*mpirun -genv MASTER_ADDR "),
        (f"{MPICH} MPI_LOCALNRANKS=16", "MASTER_PORT is not set.*mpirun -genv MASTER_PORT "),
    ],
)
def test_an_error_names_the_variable(environment, message):
    with pytest.raises(UsageError, match=message):
        read_launch(variables(environment)).meeting_place()


def reports(hosts, gpus, local_ranks=None, current=None):
    """A letter of `hosts` for each rank, and a word of `gpus`, whose letters are the GPUs that it sees."""
    count = len(hosts)
    columns = hosts, local_ranks or [None] * count, gpus.split(), current or [0] * count
    return [RankReport(host, None, local, tuple(seen), now) for host, local, seen, now in zip(*columns)]


@pytest.mark.parametrize(
    ("job", "gpus", "backend"),
    [
        pytest.param(reports("aabb", "wx wx yz yz", [0, 1, 0, 1]), (0, 1, 0, 1), "nccl", id="all visible"),
        pytest.param(reports("aabb", "wx wx yz yz"), (0, 1, 0, 1), "nccl", id="no local rank"),
        pytest.param(reports("aa", "wx wx", [0, 0]), (0, 1), "nccl", id="one local rank for all"),
        pytest.param(reports("aa", "wx wx", [1, 0]), (1, 0), "nccl", id="local ranks in another order"),
        pytest.param(reports("aabb", "w x y z", [0, 1, 0, 1]), (0, 0, 0, 0), "nccl", id="one visible"),
        pytest.param(reports("aaaa", "wx yz wx yz", [0, 1, 2, 3]), (0, 0, 1, 1), "nccl", id="by socket"),
        pytest.param(reports("aa", "wxyz wxyz", current=[2, 3]), (2, 3), "nccl", id="the script's choice"),
        pytest.param(reports("aa", "w w", [0, 1]), (0, 0), "gloo", id="shared"),
        pytest.param([RankReport("a")] * 2, (), "gloo", id="CPUs"),
    ],
)
def test_each_rank_gets_its_own_gpu_if_there_is_one(job, gpus, backend):
    assert (place(job).gpus, place(job).backend) == (gpus, backend)


def test_ranks_of_a_script_that_chose_gloo_stay_on_their_gpu():
    assert place(reports("aa", "wx wx"), needs_own_gpus=False).gpus == (0, 0)


def test_a_rank_without_a_gpu_is_named():
    with pytest.raises(UsageError, match=r"Rank 1, on b, has no GPU.*CUDA_VISIBLE_DEVICES"):
        place([RankReport("a", gpus=("w",)), RankReport("b")])


@pytest.mark.parametrize(
    ("hosts", "each", "is_regular"),
    [("aaaa", 4, True), ("a" * 8 + "b" * 8, 8, True), ("aaaabb", 2, False), ("abab", 1, False)],
)
def test_machines_are_counted_by_host(hosts, each, is_regular):
    assert place([RankReport(host) for host in hosts]) == Placement((), False, each, is_regular)


def test_nodes_that_share_a_host_name_are_told_apart():
    assert place([RankReport("localhost", node) for node in (0, 0, 1, 1)]).ranks_per_machine == 2
