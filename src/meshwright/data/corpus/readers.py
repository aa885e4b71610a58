"""Reads the rows of a source one at a time, each with its place. Text and JSON are here, tables beside."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshwright.data.corpus import tables
from meshwright.data.corpus.libraries import library
from meshwright.data.corpus.records import Columns, Passage, passages_of
from meshwright.data.corpus.sources import File, Format, HubDataset, Source
from meshwright.data.corpus.tables import Rows
from meshwright.errors import DataError

_ENCODING = "utf-8-sig"
_CHUNK = 2**20
_PARSED_WHOLE = 256 * 2**20  # The largest JSON array that may be loaded at once.
_VALUE = re.compile(r"[^\s,]")  # The start of a JSON value, after another.
_RECORD = 'Write one object a line, as in {"text": "..."} or {"messages": [...]}.'


def read_rows(source: Source, columns: Columns, tell: Callable[[str], None]) -> Rows:
    """Yields each row's place, such as "line 3", and the row: a JSON value, or a `Passage` of a text file."""
    if isinstance(source, HubDataset):
        yield from tables.hub_rows(source, columns)
        return
    with source.unpacked() as path:
        if source.format in (Format.PARQUET, Format.ARROW):
            yield from tables.arrow_rows(source, path, columns)
            return
        start = _check_text(source, path)
        if not start:
            return
        if source.format is Format.TEXT:
            if re.match(r'(\[\s*)?\{\s*"', start):
                tell(
                    f"{source} looks like JSON, and is read as plain text. For its records, name it *.jsonl."
                )
            yield from _text_rows(path)
        elif source.format is not Format.JSON:
            yield from tables.csv_rows(source, path, columns, tell)
        elif start.startswith("["):
            yield from _array_rows(source, path)
        else:
            yield from _line_rows(source, path)


def text_chunks(path: Path, errors: str = "strict") -> Iterator[str]:
    """Yields a file's text in pieces, with no byte-order mark and with every line ending in a line feed."""
    with path.open(encoding=_ENCODING, errors=errors) as stream:
        yield from iter(lambda: stream.read(_CHUNK), "")


def _check_text(file: File, path: Path) -> str:
    """Raises unless the file is UTF-8 text. Returns its start, after any white space."""
    start, line = "", 1
    for chunk in text_chunks(path, errors="surrogateescape"):
        if ("\0" in chunk or not chunk.isascii()) and (bad := re.search("[\0\udc80-\udcff]", chunk)):
            line += chunk.count("\n", 0, bad.start())
            cause = "a NUL character, which is not text" if bad[0] == "\0" else "not UTF-8 text"
            raise DataError(
                f"{file}, line {line}: {cause}. Save the file as UTF-8 or, if it is compressed or parquet, "
                "give it the suffix that says so."
            )
        start, line = start or chunk.lstrip(), line + chunk.count("\n")
    return start


def _text_rows(path: Path) -> Iterator[tuple[str, Passage]]:
    """Yields a text file as one document, in passages."""
    with path.open(encoding=_ENCODING) as stream:
        for number, passage in enumerate(passages_of(stream), 1):
            yield f"passage {number}", passage


def _line_rows(file: File, path: Path) -> Rows:
    """Yields the values of JSON Lines.

    `datasets` reads the lines, but does not parse them. Its JSON loader gives each column one type, and so
    would turn a text such as "2024-01-01" into a date.
    """
    lines = enumerate(tables.lines_of(path), 1)
    for number, line in lines:
        if line.isspace():
            continue
        try:
            row = json.loads(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError):
            yield from _spread_rows(file, itertools.chain([line], (line for _, line in lines)), number)
            return
        yield f"line {number}", row


def _spread_rows(file: File, lines: Iterator[str], number: int) -> Rows:
    """Yields JSON values that span lines or share one, with or without commas. `lines` start at `number`."""
    decoder, text, at = json.JSONDecoder(), "", 0
    while True:
        start = found.start() if (found := _VALUE.search(text, at)) else len(text)
        number += text.count("\n", at, start)
        try:
            row, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # No token spans lines, so a value that has yet to end fails at the very end. Read as much again.
            wanted = text.count("\n", start) + tables.BATCH if error.pos == len(text) else 0
            if more := "".join(itertools.islice(lines, wanted)):
                text, at = text[start:] + more, 0
                continue
            if not found:
                return
            below = text.count("\n", start, error.pos)  # A record that is cut short shows only further on.
            place = f"or up to line {number + below}" if below else f"column {error.colno}"
            raise DataError(f"{file}, line {number}, {place}: {error.msg}. {_RECORD}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{file}, line {number}: {error}") from None
        yield f"line {number}", row
        number += text.count("\n", start, at)


def _array_rows(file: File, path: Path) -> Rows:
    """Yields the items of one JSON array, with a string as a text. `datasets` would load it whole."""
    for number, item in enumerate(_array_items(file, path), 1):
        yield f"record {number}", {"text": item} if isinstance(item, str) else item


def _array_items(file: File, path: Path) -> Iterator[Any]:
    ijson, count = library("ijson"), 0
    try:
        pieces = ijson.from_iter(chunk.encode() for chunk in text_chunks(path))
        for item in ijson.items(pieces, "item", use_float=True):
            yield item
            count += 1
        return
    except (ijson.JSONError, UnicodeError) as error:
        mistake = DataError(f"{file}, after record {count}: {_cause(error)}. {_RECORD}")
    if path.stat().st_size > _PARSED_WHOLE:
        raise mistake
    # Python's parser takes the NaN that Python writes, and names the line of a mistake.
    text = path.read_text(encoding=_ENCODING).rstrip()
    inside = text.replace("[", " ", 1).removesuffix("]")
    yield from (row for _, row in itertools.islice(_spread_rows(file, iter([inside]), 1), count, None))
    if not text.endswith("]"):
        raise mistake


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
