"""Reads this process's rank from the environment variables of torchrun, srun, mpirun or accelerate."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from meshwright.errors import UsageError

_LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 30000)  # Below those that Linux hands out to clients.
_HOW_TO_SET = {
    "srun": "export {name}={example}",
    "Open MPI": "mpirun -x {name}={example}",
    "MPICH": "mpirun -genv {name} {example}",
}


@dataclass(frozen=True)
class Launch:
    """What the launcher says about this process. A field is None where it does not say."""

    launcher: str | None = None  # None for a process that was started alone.
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None
    node: int | None = None  # Tells apart machines that share a host name.
    address: str | None = None  # Where rank 0 keeps the job's store.
    port: int | None = None
    wants_cpu: bool = False

    def meeting_place(self) -> tuple[str, int]:
        """Returns the address and port of the job's store, or raises if they are not known.

        Only a job that starts its own process group needs them.
        """
        if self.launcher is None:
            raise UsageError(
                f"WORLD_SIZE is {self.size}, and RANK is not set. Set RANK for each process, start them with "
                "torchrun, or unset WORLD_SIZE to run alone."
            )
        if self.address is None:
            raise self._missing("MASTER_ADDR", "the name of rank 0's machine", "node0")
        if self.port is None:
            raise self._missing("MASTER_PORT", "a free port on rank 0's machine", "29500")
        return self.address, self.port

    def _missing(self, name: str, meaning: str, example: str) -> UsageError:
        command = _HOW_TO_SET.get(self.launcher or "", "export {name}={example}")
        return UsageError(
            f"This process is rank {self.rank} of {self.size}, and {name} is not set. Set it to {meaning} "
            f"for every rank, as in `{command.format(name=name, example=example)}`. "
            "To run each process alone, set WORLD_SIZE=1."
        )


def current_launch() -> Launch:
    """Returns what this process's environment says about it."""
    return read_launch(os.environ, has_terminal="SLURM_PTY_PORT" in os.environ and _has_terminal())


def read_launch(environment: Mapping[str, str], has_terminal: bool = False) -> Launch:
    """Returns the launch that these environment variables describe.

    Launchers nest, as with torchrun or mpirun under Slurm, and the innermost one decides. `has_terminal` says
    whether the process has a controlling terminal.
    """
    variables = {name: value for name, value in environment.items() if value}
    stated_size = _number(variables, "WORLD_SIZE", least=1)
    if stated_size and "RANK" in variables:
        launch = _from_torchrun(variables)
    elif stated_size == 1:
        launch = Launch()
    else:
        launch = _from_mpi_or_slurm(variables, has_terminal) or Launch(size=stated_size or 1)
    # What the user has set overrules what is inferred.
    stated = {
        "local_rank": _number(variables, "LOCAL_RANK"),
        "local_size": _number(variables, "LOCAL_WORLD_SIZE", least=1),
        "address": variables.get("MASTER_ADDR"),
        "port": _number(variables, "MASTER_PORT"),
        "wants_cpu": variables.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"),
    }
    return replace(launch, **{field: value for field, value in stated.items() if value is not None})  # type: ignore[arg-type]


def _from_torchrun(variables: Mapping[str, str]) -> Launch:
    """Reads torchrun's variables, which `accelerate launch`, DeepSpeed and Kubernetes operators also set."""
    rank, size = _rank_and_size(variables, "RANK", "WORLD_SIZE")
    node, local_size = _number(variables, "GROUP_RANK"), _number(variables, "LOCAL_WORLD_SIZE", least=1)
    return Launch("torchrun", rank, size, node=rank // local_size if node is None and local_size else node)


def _from_mpi_or_slurm(variables: Mapping[str, str], has_terminal: bool) -> Launch | None:
    """Reads the variables of mpirun or srun.

    Returns None if there are none, or for a single task, which may yet start ranks of its own.
    """
    # `srun --mpi=pmi2` sets PMI_SIZE too. mpirun under Slurm inherits the step that started its daemons.
    is_mpich = "PMI_SIZE" in variables and (
        "MPI_LOCALNRANKS" in variables or "SLURM_STEP_NUM_TASKS" not in variables
    )
    if "OMPI_COMM_WORLD_SIZE" in variables:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        launch = _from_mpi(variables, "Open MPI", *names)
    elif is_mpich:
        launch = _from_mpi(variables, "MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    elif "SLURM_STEP_NUM_TASKS" in variables:
        # Only srun sets that. SLURM_NTASKS and SLURM_PROCID are also set in a batch script's one process.
        launch = _from_srun(variables)
        if has_terminal and launch.rank == 0 and "SLURM_PTY_PORT" in variables:
            return None  # Started by hand, in the shell of `srun --pty`.
    else:
        return None
    if launch.size == 1:
        return None
    return replace(launch, address=_LOOPBACK) if launch.local_size == launch.size else launch


def _from_mpi(
    variables: Mapping[str, str], launcher: str, rank: str, size: str, local_rank: str, local_size: str
) -> Launch:
    """Reads an MPI launch. The last four arguments are the names of its variables."""
    job = variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid")
    return Launch(
        launcher,
        *_rank_and_size(variables, rank, size),
        local_rank=_number(variables, local_rank),
        local_size=_number(variables, local_size, least=1),
        port=_port_of(job) if job and launcher == "Open MPI" else None,
    )


def _from_srun(variables: Mapping[str, str]) -> Launch:
    node, job = _number(variables, "SLURM_NODEID"), variables.get("SLURM_JOB_ID")
    tasks = _tasks_by_node(variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    nodes = variables.get("SLURM_STEP_NODELIST")
    return Launch(
        "srun",
        *_rank_and_size(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        local_rank=_number(variables, "SLURM_LOCALID"),
        local_size=tasks[node] if node is not None and node < len(tasks) else None,
        node=node,
        address=_first_host(nodes) if nodes else None,
        port=_port_of(f"{job}.{variables.get('SLURM_STEP_ID')}") if job else None,
    )


def _tasks_by_node(counts: str) -> list[int]:
    """Expands Slurm's counts of tasks: `8(x2),4` gives [8, 8, 4]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _first_host(nodes: str) -> str:
    """Returns the first host of a Slurm node list: `gpu[07-09,12],cpu3` gives gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _port_of(job: str) -> int:
    """Returns a port derived from a job's id. A fixed one would put two jobs on a machine in one store."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _rank_and_size(variables: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(variables, rank_name), _number(variables, size_name, least=1)
    assert size is not None
    if rank is None or rank >= size:
        raise UsageError(
            f"{size_name} is {size}, and {rank_name} is {'not set' if rank is None else rank}. "
            f"Give each process its own {rank_name}, from 0 to {size - 1}."
        )
    return rank, size


def _number(variables: Mapping[str, str], name: str, least: int = 0) -> int | None:
    """Returns a variable as an integer, or None if it is unset. Raises if it is malformed."""
    text = variables.get(name, "").strip()
    if not text or (name == "LOCAL_RANK" and text == "-1"):  # Many scripts mean "none" by that.
        return None
    if not text.isdecimal() or int(text) < least:
        raise UsageError(f"{name} is {text!r}. Set it to a whole number of at least {least}, or unset it.")
    return int(text)


def _has_terminal() -> bool:
    import psutil

    return psutil.Process().terminal() is not None
