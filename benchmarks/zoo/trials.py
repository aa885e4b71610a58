"""One model under each kind of plan, against one device."""

import traceback
import warnings
from dataclasses import dataclass

import torch
import transformers as hf

import meshwright as mw
from benchmarks.zoo.catalogue import make
from meshwright.errors import CaptureError, VerificationError
from meshwright.ir.layout import axes_of

_GPUS = mw.Cluster.load("1x4xH100")
# On real GPUs the search would leave a tiny model replicated, which would verify and show nothing.
_SLOW_DEVICES = _GPUS.with_devices(
    flops=dict.fromkeys(_GPUS.device(0).flops, 1e9), memory_bandwidth=1e8, cores=1
)
_FSDP = {"mesh": mw.Mesh(fsdp=4), "search": False}  # Which does not divide the rows.
_TP = {"mesh": mw.Mesh(tp=2)}
EAGER = {"eager-fsdp": _FSDP, "eager-tp": _TP}
CAPTURED = {
    "fsdp": _FSDP,
    "tp": _TP,
    "pp": {"mesh": mw.Mesh(pp=2), "search": False},
    "searched": {"cluster": _SLOW_DEVICES},
}
ON_RIG = {"rig-fsdp": {**_FSDP, "mesh": mw.Mesh(fsdp=2)}, "rig-tp": _TP}
PLANS = EAGER | ON_RIG | CAPTURED
NOT_CAPTURED = "not captured"


@dataclass(frozen=True)
class Trial:
    verdict: str  # "ok", "not captured", "refused", "wrong" or "crashed".
    note: str = ""
    fallbacks: frozenset[str] = frozenset()
    gathering: frozenset[str] = frozenset()  # Those fallbacks whose operands were split.

    @property
    def passes(self):
        return self.verdict == "ok" and not self.gathering

    @property
    def is_fault(self):
        return self.verdict not in ("ok", NOT_CAPTURED)


def _failure(error):
    """The trial that an exception has ended."""
    if isinstance(error, mw.MeshwrightError):
        return Trial("wrong" if isinstance(error, VerificationError) else "refused", first_sentence(error))
    traceback.print_exception(error)
    return Trial("crashed", f"{type(error).__name__}: {first_sentence(error)}")


def try_plan(model, batch, kind):
    """With `eager=False` for a captured plan, so that a fallback cannot hide a failure of capture."""
    try:
        plan = mw.plan(model, batch, **PLANS[kind], eager=kind in EAGER)
        mw.verify(model, batch, plan)
    except Exception as error:
        is_refused_capture = isinstance(error, CaptureError) and kind in CAPTURED
        return Trial(NOT_CAPTURED, first_sentence(error)) if is_refused_capture else _failure(error)
    if unused := unused_axis(plan, model, kind):
        return unused
    if kind in EAGER:  # Its fallbacks are those of the record, which is not what runs.
        return Trial("ok", "" if plan.is_predicted else "not predicted")
    gathering = frozenset(fallback.op for fallback in plan.fallbacks if fallback.gathered_bytes)
    return Trial("ok", _choices(plan, kind), frozenset(fallback.op for fallback in plan.fallbacks), gathering)


def unused_axis(plan, model, kind):
    """The failed trial of a plan that splits nothing, which would verify and show nothing. Or None."""
    axis = kind.rpartition("-")[2]
    if kind in CAPTURED:
        used = {each for collective in plan.collectives for each in collective.axes} | {"searched"}
    else:  # An eager call always splits its rows by fsdp, but only the weights bring in tp.
        specs = [plan.layout(name) for name, _ in model.named_parameters()]
        used = {each for spec in specs for entry in spec for each in axes_of(entry)} | {"fsdp"}
    return None if axis in used else Trial("refused", f"The plan leaves {axis} unused")


def _choices(plan, kind):
    if kind == "searched":
        return " ".join(f"{axis}={plan.mesh.size(axis)}" for axis in plan.mesh.axes)
    return "1 microbatch" if kind == "pp" and plan.options.microbatches == 1 else ""


def first_sentence(error):
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".").replace("|", "/")


def try_model(name, plans):
    """The trials that run in the simulator."""
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        model, batch = make(name)
        return {kind: try_plan(model, batch, kind) for kind in plans if kind not in ON_RIG}
