"""A save's manifest, which lists its files, and the checks of those files against it."""

import json
import re
import zlib
from pathlib import Path

import pydantic

from meshwright.checkpoint.archive import Archive
from meshwright.errors import CheckpointError

FORMAT, VERSION = "meshwright-checkpoint", 1
MANIFEST = "meshwright.json"
SAVE = re.compile("^save-[0-9a-f]{12}$")


class DamageError(CheckpointError):
    """A file of a save is missing, or is not as it was written. Another save may still be whole."""


class FileChecksum(pydantic.BaseModel):
    bytes: int
    crc32: int

    @classmethod
    def of(cls, file: Path) -> "FileChecksum":
        total = 0
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                total = zlib.crc32(block, total)
            return cls(bytes=stream.tell(), crc32=total)


class Manifest(pydantic.BaseModel):
    format: str = FORMAT
    version: int = pydantic.Field(default=VERSION, ge=1)
    folder: str = pydantic.Field(pattern=SAVE.pattern)
    number: int = 0  # Orders the saves that are no longer current.
    files: dict[pydantic.constr(pattern=r"^[\w.]+$"), FileChecksum]  # type: ignore[valid-type]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Reads the manifest in `folder`. One of a newer release is an error, but no `DamageError`."""
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format"] != FORMAT:
                raise DamageError(f"{MANIFEST} has the format {fields['format']!r}, and not {FORMAT!r}.")
            if fields["version"] > VERSION:
                raise CheckpointError(
                    f"{MANIFEST} has version {fields['version']} of the format, and this release reads up to "
                    f"version {VERSION}. Upgrade Meshwright."
                )
            return cls.model_validate(fields)
        except FileNotFoundError as error:
            raise DamageError(f"{MANIFEST} is missing.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamageError(f"{MANIFEST} is damaged.") from error

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def check_sizes(self, folder: Path) -> None:
        """Raises if a file in `folder` is missing, or has another size."""
        for name, saved in self.files.items():
            file, label = folder / name, f"{folder.name}/{name}"
            if not file.is_file():
                raise DamageError(f"{label} is missing.")
            if (size := file.stat().st_size) != saved.bytes:
                raise DamageError(f"{label} is damaged: it has {size} bytes of {saved.bytes}.")

    def check_contents(self, folder: Path, rank: int, ranks: int) -> None:
        """Raises if a file has another checksum. The ranks divide the files among them."""
        for name, saved in list(self.files.items())[rank::ranks]:
            if FileChecksum.of(folder / name) != saved:
                raise DamageError(f"{folder.name}/{name} is damaged: its checksum has changed.")

    def check_covers(self, archive: Archive) -> None:
        """Raises unless the checksums cover every byte that the archive's index points to."""
        for name, size in sorted(archive.least_sizes.items()):
            if name not in self.files or self.files[name].bytes < size:
                raise DamageError(f"{MANIFEST} is damaged: it does not list the whole of {name}.")
