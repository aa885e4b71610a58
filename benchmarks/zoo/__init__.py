"""Well-known architectures at tiny sizes, each verified against one device. See docs/models.md."""

import importlib.util

import torch


def _import_torchvision():
    """Imports torchvision, if it is installed, even where its compiled ops are for another build of torch.

    PyPI's fails beside a CPU build, since two ops are missing. timm needs only its Python.
    """
    if importlib.util.find_spec("torchvision") is None:
        return
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
        importlib.import_module("torchvision")


_import_torchvision()  # Before transformers does.
