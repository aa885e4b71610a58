"""The ranks meet in the job's store, before there is a process group and in a way that survives restarts."""

import dataclasses
import datetime
import json
import os
import secrets
import time

import torch.distributed as dist

from meshwright.distributed.collectives import time_limit
from meshwright.distributed.faults import listed_ranks
from meshwright.distributed.launchers import Launch
from meshwright.distributed.placement import Placement, RankReport, place
from meshwright.errors import JobError, UsageError

_START = datetime.timedelta(minutes=5)  # At least, since some ranks may be slow to import.
_POLL_SECONDS = 0.02


def open_store(launch: Launch) -> dist.Store:
    """A part of the job's store that no earlier attempt has written to."""
    address, port = launch.meeting_place()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    patience = max(time_limit(), _START)
    try:
        store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=patience))
    except dist.DistError as error:
        raise JobError(
            f"Rank {launch.rank} of {launch.size} could not meet the others at {address}, port {port}. Check "
            f"that all have started, and that MASTER_ADDR and MASTER_PORT name rank 0's machine and a free "
            f"port on it. PyTorch says: {error}"
        ) from error
    store.set_timeout(patience)
    attempt = _name_of_attempt(dist.PrefixStore("meshwright", store), launch.rank, launch.size, patience)
    return dist.PrefixStore(attempt, store)


def agree_on_placement(store: dist.Store, launch: Launch, own: RankReport) -> Placement:
    """Rank 0 decides, so that the store's traffic does not grow with the square of the job's size."""
    store.set(f"report/{launch.rank}", json.dumps(dataclasses.asdict(own)))
    if launch.rank == 0:
        reports = [RankReport(**_fields(store.get(f"report/{rank}"))) for rank in range(launch.size)]
        try:
            verdict = dataclasses.asdict(place(reports))
        except UsageError as error:
            verdict = {"error": str(error)}
        store.set("placement", json.dumps(verdict))
    fields = _fields(store.get("placement"))
    if "error" in fields:
        raise UsageError(fields["error"])
    return Placement(**fields)


def _fields(text: bytes) -> dict:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in json.loads(text).items()}


def _name_of_attempt(store: dist.Store, rank: int, size: int, patience: datetime.timedelta) -> str:
    """A name that all ranks share, and no earlier attempt had.

    torchrun keeps its store over restarts, with the addresses of ranks that are gone, and its count of
    restarts differs from node to node. So each rank asks under a new name, and rank 0 answers with its own.
    """
    own, deadline = secrets.token_hex(8), time.monotonic() + patience.total_seconds()
    if rank:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"heard/{name}/{rank}", "")
        return name
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"heard/{own}/{other}"])]:
        if time.monotonic() > deadline:
            raise JobError(f"{listed_ranks(waiting)} did not reach mw.parallelize. Look at that log first.")
        for other in waiting:
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(_POLL_SECONDS)
    return own
