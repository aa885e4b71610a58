"""Imports the optional libraries that read data."""

import importlib
from typing import Any

from meshwright.errors import DataError


def library(name: str) -> Any:
    """Imports a library of the `hf` extra, or raises with how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DataError(f"This needs {name}. Run: pip install 'meshwright[hf]'.") from None


def datasets() -> Any:
    """Returns the `datasets` library, set to print nothing and to report no download for a local file."""
    module = library("datasets")
    module.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    module.disable_progress_bars()
    module.logging.set_verbosity(module.logging.CRITICAL)
    return module
