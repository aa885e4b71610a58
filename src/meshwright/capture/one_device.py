"""A model is captured as it runs on one device, even inside a job of many ranks."""

import contextlib
import threading
from collections.abc import Iterator
from unittest import mock

import torch.distributed as dist

from meshwright.errors import UsageError
from meshwright.torch_internals import OpOverload


@contextlib.contextmanager
def without_process_group() -> Iterator[None]:
    """Code such as `SyncBatchNorm` then keeps to its own rows, which are the whole batch."""
    capturing, is_initialized = threading.get_ident(), dist.is_initialized
    with mock.patch.object(
        dist, "is_initialized", lambda: threading.get_ident() != capturing and is_initialized()
    ):
        yield


def check_no_collective(op: OpOverload) -> None:
    if "c10d" in op.namespace:
        raise UsageError(
            f"The model calls torch.distributed ({op}), and it already sees the whole batch and whole "
            "weights. Remove the call, or write that part with mw.local_map."
        )
