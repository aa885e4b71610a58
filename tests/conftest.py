import collections
import contextlib
import functools
import gc
import sys

import pytest
import torch

from tests.ranks import Ranks
from tests.rig.ranks import RigRanks

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Also run the cases that are too many for CI.")


def pytest_collection_modifyitems(config, items):
    seen = collections.Counter()

    def runs_in_ci(item):
        if item.get_closest_marker("full"):
            return False
        sampled = item.get_closest_marker("sampled")
        seen[test := item.nodeid.partition("[")[0]] += 1
        return sampled is None or (seen[test] - 1) % sampled.args[0] == 0

    if not config.getoption("--full"):
        items[:] = list(filter(runs_in_ci, items))
    gc.freeze()  # Or every collection scans the imports and the tests again.


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with contextlib.closing(Ranks(2, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    with contextlib.closing(Ranks(4, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    """`rig(n).run(function, *args)` runs on `n` ranks with pretend GPUs. See tests/rig."""
    if sys.platform != "linux" or torch.backends.cuda.is_built():
        pytest.skip("the rig needs a CPU build of torch, on Linux")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def ranks(size):
            return stack.enter_context(contextlib.closing(RigRanks(size, tmp_path_factory.mktemp("rig"))))

        yield ranks
