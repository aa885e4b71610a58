"""Real gloo ranks over loopback. Imports are slow, so the processes are kept from one test to the next."""

import datetime
import multiprocessing.connection
import os
import socket
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from meshwright.errors import CompileWarning

LIMIT_SECONDS = 200


def _serve(rank, size, backend, meeting_place, connection):
    torch.set_num_threads(1)
    warnings.simplefilter("error", CompileWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n.startswith("lo"))
    limit = datetime.timedelta(seconds=LIMIT_SECONDS)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    if backend:
        dist.init_process_group(backend, meeting_place, rank=rank, world_size=size, timeout=limit)
    while True:
        try:
            function, args = connection.recv()
            torch.manual_seed(0)
            connection.send((True, function(*args)))
        except EOFError:
            return
        except BaseException:  # pytest's failures are not `Exception`s.
            connection.send((False, f"On rank {rank}:\n{traceback.format_exc()}"))


class Ranks:
    def __init__(self, size, folder, backend="gloo"):
        self._size, self._folder, self._backend, self._starts = size, Path(folder), backend, 0
        self._processes, self._connections = [], []

    def run(self, function, *args):
        """Each rank's result of a module-level function. After a failure, the next call gets fresh ranks."""
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send((function, args))
            return self._results()
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []

    def _start(self):
        # Ranks are forked from a server that has done the imports once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "meshwright.api"])
        self._starts += 1
        meeting_place = (self._folder / f"store-{self._starts}").as_uri()
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self._size, self._backend, meeting_place, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _results(self):
        deadline, results = time.monotonic() + LIMIT_SECONDS, {}
        while waiting := [connection for connection in self._connections if connection not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"{len(waiting)} ranks gave no result in {LIMIT_SECONDS} seconds."
            for connection in ready:
                succeeded, results[connection] = connection.recv()
                assert succeeded, results[connection]
        return [results[connection] for connection in self._connections]
