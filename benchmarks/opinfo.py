"""Checks capture and the rules on PyTorch's own OpInfo samples, and counts the core ATen ops that shard.

python -m benchmarks.opinfo [--samples N] [--complex] [NAME ...]
python -m benchmarks.opinfo --core
"""

import argparse
import contextlib
import itertools
import random
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from meshwright.errors import CaptureError
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Role
from meshwright.rules.registry import rule_for
from meshwright.verification.check_rule import check_every_strategy, record

MESHES = (Mesh(a=2), Mesh(a=3))
# Their results are uninitialised memory, or the memory around their operand.
UNDEFINED = ("empty", "resize", "partial_views", "jiterator")
REAL, COMPLEX = (torch.float64, torch.float32, torch.int64), (torch.complex128, torch.complex64)
_WITH_PHASES = ("linalg.eig", "linalg.eigh", "linalg.svd", "svd", "svd_lowrank", "pca_lowrank")
DTENSOR_CORE_OPS = 160
_CALLS_KEPT = 6
# OpInfos that reach a core op of another name.
_REACH_OTHERS = (
    *(
        "conv1d",
        "pad",
        "max_pool",
        "unfold",
        "fft.rfft",
        "fft.irfft",
        "cdist",
        "pdist",
        "__getitem__",
        "float",
    ),
    *("__rpow__", "alias", "logsigmoid"),
)


@dataclass
class Outcome:
    splits: int = 0
    ops: int = 0
    unruled: set[str] = field(default_factory=set)


def check_call(function, args, kwargs, gradients=True):
    """The captured call equals the eager one, gradients too, and so does each of its ops on any shards."""
    leaves, structure = tree_flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return [x for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    def operands():
        fresh = [leaves[i].detach().clone(memory_format=torch.contiguous_format) for i in places]
        return [x.requires_grad_(gradients and leaves[i].requires_grad) for x, i in zip(fresh, places)]

    recording, outcome = record(call, operands()), Outcome()
    if not any(op.draws for op in recording.program.ops):
        _compare_with_eager(recording, call, operands())
    for op in recording.program.ops:
        outcome.ops += 1
        if rule_for(op) is None:
            outcome.unruled.add(op.name)
        else:
            outcome.splits += check_every_strategy(op, recording.contents, MESHES)
    return outcome


def _compare_with_eager(recording, call, operands):
    results = call(*operands)
    expected = {(Role.OUTPUT, str(i)): x for i, x in enumerate(results)}
    if cotangents := recording.program.ports(Role.COTANGENT):
        seeds = [recording.contents[port.value] for port in cotangents]
        torch.autograd.backward([results[int(port.name)] for port in cotangents], seeds)
    expected |= {(Role.GRADIENT, f"x{i}"): x.grad for i, x in enumerate(operands) if x.grad is not None}
    expected |= {(Role.UPDATE, f"x{i}"): x for i, x in enumerate(operands)}
    ours = {(Role.UPDATE, f"x{i}"): recording.contents[value] for i, value in enumerate(recording.operands)}
    ours |= {(port.role, port.name): recording.contents[port.value] for port in recording.program.outputs}
    torch.testing.assert_close(ours, expected, equal_nan=True)


def samples(info, count, seed=0, dtypes=REAL):
    """Some of an OpInfo's samples, in the first of `dtypes` that it supports."""
    dtype = next((t for t in dtypes if info.supports_dtype(t, "cpu")), None)
    if dtype is None or any(word in info.full_name for word in UNDEFINED):
        return []
    # The gradient of eigenvectors is defined only for a loss that ignores their phase, and ours is random.
    has_phases = info.name in (_WITH_PHASES if dtype.is_complex else ["linalg.eig"])
    is_inexact = dtype.is_floating_point or dtype in info.supported_backward_dtypes("cpu") & set(COMPLEX)
    wants_gradients = info.supports_autograd and is_inexact and not has_phases
    found = list(
        itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=wants_gradients), 20 * count)
    )
    found = [sample for sample in found if getattr(sample.input, "layout", None) in (None, torch.strided)]
    if info.name == "bincount":  # Capture takes `minlength` for the number of bins.
        found = [sample for sample in found if (sample.input < sample.kwargs.get("minlength", 0)).all()]
    return random.Random(seed).sample(found, min(count, len(found)))


def check_sample(info, sample):
    # OpInfo seeds the generator around random ops, which capture would refuse.
    with mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
        return check_call(info.op, (sample.input, *sample.args), sample.kwargs)


def core_ops():
    names = [
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"
    ]
    ops = [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in names]
    return sorted((op for op in ops if torch.Tag.core in op.tags), key=str)


class _Calls(TorchDispatchMode):
    """Notes the first calls of each core op."""

    def __init__(self):
        super().__init__()
        self.found = defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.core in func.tags and len(self.found[func]) < _CALLS_KEPT:
            self.found[func].append(tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {})))
        return func(*args, **kwargs or {})


