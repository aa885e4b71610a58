"""Ends a failed job quickly, and makes every rank report the first cause instead of a lost connection."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from meshwright.distributed.collectives import TIMEOUT_VARIABLE
from meshwright.errors import JobError

_GRACE_SECONDS = 3.0  # For the other ranks to say what they know, and for the launcher to see who failed.
_EXIT_SECONDS = 20.0
# NCCL raises one class of error for everything. These words mean that the trouble lies with a peer.
_NCCL_LOST_CONTACT = re.compile(
    r"remote process exit|ncclRemoteError|operation timeout|communicator was aborted"
    r"|retrieving ncclUniqueId|Connection (closed|reset) by",
    re.IGNORECASE,
)

_boards: list["_Board"] = []  # One, in a job that is watched.


def is_watched() -> bool:
    """Whether `watch` has been called in this process."""
    return bool(_boards)


def has_failed() -> bool:
    """Whether this rank has met an error that ends the job."""
    return any(board.has_failed for board in _boards)


def watch(store: dist.Store) -> None:
    """Installs an exception hook that announces an uncaught exception to the other ranks.

    The process then exits within `_EXIT_SECONDS`, even if a thread or a collective is stuck.
    """
    _boards[:] = [_Board(dist.PrefixStore("faults", store), dist.get_rank(), dist.get_world_size())]
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _boards[0].has_failed = True
        shown = announce(error) if isinstance(error, Exception) else error
        show(type(shown), shown, shown.__traceback__)
        sys.stderr.flush()
        _in_background(lambda: time.sleep(_EXIT_SECONDS), lambda: os._exit(1))

    sys.excepthook = hook


def announce(error: Exception) -> Exception:
    """Reports an error to the other ranks and to torchrun, and returns the exception to show.

    That is the error itself or, if it only says that a peer was lost, a `JobError` that gives the cause.
    """
    from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

    if not _boards:
        return error
    _boards[0].has_failed = True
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


def explained(error: RuntimeError, call: str) -> Exception:
    """Returns a `JobError` that names the call in which a rank lost contact, or any other error as it is."""
    if not _is_lost_contact(error):
        return error
    cause = _boards[0].diagnose(error) if _boards else f"Another rank has left the job, or stalled: {error}"
    return JobError(f"{cause}\nIt was waiting in {call}, which every rank must call.")


def _is_lost_contact(error: BaseException | None) -> bool:
    """Whether an error only says that another rank or the store is out of reach."""
    # Gloo raises plain RuntimeErrors, which name the source file that they come from.
    if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
        return True
    if isinstance(error, dist.DistBackendError):
        return bool(_NCCL_LOST_CONTACT.search(str(error)))
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError)


class _Board:
    """The part of the job's store in which ranks report failures.

    The store may be out of reach, so it is used only from background threads, which are given a few seconds.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.has_failed = False

    def post(self, error: Exception) -> None:
        """Records the error as the job's cause of failure, unless another rank's came first."""
        note = f"Rank {self._rank} failed first, with {type(error).__name__}: {error}"
        _in_background(lambda: self._store.compare_set("cause", "", ascii(note)[1:-1])).join(_GRACE_SECONDS)

    def diagnose(self, symptom: Exception) -> str:
        """Returns why this rank lost contact: another rank's error, or the ranks that are not waiting."""
        findings = ["Another node or the job's store is out of reach. Check the nodes and their network."]
        deadline = time.monotonic() + _GRACE_SECONDS

        def ask() -> None:
            self._store.set(f"waiting/{self._rank}", "")
            silent = list(range(self._size))
            while time.monotonic() < deadline:
                if self._store.check(["cause"]):
                    return findings.append(self._store.get("cause").decode())
                if silent := [rank for rank in silent if not self._store.check([f"waiting/{rank}"])]:
                    findings.append(f"{listed_ranks(silent)} stalled, died, left early or lost the network.")
                else:
                    findings.append("All ranks were waiting. Check the network, and that all make each call.")
                time.sleep(_GRACE_SECONDS / 20)
            return None

        _in_background(ask)
        time.sleep(_GRACE_SECONDS)
        advice = f"{TIMEOUT_VARIABLE} sets how many seconds a rank waits for the others."
        words = str(symptom).strip()
        if isinstance(symptom, dist.DistBackendError):  # NCCL's last lines name the peer or the adapter.
            return f"{findings[-1]}\nRank {self._rank} therefore stops. {advice}\nIts back end says: {words}"
        detail = words.partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        return f"{findings[-1]}\nRank {self._rank} therefore stops ({detail}). {advice}"


def _in_background(*actions: Callable[[], object]) -> threading.Thread:
    """Runs the actions in order in a daemon thread, which a RuntimeError ends quietly."""

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            for action in actions:
                action()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def listed_ranks(ranks: list[int]) -> str:
    """Returns text such as "Ranks 1, 3", with at most eight numbers."""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    noun = "Ranks" if len(ranks) > 1 else "Rank"
    return f"{noun} {', '.join(map(str, ranks[:8]))}{more}"
