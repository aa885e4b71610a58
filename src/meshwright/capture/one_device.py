"""Makes a model behave as on one device during capture, even inside a job of many ranks."""

import contextlib
import threading
from collections.abc import Iterator
from unittest import mock

import torch.distributed as dist

from meshwright.errors import UsageError
from meshwright.torch_internals import OpOverload


@contextlib.contextmanager
def without_process_group() -> Iterator[None]:
    """Makes `dist.is_initialized()` return False in this thread.

    Code such as `SyncBatchNorm` then takes its one-device path. That is right, since it sees the full batch.
    """
    capturing, is_initialized = threading.get_ident(), dist.is_initialized
    with mock.patch.object(
        dist, "is_initialized", lambda: threading.get_ident() != capturing and is_initialized()
    ):
        yield


def check_no_collective(op: OpOverload) -> None:
    """Raises `UsageError` if the model calls a `torch.distributed` op."""
    if "c10d" in op.namespace:
        raise UsageError(
            f"The model calls torch.distributed ({op}), and it already sees the whole batch and whole "
            "weights. Remove the call, or write that part with mw.local_map."
        )
