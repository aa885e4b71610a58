"""Connects the ranks through the job's store before there is a process group, also after a restart."""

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

_START = datetime.timedelta(minutes=5)  # The shortest wait, since some ranks may be slow to import.
_POLL_SECONDS = 0.02


def open_store(launch: Launch) -> dist.Store:
    """Connects to the job's store, and returns a prefix of it that no earlier attempt has written to."""
    address, port = launch.meeting_place()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    wait_limit = max(time_limit(), _START)
    try:
        store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=wait_limit))
    except dist.DistError as error:
        raise JobError(
            f"Rank {launch.rank} of {launch.size} could not meet the others at {address}, port {port}. Check "
            f"that all have started, and that MASTER_ADDR and MASTER_PORT name rank 0's machine and a free "
            f"port on it. PyTorch says: {error}"
        ) from error
    store.set_timeout(wait_limit)
    attempt = _name_of_attempt(dist.PrefixStore("meshwright", store), launch.rank, launch.size, wait_limit)
    return dist.PrefixStore(attempt, store)


def agree_on_placement(store: dist.Store, launch: Launch, own: RankReport) -> Placement:
    """Returns the same placement on every rank, given each rank's own report.

    Rank 0 decides, so that the store's traffic does not grow with the square of the job's size.
    """
    store.set(f"report/{launch.rank}", json.dumps(dataclasses.asdict(own)))
    if launch.rank == 0:
        reports = [RankReport(**_fields(store.get(f"report/{rank}"))) for rank in range(launch.size)]
        try:
            answer = dataclasses.asdict(place(reports))
        except UsageError as error:
            answer = {"error": str(error)}
        store.set("placement", json.dumps(answer))
    fields = _fields(store.get("placement"))
    if "error" in fields:
        raise UsageError(fields["error"])
    return Placement(**fields)


def _fields(text: bytes) -> dict:
    """Parses a dataclass's fields from JSON, with lists as tuples."""
    return {name: tuple(x) if isinstance(x, list) else x for name, x in json.loads(text).items()}


def _name_of_attempt(store: dist.Store, rank: int, size: int, wait_limit: datetime.timedelta) -> str:
    """Returns a name that all ranks share, and that no earlier attempt of the job had.

    torchrun keeps its store over restarts, with the addresses of ranks that are gone, and its count of
    restarts differs from node to node. So each rank makes up a random name, and rank 0 writes its own under
    each of those.
    """
    own, deadline = secrets.token_hex(8), time.monotonic() + wait_limit.total_seconds()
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
