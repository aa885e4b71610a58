"""Resolves a value of `--data` (a file, a folder, a glob or a hub id) to what is to be read."""

import contextlib
import enum
import glob
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

from meshwright.data.corpus.libraries import datasets, library
from meshwright.data.corpus.scratch import scratch_folder
from meshwright.errors import DataError


class Format(enum.Enum):
    """The formats of files, each with its suffixes. A file that is named and has no such suffix is text."""

    JSON = ".jsonl", ".ndjson", ".jsonlines", ".json"
    CSV = (".csv",)
    TSV = ".tsv", ".tab"
    PARQUET = ".parquet", ".parq", ".pq"
    ARROW = (".arrow",)
    TEXT = ".txt", ".text", ".md", ".rst"


_FORMATS = {suffix: each for each in Format for suffix in each.value}
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet. Save it as CSV, in UTF-8"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "an archive. Unpack it, and give the folder"),
}
# What the hub's client and `save_to_disk` put beside the data.
_METADATA = {"config.json", "state.json", *(f"dataset_{x}.json" for x in ("info", "infos", "dict"))}
_PAPERWORK = re.compile(
    r"(readme([._-][a-z-]+(?=\.))?|licen[cs]e|copying|notice|changelog|citation)(\.(md|rst|txt|cff))?",
    re.IGNORECASE,
)
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")  # As `push_to_hub` names the files of any split.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LFS_POINTER, _PARQUET_MAGIC = b"version https://git-lfs.github.com/spec/", b"PAR1"


@dataclass(frozen=True)
class File:
    """A local file, or a member of a zip archive."""

    path: Path
    format: Format
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Path]:
        """Yields the path of the uncompressed contents, which is a temporary file unless they are plain."""
        codec = _CODECS.get(self.path.suffix.lower())
        # In `x.parquet.gzip`, as pandas spells it, the suffix names the codec of the columns.
        if not (self.member or codec) or _head(self.path).startswith(_PARQUET_MAGIC):
            yield self.path
            return
        with tempfile.NamedTemporaryFile(prefix="meshwright-", dir=scratch_folder()) as copy:
            try:
                with self._opened(codec) as stream:
                    shutil.copyfileobj(stream, copy)
                copy.flush()
            except Exception as error:  # Each codec has errors of its own.
                raise DataError(
                    f"Cannot unpack {self}, after {copy.tell():,} bytes: {error}. Check that it is whole, "
                    "and that its suffix is right."
                ) from None
            yield Path(copy.name)

    @contextlib.contextmanager
    def _opened(self, codec: str | None) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as raw:
            if self.member:
                with zipfile.ZipFile(raw) as archive, archive.open(self.member) as stream:
                    yield stream
            else:
                yield library("fsspec.compression").compr[codec](raw, mode="rb")


@dataclass(frozen=True)
class HubDataset:
    """A split of a data set on the hub."""

    repo: str
    config: str | None
    split: str

    def __str__(self) -> str:
        return ":".join(filter(None, (self.repo, self.config, self.split)))


Source = File | HubDataset


def find_sources(
    name: str, flag: str, splits: tuple[str, ...], tell: Callable[[str], None]
) -> Sequence[Source]:
    """Returns what a value of `flag` names, in a fixed order.

    A folder or a hub id may end in `:SPLIT`. Without that, the first of `splits` is meant, or of a folder the
    first that it has. `tell` gets a note of the files that are left out.
    """
    place, *parts = name.split(":")
    if os.path.isdir(name):
        return _in_folder(Path(name), splits, False, tell)
    if os.path.isfile(name) and name.lower().endswith(".zip"):
        members = {PurePath(file.member or ""): file for file in _in_file(Path(name), flag)}
        kept = _of_split(Path(name), list(members), splits, False)
        _tell_left_out(name, list(members), kept, tell)
        return [members[member] for member in kept]
    if os.path.lexists(name):
        return _in_file(Path(name), flag)
    if len(parts) == 1 and os.path.isdir(place):
        return _in_folder(Path(place), (parts[0],), True, tell)
    if re.search(r"[*?[]", name):
        if not (files := _matching(os.path.expanduser(name))):
            raise DataError(f"No file matches {name}. Check {flag}.")
        chosen = [path for path in files if not _is_about_data(path)] or files
        _tell_left_out(name, files, chosen, tell)
        return [source for path in chosen for source in _in_file(path, flag)]
    if _HUB_ID.fullmatch(place) and len(parts) <= 2 and not _format_of(place):
        return [HubDataset(place, parts[0] if len(parts) == 2 else None, parts[-1] if parts else splits[0])]
    raise DataError(f"Cannot read {name}: No such file or directory. Check {flag}.")


def as_released(name: str) -> File:
    """Returns a file as it was read before version 4 of `run.json`: by its last suffix, as JSON or text."""
    if not os.path.isfile(name):
        raise DataError(f"{name} is not a file, and this run began on one. Give the same --data.")
    is_json = Path(name).suffix.lower() in Format.JSON.value
    return File(Path(name), Format.JSON if is_json else Format.TEXT)


