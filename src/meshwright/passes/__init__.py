"""Passes, which rewrite the program that each rank runs. The names here are public, as `mw.passes`."""

from meshwright.passes import (  # noqa: F401  Importing a pass registers it.
    bucketing,
    compile,
    fuse_attention,
    fuse_bias,
    fuse_loss,
    keep_gathered,
    microbatches,
    mixed_precision,
    native_kernels,
    overlap,
    recompute,
    sharded_optimizer,
    simplify,
)
from meshwright.passes.base import Context, Kind, Pass, Programs, create, register
from meshwright.passes.fx_passes import from_fx
from meshwright.passes.manager import PassManager

# The default passes. Each must find something to do in `Language`, the model of tests/passes/subjects.py.
STANDARD = ("simplify", "bucket", "overlap", "fuse_loss", "fuse_attention", "fuse_bias", "native_kernels")

__all__ = ["STANDARD", "Context", "Kind", "Pass", "PassManager", "Programs", "create", "from_fx", "register"]
