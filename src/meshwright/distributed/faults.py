"""Starting a job so that it can restart, and ending it with the first cause on top."""

import contextlib
import datetime
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from meshwright.distributed.collectives import TIMEOUT_VARIABLE, time_limit
from meshwright.errors import JobError

_START = datetime.timedelta(minutes=5)  # At least, since some ranks may be slow to import.
_GRACE_SECONDS = 3.0  # For the other ranks to say what they know, and for the launcher to see who failed.
_EXIT_SECONDS = 20.0
_POLL_SECONDS = 0.02

_boards: list["_Board"] = []  # One, in a job that is watched.


def start_process_group(backend: str) -> None:
    limit = time_limit()
    patience = max(limit, _START)
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    attempt = _name_of_attempt(dist.PrefixStore("meshwright", store), rank, size, patience)
    store = dist.PrefixStore(attempt, store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    watch(store)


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
            raise JobError(f"{_listed(waiting)} did not reach mw.parallelize. Look at that log first.")
        for other in waiting:
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(_POLL_SECONDS)
    return own


def is_watched() -> bool:
    return bool(_boards)


def watch(store: dist.Store) -> None:
    """From now on, an uncaught exception is announced, and then ends the process whatever else is running."""
    _boards[:] = [_Board(dist.PrefixStore("faults", store), dist.get_rank(), dist.get_world_size())]
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        shown = announce(error) if isinstance(error, Exception) else error
        show(type(shown), shown, shown.__traceback__)
        sys.stderr.flush()
        _in_background(lambda: time.sleep(_EXIT_SECONDS), lambda: os._exit(1))

    sys.excepthook = hook


def announce(error: Exception) -> Exception:
    """Tell the other ranks and torchrun. Returns what to show: the error, or what lies behind a lost peer."""
    from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

    if not _boards:
        return error
    if _is_lost_contact(error):
        error = JobError(_boards[0].diagnose(error))
    elif not isinstance(error, JobError):
        _boards[0].post(error)
    trace = error.__traceback__
    try:
        raise error  # torchrun's handler writes down the exception that is being handled.
    except Exception:
        error.__suppress_context__ |= isinstance(error, JobError)
        ErrorHandler().record_exception(error.with_traceback(trace))
    return error


def _is_lost_contact(error: BaseException | None) -> bool:
    """Gloo raises plain RuntimeErrors, which name the source file that they come from."""
    if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
        return True
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError | dist.DistBackendError)


class _Board:
    """Notes in the job's store. The store may be out of reach, so nothing waits for it for long."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size

    def post(self, error: Exception) -> None:
        note = f"Rank {self._rank} failed first, with {type(error).__name__}: {error}"
        _in_background(lambda: self._store.compare_set("cause", "", ascii(note)[1:-1])).join(_GRACE_SECONDS)

    def diagnose(self, symptom: Exception) -> str:
        findings = ["Another node or the job's store is out of reach. Check the nodes and their network."]
        deadline = time.monotonic() + _GRACE_SECONDS

        def ask() -> None:
            self._store.set(f"waiting/{self._rank}", "")
            silent = list(range(self._size))
            while time.monotonic() < deadline:
                if self._store.check(["cause"]):
                    return findings.append(self._store.get("cause").decode())
                if silent := [rank for rank in silent if not self._store.check([f"waiting/{rank}"])]:
                    findings.append(f"{_listed(silent)} stalled, died, left early or lost the network.")
                else:
                    findings.append("All ranks were waiting. Check the network, and that all make each call.")
                time.sleep(_GRACE_SECONDS / 20)
            return None

        _in_background(ask)
        time.sleep(_GRACE_SECONDS)
        detail = str(symptom).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        return (
            f"{findings[-1]}\nRank {self._rank} therefore stops ({detail}). "
            f"{TIMEOUT_VARIABLE} sets how many seconds a rank waits for the others."
        )


def _in_background(*actions: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(RuntimeError):
            for action in actions:
                action()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
