"""Inductor writes Triton code for an H100, and Triton's interpreter runs it. Each launch is one kernel."""

import copy
import math
import types
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface

from tests.rig import counters, native, streams
from tests.rig.memory import map_tensors, on_host, tensors_in

_MOST_ROWS, _MOST_ELEMENTS = 2048, 1 << 18
launched_files = set()  # The source of every Triton kernel that has run in this process.
_skips_values = False


def without_values():
    """In this context Triton kernels write zeros, to count the launches of a model too large to interpret."""
    return mock.patch(f"{__name__}._skips_values", True)


def _config(kernel):
    """The first that a GPU would time, with more rows to a block, since the interpreter pays by the block."""
    config = copy.deepcopy(kernel.configs[0])
    if "XBLOCK" in config.kwargs and all(key.endswith("BLOCK") for key in config.kwargs):
        row = math.prod(size for dim, size in kernel.size_hints.items() if dim != "x")
        rows = min(kernel.size_hints["x"], _MOST_ROWS, _MOST_ELEMENTS // row)
        config.kwargs["XBLOCK"] = max(config.kwargs["XBLOCK"], rows)
    return config


def _launch(kernel, *args, stream, **kwargs):
    """Replaces `CachingAutotuner.run`."""
    from tests.rig import interpreter

    name, config, tensors = kernel.fn.__name__, _config(kernel), tensors_in(args)
    args, grid = kernel._interpret_args_grid(args, config)
    named = dict(zip((key for key in kernel.fn.arg_names if key not in config.kwargs), args))
    mutated = kernel.inductor_meta.get("mutated_arg_names", ())
    written = tensors_in([x for key, x in named.items() if "out_ptr" in key or key in mutated])
    if on_host_instead := [key for key, x in named.items() if isinstance(x, torch.Tensor) and not x.is_cuda]:
        raise ValueError(f"Pointer argument {on_host_instead[0]} of {name} cannot be accessed from Triton.")
    streams.launch(name, native.get_device(), tensors, written)
    counters.count_kernel(name, tensors)
    launched_files.add(kernel.filename)
    if _skips_values:
        for x in written:
            on_host(x).untyped_storage().fill_(0)
    else:
        interpreter.run(kernel.fn, grid, map_tensors(on_host, args), kwargs | config.kwargs)


def _install_driver():
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=native.get_device
    )
    triton.runtime.driver.set_active(driver)
    torch._inductor.runtime.triton_helpers.set_driver_to_gpu = lambda: None


def install():
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    torch._C._cuda_getCurrentRawStream = lambda device: native.current_stream(device)
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    # It bound these functions before the rig replaced them.
    for name in (
        "current_device",
        "set_device",
        "device_count",
        "current_stream",
        "set_stream",
        "synchronize",
    ):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.is_bf16_supported = staticmethod(torch.cuda.is_bf16_supported)
    CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = staticmethod(
        torch.cuda._exchange_device
    )
    CudaInterface.get_raw_stream = staticmethod(torch._C._cuda_getCurrentRawStream)
    CudaInterface.Event, CudaInterface.Stream = streams.Event, streams.Stream
    config.compile_threads = 1
    config.shape_padding = False  # It is decided by timing matmuls.
    if torch.utils._triton.has_triton_package():
        _install_driver()
        torch.utils._triton.has_triton.cache_clear()
        CachingAutotuner.run = _launch
