"""Streams the rows of CSV, TSV, parquet and Arrow files, and of the hub's data sets, through `datasets`."""

import contextlib
import csv
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from meshwright.data.corpus.libraries import datasets, library
from meshwright.data.corpus.records import Cell, Columns
from meshwright.data.corpus.sources import File, Format, HubDataset
from meshwright.errors import DataError

Rows: TypeAlias = Iterator[tuple[str, Any]]

BATCH = 256  # Rows that are read at once.
_SEPARATORS = ",;\t|"
_TITLE_LINES = 20  # The header must be among this many first lines.
_QUOTING = (
    'Put a cell in double quotes if it holds the separator, a line break or a quote, and write " as "".'
)


@contextlib.contextmanager
def _streamed(builder: str, path: Path, **settings: Any) -> Iterator[Any]:
    """Yields a local file as an `IterableDataset`, which leaves nothing in the user's cache."""
    with tempfile.TemporaryDirectory(prefix="meshwright-") as cache:
        link = Path(cache, "data")  # `datasets` reads a name as a pattern, and `::` in it as a protocol.
        link.symlink_to(path.absolute())
        yield datasets().load_dataset(
            builder, data_files=str(link), split="train", streaming=True, cache_dir=cache, **settings
        )


def lines_of(path: Path) -> Iterator[str]:
    """Yields the lines of a UTF-8 file."""
    with _streamed("text", path, encoding="utf-8-sig", chunksize=2**20, keep_linebreaks=True) as table:
        for batch in table.with_format("arrow").iter(BATCH):
            yield from batch["text"].to_pylist()


def arrow_rows(file: File, path: Path, columns: Columns) -> Rows:
    """Yields the rows of a parquet or Arrow file."""
    rows = _parquet_rows(path, columns) if file.format is Format.PARQUET else _ipc_rows(path, columns)
    return _numbered(str(file), rows, "Check that it is whole, and that its suffix is right")


def hub_rows(source: HubDataset, columns: Columns) -> Rows:
    """Yields the rows of a data set on the hub, as they are downloaded."""

    def rows() -> Iterator[dict[str, Any]]:
        table = datasets().load_dataset(source.repo, source.config, split=source.split, streaming=True)
        yield from _selected(table, columns)

    advice = f"There is no file or folder {source.repo} either. Write ID, ID:SPLIT or ID:CONFIG:SPLIT"
    return _numbered(str(source), rows(), advice)


def _parquet_rows(path: Path, columns: Columns) -> Iterator[dict[str, Any]]:
    """Reads by pages. The loader of `datasets` holds a whole row group, which may be gigabytes."""
    with library("pyarrow.parquet").ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        names = _needed(file.schema_arrow.names, columns)
        features = datasets().Features.from_arrow_schema(file.schema_arrow)
        for batch in file.iter_batches(BATCH, columns=names):
            decoded = {
                name: features.decode_column(values, name) for name, values in batch.to_pydict().items()
            }
            yield from (dict(zip(decoded, row)) for row in zip(*decoded.values()))


def _ipc_rows(path: Path, columns: Columns) -> Iterator[dict[str, Any]]:
    with _streamed("arrow", path) as table:
        yield from _selected(table, columns)


def _selected(table: Any, columns: Columns) -> Any:
    return table.select_columns(_needed(table.column_names, columns)) if table.column_names else table


def _needed(names: list[str], columns: Columns) -> list[str]:
    """Returns the columns of the records, or all if there are none. Images would be decoded for nothing."""
    if not columns.suit(names):
        return names
    columns.unread |= dict.fromkeys(name for name in names if not columns.uses(name))
    return list(filter(columns.uses, names))


def _numbered(name: str, rows: Iterator[dict[str, Any]], advice: str) -> Rows:
    """Yields each row with its place, and turns any error into one that has a place."""
    count = 0
    try:
        for count, row in enumerate(rows, 1):
            yield f"row {count}", {key: _without_nulls(value) for key, value in row.items()}
    except DataError:
        raise
    except Exception as error:  # Arrow, `datasets` and the hub's client raise many kinds.
        cause = " ".join(str(error).split("\n\n")[0].split()).rstrip(".")
        place = f", after row {count}" if count else ""
        raise DataError(f"Cannot read {name}{place}: {cause}. {advice}.") from None


