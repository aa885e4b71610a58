"""Chooses how to run an op on sharded tensors, and keeps views and their bases equal around it."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.functionalize import out_of_place
from meshwright.capture.one_device import check_no_collective
from meshwright.errors import CaptureError
from meshwright.ir.layout import Layout
from meshwright.rules.factories import is_random
from meshwright.runtime.eager.by_rule import run_plan
from meshwright.runtime.eager.distribution import Distribution, dense_strides, distribution_of
from meshwright.runtime.eager.elementwise import (
    draws_elementwise,
    is_elementwise,
    is_foreach,
    run_drawing_shards,
    run_elementwise,
    run_foreach,
)
from meshwright.runtime.eager.executor_state import ExecutorState
from meshwright.runtime.eager.gradient_layouts import expand_gradient, gradient_distribution
from meshwright.runtime.eager.on_full_tensors import run_on_full_tensors, run_random
from meshwright.runtime.eager.operand_checks import check_operands
from meshwright.runtime.eager.partials import keeps_partials, run_on_partials
from meshwright.runtime.eager.planning import plan_for
from meshwright.runtime.eager.reductions import run_norms, run_overflow_check
from meshwright.runtime.eager.reshard import resharded
from meshwright.runtime.eager.shard import LocalShard, OpCall, local_of, map_shards, map_tensors
from meshwright.runtime.eager.views import is_view, run_view
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

Runner = Callable[[OpCall], Any]

_PICKING_VIEWS = (aten.select.int, aten.slice.Tensor)
_NEW = (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)


def run(call: OpCall) -> Any:
    """Runs an op as one device would, and returns its results as `LocalShard`s.

    What it returns for an argument that the op writes to means nothing.
    """
    state = _enter(call)
    results = _run(call)
    return results if state is None else _leave(call, results, state)


def run_kernel_op(call: OpCall, like: Any) -> Any:
    """Runs one of our kernels by its rule. `like` are tensors with the shapes and dtypes of its results."""
    state = _enter(call)
    for operand in call.operands:
        operand.memory.before_use()
    call = _on_one_stage(call)
    plan = plan_for(call, like)
    assert plan is not None, f"{call.func} has no rule"
    results = run_plan(call, plan)
    return results if state is None else _leave(call, results, state)


def _enter(call: OpCall) -> ExecutorState | None:
    """Returns the state of the eager call from which some operand comes, and notes whether it is running."""
    for operand in call.operands:
        if (state := operand.executor) is not None:
            state.ops += 1
            call.running = state if state.is_running else None
            return state
    return None


def _leave(call: OpCall, results: Any, state: ExecutorState) -> Any:
    """Marks the results of an op as coming from an eager call, and returns them."""
    for result in results if type(results) in (list, tuple) else (results,):
        if type(result) is LocalShard:
            result.executor = state
    return results


def _run(call: OpCall) -> Any:
    runner = _runner_for(call.func)
    if (
        call.func in _PICKING_VIEWS
        and call.running is None
        and not call.operands[0].distribution.is_replicated
    ):
        check_operands(call)  # All ranks must pick the same elements.
    if call.func is aten.expand.default and (gradient := expand_gradient(call)) is not None:
        return gradient
    if runner in _READ_NO_VALUES or runner is run_view:
        return runner(call)
    if runner is run_foreach and len(call.args[0]) > 1 and any(each.memory.is_copy for each in call.written):
        return _row_by_row(call)
    if runner is _collective:
        call.written = call.operands  # Their schemas do not say which arguments they write to.
    if keeps_partials(call):
        return run_on_partials(call)
    is_split = False
    for operand in call.operands:
        operand.memory.before_use()
        is_split = is_split or not operand.distribution.is_replicated
    if is_split:
        if call.running is None or call.running.checks_operands:
            check_operands(call)
        results = runner(_on_one_stage(call))
    elif runner is _collective or (runner is _random and any(each.name for each in call.operands)):
        results = runner(call)  # Even a replicated parameter is drawn from rank 0's generator.
    else:
        results = run_on_full_tensors(call)
    for operand in call.written:
        operand.memory.after_write()
    return results


def _row_by_row(call: OpCall) -> None:
    """Runs a foreach op on one tensor at a time, since two may be copies of overlapping parts of one base."""
    count = len(call.args[0])
    for row in range(count):
        args = [x[row : row + 1] if type(x) is list and len(x) == count else x for x in call.args]
        _run(OpCall.of(call.func, args, call.kwargs, call.running))


def _on_one_stage(call: OpCall) -> OpCall:
    """Returns a model's op with its operands on the stage of the latest weight, if they are on several.

    Activations thus follow the weights from stage to stage, and never the other way.
    """
    state = call.running
    if state is None or call.written or call.context.mesh.pp_size == 1:
        return call
    holders = [set(operand.distribution.holders) for operand in call.operands]
    if set.intersection(*holders) or not any(own.issuperset(state.stage) for own in holders):
        return call

    def moved(operand: LocalShard) -> LocalShard:
        own = operand.distribution
        is_there = set(own.holders).issuperset(state.stage)
        return operand if is_there else resharded(operand, own.with_holders(state.stage), call.description)

    kwargs = {name: map_shards(moved, argument) for name, argument in call.kwargs.items()}
    return OpCall.of(call.func, map_shards(moved, call.args), kwargs, state)


@functools.cache
def _runner_for(func: OpOverload) -> Runner:
    if func is aten.is_same_size.default:
        return _is_same_size
    if func.overloadpacket in (aten.is_pinned, aten.record_stream):
        return _on_locals
    if func.overloadpacket in _NEW:
        return _new_tensor
    if "c10d" in func.namespace:
        return _collective
    if is_view(func):
        return run_view
    if is_random(func):
        return _random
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


def _collective(call: OpCall) -> Any:
    if call.running is not None and call.running.depth:
        check_no_collective(call.func)
    return run_on_full_tensors(call)


def _random(call: OpCall) -> Any:
    """Runs a random op. In a model, the ranks' generators are equal already, and each may draw its shard."""
    if call.running is None:
        return run_random(call)
    if call.running.draws_locally and draws_elementwise(call):
        return run_drawing_shards(call)
    return run_on_full_tensors(call)


