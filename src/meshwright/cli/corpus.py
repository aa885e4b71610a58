"""Reads and checks every record of `--data`, says what it found, and writes the rows that a run needs."""

import collections
import contextlib
import heapq
import itertools
import json
import math
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.cli.output import note
from meshwright.data.corpus import sources
from meshwright.data.corpus.packing import packed, row_of
from meshwright.data.corpus.readers import read_rows, text_chunks
from meshwright.data.corpus.records import (
    PASSAGE_CHARACTERS,
    RELEASED_COLUMNS,
    ROLES,
    Columns,
    Kind,
    Passage,
    Record,
)
from meshwright.data.corpus.rendering import Document, Renderer
from meshwright.data.corpus.storage import RowFile, Spool
from meshwright.errors import DataError

_SPLITS = {"--data": ("train",), "--eval-data": ("test", "validation")}
_SAMPLED = 1000  # The first records, among which to find an example.
_LONGEST = 100  # The records with the most characters, whose tokens set the default length.
_ENCODED_CHARACTERS = 4 * PASSAGE_CHARACTERS  # Given to the tokenizer at once.
_QUIET_SECONDS = 30
_SHOWN_CHARACTERS, _SHOWN_SPANS = 240, 8


@dataclass(frozen=True)
class Reading:
    """How data is read: `--task`, `--column` and `--max-records`."""

    task: str = "text"
    columns: Mapping[str, str] = field(default_factory=dict)
    max_records: int | None = None
    as_released: bool = False  # For a run that began when only the last file was read, as JSON or as text.


