"""Jobs that save to one path, load from it and are killed lose nothing."""

import contextlib
import errno
import fcntl
import multiprocessing
import os
import random
import shutil
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.checkpoint import folder, locks
from meshwright.checkpoint.archive import Archive
from meshwright.errors import CheckpointError
from meshwright.torch_internals import local_part
from tests.checkpoint.runs import Small, rows
from tests.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")


def build():
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return mw.parallelize(Small(hidden=2000), rows(), mesh=mw.Mesh(fsdp=ranks), search=False)


def fill(model, value):
    for parameter in model.parameters():
        local_part(parameter).detach().fill_(value)
    return model


def save(path, model, value, saver=mw.save):
    return saver(path, fill(model, value), None, value=value)


def load(path, model):
    """Returns the value that was saved, once sure that the save was whole and the current one."""
    with warnings.catch_warnings(action="error"):
        value = mw.load(path, fill(model, -1), None)["value"]
    assert all((weight == value).all() for weight in mw.full_state_dict(model).values())
    return value


@contextlib.contextmanager
def running(function, *args):
    process = FORK.Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def saver(path, model, values, seed):
    chance = random.Random(seed)
    for value in values:
        time.sleep(chance.uniform(0, 0.01))
        if pending := save(path, model, value, chance.choice([mw.save, mw.save_in_background])):
            pending.result()


def forked_saver(*args):
    with mock.patch(
        "meshwright.checkpoint.save_load._writer", ThreadPoolExecutor(1)
    ):  # A fork has no threads.
        saver(*args)


def assert_tidy(path):
    assert list(path.parent.iterdir()) == [path]
    names = sorted(entry.name.partition("-")[0] for entry in path.iterdir())
    assert names == ["meshwright.json", "previous", "save"]


@pytest.mark.parametrize("trials", [6, pytest.param(200, marks=pytest.mark.full)])
def test_two_savers_and_a_reader(tmp_path, trials):
    model, path, loads = build(), tmp_path / "run", 0
    save(path, model, 0)
    for trial in range(trials):
        if trial % 2:  # The savers also race to make the folder.
            shutil.rmtree(path)
        with (
            running(forked_saver, path, model, (1, 2, 3), 2 * trial) as first,
            running(forked_saver, path, model, (4, 5, 6), 2 * trial + 1) as second,
        ):
            while first.is_alive() or second.is_alive():
                loads += path.exists() and load(path, model) >= 0
            assert (first.exitcode, second.exitcode) == (0, 0)
        assert load(path, model) in (3, 6)
        save(path, model, 0)
        assert_tidy(path)
    print(f"{loads} loads beside the savers")
    assert loads > trials


def on_ranks(path, values):
    model = build()
    if values:
        return saver(path, model, values, values[0])
    seen = {load(path, model)}
    while not seen & {100, 200}:
        seen.add(load(path, model))
    return seen


@pytest.mark.full
def test_two_savers_and_a_reader_of_two_ranks_each(tmp_path):
    save(path := tmp_path / "run", build(), 0)
    with contextlib.ExitStack() as stack:
        threads, results = stack.enter_context(ThreadPoolExecutor(3)), []
        for number, values in enumerate([None, range(1, 101), range(101, 201)]):
            (place := tmp_path / str(number)).mkdir()
            ranks = stack.enter_context(contextlib.closing(Ranks(2, place)))
            ranks.run(int)
            results.append(threads.submit(ranks.run, on_ranks, path, values))
        (first, second), *_ = (result.result() for result in results)
    print(f"{len(first)} different saves were loaded")
    assert first == second and len(first) > 10


def save_for_ever(path, model, done):
    while True:
        save(path, model, done.value + 1)
        done.value += 1


