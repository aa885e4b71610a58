"""Ranks on the rig, for a test process that is not."""

import os
from multiprocessing import forkserver
from unittest import mock

from tests import rig
from tests.ranks import Ranks

# The default server forks ordinary ranks, so these need their own.
_server = forkserver.ForkServer()
_server.set_forkserver_preload(["torch.distributed.tensor", "meshwright.api", "tests.models"])


class RigRanks(Ranks):
    def __init__(self, size, folder):
        super().__init__(size, folder, backend="nccl" if size > 1 else None)

    def _start(self):
        with (
            mock.patch.dict(os.environ, rig.environment()),
            mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
        ):
            super()._start()
