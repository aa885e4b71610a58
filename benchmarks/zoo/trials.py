"""One model under each kind of plan, and the table of the results."""

import traceback
import warnings
from dataclasses import dataclass

import torch
import transformers as hf

import meshwright as mw
from benchmarks.zoo.catalogue import TASK_OF, make
from meshwright.errors import VerificationError

_GPUS = mw.Cluster.load("1x4xH100")
# On real GPUs the search would leave a tiny model replicated, which would verify and show nothing.
_SLOW_DEVICES = _GPUS.with_devices(
    flops=dict.fromkeys(_GPUS.device(0).flops, 1e9), memory_bandwidth=1e8, cores=1
)
PLANS = {
    "fsdp": {"mesh": mw.Mesh(fsdp=4), "search": False},  # Which does not divide the rows.
    "tp": {"mesh": mw.Mesh(tp=2)},
    "pp": {"mesh": mw.Mesh(pp=2), "search": False},
    "searched": {"cluster": _SLOW_DEVICES},
}


@dataclass(frozen=True)
class Trial:
    verdict: str  # "ok", "refused", "wrong" or "crashed".
    note: str = ""
    fallbacks: frozenset[str] = frozenset()
    gathering: frozenset[str] = frozenset()  # Those fallbacks whose operands were split.

    @property
    def passes(self):
        return self.verdict == "ok" and not self.gathering

    @property
    def is_fault(self):
        return self.verdict in ("wrong", "crashed")


def try_plan(model, batch, kind):
    try:
        plan = mw.plan(model, batch, **PLANS[kind])
        mw.verify(model, batch, plan)
    except mw.MeshwrightError as error:
        return Trial("wrong" if isinstance(error, VerificationError) else "refused", _first_sentence(error))
    except Exception as error:
        traceback.print_exc()
        return Trial("crashed", f"{type(error).__name__}: {_first_sentence(error)}")
    # A plan that splits nothing would verify, and show nothing.
    if not any(kind in (*collective.axes, "searched") for collective in plan.collectives):
        return Trial("refused", f"The plan leaves {kind} unused")
    gathering = frozenset(fallback.op for fallback in plan.fallbacks if fallback.gathered_bytes)
    return Trial("ok", _choices(plan, kind), frozenset(fallback.op for fallback in plan.fallbacks), gathering)


def _choices(plan, kind):
    if kind == "searched":
        return " ".join(f"{axis}={plan.mesh.size(axis)}" for axis in plan.mesh.axes)
    return "1 microbatch" if kind == "pp" and plan.options.microbatches == 1 else ""


def _first_sentence(error):
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".").replace("|", "/")


def try_model(name, plans):
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        model, batch = make(name)
        return {kind: try_plan(model, batch, kind) for kind in plans}


def row(name, trials):
    cells = {k: f"ok ({t.note})" if t.verdict == "ok" and t.note else t.verdict for k, t in trials.items()}
    gathering = frozenset().union(*(trial.gathering for trial in trials.values()))
    fallbacks = sorted(frozenset().union(*(trial.fallbacks for trial in trials.values())))
    reasons = dict.fromkeys(trial.note for trial in trials.values() if trial.verdict != "ok")
    return {
        "Model": f"`{name}`",
        "Kind": TASK_OF.get(name, name.partition(":")[0]),
        **cells,
        "Fallbacks": ", ".join(f"`{op}`" + " (gathers)" * (op in gathering) for op in fallbacks) or "none",
        "Reason": "; ".join(reasons),
    }


def summary(results):
    passed = sum(all(trial.passes for trial in trials.values()) for trials in results.values())
    wrong = sum(any(trial.verdict == "wrong" for trial in trials.values()) for trials in results.values())
    return (
        f"{passed} of {len(results)} models pass under every plan, with no fallback that gathers.\n"
        f"{wrong} differ from one device. This is with torch {torch.__version__} and transformers "
        f"{hf.__version__}."
    )
