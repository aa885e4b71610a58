"""Turns this process into one with GPUs. There is no way back."""

import warnings

import torch._dynamo  # noqa: F401  While CUDA is absent, or it would import the parts of torch that are not built.

from tests.rig import devices, dispatch, inductor, nccl, streams


def install():
    with warnings.catch_warnings(action="ignore"):  # Of the few CUDA kernels that a CPU build has.
        dispatch.install()
    streams.install()
    devices.install()
    nccl.install()
    inductor.install()
