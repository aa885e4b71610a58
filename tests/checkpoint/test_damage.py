"""A save that fails leaves the last one whole, and a bad checkpoint changes nothing."""

import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import warnings
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.checkpoint import folder, writing
from meshwright.checkpoint.manifest import MANIFEST
from meshwright.errors import CheckpointError
from tests.checkpoint.runs import Run, Small, assert_identical, on_first_rank, rows


def assert_refused(run, path, message):
    weights, generator = run.weights(), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=message):
        run.load(path)
    assert_identical((run.weights(), torch.get_rng_state()), (weights, generator))
    assert not run.optimizer.state


def flipped(contents):
    middle = len(contents) // 2
    return contents[:middle] + bytes([contents[middle] ^ 0x80]) + contents[middle + 1 :]


def damage_each_file(path):
    saved, run = Run({"fsdp": 2}), Run({"fsdp": 2}, seed=1)
    saved.train(1)
    saved.save(path)
    files = sorted(file for file in path.rglob("*") if file.is_file())
    assert len(files) == 4
    for file in files:
        contents = file.read_bytes()
        for damaged in (flipped(contents), contents[:-9], b"", None):
            on_first_rank(file.unlink if damaged is None else lambda: file.write_bytes(damaged))  # noqa: B023
            assert_refused(run, path, file.name)
        on_first_rank(lambda: file.write_bytes(contents))  # noqa: B023
    run.load(path)
    assert_identical(run.weights(), saved.weights())


def test_damage_to_any_file_is_named_on_every_rank(two_ranks, tmp_path):
    two_ranks.run(damage_each_file, tmp_path)


def edit_manifest(path, **fields):
    (path / MANIFEST).write_text(json.dumps(json.loads((path / MANIFEST).read_text()) | fields))


def fall_back_from_each_file(path):
    old, new, run = (Run({"fsdp": 2}, seed=seed) for seed in range(3))
    for label, saved in (("older", new), ("old", old), ("new", new)):
        saved.train(1)
        saved.save(path, label=label)
    files = [path / MANIFEST, *sorted(path.glob("save-*/*"))]
    assert len(files) == 4 and len(list(path.iterdir())) == 3
    for file in files:
        contents = file.read_bytes()
        for damaged in (flipped(contents), contents[:-9], b"", None):
            on_first_rank(file.unlink if damaged is None else lambda: file.write_bytes(damaged))  # noqa: B023
            with pytest.warns(UserWarning, match=f"one before it is loaded.*{file.name}") as caught:
                assert run.load(path) == {"label": "old"}
            assert Path(caught[0].filename).name == "runs.py"
            assert_identical(run.weights(), old.weights())
        on_first_rank(lambda: file.write_bytes(contents))  # noqa: B023
    with warnings.catch_warnings(action="error"):
        assert run.load(path) == {"label": "new"}


def test_every_rank_falls_back_from_damage_to_any_file(two_ranks, tmp_path):
    two_ranks.run(fall_back_from_each_file, tmp_path)


def damage(path, pattern, change=flipped):
    (file,) = path.glob(pattern)
    file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "change", "loads"),
    [
        ("save-*/*.distcp", flipped, True),
        ("save-*/*.distcp", lambda x: x[:-1], False),
        (MANIFEST, flipped, False),
    ],
    ids=["changed", "cut short", "manifest"],
)
def test_a_damaged_save_is_not_kept_in_place_of_a_whole_one(tmp_path, pattern, change, loads):
    run = Run({"dp": 1})
    for step in range(2):
        run.save(tmp_path, step=step)
    damage(tmp_path, pattern, change)
    if loads:
        with pytest.warns(UserWarning, match="is damaged"):
            run.load(tmp_path)
    run.save(tmp_path, step=2)
    assert run.load(tmp_path) == {"step": 2} and len(list(tmp_path.iterdir())) == 3
    shutil.rmtree(next(tmp_path.glob("save-*")))
    with pytest.warns(UserWarning, match="is missing"):
        assert run.load(tmp_path) == {"step": 0}


def test_the_save_that_is_kept_is_the_last_but_one(tmp_path):
    run = Run({"dp": 1})
    for step in range(6):
        run.save(tmp_path, step=step)
        if step:
            contents = (tmp_path / MANIFEST).read_bytes()
            (tmp_path / MANIFEST).unlink()
            with pytest.warns(UserWarning, match=f"{MANIFEST} is missing"):
                assert run.load(tmp_path) == {"step": step - 1}
            (tmp_path / MANIFEST).write_bytes(contents)


def test_only_damage_falls_back_and_only_to_a_whole_save(tmp_path):
    run = Run({"dp": 1})
    for _ in range(2):
        Run({"dp": 1}, seed=1).save(tmp_path)
    edit_manifest(tmp_path, version=2)
    assert_refused(run, tmp_path, "Upgrade Meshwright")
    edit_manifest(tmp_path, version=1)
    damage(tmp_path, "save-*/*.distcp")
    damage(tmp_path, "previous-*/*.distcp")
    assert_refused(run, tmp_path, "save-.* is damaged.*previous-.* is damaged")


