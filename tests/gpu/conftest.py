import contextlib
import functools
import os
from unittest import mock

import pytest
import torch

from tests.cli.conftest import cli, notes, start  # noqa: F401  Fixtures.
from tests.ranks import Ranks


@pytest.fixture(scope="session", autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def gpu_ranks(tmp_path_factory):
    """`gpu_ranks(n)` are joined by NCCL if each can have a GPU. If not, they share one over gloo."""
    with contextlib.ExitStack() as stack:
        # Ranks are forked, so no import may start CUDA by asking whether it is there.
        variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "NCCL_SOCKET_IFNAME": "lo"}
        stack.enter_context(mock.patch.dict(os.environ, variables))

        @functools.cache
        def ranks(size, share=False):
            backend = "gloo" if share or torch.cuda.device_count() < size else "nccl"
            started = Ranks(size, tmp_path_factory.mktemp("ranks"), backend)
            return stack.enter_context(contextlib.closing(started))

        yield ranks
