"""Chooses how to run an op on sharded tensors, and keeps views and their bases equal around it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.functionalize import out_of_place
from meshwright.errors import CaptureError
from meshwright.rules.factories import is_random
from meshwright.runtime.eager.by_rule import run_plan
from meshwright.runtime.eager.distribution import dense_strides
from meshwright.runtime.eager.elementwise import is_elementwise, is_foreach, run_elementwise, run_foreach
from meshwright.runtime.eager.on_full_tensors import run_on_full_tensors, run_random
from meshwright.runtime.eager.operand_checks import check_operands
from meshwright.runtime.eager.planning import plan_for
from meshwright.runtime.eager.reductions import run_norms, run_overflow_check
from meshwright.runtime.eager.shard import LocalShard, OpCall, local_of, map_tensors
from meshwright.runtime.eager.views import is_view, run_view
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

Runner = Callable[[OpCall], Any]

_NEW = (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)


def run(call: OpCall) -> Any:
    """Runs an op as one device would, and returns its results as `LocalShard`s.

    What it returns for an argument that the op writes to means nothing.
    """
    runner = _runner_for(call.func)
    if runner in _READ_NO_VALUES:
        return runner(call)
    if call.func.namespace == "c10d":  # Their schemas do not say which arguments they write to.
        call = replace(call, written=call.operands)
    is_split = False
    for operand in call.operands:
        operand.memory.before_use()
        is_split = is_split or not operand.distribution.is_replicated
    if runner is run_view:
        return run_view(call)
    if is_split:
        check_operands(call)
        results = runner(call)
    elif runner is run_random and any(each.name for each in call.operands):  # A replicated parameter.
        results = run_random(call)
    else:
        results = run_on_full_tensors(call)
    for operand in call.written:
        operand.memory.after_write()
    return results


@functools.cache
def _runner_for(func: OpOverload) -> Runner:
    if func is aten.is_same_size.default:
        return _is_same_size
    if func.overloadpacket in (aten.is_pinned, aten.record_stream):
        return _on_locals
    if func.overloadpacket in _NEW:
        return _new_tensor
    if is_view(func):
        return run_view
    if is_random(func):
        return run_random
    if func in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
        return _norms
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return run_overflow_check
    if is_foreach(func):
        return run_foreach
    if is_elementwise(func):
        return run_elementwise
    return _as_copy if schema(func).written else _by_rule


def _is_same_size(call: OpCall) -> bool:
    return call.operands[0].shape == call.operands[1].shape


def _on_locals(call: OpCall) -> Any:
    return call.run_on(local_of)


def _new_tensor(call: OpCall) -> Any:
    """Runs `new_zeros` or the like. A tensor of the operand's own shape is split as that is."""
    like, named = call.operands[0], call.named()
    distribution, shape = like.distribution, tuple(named["size"])
    if shape != like.shape or distribution.numel <= 1:
        return map_tensors(lambda full: LocalShard.replicated(call.context, full), call.run_on(local_of))
    strides = dense_strides(shape, named.get("stride", distribution.contiguous_strides))
    named["size"] = distribution.local_shape
    if "stride" in named:
        named["stride"] = dense_strides(distribution.local_shape, strides)
    local = OpCall.of(call.func, *schema(call.func).unbind(named)).run_on(local_of)
    return LocalShard.of(distribution, local, strides, like.name)


_READ_NO_VALUES = (_is_same_size, _on_locals, _new_tensor)


def _norms(call: OpCall) -> Any:
    results = run_norms(call)
    return _by_rule(call) if results is NotImplemented else results


def _by_rule(call: OpCall) -> Any:
    plan = None if _has_mask_as_index(call) else plan_for(call)
    return run_on_full_tensors(call) if plan is None else run_plan(call, plan)


def _has_mask_as_index(call: OpCall) -> bool:
    """Whether a tensor is indexed by a mask. The rules of indexing are for integers."""
    indices = call.named().get("indices")
    return isinstance(indices, list) and any(
        index is not None and index.local.dtype in (torch.bool, torch.uint8) for index in indices
    )


def _as_copy(call: OpCall) -> Any:
    """Runs an in-place or `out=` op as its functional form, and a copy to the tensor that it writes to."""
    try:
        functional = out_of_place(call.func)
    except CaptureError:
        return run_on_full_tensors(call)
    named = {name: argument for name, argument in call.named().items() if name != "out"}
    inner = OpCall.of(functional, *schema(functional).unbind(named))
    result, (target, *others) = _runner_for(functional)(inner), call.written
    if others or isinstance(result, Tensor) or result.shape != target.shape:
        return run_on_full_tensors(call)
    if not torch.can_cast(result.local.dtype, target.local.dtype):
        return run_on_full_tensors(call)  # Raises PyTorch's own error.
    return run_elementwise(OpCall.of(aten.copy_.default, [target, result], {}))
