"""`mw.catch_sigterm`: turns a scheduler's SIGTERM into a request to stop, which all ranks get at one step."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from meshwright.distributed.job import gather_numbers
from meshwright.errors import UsageError
from meshwright.training.module import sharded_state

_LOADER_MODULES = "torch.utils.data.dataloader", ".stateful_dataloader"

_replaced_handlers: list[Any] = []  # One for each block that this process is in.


@contextlib.contextmanager
def catch_sigterm(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """Keeps SIGTERM from ending the process, and yields a function that says whether any rank has had one.

    Call that function on every rank, between steps. All get the same answer, and none waits for its GPU. A
    signal that it has not reported by the end of the block is delivered then.
    """
    rank = sharded_state(model, "catch_sigterm").rank
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("Only the main thread gets signals, so use mw.catch_sigterm there.")
    is_caught = is_reported = False

    def catch(*_: Any) -> None:
        nonlocal is_caught
        is_caught = True

    def should_stop() -> bool:
        nonlocal is_reported
        is_reported = any(flag for (flag,) in gather_numbers(rank, [int(is_caught)]))
        return is_reported

    replaced = signal.signal(signal.SIGTERM, catch) or signal.SIG_DFL
    _replaced_handlers.append(replaced)
    try:
        yield should_stop
    finally:
        signal.signal(signal.SIGTERM, replaced)
        del _replaced_handlers[-1:]
    if is_caught and not is_reported:
        signal.raise_signal(signal.SIGTERM)


def _prepare_child() -> None:
    """Gives a child forked within the block the usual SIGTERM, but a DataLoader's worker only its parent's.

    Schedulers and torchrun signal the workers too, and a worker's death would fail the step before the save.
    A worker installs a handler of its own, so the signal is blocked, and taken by a thread.
    """
    if not _replaced_handlers:
        return
    signal.signal(signal.SIGTERM, _replaced_handlers[0])
    _replaced_handlers.clear()
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    if hasattr(signal, "sigwaitinfo") and any(name.endswith(_LOADER_MODULES) for name in callers):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_parents_sigterm, daemon=True).start()


def _exit_on_parents_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)  # As the worker's own handler does.


os.register_at_fork(after_in_child=_prepare_child)
