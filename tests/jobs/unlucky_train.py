"""`meshwright train`, with the fault that the variable FAULT names."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import meshwright as mw
from meshwright.cli.main import main
from meshwright.cli.training_loop import _Training

fault, rank, attempt = os.environ["FAULT"], *map(int, map(os.getenv, ("RANK", "TORCHELASTIC_RESTART_COUNT")))


def dying(function, place, chance):
    """Counts the Python calls inside its first two runs, and is killed at a random one of a later run."""
    counts, left = [], None

    def count(*_):
        nonlocal left
        if left is None:
            counts[-1] += 1
        elif (left := left - 1) < 0:
            with open("kills.txt", "a") as file:
                print(place, file=file)
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(*args, **kwargs):
        nonlocal left
        if len(counts) == 2:
            left = chance.randrange(min(counts))
        counts.append(0)
        sys.settrace(count)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(None)

    return counted


def failing(self, step, rows, original=_Training._step):
    if step == 2 and rank == 1:
        Path(f"{fault}.start").write_text(str(time.time()))
        time.sleep(1000) if fault == "stall" else 1 / 0
    return original(self, step, rows)


def signalled(self, step, rows, original=_Training._step):
    if step == 3 and rank == 1:
        os.kill(os.getppid() if fault == "launcher" else os.getpid(), signal.SIGTERM)
        time.sleep(1)  # For torchrun to pass it on.
    return original(self, step, rows)


if fault in ("launcher", "rank"):
    _Training._step = signalled
elif fault in ("stall", "exception"):
    _Training._step = failing
elif attempt < int(fault) and (chance := random.Random(attempt)).randrange(2) == rank:
    if attempt % 2:
        _Training._step = dying(_Training._step, "step", chance)
    else:
        mw.save = dying(mw.save, "save", chance)
main(sys.argv[1:], standalone_mode=False)
