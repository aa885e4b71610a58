import pytest
import torch

from tests.cli.conftest import cli, notes, start  # noqa: F401  Fixtures.


@pytest.fixture(scope="session", autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
