"""Stand-ins for the CUDA kernels that the CPU lacks, or whose results differ there in shape or dtype.

Every module in this folder is imported, one for each family of ops. A stand-in takes the op's arguments with
its tensors on the host, and returns new host tensors. It counts as one kernel. The dispatcher leaves out
trailing arguments that have their default value, so give those the same defaults.

    @stand_in(aten._softmax.default)
    def softmax(x, dim, half_to_float):
        return aten._softmax(x.float() if half_to_float else x, dim, False)
"""

import importlib
import pkgutil

STAND_INS, RAW = {}, {}


def stand_in(*ops, raw=False):
    """With `raw`, the function is the CUDA kernel itself: it sees GPU tensors, and is not counted."""

    def register(function):
        (RAW if raw else STAND_INS).update(dict.fromkeys(ops, function))
        return function

    return register


def import_all():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
