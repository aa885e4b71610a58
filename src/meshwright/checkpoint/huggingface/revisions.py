"""Resolves a hub id to one commit, so that a push to the hub cannot give the ranks different files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from meshwright.distributed.job import Job
from meshwright.errors import DataError


@dataclass(frozen=True)
class HubModel:
    """A model on the Hugging Face hub, at a fixed commit."""

    repo: str
    commit: str

    def __str__(self) -> str:
        return self.repo

    @classmethod
    def latest(cls, repo: str) -> "HubModel":
        """Returns the repo at its latest commit or, if the hub is out of reach, at the latest cached one."""
        try:
            from huggingface_hub import is_offline_mode, snapshot_download

            # Offline, no particular file need be in the cache.
            snapshot = snapshot_download(repo, allow_patterns=[] if is_offline_mode() else ["config.json"])
            return cls(repo, Path(snapshot).name)  # A snapshot's folder is named for its commit.
        except Exception as error:
            raise DataError(
                f"Cannot fetch {repo}: there is no such folder, and the hub's client says: {explained(error)}"
            ) from error


Place: TypeAlias = str | os.PathLike[str] | HubModel


def is_hub_id(place: object) -> bool:
    """Whether `place` is a string that could be a hub id, and names no local path."""
    if not isinstance(place, str) or place.startswith("."):
        return False
    path = Path(place).expanduser()
    return not (path.exists() or path.is_absolute() or len(path.parts) > 2)


def pinned(place: Place, job: Job) -> Place:
    """Returns a hub id at the commit that rank 0 finds, and anything else as it is. Call it on every rank."""
    return all_pinned({"": place}, job)[""]


def all_pinned(places: Mapping[str, Place], job: Job) -> dict[str, Place]:
    """Does `pinned` for any number of places, in one exchange."""
    found: dict[str, HubModel] | DataError = {}
    if job.rank == 0:
        try:
            repos = dict.fromkeys(str(place) for place in places.values() if is_hub_id(place))
            found = {repo: HubModel.latest(repo) for repo in repos}
        except DataError as error:
            found = error
    first = job.all_gather_object(found)[0]
    if isinstance(first, DataError):
        raise found if isinstance(found, DataError) else first  # Rank 0's own has its cause.
    return {
        key: first.get(place, place) if isinstance(place, str) else place for key, place in places.items()
    }


def explained(error: BaseException) -> str:
    """Returns an error's message on one line, with its root cause.

    The hub's client reports a timeout or a refusal as a missing file, so the message alone would mislead.
    """
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    words, cause = (" ".join(str(each).split()).rstrip(".") for each in (error, root))
    return words if cause in words else f"{words} ({type(root).__name__}: {cause})"