def _direct_calls():
    """Of the core ops that the samples miss, such as overloads that Python does not pick."""
    x, n, images = torch.randn(6, 4, dtype=torch.float64), torch.randint(9, (6, 4)), torch.randn(6, 2, 3, 3)
    calls = {
        f"{name}.Scalar": (x, 2)
        for name in ["add", "sub", "mul", "div", "fmod", "remainder", "gt", "le", "lt", "ne", "fill"]
    }
    calls |= {f"bitwise_{name}.Scalar": (n, 3) for name in ("and", "or", "xor")}
    calls |= {f"{name}.default": (x, [2]) for name in ("avg_pool1d", "adaptive_avg_pool1d")}
    calls |= {
        "pow.Scalar": (2, x),
        "clamp.default": (x, 0, 1),
        "sort.default": (x,),
        "alias.default": (x,),
        "reflection_pad3d.default": (images, [1] * 6),
        "replication_pad3d.default": (images, [1] * 6),
        "_native_batch_norm_legit.default": (x, x[2], x[3], x[0], x[1].exp(), True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (x, x[2], x[3], True, 0.1, 1e-5),
        "native_group_norm_backward.default": (x, x.cos(), x[:, :2], x[:, 2:], x[0], 6, 4, 1, 2, [True] * 3),
        "var.dim": (x, [1]),
        "copy.default": (x, x[0]),
        "index_put.default": (x, [n[0] % 6], x[0], True),
        "rand.default": ([6, 4],),
        "native_dropout.default": (x, 0.5, True),
        "upsample_nearest2d.vec": (images, [4, 4], None),
        "upsample_bilinear2d.vec": (images, [4, 4], False, None),
        "_native_batch_norm_legit_no_training.default": (x, None, None, x[0], x[1].exp(), 0.1, 1e-5),
    }
    return {f"aten.{name}": [(args, {})] for name, args in calls.items()} | {
        "aten.div.Scalar_mode": [((x, 2), {"rounding_mode": "floor"})]
    }


def core_calls():
    """For each core op, some calls: those that OpInfo's samples make, in forward and backward."""
    names = {str(op).split(".")[1].strip("_") for op in core_ops()}
    calls = _Calls()
    for info in op_db:
        name = info.name.removeprefix("nn.functional.")
        for sample in samples(info, _CALLS_KEPT) if name in names or name.startswith(_REACH_OTHERS) else ():
            with calls, contextlib.suppress(RuntimeError):  # A sample may have no gradient.
                results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
                sum(x.abs().sum() for x in results if isinstance(x, torch.Tensor)).backward()
    direct = _direct_calls()
    return {op: direct.get(str(op), []) + calls.found[op] for op in core_ops()}


def core_ops_that_shard():
    """Each core op, and whether a call of it was split, and checked, with nothing left to run whole."""

    def shards(op, args, kwargs):
        with contextlib.suppress(CaptureError):
            outcome = check_call(op, args, kwargs, gradients=False)
            return not outcome.unruled and (outcome.splits > 0 or outcome.ops == 0)  # As `alias` has none.

    def is_defined(op):
        return not any(word in str(op) for word in UNDEFINED)

    found = core_calls()
    return {op: is_defined(op) and any(shards(op, *call) for call in found[op]) for op in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo names, or all of them")
    parser.add_argument("--samples", type=int, default=10, help="for each OpInfo")
    parser.add_argument("--complex", action="store_true", help="take complex samples")
    parser.add_argument("--core", action="store_true", help="count the core ATen ops that shard")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.core:
        verdicts = core_ops_that_shard()
        others = " ".join(str(op) for op, shards in verdicts.items() if not shards)
        print(f"{sum(verdicts.values())} of {len(verdicts)} core ops shard. The others: {others}")
        return int(sum(verdicts.values()) <= DTENSOR_CORE_OPS)
    totals, unruled = Counter(), defaultdict(set)
    for info in op_db:
        if options.names and info.name not in options.names:
            continue
        notes = {}
        for sample in samples(info, options.samples, dtypes=COMPLEX if options.complex else REAL):
            try:
                outcome = check_sample(info, sample)
            except Exception as error:
                verdict = "refused" if isinstance(error, CaptureError) else "WRONG"
                notes.setdefault(verdict, f"{type(error).__name__} {' '.join(str(error).split())[:220]}")
                totals[verdict] += 1
                continue
            totals.update(samples=1, splits=outcome.splits, replicated=bool(outcome.unruled))
            for name in outcome.unruled:
                unruled[name].add(info.name)
        for verdict, note in notes.items():
            print(f"{verdict} {info.full_name}: {note}", flush=True)
    print(f"No rule: {' '.join(sorted(unruled))}\n{dict(totals)}")
    return 1 if totals["WRONG"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
