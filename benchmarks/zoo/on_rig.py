"""An eager step on two ranks of the CUDA rig, against the same model on one pretend GPU."""

import contextlib
import copy
import re
import sys
import tempfile
import warnings

import torch
import transformers as hf

import meshwright as mw
from benchmarks.zoo.catalogue import make, seed_all
from benchmarks.zoo.trials import ON_RIG, Trial, first_sentence, unused_axis
from meshwright.capture.batch import Batch
from meshwright.runtime.eager.tensor import full_values
from meshwright.trees import map_nested
from meshwright.verification.differences import GRADIENT_FLOOR, norm_of, relative_error
from meshwright.verification.reference import in_float64
from meshwright.verification.verify import TOLERANCES
from tests.rig.ranks import RigRanks

_RAISED = re.compile(r"^(?:[\w.]+(?:Error|Exception)\b|\d+ ranks gave).*", re.MULTILINE)


@contextlib.contextmanager
def rig_trials():
    """Gives a function that tries a model by name. The ranks start with the first trial, and are kept."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(RigRanks(2, folder)) as ranks:

        def trial(name, kind):
            try:
                return max(ranks.run(try_on_rank, name, kind), key=lambda each: each.is_fault)
            except AssertionError as error:  # It holds a rank's traceback.
                print(error, file=sys.stderr)
                return Trial("crashed", first_sentence(_RAISED.findall(str(error))[-1]))

        yield lambda name, plans: {kind: trial(name, kind) for kind in plans if kind in ON_RIG}


def try_on_rank(name, kind):
    """As `mw.verify` judges: past float32's tolerance, a float64 run tells rounding from a fault."""
    hf.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        model, batch = make(name)
        batch = map_nested(lambda _, x: x.cuda() if isinstance(x, torch.Tensor) else x, batch)
        errors, plan = _errors(model.cuda(), batch, kind)
        worst = max(errors, key=errors.get)
        if errors[worst] <= TOLERANCES[torch.float32]:
            return unused_axis(plan, model, kind) or Trial("ok")
        wide, wide_batch = in_float64(model, Batch.of_example(model, batch))
        exact = _errors(wide, batch | wide_batch.tensors, kind)[0]
        if errors[worst] < 0.1 and max(exact.values()) <= TOLERANCES[torch.float64]:
            return unused_axis(plan, model, kind) or Trial("ok")
        return Trial("wrong", f"{worst} differs by {errors[worst]:.2g}")


def _errors(model, batch, kind):
    """The relative error of the loss, each buffer and each gradient, and the plan."""
    parallel = mw.parallelize(copy.deepcopy(model), batch, **ON_RIG[kind], eager=True, rng="global")
    ours, theirs = _step(parallel, batch), _step(copy.deepcopy(model), batch)
    floor = GRADIENT_FLOOR * max(norm_of(x) for name, x in theirs.items() if name.endswith(".grad"))
    errors = {
        name: relative_error(ours.get(name), theirs.get(name), floor * name.endswith(".grad"))
        for name in theirs | ours
    }
    return {name: error if error == error else torch.inf for name, error in errors.items()}, parallel.plan


def _step(model, batch):
    seed_all(1)
    result = model(**batch)
    (loss := getattr(result, "loss", result)).backward()
    results = {"loss": loss, **dict(model.named_buffers())}
    results |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: full_values(x, name).detach().cpu() for name, x in results.items()}
