"""A "GPU" tensor's memory is the host's, so either device can view it without a copy."""

import torch

from tests.rig import native


def _alias(x, device):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        result = torch.empty(0, dtype=x.dtype, device="cpu")
    native.alias(result._cdata, x._cdata, device)
    return result


def on_host(x):
    """A host tensor that shares the memory of `x`. Nothing that is done to it is counted or checked."""
    return _alias(x, native.HOST)


def on_gpu(x, device):
    return _alias(x, device)


def tensors_in(values):
    """Ops nest their arguments and results only in lists and tuples, and pytrees are slow."""
    if isinstance(values, torch.Tensor):
        return [values]
    return [x for value in values for x in tensors_in(value)] if isinstance(values, list | tuple) else []


def map_tensors(function, values):
    if isinstance(values, torch.Tensor):
        return function(values)
    if isinstance(values, list | tuple):
        return (list if isinstance(values, list) else tuple)(map_tensors(function, value) for value in values)
    return values
