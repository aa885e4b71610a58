"""Prepares the rows of a run in a temporary folder, once on each machine."""

import contextlib
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.checkpoint.locks import locked, reading
from meshwright.cli.corpus import Corpus, Reading
from meshwright.cli.output import note
from meshwright.data.corpus.scratch import is_in_memory
from meshwright.data.corpus.storage import RowFile, whole_windows
from meshwright.distributed.job import Job
from meshwright.distributed.launchers import current_launch
from meshwright.errors import DataError

_SHORTEST = 16  # The fewest tokens that a text may have, without --seq.
_LENGTH_STEP = 64
_EVALUATED_BATCHES = 50
_LOCK = "lock"


@dataclass(frozen=True)
class TrainingData:
    """The rows to train on, and those to evaluate on."""

    rows: RowFile
    held_out: RowFile | None
    fingerprint: str

    @property
    def files(self) -> list[RowFile]:
        return [self.rows] if self.held_out is None else [self.rows, self.held_out]


@dataclass(frozen=True)
class DataRequest:
    """The data of a run, and the rows that are wanted of it."""

    data: tuple[str, ...]
    eval_data: tuple[str, ...]
    reading: Reading
    tokenizer: Any
    vocabulary: int
    packs: bool
    batch_size: int
    length: int
    is_length_given: bool  # If not, `length` is the most, and rows are shorter where the data allows.
    steps: int | None  # None for all of the data.
    seed: int

    def prepare(self, folder: Path) -> TrainingData:
        """Writes the rows in `folder`, or uses those of another rank that shares this machine."""
        if current_launch().size == 1:
            return self._write(folder)
        return _once_per_machine(self._write, folder)

    def _write(self, folder: Path) -> TrainingData:
        if is_in_memory(str(folder)):
            note(f"A copy of the data is kept in {folder.parent}, which is memory. TMPDIR may name a disk.")
        try:
            with contextlib.ExitStack() as stack:
                corpus = stack.enter_context(Corpus(self.data, "--data", self.reading, self.tokenizer))
                held = None
                if self.eval_data:  # Checked now, since tokenising may take long.
                    held = stack.enter_context(
                        Corpus(self.eval_data, "--eval-data", self.reading, self.tokenizer)
                    )
                rows = self._training_rows(corpus, folder / "rows")
                held_out = self._held_out_rows(held, folder / "held-out", rows.shape[-1]) if held else None
                return TrainingData(rows, held_out, corpus.fingerprint)
        except OSError as error:
            raise DataError(
                f"Cannot prepare the data in {folder.parent}: {error}. Set TMPDIR to a folder with more room."
            ) from None

    def _training_rows(self, corpus: Corpus, path: Path) -> RowFile:
        length, is_text = self.length, self.reading.task == "text"
        if not (is_text or self.is_length_given):
            length = min(length, math.ceil(corpus.longest(length) / _LENGTH_STEP) * _LENGTH_STEP)
        corpus.describe(length)
        wanted = self.steps and whole_windows(self.steps * self.batch_size, length)
        rows = corpus.write(path, length, wanted, self.seed, self.packs, self.vocabulary)
        _check_size(corpus, rows, length if self.is_length_given else min(_SHORTEST, length))
        return rows

    def _held_out_rows(self, corpus: Corpus, path: Path, length: int) -> RowFile:
        """Returns only full rows, so that all of a text's count equally. They do not depend on `--seed`."""
        wanted = _EVALUATED_BATCHES * self.batch_size
        rows = corpus.write(path, length, wanted, 0, self.packs, self.vocabulary)
        _check_size(corpus, rows, 2)
        each = math.prod(rows.shape)
        return RowFile(path, min(wanted, rows.size // each) * each, rows.shape)


def _check_size(corpus: Corpus, rows: RowFile, needed: int) -> None:
    if rows.size < needed:
        raise DataError(
            f"{corpus.name} is too short: it has {rows.size} tokens, and a row needs {needed}. "
            "Add text, or lower --seq."
        )


def _once_per_machine(write: Callable[[Path], TrainingData], folder: Path) -> TrainingData:
    """Calls `write` on the first of the ranks that see one another's folders, and returns its result on all.

    The others wait on a lock, since a collective would time out on a large corpus.
    """
    job, host = Job.join(), socket.gethostname()
    with contextlib.ExitStack() as own_lock:
        own_lock.enter_context(locked(folder / _LOCK, 0))
        places = job.all_gather_object((host, folder))
        first = next(rank for rank, place in enumerate(places) if place[0] == host and place[1].exists())

        def write_or_wait() -> TrainingData | None:
            with own_lock:
                if first == job.rank:
                    return write(folder)
            with reading(places[first][1] / _LOCK):
                return None

        written = job.run_on_all(write_or_wait, "Cannot train", DataError)
    result = job.all_gather_object(written)[first]
    assert result is not None
    return result
