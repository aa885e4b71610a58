"""Compiles Inductor's Triton kernels for an H100. Call it off the rig, where Triton does not interpret."""

from unittest import mock

import torch._inductor.config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


def compiled_for_h100(source):
    """The kernel's forms by name, such as "ptx" and "cubin". The source names its own target."""
    with (
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        torch._inductor.config.patch(use_static_cuda_launcher=False),
    ):
        (kernel,) = (x for x in vars(PyCodeCache.load(source)).values() if isinstance(x, CachingAutotuner))
        return kernel._precompile_config(kernel.configs[0]).kernel.asm
