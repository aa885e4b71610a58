"""`mw.catch_sigterm` tells all ranks at one step, and leaves the signal as it found it."""

import multiprocessing
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.errors import UsageError
from tests.checkpoint.runs import Run
from tests.rig import counting

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def signal_one_rank(path, mesh, signalled):
    unbroken, run, losses = Run(mesh).train(5), Run(mesh), []
    with mw.catch_sigterm(run.model) as should_stop:
        while not should_stop():
            if len(losses) == 2 and dist.get_rank() == signalled:
                signal.raise_signal(signal.SIGTERM)
            losses += run.train(1)
        run.save(path)
    assert len(losses) == 3 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    (resumed := Run(mesh, seed=1)).load(path)
    assert losses + resumed.train(2) == unbroken


@pytest.mark.parametrize(("mesh", "signalled"), [({"fsdp": 2}, 0), ({"dp": 2}, 1)], ids=str)
def test_a_signal_to_one_rank_stops_all_at_one_step(two_ranks, tmp_path, mesh, signalled):
    two_ranks.run(signal_one_rank, tmp_path, mesh, signalled)


def waits_of_asking():
    run = Run({"fsdp": 2}, search=False, compile=False)
    with mw.catch_sigterm(run.model) as should_stop, counting() as counts:
        return should_stop(), dict(counts.host_waits)


def test_asking_waits_for_no_gpu(rig):
    assert rig(2).run(waits_of_asking) == [(False, {})] * 2


def test_a_signal_that_was_never_reported_goes_to_the_earlier_handler():
    model, earlier = Run({"dp": 1}).model, mock.Mock()
    original = signal.signal(signal.SIGTERM, earlier)
    try:
        for asks in (True, False):
            with mw.catch_sigterm(model) as should_stop:
                signal.raise_signal(signal.SIGTERM)
                assert not asks or should_stop()
                assert not earlier.called
            assert earlier.called != asks
    finally:
        signal.signal(signal.SIGTERM, original)


def test_another_thread_is_refused():
    block = mw.catch_sigterm(Run({"dp": 1}).model)
    with ThreadPoolExecutor(1) as thread, pytest.raises(UsageError, match="main thread"):
        thread.submit(block.__enter__).result()


class Pids(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs sigwaitinfo")
def test_a_loaders_workers_outlast_the_schedulers_signal_but_not_their_parents():
    loader = torch.utils.data.DataLoader(Pids(), num_workers=1, multiprocessing_context="fork")
    with mw.catch_sigterm(Run({"dp": 1}).model) as should_stop:
        pid = int(next(batches := iter(loader)))
        subprocess.run(["sh", "-c", f"kill -TERM {pid} {os.getpid()}"], check=True)
        assert [int(next(batches)) for _ in range(10)] == [pid] * 10 and should_stop()
        (worker,) = (child for child in multiprocessing.active_children() if child.pid == pid)
        worker.terminate()
        worker.join(10)
        assert worker.exitcode == 0


def sleep_after(event):
    event.set()
    time.sleep(60)


def test_other_children_still_end_on_sigterm():
    context = multiprocessing.get_context("fork")
    with mw.catch_sigterm(Run({"dp": 1}).model):
        (child := context.Process(target=sleep_after, args=(started := context.Event(),))).start()
        assert started.wait(10)
        child.terminate()
        child.join(10)
    assert child.exitcode == -signal.SIGTERM
