"""A CPU build of torch that runs CUDA's dispatch and NCCL's rules by value. See docs/gpu-testing.md.

The rig changes a process for good, so it runs in processes of its own, and in every Python they start:

    python -m tests.rig script.py
    python -m tests.rig -m pytest tests/gpu
    python -m tests.rig -m meshwright train tiny-llama --data README.md --nproc 2

In a test, the `rig` fixture runs a module-level function on ranks that are kept between tests. Each has its
own "GPU". Two or more have joined an "nccl" process group, and one alone has none.

    def kernels_of_a_sum():
        x = torch.ones(3, device="cuda")
        with counting() as counts:  # from tests.rig import counting
            x.sum().item()
        return counts.kernels.total(), counts.collectives.total(), counts.host_waits.total()

    def test_a_sum(rig):
        assert rig(2).run(kernels_of_a_sum) == [(1, 0, 1)] * 2

Inductor works too: its Triton kernels run in Triton's interpreter.
An op that only CUDA has needs a stand-in: see `kernels/__init__.py`.
"""

import os
from pathlib import Path

from tests.rig.counters import Counts, counting

__all__ = ["Counts", "counting", "environment", "is_active"]

_STARTUP = Path(__file__).resolve().with_name("startup")


def environment():
    """This process's environment, changed so that a Python started with it runs on the rig."""
    paths = [str(_STARTUP), str(_STARTUP.parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        "MESHWRIGHT_RIG": "1",
        "TRITON_INTERPRET": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def is_active():
    return "MESHWRIGHT_RIG" in os.environ