class Corpus(contextlib.AbstractContextManager["Corpus"]):
    """The records of a flag's sources, all checked, and kept on disk until the context ends."""

    def __init__(self, names: Sequence[str], flag: str, reading: Reading, tokenizer: Any) -> None:
        self.name = ", ".join(names)
        self._reading, self._tokenizer, self._renderer = reading, tokenizer, Renderer(tokenizer)
        self._columns, self._spool = Columns(reading.task, reading.columns), Spool()
        self._kinds: collections.Counter[Kind] = collections.Counter()
        self._roles: set[str] = set()
        self._longest: list[
            tuple[int, int]
        ] = []  # A heap of their characters, and their places in the spool.
        self._checksum = self._cut = self._dropped = 0
        try:
            for name in names[-1:] if reading.as_released else names:
                self._read(name, flag)
            if flag == "--data" and self._columns.unseen:
                column = next(iter(self._columns.unseen.values()))
                raise DataError(f"No record of {self.name} has a column {column!r}. Check --column.")
        except BaseException:
            self._spool.close()
            raise
        self.fingerprint = f"{self._kinds.total()} records with the checksum {self._checksum:08x}"
        if reading.as_released:
            self.fingerprint = _released_fingerprint(Path(names[-1]))

    def __exit__(self, *_: Any) -> None:
        self._spool.close()

    def _read(self, name: str, flag: str) -> None:
        """Spools the records of one value of the flag, and prints how many there are of each kind."""
        is_old = self._reading.as_released
        found = (
            [sources.as_released(name)] if is_old else sources.find_sources(name, flag, _SPLITS[flag], note)
        )
        kinds: collections.Counter[Kind] = collections.Counter()
        skipped, first_skipped = 0, ""
        for place, record in _with_progress(self._records(found), f"{name}: records read"):
            if record is None:
                skipped, first_skipped = skipped + 1, first_skipped or place
                continue
            if not isinstance(record, Passage) or record.needs_start:
                if kinds.total() == self._reading.max_records:
                    break
                kinds[Kind.TEXT if isinstance(record, Passage) else record.kind] += 1
            with _at(place):
                self._add(place, record)
        if not kinds:
            cause = f"all of its {skipped:,} rows are null or empty" if skipped else "it has no records"
            raise DataError(f"{name} is empty: {cause}. Give {flag} a file with some text.")
        counts = ", ".join(f"{kind.value}: {count:,}" for kind, count in kinds.items())
        files = f" ({len(found):,} files)" if len(found) > 1 else ""
        nulls = f". Skipped as null or empty: {skipped:,}, the first at {first_skipped}" if skipped else ""
        note(f"{flag} {name}{files} has {counts}{nulls}.")
        if unread := [column[:40] for column in self._columns.unread]:
            note(f"Columns that are not used: {unread[:8]}.")
            self._columns.unread.clear()
        self._kinds += kinds

    def _records(self, found: Iterable[sources.Source]) -> Iterator[tuple[str, Record | Passage | None]]:
        for source in found:
            name = str(source)
            rows = read_rows(source, self._columns, note)
            first = list(itertools.islice(rows, 2))
            for place, row in itertools.chain(first, rows):
                if self._reading.as_released and isinstance(row, dict):
                    row = {key: value for key, value in row.items() if key in RELEASED_COLUMNS}
                # In one of many rows, a list of objects with a "text" is rather its answers, or its turns.
                inner = self._columns.rows_in(row) if len(first) == 1 else None
                for number, each in enumerate(inner or [row], 1):
                    where = f"{name}, record {number}" if inner else f"{name}, {place}"
                    with _at(where):
                        record = each if isinstance(each, Passage) else self._columns.record_of(each)
                    yield where, record

    def _add(self, place: str, record: Record | Passage) -> None:
        """Renders a record, so that a bad one is found even if a short run would never reach it."""
        task = self._reading.task
        if isinstance(record, Passage):
            if task == "dpo":
                raise ValueError('plain text, and --task dpo needs records with "chosen" and "rejected".')
            passages = [record]
        else:
            passages = self._renderer.passages(record)
            self._roles |= {x["role"] for x in record.completion} if record.kind is Kind.CHAT else set()
            for kind in self._renderer.left_out(record):
                note(f"Warning: the chat template leaves out {kind}, as at {place}.")
        characters = sum(len(passage.text) for passage in passages)
        if task == "dpo" and isinstance(record, Record):
            rejected = self._renderer.passages(record._replace(completion=record.rejected))
            characters = max(characters, sum(len(passage.text) for passage in rejected))
        # Not of the rendered text, since a template may write today's date.
        contents = record.text if isinstance(record, Passage) else record[1:5]
        self._checksum = zlib.crc32(
            json.dumps(contents, sort_keys=True, default=str).encode(), self._checksum
        )
        is_text = task == "text" or isinstance(record, Passage) or record.kind is Kind.TEXT
        for item in passages if is_text else [record]:
            keep = heapq.heappush if len(self._longest) < _LONGEST else heapq.heappushpop
            keep(
                self._longest, (len(item.text) if isinstance(item, Passage) else characters, len(self._spool))
            )
            self._spool.append((place, item))

    def describe(self, length: int) -> None:
        """Prints the first example with the tokens that count, and any task that suits the records better."""
        task, offered = self._reading.task, self._columns.offered
        titles = ("counts as chosen", "counts as rejected") if task == "dpo" else ("counts",)
        for place, item in itertools.islice(self._spool, _SAMPLED):
            shown = [document.cut(0, length) for document in self._documents(place, item)]
            if all(document.counts.any() for document in shown):
                note(f"An example, from {place}:")
                for title, document in zip(titles, shown):
                    self._show(document, title, width=max(len("context"), len(titles[-1])))
                break
        if task != "dpo" and Kind.PAIR in offered:
            note("Rejected answers are not used. To train on the preferences, add --task dpo.")
        if task == "text" and offered - {Kind.TEXT}:
            note("Every token counts, prompts included. To train only on the answers, add --task sft.")
        if task == "sft" and (others := sorted(self._roles - ROLES.keys())):
            note(f"Only the messages of the role assistant count, and not those of {others[:8]}.")
        if task == "sft" and self._kinds[Kind.TEXT]:
            note("A text has no prompt, so all of its tokens count.")

    def _show(self, document: Document, title: str, width: int) -> None:
        counts = document.counts.copy()
        counts[0] = counts[1:].all()  # The first token of a text is no prompt.
        spans = itertools.groupby(zip(counts, document.ids.tolist()), key=lambda token: token[0])
        for is_counted, tokens in itertools.islice(spans, _SHOWN_SPANS):
            text = self._tokenizer.decode([token for _, token in tokens])
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
            note(f"  {title if is_counted else 'context':<{width}}  {text!r}")

    def longest(self, limit: int) -> int:
        """Returns the most tokens that any of the longest records has, up to `limit`."""
        most = 0
        for _, number in sorted(self._longest, reverse=True):
            most = max(most, *(len(document.ids) for document in self._documents(*self._spool[number])))
            if most >= limit:
                return limit
        return most

    def _documents(self, place: str, item: Record | Passage) -> list[Document]:
        """Returns an item's one document, or a pair's two."""
        with _at(place):
            if self._reading.task == "dpo" and isinstance(item, Record):
                return self._renderer.answers(item)
            return [self._renderer.document(item)]

    def write(
        self, path: Path, length: int, rows: int | None, seed: int, packs: bool, vocabulary: int
    ) -> RowFile:
        """Shuffles and tokenises the records, up to `rows` rows or else all. Call it once, and last.

        A row is `[length]` tokens of text, `[3, length]` as `row_of` gives, or two such for a pair. If a text
        has fewer tokens than `length`, they are one shorter row.
        """
        task, items = self._reading.task, self._spool.drain_shuffled(seed)
        items = _with_progress(items, f"{self.name}: records tokenised")
        shape = {"text": (length,), "sft": (3, length), "dpo": (2, 3, length)}[task]
        pieces = self._text(items) if task == "text" else self._rows(items, length, packs)
        size, wanted = 0, rows * math.prod(shape) if rows else math.inf
        with path.open("wb") as stream:
            for piece in pieces:
                if (largest := (piece if task == "text" else piece[..., 0, :]).max(initial=0)) >= vocabulary:
                    raise DataError(
                        f"The tokenizer gives token {largest}, and the model has only {vocabulary}. "
                        "Use the tokenizer that the model was made with, or raise its vocab_size."
                    )
                stream.write(piece.tobytes())
                if (size := size + piece.size) >= wanted:
                    break
        self._report_cuts(length, is_empty=not size)
        return RowFile(path, size, (min(length, size),) if task == "text" else shape)

    def _text(self, items: Iterator[tuple[str, Passage]]) -> Iterator[np.ndarray]:
        """Yields the tokens of each passage."""
        passages: list[Passage] = []
        characters = 0
        for _, passage in items:
            passages.append(passage)
            if (characters := characters + len(passage.text)) >= _ENCODED_CHARACTERS:
                yield from (np.array(ids, np.int32) for ids in self._renderer.tokens(passages))
                passages, characters = [], 0
        yield from (np.array(ids, np.int32) for ids in self._renderer.tokens(passages))

    def _rows(self, items: Iterator[tuple[str, Any]], length: int, packs: bool) -> Iterator[np.ndarray]:
        ids = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0
        padding = next(each for each in ids if each is not None)
        examples = self._examples(items, length)
        if self._reading.task == "dpo":
            return (np.stack([row_of([document], length, padding) for document in pair]) for pair in examples)
        groups = packed((document for (document,) in examples), length) if packs else examples
        return (row_of(group, length, padding) for group in groups)

    def _examples(self, items: Iterator[tuple[str, Any]], length: int) -> Iterator[list[Document]]:
        """Yields examples that fit a row. A text is split, and anything else loses its end."""
        for place, item in items:
            documents = self._documents(place, item)
            if isinstance(item, Passage):
                parts = (documents[0].cut(at, at + length) for at in range(0, len(documents[0].ids), length))
                yield from ([part] for part in parts if part.counts.any())
                continue
            kept = [document.cut(0, length) for document in documents]
            if all(document.counts.any() for document in kept):
                self._cut += any(len(document.ids) > length for document in documents)
                yield kept
            else:
                self._dropped += 1

    def _report_cuts(self, length: int, is_empty: bool) -> None:
        if is_empty and self._reading.task != "text":
            raise DataError(
                f"No record of {self.name} has an answer within its first {length} tokens. Raise --seq, and "
                "check that chats have messages of the role assistant."
            )
        if self._cut:
            note(f"{self.name}: records cut short at {length} tokens, which --seq sets: {self._cut:,}.")
        if self._dropped:
            note(f"{self.name}: records left out for no answer in {length} tokens: {self._dropped:,}.")


def _with_progress(items: Iterable[Any], label: str) -> Iterator[Any]:
    """Yields the items, and now and then prints their count, since a large corpus takes minutes."""
    shown = time.monotonic()
    for count, item in enumerate(items, 1):
        if (now := time.monotonic()) - shown > _QUIET_SECONDS:
            note(f"{label} so far: {count:,}.")
            shown = now
        yield item


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    """Turns a record's `ValueError` into an error that names its place."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place}: {error}") from None


def _released_fingerprint(path: Path) -> str:
    size = checksum = 0
    for chunk in map(str.encode, text_chunks(path)):
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return f"{size} bytes with the checksum {checksum:08x}"
