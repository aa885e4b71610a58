"""A checkpoint's folder. Each save has a subfolder of its own, and takes effect by one rename.

    PATH/meshwright.json       The format's version, the current subfolder and its files' checksums
    PATH/save-0123456789ab/    The archive

A new PATH is built under another name and then renamed, so a PATH that exists can be loaded.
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


class _FileChecksum(pydantic.BaseModel):
    bytes: int
    crc32: int

    @classmethod
    def of(cls, file: Path) -> "_FileChecksum":
        total = 0
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                total = zlib.crc32(block, total)
            return cls(bytes=stream.tell(), crc32=total)


class _Manifest(pydantic.BaseModel):
    format: str = FORMAT
    version: int = pydantic.Field(default=VERSION, ge=1)
    folder: str = pydantic.Field(pattern=_SAVE.pattern)
    files: dict[pydantic.constr(pattern=r"^[\w.]+$"), _FileChecksum]  # type: ignore[valid-type]


def write_checkpoint(path: Path, entries: Entries, job: Job) -> None:
    """Writes a checkpoint atomically. Call it on every rank.

    Until the manifest is replaced, and if anything before that fails, `path` holds what it held before.
    """
    is_first = job.rank == 0

    def on_all_ranks(action: Any) -> Any:
        return job.run_on_all(action, f"Cannot save to {path}", CheckpointError)

    begun = on_all_ranks(lambda: _begin(path) if is_first else None)
    name, is_new = job.all_gather_object(begun)[0]
    root = _draft_path(path) if is_new else path
    try:
        on_all_ranks(lambda: _check_is_shared(root / name))
        on_all_ranks(lambda: write_archive(root / name, entries, job.group))
        own = on_all_ranks(
            lambda: {x.name: _FileChecksum.of(x) for x in files_of_rank(root / name, job.rank)}
        )
        files = {file: checksum for part in job.all_gather_object(own) for file, checksum in part.items()}
        on_all_ranks(lambda: _commit(path, root, _Manifest(folder=name, files=files)) if is_first else None)
    finally:
        if is_first:
            _remove_leftovers(path)


def _draft_path(path: Path) -> Path:
    """Returns the hidden folder in which a new checkpoint is built."""
    return path.with_name(f".{path.name}.partial")


def _begin(path: Path) -> tuple[str, bool]:
    """Makes the subfolder for a save. Returns its name, and whether `path` is new."""
    if path.exists() and not path.is_dir():
        raise CheckpointError("it is a file, and a checkpoint is a folder. Choose another path.")
    _remove_leftovers(path)
    name, is_new = f"save-{secrets.token_hex(6)}", not path.exists()
    ((_draft_path(path) if is_new else path) / name).mkdir(parents=True)
    return name, is_new


def _check_is_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise CheckpointError(
            "this rank does not see the folder that rank 0 made. Give every rank the same path, on a file "
            "system that all of them share."
        )


def _commit(path: Path, root: Path, manifest: _Manifest) -> None:
    """Makes the save in `root` the current one at `path`. `root` is `path` or its draft."""
    if root != path and path.exists():  # The user made it while we wrote in the background.
        (root / manifest.folder).rename(path / manifest.folder)
        root = path
    archive = root / manifest.folder
    flush(archive, root)
    # A draft that a crash leaves in the archive's folder is removed with that folder.
    write_atomically(
        root / MANIFEST, manifest.model_dump_json(indent=1).encode(), durable=True, draft_folder=archive
    )
    if root != path:
        root.rename(path)
        flush(path.parent)


def _remove_leftovers(path: Path) -> None:
    """Removes the draft and every save but the current one. If the manifest is unreadable, all saves stay."""
    shutil.rmtree(_draft_path(path), ignore_errors=True)
    with contextlib.suppress(CheckpointError, OSError):
        current = _read_manifest(path).folder if (path / MANIFEST).exists() else None
        for folder in path.iterdir():
            if _SAVE.match(folder.name) and folder.name != current:
                shutil.rmtree(folder, ignore_errors=True)


def open_checkpoint(path: Path, job: Job) -> Archive:
    """Checks every byte of a checkpoint, and returns its archive. Call it on every rank."""

    def on_all_ranks(action: Any) -> Any:
        return job.run_on_all(action, f"Cannot load {path}", CheckpointError)

    manifest = on_all_ranks(lambda: _read_manifest(path))
    folders, folder = job.all_gather_object(manifest.folder), path / manifest.folder
    on_all_ranks(lambda: _check_files(folder, manifest, folders, job.rank))
    return on_all_ranks(lambda: _open(folder, manifest))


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
    """Raises if a file is missing or damaged. `folders` is the save that each rank sees.

    Every rank checks all sizes, and the ranks divide the checksums among them.
    """
    if len(set(folders)) > 1:
        raise CheckpointError("the ranks see different checkpoints. Give every rank the same path.")
    for number, (name, saved) in enumerate(manifest.files.items()):
        file, label = folder / name, f"{folder.name}/{name}"
        if not file.is_file():
            raise CheckpointError(f"{label} is missing. {_ADVICE}")
        if (size := file.stat().st_size) != saved.bytes:
            raise CheckpointError(f"{label} is damaged: it has {size} bytes of {saved.bytes}. {_ADVICE}")
        if number % len(folders) == rank and _FileChecksum.of(file) != saved:
            raise CheckpointError(f"{label} is damaged: its checksum has changed. {_ADVICE}")


def _open(folder: Path, manifest: _Manifest) -> Archive:
    """Returns the archive, once sure that the manifest's checksums cover all of its files."""
    archive = Archive(folder)
    if unchecked := archive.files - manifest.files.keys():
        raise CheckpointError(f"{MANIFEST} is damaged: it does not list {min(unchecked)}. {_ADVICE}")
    return archive