@pytest.mark.parametrize("kills", [10, pytest.param(100, marks=pytest.mark.full)])
def test_kills_at_random_moments(tmp_path, monkeypatch, kills):
    monkeypatch.setenv("MESHWRIGHT_TIMEOUT", "4")
    model, path, done, chance = build(), tmp_path / "run", FORK.RawValue("i", 1), random.Random(0)
    for value in range(2):
        save(path, model, value)
    left_locks = 0
    for _ in range(kills):
        before = done.value
        with running(save_for_ever, path, model, done) as process:
            while done.value == before and process.is_alive():  # It takes over the last one's lock.
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.2))
        assert process.exitcode == -signal.SIGKILL
        left_locks += (path / ".save.lock").exists()
        assert load(path, model) - done.value in (0, 1)
        for kept in (saves := folder.contents_of(path).saves):
            kept.manifest.check_contents(path / kept.subfolder, 0, 1)
        assert len(saves) == 2
    save(path, model, 0)
    assert_tidy(path)
    print(f"{left_locks} kills came while the folder was locked, in {done.value} saves")
    assert left_locks


def test_a_save_that_is_being_read_outlasts_later_saves(tmp_path):
    model, other, path, read = build(), build(), tmp_path / "run", Archive.fill
    save(path, model, 0)

    def overtaken(*args):
        for value in range(1, 5):
            save(path, other, value)
        read(*args)

    with mock.patch.object(Archive, "fill", overtaken):
        assert load(path, model) == 0
    assert load(path, model) == 4
    save(path, model, 5)
    assert_tidy(path)


def test_a_load_writes_nothing(tmp_path):
    model, opened = build(), os.open
    for value in range(2):
        save(tmp_path, model, value)
    before = {entry: entry.stat().st_mtime_ns for entry in (tmp_path, *tmp_path.rglob("*"))}
    with mock.patch.object(os, "open", side_effect=opened) as spy:
        assert load(tmp_path, model) == 1
    assert {call.args[1] for call in spy.call_args_list} == {os.O_RDONLY}
    assert {entry: entry.stat().st_mtime_ns for entry in before} == before


def test_a_saver_gives_up_on_a_job_that_keeps_the_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_TIMEOUT", "1")
    save(tmp_path, model := build(), 0)
    with locks.locked(tmp_path / ".save.lock", 0):
        with pytest.raises(CheckpointError, match=f"process {os.getpid()} on .* is still writing there"):
            save(tmp_path, model, 1)
        assert load(tmp_path, model) == 0


def test_a_child_that_outlives_a_killed_job_keeps_no_lock(tmp_path):
    ours, theirs = FORK.Pipe()

    def job():
        with locks.locked(tmp_path / "lock", 0):
            if not os.fork():
                ours.close()
                theirs.send("started")
                theirs.send(theirs.recv())
                os._exit(0)
            time.sleep(100)

    with ours:
        with running(job):
            assert ours.recv() == "started"
            with pytest.raises(locks.LockedError), locks.locked(tmp_path / "lock", 0):
                pass
        with locks.locked(tmp_path / "lock", 0):
            ours.send("alive")
            assert ours.poll(10) and ours.recv() == "alive"


def test_a_file_system_with_no_locks_still_takes_checkpoints(tmp_path):
    model = build()
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        for value in range(3):
            with pytest.warns(UserWarning, match="file system with no locks"):
                save(tmp_path / "run", model, value)
        assert load(tmp_path / "run", model) == 2
    assert_tidy(tmp_path / "run")


def exporter(path, model, value):
    for _ in range(15):
        mw.export(path, fill(model, value))


def test_two_exports_to_one_folder_never_mix(tmp_path):
    mw.export(tmp_path, fill(model := build(), 0))
    with running(exporter, tmp_path, model, 1) as first, running(exporter, tmp_path, model, 2) as second:
        while first.is_alive() or second.is_alive():
            tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
            assert len(torch.cat([x.flatten() for x in tensors.values()]).unique()) == 1
        assert (first.exitcode, second.exitcode) == (0, 0)
    assert [entry.name for entry in tmp_path.iterdir()] == ["model.safetensors"]
