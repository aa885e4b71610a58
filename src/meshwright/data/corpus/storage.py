"""Files that hold what would not fit in memory: records until they are shuffled, and then their tokens.

They are read by offset and not mapped, since the pages of a mapping would count as the process's memory.
"""

import itertools
import math
import os
import pickle
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from meshwright.data.corpus.scratch import scratch_folder

_OFFSET_BYTES = 8
_SHUFFLED_TOKENS = 2**18  # Rows are shuffled within windows of this many tokens.


class Spool:
    """A list of objects in nameless temporary files, which are gone when it is closed."""

    def __init__(self) -> None:
        self._items, self._offsets = (tempfile.TemporaryFile(dir=scratch_folder()) for _ in range(2))  # noqa: SIM115
        self._count = self._size = 0

    def close(self) -> None:
        self._items.close()
        self._offsets.close()

    def append(self, item: Any) -> None:
        self._offsets.write(self._size.to_bytes(_OFFSET_BYTES))
        self._size += self._items.write(pickle.dumps(item))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Any:
        """Returns an item, once all are appended and until they are drained."""
        self._offsets.flush()
        offset = os.pread(self._offsets.fileno(), _OFFSET_BYTES, number * _OFFSET_BYTES)
        self._items.seek(int.from_bytes(offset))
        return pickle.load(self._items)

    def __iter__(self) -> Iterator[Any]:
        self._items.seek(0)
        return (pickle.load(self._items) for _ in range(self._count))

    def drain_shuffled(self, seed: int) -> Iterator[Any]:
        """Yields the items in the order of `random.Random(seed).sample`, by Fisher-Yates on disk."""
        self._offsets.flush()
        generator, offsets = random.Random(seed), self._offsets.fileno()
        for left in range(self._count, 0, -1):
            drawn, last = generator.randrange(left) * _OFFSET_BYTES, (left - 1) * _OFFSET_BYTES
            self._items.seek(int.from_bytes(os.pread(offsets, _OFFSET_BYTES, drawn)))
            os.pwrite(offsets, os.pread(offsets, _OFFSET_BYTES, last), drawn)
            yield pickle.load(self._items)


class RowFile:
    """Rows of one `shape`, whose last dim is the length, in a file of `size` int32 values.

    The last row is filled up from the file's start. It pickles until it is opened.
    """

    def __init__(self, path: Path, size: int, shape: tuple[int, ...]) -> None:
        self.path, self.size, self.shape = path, size, shape
        self._stream: IO[bytes] | None = None

    def __len__(self) -> int:
        return math.ceil(self.size / math.prod(self.shape))

    def open(self) -> IO[bytes]:
        """Opens the file, if it is not open. Its name may then be removed."""
        self._stream = self._stream or self.path.open("rb", buffering=0)
        return self._stream

    def take(self, rows: Any) -> np.ndarray:
        """Returns these rows, stacked."""
        file, wanted = self.open().fileno(), 4 * math.prod(self.shape)
        pieces = (os.pread(file, wanted, int(row) * wanted) for row in rows)
        data = b"".join(piece + os.pread(file, wanted - len(piece), 0) for piece in pieces)
        return np.frombuffer(data, np.int32).reshape(-1, *self.shape).astype(np.int64)

    def batches(self, batch_size: int, seed: int, skipped: int = 0) -> Iterator[np.ndarray]:
        """Yields batches without end, the same on every rank, after `skipped` of them.

        Rows are shuffled within windows, and anew in each epoch. Skipped rows are not read.
        """
        generator, count, window = np.random.default_rng(seed), len(self), _rows_per_window(self.shape[-1])
        windows = itertools.cycle(range(0, count, window))
        shuffled = (first + generator.permutation(min(window, count - first)) for first in windows)
        order = itertools.islice(itertools.chain.from_iterable(shuffled), skipped * batch_size, None)
        while True:
            yield self.take(itertools.islice(order, batch_size))


def whole_windows(rows: int, length: int) -> int:
    """Returns `rows` rounded up to shuffle windows, so that a longer run starts with the same batches."""
    return math.ceil(rows / _rows_per_window(length)) * _rows_per_window(length)


def _rows_per_window(length: int) -> int:
    return max(1, _SHUFFLED_TOKENS // length)
