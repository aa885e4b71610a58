"""Writes the files of a release: `python -m tests.released.write FOLDER`, with that release installed."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import click

import meshwright as mw
from meshwright import errors, schedules
from meshwright.cli.main import main
from meshwright.cost import kernels
from tests.released import subjects


def public_names():
    """Each public name, with the arguments of a function or the attributes of a class."""
    found = {}
    for module in (mw, mw.passes, schedules, errors, kernels):
        own = [name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                found[f"{module.__name__}.{name}"] = _members(getattr(module, name))
    return found


def _members(item):
    if inspect.isclass(item):
        names = {*getattr(item, "__dataclass_fields__", ())}.union(*map(vars, _own_classes(item)))
        return sorted(name for name in names if not name.startswith("_"))
    return list(inspect.signature(item).parameters) if callable(item) else []


def _own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("meshwright")]


def flags(command=main, path="meshwright"):
    found = {path: sorted(flag for each in command.params for flag in each.opts + each.secondary_opts)}
    for name, inner in command.commands.items() if isinstance(command, click.Group) else ():
        found |= flags(inner, f"{path} {name}")
    return found


def keys(document, path=""):
    """The paths in a JSON document, down to where keys are the names of modules or of settings."""
    if isinstance(document, list):
        return {key for item in document for key in keys(item, path)}
    if not isinstance(document, dict) or path.endswith(("entries", "layouts", "modules", "parameters")):
        return {path}
    return {path}.union(*(keys(item, f"{path}/{name}") for name, item in document.items()))


REPORTS = [
    "plan tiny-llama --cluster 1x4xA100 --mesh pp=2,dp=2 --batch 8 --seq 16",
    "size tiny-llama --machine 2xA100 --nodes 1 --batch 4 --seq 16",
    "verify tiny-llama --mesh dp=2 --layers 1",
    "cluster show 2x2xH100",
]


def _run(*words, folder):
    command = [sys.executable, "-m", "meshwright", *words, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def _write_checkpoint(folder):
    model, optimizer, loader = subjects.start_training(mw.Mesh(fsdp=2))
    losses = []
    for batch in loader:
        losses.append(subjects.step(model, optimizer, batch))
        if len(losses) == subjects.SAVED_AT:
            mw.save(folder / "checkpoint", model, optimizer, loader=loader.state_dict())
    if os.environ["RANK"] == "0":
        _write_json(folder / "checkpoint-losses.json", losses)


def _write_run(folder):
    _write_json(folder / "config.json", subjects.LLAMA)
    (folder / "notes.txt").write_text(subjects.NOTES)
    train = [*subjects.TRAIN, "--nproc", "2", "--steps"]
    _run(*train, str(subjects.SAVED_AT), "--checkpoint", "run", folder=folder)
    _write_json(folder / "run-report.json", _run(*train, str(subjects.STEPS), folder=folder))


def _write_table_run(folder):
    (folder / "table.csv").write_text(subjects.TABLE)
    train = [*subjects.TRAIN_ON_TABLE, "--steps"]
    _run(*train, str(subjects.SAVED_AT), "--checkpoint", "table-run", folder=folder)
    _write_json(folder / "table-losses.json", _run(*train, str(subjects.STEPS), folder=folder)["losses"])


def _write_json(path, document):
    path.write_text(json.dumps(document, indent=1) + "\n")


def write(folder):
    (folder / "plans").mkdir(parents=True)
    for name, job in subjects.JOBS.items():
        mw.plan(job.model(), job.batch(), **job.options).save(folder / "plans" / f"{name}.json")
    mw.Cluster.load("2x4xH100@800").save(folder / "cluster.json")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*launch, "-m", __spec__.name, folder], check=True)
    _write_run(folder)
    _write_table_run(folder)
    reports = {command: sorted(keys(_run(*command.split(), folder=folder))) for command in REPORTS}
    _write_json(folder / "surface.json", {"names": public_names(), "flags": flags(), "reports": reports})


if __name__ == "__main__":
    (_write_checkpoint if "RANK" in os.environ else write)(Path(sys.argv[1]).absolute())