def _suffix(name: str | PurePath) -> str:
    """Returns the suffix that comes before that of any compression."""
    path = PurePath(str(name).lower())
    return PurePath(path.stem).suffix if path.suffix in _CODECS else path.suffix


def _format_of(name: str | PurePath) -> Format | None:
    return _FORMATS.get(_suffix(name))


def _is_data(name: PurePath) -> bool:
    """Whether a file inside a folder or an archive is to be read."""
    is_hidden = any(part.startswith((".", "__")) for part in name.parts)
    return not is_hidden and not _is_about_data(name) and bool(_format_of(name))


def _is_about_data(name: PurePath) -> bool:
    """Whether a file only describes the data beside it, as a README does."""
    return name.name in _METADATA or bool(_PAPERWORK.fullmatch(name.name))


def _matching(pattern: str) -> list[Path]:
    """Returns the files that a glob matches, each once, however many links to folders lead to it."""
    files: dict[Path, Path] = {}
    for path in map(Path, sorted(glob.glob(pattern, recursive=True))):
        if not path.is_dir():
            files.setdefault(path.parent.resolve() / path.name, path)
    return list(files.values())


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(len(_LFS_POINTER))


def _in_file(path: Path, flag: str = "--data") -> list[File]:
    """Returns the file, or the members of a zip archive. Raises if it cannot hold data."""
    try:
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is not a file or a folder. Save the data in a file, for {flag}.")
        if _head(path) == _LFS_POINTER:
            raise DataError(f"{path} is a git-LFS pointer, not the data. Fetch that with: git lfs pull")
        if path.suffix.lower() == ".zip":
            return _in_archive(path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    if kind := _UNREAD.get(_suffix(path)):
        raise DataError(f"{path} is {kind}.")
    return [File(path, _format_of(path) or Format.TEXT)]


def _in_archive(path: Path) -> list[File]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if _is_data(PurePath(name)))
    except zipfile.BadZipFile as error:
        raise DataError(f"Cannot unpack {path}: {error}. Check that it is whole.") from None
    if not names or any(PurePath(name).suffix.lower() in _CODECS for name in names):
        raise DataError(f"{path} holds no plain files of data. Unpack it, and name the files.")
    return [File(path, _FORMATS[_suffix(name)], name) for name in names]


def _in_folder(
    folder: Path, splits: tuple[str, ...], is_named: bool, tell: Callable[[str], None]
) -> list[File]:
    """Returns a folder's files of data: those of a split, if their names show splits, and otherwise all."""
    names = sorted(path.relative_to(folder) for path in _matching(f"{glob.escape(str(folder))}/**/*"))
    if not (data := [name for name in names if _is_data(name) or name.suffix.lower() == ".zip"]):
        raise DataError(f"{folder} holds no files with a suffix such as .txt, .jsonl, .csv or .parquet.")
    chosen = _of_split(folder, data, splits, is_named)
    _tell_left_out(str(folder), names, chosen, tell)
    stems: dict[str, PurePath] = {}
    for name in chosen:
        stem = name.with_suffix("") if name.suffix.lower() in _CODECS else name
        if (twin := stems.setdefault(str(stem.with_suffix("")), name)) != name:
            tell(f"Warning: {folder} has {twin} and {name}, and both are read. To read one, name it.")
            break
    return [source for name in chosen for source in _in_file(folder / name)]


def _of_split(
    home: Path, names: Sequence[PurePath], splits: tuple[str, ...], is_named: bool
) -> list[PurePath]:
    """Returns the files of the first of `splits` that there is, or else those of no split.

    Files of different splits are never mixed, since a model would then be trained on its test.
    """
    by_split: dict[str | None, list[PurePath]] = {}
    for name in names:
        by_split.setdefault(_split_of(name), []).append(name)
    for split in splits:
        if split in by_split:
            return by_split[split]
    if is_named or (len(by_split) > 1 and None not in by_split):
        known = ", ".join(filter(None, by_split)) or "none"
        raise DataError(
            f"{home} has no split {splits[0]!r}. It has {known}. Name the files, or give FOLDER:SPLIT."
        )
    return by_split.get(None, list(names))


def _split_of(name: PurePath) -> str | None:
    """Returns the split that a file's name shows, by the words that `datasets` knows but in any case."""
    if shard := _SHARD.match(name.as_posix()):
        return shard[1]
    keywords = datasets().data_files.SPLIT_KEYWORDS
    for part in name.parts:
        words = set(re.split(r"[-._ \d]", part.lower()))
        if len(shown := [str(split) for split, known in keywords.items() if words & set(known)]) == 1:
            return shown[0]
    return None


def _tell_left_out(
    home: str, names: Sequence[PurePath], chosen: Sequence[PurePath], tell: Callable[[str], None]
) -> None:
    if others := sorted(str(name) for name in {*names} - {*chosen} if name.name not in _METADATA):
        shown = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
        tell(f"{home}: left out {shown}, for their name, suffix or split. To read one, name it.")
