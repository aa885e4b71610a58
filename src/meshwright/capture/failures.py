"""Turns an exception from capture into an error that points at the model's code."""

import contextlib
import traceback
from pathlib import Path

import torch

from meshwright.decompositions.graph import ReadsValues
from meshwright.errors import CaptureError, MeshwrightError
from meshwright.torch_internals import DataDependentOutputException, DynamicOutputShapeException

_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__))


class ModelError(CaptureError):
    """The model raised an error of its own in capture. It may do so on real values too."""


def explain(error: Exception) -> MeshwrightError:
    """Returns the error to raise in place of `error`: the cause, a remedy if known, and the model's line."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _NOT_THE_MODEL)
        and not frame.filename.startswith("<frozen")
    ]
    place = (
        f'\n  File "{frames[-1].filename}", line {frames[-1].lineno}\n    {frames[-1].line}' if frames else ""
    )
    if isinstance(error, MeshwrightError):
        return type(error)(f"{error}{place}")
    if isinstance(error, ReadsValues | DataDependentOutputException):
        return CaptureError(
            "The model branches on the values in a tensor, or reads them into Python, so no one program "
            "suits every batch. Keep the choice inside tensors, for example with torch.where. If it skips "
            f"layers by chance, set its LayerDrop rate to 0.{place}"
        )
    if isinstance(error, DynamicOutputShapeException):
        return CaptureError(
            f"The shape of the result of {error.func} depends on the values in a tensor. "
            f"Keep the shape fixed, for example by multiplying with a mask.{place}"
        )
    return ModelError(f"The model failed on this batch, with {type(error).__name__}: {error}{place}")
