"""Results go to standard output, and everything else to standard error."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from meshwright.errors import DataError


def chatter_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """A user's model may print, and must not spoil `--json`."""
    return contextlib.redirect_stdout(sys.stderr)


def note(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        click.echo(message, err=True)


def show(text: str, document: dict[str, Any], as_json: bool) -> None:
    click.echo(json.dumps(document, indent=1) if as_json else text)


def check_writable(out: Path, folder: Path, flag: str = "--out") -> None:
    """Find out before the work, not after it."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DataError(f"Cannot write {out} in {folder}: {error.strerror}. Choose another {flag}.") from None
