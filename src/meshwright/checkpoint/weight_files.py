"""Reads safetensors from a folder or the hub. They are memory-mapped, so only the pages used are read."""

import json
import zlib
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from meshwright.checkpoint.huggingface.revisions import HubModel, Place, explained, is_hub_id
from meshwright.errors import DataError
from meshwright.files import bytes_of

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SAMPLED = 16


class WeightFiles:
    """The tensors in a model's safetensors files, by name.

    `fingerprint` is a checksum of each tensor's first elements, by which ranks check that they have the same
    files.
    """

    def __init__(self, place: Place) -> None:
        self.outline: dict[str, Tensor] = {}  # Each tensor's shape and dtype, as a `meta` tensor.
        self._file_of: dict[str, Path] = {}
        samples = {}
        for file in _files_in(_local_path(place)):
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    if name in self._file_of:
                        raise DataError(f"{self._file_of[name].name} and {file.name} both hold {name}.")
                    tensor = tensors.get_tensor(name)
                    self._file_of[name], self.outline[name] = file, torch.empty_like(tensor, device="meta")
                    samples[name] = bytes_of(tensor.flatten()[:_SAMPLED]).tobytes()
        self.fingerprint = zlib.crc32(repr(sorted(samples.items())).encode())

    def mapped(self, name: str) -> Tensor:
        """Returns a memory-mapped tensor. Its pages are released when it is freed."""
        with _opened(self._file_of[name]) as tensors:
            return tensors.get_tensor(name)


def _opened(file: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(file, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(f"{file.name} is missing or damaged ({error}). Fetch it again.") from error


def _local_path(place: Place) -> Path:
    """Returns the weights' path on this machine, after downloading them if they are on the hub."""
    if is_hub_id(place):
        place = HubModel.latest(str(place))
    if not isinstance(place, HubModel):
        if not (path := Path(place).expanduser()).exists():
            raise DataError("there is no such folder.")
        return path
    from huggingface_hub import snapshot_download

    patterns = ["model*.safetensors", _INDEX]
    try:
        return Path(snapshot_download(place.repo, revision=place.commit, allow_patterns=patterns))
    except Exception as error:
        raise DataError(f"its commit {place.commit} could not be fetched: {explained(error)}") from error


def _files_in(path: Path) -> list[Path]:
    """Returns the safetensors files at a path: the single model file, those of the index, or else all."""
    if not path.is_dir():
        return [path]
    if (path / _SINGLE).exists():
        return [path / _SINGLE]
    if (path / _INDEX).exists():
        try:
            names = set(json.loads((path / _INDEX).read_bytes())["weight_map"].values())
            return sorted(path / name for name in names)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{_INDEX} is damaged. Fetch it again.") from error
    if not (files := sorted(path.glob("*.safetensors"))):
        raise DataError(
            "it has no safetensors. Convert pickled weights with save_pretrained, and load a checkpoint of "
            "mw.save with mw.load."
        )
    return files
