"""Meshwright: an automatic parallelisation compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from meshwright.errors import MeshwrightError

if TYPE_CHECKING:
    from meshwright import passes
    from meshwright.api import parallelize, plan, verify
    from meshwright.capture.annotations import local_map, shard, shard_call
    from meshwright.cluster import Cluster
    from meshwright.ir.mesh import Mesh
    from meshwright.planning.plan import Plan
    from meshwright.report.profiling import profile
    from meshwright.rules.user import register_rule
    from meshwright.runtime.rule_check import check_rule
    from meshwright.schedules import register_schedule
    from meshwright.training.storage.checkpoint import load, save, save_in_background
    from meshwright.training.storage.export import export
    from meshwright.training.whole_model import clip_grad_norm_, full_state_dict

__all__ = [
    "Cluster",
    "Mesh",
    "MeshwrightError",
    "Plan",
    "check_rule",
    "clip_grad_norm_",
    "export",
    "full_state_dict",
    "load",
    "local_map",
    "parallelize",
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

# Importing torch takes seconds, and `meshwright --help` should not.
_HOMES = {
    "Cluster": "cluster",
    "Mesh": "ir.mesh",
    "Plan": "planning.plan",
    "profile": "report.profiling",
    "register_rule": "rules.user",
    "check_rule": "runtime.rule_check",
    "register_schedule": "schedules",
    **dict.fromkeys(("parallelize", "plan", "verify"), "api"),
    **dict.fromkeys(("local_map", "shard", "shard_call"), "capture.annotations"),
    **dict.fromkeys(("clip_grad_norm_", "full_state_dict"), "training.whole_model"),
    **dict.fromkeys(("load", "save", "save_in_background"), "training.storage.checkpoint"),
    "export": "training.storage.export",
}


def __getattr__(name: str) -> Any:
    if name == "passes":
        return importlib.import_module("meshwright.passes")
    if name not in _HOMES:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"meshwright.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