def lose_a_file_while_saving(path):
    run, write = Run({"fsdp": 2}), writing.write_archive
    run.save(path, step=0)
    for name, spoil in itertools.product(
        ("__0_0.distcp", "__1_0.distcp", ".metadata"), (Path.unlink, lambda file: os.truncate(file, 99))
    ):

        def spoiled(archive, *args):
            write(archive, *args)
            on_first_rank(lambda: spoil(archive / name))  # noqa: B023

        with mock.patch.object(writing, "write_archive", spoiled), pytest.raises(CheckpointError):
            run.save(path, step=1)
        with warnings.catch_warnings(action="error"):
            assert run.load(path) == {"step": 0}


def test_a_save_that_has_lost_a_file_is_not_committed(two_ranks, tmp_path):
    two_ranks.run(lose_a_file_while_saving, tmp_path)


def test_foreign_and_newer_checkpoints_are_refused(tmp_path):
    run = Run({"dp": 1})
    assert_refused(run, tmp_path / "absent", "absent: there is no such folder")
    assert_refused(run, tmp_path, "mw.save did not write it")
    larger = Small()
    larger.register_buffer("table", torch.ones(2))
    Run({"dp": 1}, lambda: larger).save(tmp_path)
    assert_refused(run, tmp_path, r"table is of shape \[2\] there, and absent here")
    other = Run({"dp": 1}, seed=1)
    other.start(torch.optim.SGD)
    other.save(tmp_path)
    assert_refused(run, tmp_path, "saved with SGD, and this optimizer is AdamW")
    mw.save(tmp_path, other.model, torch.optim.AdamW(other.model.parameters()))
    assert_refused(run, tmp_path, "gain was in group 0 of the optimizer, and is now in group 1")
    mw.save(tmp_path, other.model, None)
    assert_refused(run, tmp_path, "state of 0 optimizers")
    shutil.rmtree(next(tmp_path.glob("previous-*")))
    edit_manifest(tmp_path, files={})
    assert_refused(run, tmp_path, "does not list")
    edit_manifest(tmp_path, folder="../elsewhere")
    assert_refused(run, tmp_path, "is damaged")
    edit_manifest(tmp_path, version=2)
    assert_refused(run, tmp_path, "version 2 of the format")
    mw.save(tmp_path / "wide", mw.parallelize(Small(hidden=11), rows()), None)
    with pytest.raises(CheckpointError, match=r"up\.weight is of shape \[11, 6\] there"):
        mw.load(tmp_path / "wide", mw.parallelize(Small(), rows()), None)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_index_cannot_run_code(tmp_path):
    model = mw.parallelize(Small(), rows())
    mw.save(tmp_path, model, None)
    contents = pickle.dumps(MakesFolder(tmp_path / "ran"))
    next(tmp_path.glob("*/.metadata")).write_bytes(contents)
    edit_manifest(tmp_path, files={".metadata": {"bytes": len(contents), "crc32": zlib.crc32(contents)}})
    with pytest.raises(CheckpointError, match=r"asks for \w+\.mkdir"):
        mw.load(tmp_path, model, None)
    assert not (tmp_path / "ran").exists()


def disk_fills_on_one_rank(path):
    run = Run({"fsdp": 2})
    run.save(path / "run", step=0)
    before = sorted(path.rglob("*"))
    run.train(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for rank, name in itertools.product(range(2), ("run", "new")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]) if dist.get_rank() == rank else limits)
        try:
            with pytest.raises(CheckpointError, match=f"rank {rank} could not write.*File too large"):
                run.save(path / name, step=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert sorted(path.rglob("*")) == before
    assert run.load(path / "run") == {"step": 0}


def test_a_full_disk_leaves_the_last_save(two_ranks, tmp_path):
    two_ranks.run(disk_fills_on_one_rank, tmp_path)


def save_until_killed(path, model, fatal):
    """In a child that kills itself at its `fatal`th use of the file system. Returns whether it finished."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status == 0
    uses = itertools.count()

    def count(event, args):
        if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir") and next(uses) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count)
        mw.save(path, model, None, label="new")
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "again"])
def test_a_kill_at_any_point_leaves_the_old_save_or_the_new(tmp_path, is_first):
    models = {label: mw.parallelize(Small(), rows()) for label in ("old", "new", "loaded")}
    path, found = tmp_path / "run", []
    for fatal in itertools.count():
        mw.save(path, models["old"], None, label="old")  # It also clears what the last kill left.
        assert list(tmp_path.iterdir()) == [path]
        kinds = {entry.name.partition("-")[0] for entry in path.iterdir()}
        assert len(kinds) == len(list(path.iterdir())) and kinds <= {MANIFEST, "save", "previous"}
        if is_first:
            shutil.rmtree(path)
        has_finished = save_until_killed(path, models["new"], fatal)
        found.append(mw.load(path, models["loaded"], None)["label"] if path.exists() else None)
        if found[-1]:
            assert_identical(mw.full_state_dict(models["loaded"]), mw.full_state_dict(models[found[-1]]))
            if fatal and not is_first:
                assert len(folder.contents_of(path).saves) == 2
        if has_finished:
            break
    assert [label for label, _ in itertools.groupby(found)] == [None if is_first else "old", "new"]
    assert len(found) > 10