def _new_distribution(call: OpCall, shape: tuple[int, ...]) -> Distribution:
    """Returns the distribution for a new tensor, such as that of `x.new_zeros(shape)`.

    It is split as `x` is if it has the same shape. In a model it is so along the leading dims that agree,
    since those are usually the batch.
    """
    own = call.operands[0].distribution
    if shape == own.shape and own.numel > 1:
        return own
    if (of_gradient := gradient_distribution(own.context, shape)) is not None:
        return of_gradient
    agreeing = len(list(itertools.takewhile(bool, map(operator.eq, shape, own.shape))))
    if call.running is None or not agreeing or 0 in shape:
        return own.context.replicated(shape)
    layout = Layout(own.layout.dims[:agreeing] + Layout.replicated(len(shape) - agreeing).dims)
    return distribution_of(own.context, shape, layout, own.holders)


def _new_tensor(call: OpCall) -> Any:
    """Runs `new_zeros` or the like."""
    like, named = call.operands[0], call.named()
    distribution = _new_distribution(call, shape := tuple(named["size"]))
    if distribution.is_replicated:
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
    inner = OpCall.of(functional, *schema(functional).unbind(named), call.running)
    result, (target, *others) = _runner_for(functional)(inner), call.written
    if others or isinstance(result, Tensor) or result.shape != target.shape:
        return run_on_full_tensors(call)
    if not torch.can_cast(result.local.dtype, target.local.dtype):
        return run_on_full_tensors(call)  # Raises PyTorch's own error.
    return run_elementwise(OpCall.of(aten.copy_.default, [target, result], {}))
