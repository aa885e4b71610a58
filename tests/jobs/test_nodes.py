"""A script under the real torchrun, in network namespaces that the tests make and that reach nothing else."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.jobs import endless

LIMIT, TO_END = 15, 60
ADDRESSES = "192.0.2.1", "192.0.2.2"


class Node:
    """A namespace, which lasts as long as a process that waits inside it."""

    def __init__(self, stack, folder, unshare):
        self._stack, self._folder = stack, folder
        holder = self._start([*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE)
        if not holder.stdout.readline():
            pytest.skip("Network namespaces cannot be made here.")
        self.pid = holder.pid
        self.enter = ["nsenter", "--target", str(self.pid), "--user", "--net", "--preserve-credentials"]
        self.ip("link set lo up")

    def ip(self, command):
        return subprocess.run([*self.enter, "ip", *command.split()]).returncode == 0

    def torchrun(self, *args, **variables):
        variables |= {"MESHWRIGHT_TIMEOUT": str(LIMIT), "OMP_NUM_THREADS": "1"}
        command = [*self.enter, sys.executable, "-m", "torch.distributed.run", *args, endless.__file__]
        return self._start(command, env=os.environ | variables, stderr=subprocess.PIPE)

    def _start(self, command, **settings):
        process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.PIPE, text=True, **settings)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process


@pytest.fixture
def new_node(tmp_path):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("Network namespaces need unshare, nsenter and ip.")
    with contextlib.ExitStack() as stack:
        yield lambda unshare=("unshare", "--map-root-user", "--net"): Node(stack, tmp_path, unshare)


def assert_trains(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    expected = list(itertools.islice(endless.losses(lambda model, _: model), 3))
    assert list(map(float, line.split())) == pytest.approx(expected, rel=1e-5)


@pytest.mark.full
def test_two_nodes_train_together_and_stop_when_their_link_is_cut(new_node):
    first = new_node()
    second = new_node([*first.enter, "unshare", "--net"])
    if not first.ip(f"link add wire type veth peer name wire netns {second.pid}"):
        pytest.skip("Namespaces cannot be linked here.")
    processes = []
    for number, node in enumerate((first, second)):
        assert node.ip(f"address add {ADDRESSES[number]}/24 dev wire") and node.ip("link set wire up")
        place = "--nnodes=2", f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"
        processes.append(node.torchrun(*place, GLOO_SOCKET_IFNAME="wire"))
    for process in processes:
        assert_trains(process)
    assert first.ip("link set wire down")
    logs = [process.communicate(timeout=LIMIT + TO_END)[1] for process in processes]
    assert all(process.returncode for process in processes)
    assert "Rank 1 stalled, died, left early or lost the network" in logs[0].partition("Root Cause")[2], logs[
        0
    ]
    assert "out of reach" in logs[1].partition("Root Cause")[2], logs[1]


@pytest.mark.full
@pytest.mark.parametrize("fault", ["exception", "SIGKILL", "SIGINT", "SIGTERM"])
def test_a_job_ends_with_its_first_cause_and_leaves_no_process(new_node, tmp_path, fault):
    variables = {"GLOO_SOCKET_IFNAME": "lo"} | ({"OWN_GROUP": "1"} if fault == "exception" else {})
    process = new_node().torchrun("--nproc-per-node=2", "--master-addr=127.0.0.1", **variables)
    assert_trains(process)
    ranks = {child.environ()["RANK"]: child for child in psutil.Process(process.pid).children()}
    if fault == "exception":
        (tmp_path / "fail").touch()
    else:
        (ranks["1"] if fault == "SIGKILL" else process).send_signal(signal.Signals[fault])
    log = process.communicate(timeout=TO_END)[1]
    assert process.returncode and not psutil.wait_procs(ranks.values(), timeout=5)[1]
    if cause := {"exception": "The first cause.", "SIGKILL": "SIGKILL"}.get(fault):
        assert cause in log.partition("Root Cause")[2] and "gloo/transport" not in log, log
