"""The commands' output. Results go to standard output, and everything else to standard error."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from meshwright.distributed.launchers import current_launch
from meshwright.errors import DataError

_STDOUT, _STDERR = 1, 2


@contextlib.contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Redirects standard output to standard error, also for extensions and child processes.

    A user's model may print, and that must not spoil `--json`.
    """
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)


def note(message: str) -> None:
    """Prints a message to standard error, on rank 0 only."""
    if current_launch().rank == 0:
        click.echo(message, err=True)


def show(text: str, document: dict[str, Any], as_json: bool) -> None:
    """Prints a command's result: `text`, or with `--json`, `document`."""
    click.echo(json.dumps(document, indent=1) if as_json else text)


def check_writable(out: Path, folder: Path, flag: str = "--out") -> None:
    """Raises unless a file can be made in `folder`, so that a bad `out` is found before the work."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DataError(f"Cannot write {out} in {folder}: {error.strerror}. Choose another {flag}.") from None


def check_files(by_flag: dict[str, Path | None], read: dict[str, Path | None]) -> None:
    """Raises unless each output is a writable plain file, and differs from the other outputs and inputs.

    `by_flag` has the outputs, and `read` has the inputs by their description.
    """
    taken = {os.path.realpath(path): what for what, path in read.items() if path}
    for flag, path in by_flag.items():
        if path is not None:
            if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
                raise DataError(f"{path} is named for both {other} and {flag}. Choose another {flag}.")
            if path.exists() and not path.is_file():  # A pipe with no reader would hang after the work.
                raise DataError(f"{path} is not a plain file. Choose another {flag}.")
            check_writable(path, path.parent, flag)
