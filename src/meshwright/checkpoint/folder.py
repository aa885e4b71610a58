"""A checkpoint's folder. Each save has a subfolder of its own, and takes effect by one rename.

    PATH/meshwright.json       The format's version, the current subfolder and its files' checksums
    PATH/save-0123456789ab/    The archive

A new PATH is built beside its place, so a PATH that exists can be loaded.
"""

import contextlib
import json
import re
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any

import pydantic

from meshwright.checkpoint.archive import Archive, Entries, files_of_rank, write_archive
from meshwright.distributed.job import Job
from meshwright.errors import CheckpointError
from meshwright.files import flush, write_atomically

FORMAT, VERSION = "meshwright-checkpoint", 1
MANIFEST = "meshwright.json"
_SAVE = re.compile("^save-[0-9a-f]{12}$")
_ADVICE = "Load an earlier checkpoint, or copy this one again."


class _Fingerprint(pydantic.BaseModel):
    bytes: int
    crc32: int

    @classmethod
    def of(cls, file: Path) -> "_Fingerprint":
        total = 0
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                total = zlib.crc32(block, total)
            return cls(bytes=stream.tell(), crc32=total)


class _Manifest(pydantic.BaseModel):
    format: str = FORMAT
    version: int = pydantic.Field(default=VERSION, ge=1)
    folder: str = pydantic.Field(pattern=_SAVE.pattern)
    files: dict[pydantic.constr(pattern=r"^[\w.]+$"), _Fingerprint]  # type: ignore[valid-type]


def write_checkpoint(path: Path, entries: Entries, job: Job) -> None:
    """Until it returns, and if it fails, `path` holds what it held before."""
    is_first = job.rank == 0

    def step(action: Any) -> Any:
        return job.run_on_all(action, f"Cannot save to {path}", CheckpointError)

    begun = step(lambda: _begin(path) if is_first else None)
    name, is_new = job.all_gather_object(begun)[0]
    home = _draft_of(path) if is_new else path
    try:
        step(lambda: _check_is_shared(home / name))
        step(lambda: write_archive(home / name, entries, job.group))
        own = step(lambda: {x.name: _Fingerprint.of(x) for x in files_of_rank(home / name, job.rank)})
        files = {file: mark for part in job.all_gather_object(own) for file, mark in part.items()}
        step(lambda: _commit(path, home, _Manifest(folder=name, files=files)) if is_first else None)
    finally:
        if is_first:
            _remove_leftovers(path)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _begin(path: Path) -> tuple[str, bool]:
    if path.exists() and not path.is_dir():
        raise CheckpointError("it is a file, and a checkpoint is a folder. Choose another path.")
    _remove_leftovers(path)
    name, is_new = f"save-{secrets.token_hex(6)}", not path.exists()
    ((_draft_of(path) if is_new else path) / name).mkdir(parents=True)
    return name, is_new


def _check_is_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise CheckpointError(
            "this rank does not see the folder that rank 0 made. Give every rank the same path, on a file "
            "system that all of them share."
        )


def _commit(path: Path, home: Path, manifest: _Manifest) -> None:
    if home != path and path.exists():  # The user made it while we wrote in the background.
        (home / manifest.folder).rename(path / manifest.folder)
        home = path
    archive = home / manifest.folder
    flush(archive, home)
    # A draft that a crash leaves in the archive's folder is removed with that folder.
    write_atomically(
        home / MANIFEST, manifest.model_dump_json(indent=1).encode(), durable=True, draft_folder=archive
    )
    if home != path:
        home.rename(path)
        flush(path.parent)


def _remove_leftovers(path: Path) -> None:
    """Every save but the current one. Where the manifest cannot tell which that is, all stay."""
    shutil.rmtree(_draft_of(path), ignore_errors=True)
    with contextlib.suppress(CheckpointError, OSError):
        current = _read_manifest(path).folder if (path / MANIFEST).exists() else None
        for folder in path.iterdir():
            if _SAVE.match(folder.name) and folder.name != current:
                shutil.rmtree(folder, ignore_errors=True)


def open_checkpoint(path: Path, job: Job) -> Archive:
    """The ranks share out the files, and check every byte of them."""

    def step(action: Any) -> Any:
        return job.run_on_all(action, f"Cannot load {path}", CheckpointError)

    manifest = step(lambda: _read_manifest(path))
    folders, folder = job.all_gather_object(manifest.folder), path / manifest.folder
    step(lambda: _check_files(folder, manifest, folders, job.rank))
    return step(lambda: _open(folder, manifest))


def _read_manifest(path: Path) -> _Manifest:
    if not path.exists():
        raise CheckpointError("there is no such folder.")
    if not (path / MANIFEST).is_file():
        raise CheckpointError(
            f"it has no {MANIFEST}, so mw.save did not write it. To start from safetensors, pass their "
            "folder to mw.parallelize as weights=."
        )
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        if fields["format"] != FORMAT:
            raise CheckpointError(f"{MANIFEST} has the format {fields['format']!r}, and not {FORMAT!r}.")
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{MANIFEST} has version {fields['version']} of the format, and this release reads up to "
                f"version {VERSION}. Upgrade Meshwright."
            )
        return _Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{MANIFEST} is damaged. {_ADVICE}") from error


def _check_files(folder: Path, manifest: _Manifest, folders: list[str], rank: int) -> None:
    if len(set(folders)) > 1:
        raise CheckpointError("the ranks see different checkpoints. Give every rank the same path.")
    for number, (name, saved) in enumerate(manifest.files.items()):
        file, label = folder / name, f"{folder.name}/{name}"
        if not file.is_file():
            raise CheckpointError(f"{label} is missing. {_ADVICE}")
        if (size := file.stat().st_size) != saved.bytes:
            raise CheckpointError(f"{label} is damaged: it has {size} bytes of {saved.bytes}. {_ADVICE}")
        if number % len(folders) == rank and _Fingerprint.of(file) != saved:
            raise CheckpointError(f"{label} is damaged: its checksum has changed. {_ADVICE}")


def _open(folder: Path, manifest: _Manifest) -> Archive:
    archive = Archive(folder)
    if unchecked := archive.files - manifest.files.keys():
        raise CheckpointError(f"{MANIFEST} is damaged: it does not list {min(unchecked)}. {_ADVICE}")
    return archive
