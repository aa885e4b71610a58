"""Meshwright: an automatic parallelisation compiler for PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from meshwright.errors import MeshwrightError

if TYPE_CHECKING:
    from meshwright import passes
    from meshwright.api import parallelize, plan, verify
    from meshwright.capture.annotations import local_map, shard, shard_call
    from meshwright.checkpoint.export import export
    from meshwright.checkpoint.preemption import catch_sigterm
    from meshwright.checkpoint.save_load import load, save, save_in_background
    from meshwright.cluster import Cluster
    from meshwright.integrations.trainer import parallelize_trainer
    from meshwright.ir.mesh import Mesh
    from meshwright.report.plan import Plan
    from meshwright.rules.user import register_rule
    from meshwright.schedules import register_schedule
    from meshwright.training.full_model import clip_grad_norm_, full_state_dict
    from meshwright.training.profiling import profile
    from meshwright.verification.check_rule import check_rule

__all__ = [
    "Cluster",
    "Mesh",
    "MeshwrightError",
    "Plan",
    "catch_sigterm",
    "check_rule",
    "clip_grad_norm_",
    "export",
    "full_state_dict",
    "load",
    "local_map",
    "parallelize",
    "parallelize_trainer",
    "passes",
    "plan",
    "profile",
    "register_rule",
    "register_schedule",
    "save",
    "save_in_background",
    "shard",
    "shard_call",
    "verify",
]

# Each public name is imported on first use, so that `meshwright --help` does not wait for torch.
_MODULE_OF = {
    "Cluster": "cluster",
    "Mesh": "ir.mesh",
    "Plan": "report.plan",
    "profile": "training.profiling",
    "register_rule": "rules.user",
    "check_rule": "verification.check_rule",
    "register_schedule": "schedules",
    **dict.fromkeys(("parallelize", "plan", "verify"), "api"),
    **dict.fromkeys(("local_map", "shard", "shard_call"), "capture.annotations"),
    **dict.fromkeys(("clip_grad_norm_", "full_state_dict"), "training.full_model"),
    **dict.fromkeys(("load", "save", "save_in_background"), "checkpoint.save_load"),
    "export": "checkpoint.export",
    "parallelize_trainer": "integrations.trainer",
    "catch_sigterm": "checkpoint.preemption",
}


def __getattr__(name: str) -> Any:
    if name == "passes":
        return importlib.import_module("meshwright.passes")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"meshwright.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


def _load_shard(*args: Any) -> Any:
    return importlib.import_module("meshwright.runtime.eager.tensor").load_shard(*args)


# So that `torch.load` takes a file of shards even before any of the names above has been used.
if "torch" in sys.modules:
    sys.modules["torch"].serialization.add_safe_globals(
        [(_load_shard, "meshwright.runtime.eager.tensor.load_shard")]
    )