def _without_nulls(value: Any) -> Any:
    """Drops null fields but `content`. Arrow gives each object in a column the fields of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None or key == "content"}
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


class _Header(NamedTuple):
    names: list[str]
    separator: str
    lines_above: int

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in `id, text`."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def csv_rows(file: File, path: Path, columns: Columns, tell: Callable[[str], None]) -> Rows:
    """Yields the rows of a CSV or TSV file. Every cell stays text, so that "NA" and "007" survive."""
    csv.field_size_limit(2**31 - 1)
    header = _find_header(file, path, columns)
    if header.lines_above:
        tell(f"{file}: the header is on line {header.lines_above + 1}, and what is above it is left out.")
    names = [name.strip() for name in header.names]
    if twice := [name for name in names if names.count(name) > 1 and columns.uses(name)]:
        raise DataError(
            f"{file}, line {header.lines_above + 1}: two columns are named {twice[0]!r}. Rename one."
        )
    for line, cells in _cells(file, path, header):
        # Files that were joined end to end repeat the header.
        if line == header.lines_above + 1 or (names[1:] and [x.strip("\ufeff ") for x in cells] == names):
            continue
        # A separator may end a line, but in a file of one column it is the text's own comma.
        if any(cells[len(names) :]) or len(cells) > len(names) == 1:
            raise DataError(f"{file}, line {line}: more cells than the header's {len(names)}. {_QUOTING}")
        if any(cell.strip() for cell in cells) and any(map(columns.uses, names[len(cells) :])):
            raise DataError(
                f"{file}, line {line}: only {len(cells)} of the header's {len(names)} cells. {_QUOTING}"
            )
        if "".join(cells).strip() or len(cells) > 1 or cells == [""]:
            yield (
                f"line {line}",
                {
                    name: Cell(x) if x else None
                    for name, x in itertools.zip_longest(names, cells[: len(names)])
                },
            )


def _find_header(file: File, path: Path, columns: Columns) -> _Header:
    """Returns the first line that names the columns of a record, under the separator that gives the most."""
    usual = "\t" if file.format is Format.TSV else ","
    with path.open(encoding="utf-8-sig") as stream:
        lines = list(itertools.islice(stream, _TITLE_LINES))
    for above, line in enumerate(lines):
        splits = [_Header(next(csv.reader([line], delimiter=x)), x, above) for x in usual + _SEPARATORS]
        if suitable := [each for each in splits if columns.suit([x.strip().strip('"') for x in each.names])]:
            header = max(suitable, key=lambda each: len(each.names))
            titles = csv.reader(lines[:above], delimiter=header.separator)
            # Below a full row, this is data that happens to hold a word such as "text".
            if all(sum(map(bool, cells)) < max(2, len(header.names)) for cells in titles):
                return header
    names = max((next(csv.reader(lines[:1], delimiter=x)) for x in usual + _SEPARATORS), key=len)
    raise DataError(f"{file}, line 1: {columns.complaint(names)} The first line must name the columns.")


def _cells(file: File, path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of each row's first line, and its cells, from the header on."""
    # With a spare column, a separator at the end of a line is no mistake.
    names, module = [str(number) for number in range(len(header.names) + 1)], datasets()
    settings = {
        "engine": "python",  # Of the parsers in pandas, only this one refuses broken quoting.
        "sep": header.separator,
        "skipinitialspace": header.is_spaced,
        "skiprows": header.lines_above,
        "header": None,
        "names": names,
        "features": module.Features(dict.fromkeys(names, module.Value("string"))),
        "na_filter": False,
        "skip_blank_lines": False,
        "encoding": "utf-8-sig",
        "chunksize": BATCH,
    }
    line = header.lines_above + 1
    try:
        with _streamed("csv", path, **settings) as table:
            for batch in table.with_format("arrow").iter(BATCH):
                for row in zip(*batch.to_pydict().values()):
                    cells = [cell for cell in row if cell is not None]
                    yield line, cells
                    line += 1 + sum(cell.count("\n") for cell in cells)
    except (ValueError, csv.Error) as error:
        raise DataError(
            f"{file}, {_mistake(path, header) or f'after line {line}: {error}'}. {_QUOTING}"
        ) from None


def _mistake(path: Path, header: _Header) -> str | None:
    """Returns the line and the cause of a file's first broken row. pandas does not name that line."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        lines = itertools.islice(stream, header.lines_above, None)
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
        line = header.lines_above + 1
        try:
            for cells in reader:
                if len(cells) > len(header.names) + 1:
                    return f"line {line}: more cells than the header's {len(header.names)}"
                line = header.lines_above + reader.line_num + 1
        except csv.Error as error:
            return f"line {line}: a quoted cell does not end as it should ({error})"
    return None
