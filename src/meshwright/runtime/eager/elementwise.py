"""Runs element-wise ops, and their foreach forms, on the shards themselves.

This is all that most optimizers do, so operands that are distributed alike take a short path, with no
planning and no communication.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.rank import seeded
from meshwright.ir.layout import Layout
from meshwright.ir.program import Op, Value
from meshwright.rules.registry import pointwise
from meshwright.rules.strategy import Operand, Strategy, merge, output_layouts
from meshwright.runtime.eager.distribution import (
    Distribution,
    Strides,
    common_holders,
    dense_strides,
    distribution_of,
)
from meshwright.runtime.eager.reshard import local_under
from meshwright.runtime.eager.shard import LocalShard, OpCall, absent_local, local_of, map_tensors
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

# Element-wise, though PyTorch does not tag them so.
_UNTAGGED = frozenset(
    {aten.copy_, aten.fill_, aten.zero_, aten.clone, aten._to_copy, aten.masked_fill_}
    | {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
)
_DRAWS = frozenset(
    {aten.bernoulli, aten.bernoulli_, aten.native_dropout, aten.rand_like, aten.randn_like, aten.randint_like}
    | {aten.uniform_, aten.normal_, aten.exponential_}
)
_FOREACH_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def is_elementwise(func: OpOverload) -> bool:
    is_tagged = torch.Tag.pointwise in func.tags and torch.Tag.data_dependent_output not in func.tags
    return (is_tagged or func.overloadpacket in _UNTAGGED) and schema(func).written in ((), ("self",))


def is_foreach(func: OpOverload) -> bool:
    """Whether an op takes lists of tensors, and is element-wise on those at each position."""
    name = func.overloadpacket.__name__
    is_listed = name.startswith("_foreach_") and name not in _FOREACH_REDUCTIONS
    return (is_listed or name in _FUSED_OPTIMIZERS) and "out" not in schema(func).written


def run_elementwise(call: OpCall) -> Any:
    """Runs an op on the distribution of the tensor that it writes, or else on the one that its rule picks."""
    target = _target(call.operands, call.written[0] if call.written else None)
    if all(_is_aligned(operand, target) for operand in call.operands):
        results = call.run_on(local_of)
    else:
        results = call.run_on(lambda operand: _aligned(operand, target, call))
    if call.written:
        return None
    strides, name = _result_strides(call, target), call.name
    return map_tensors(lambda local: LocalShard.of(target, local, strides, name), results)


def draws_elementwise(call: OpCall) -> bool:
    """Whether a random op draws one number for each element of its operand, from the global generator."""
    is_elementwise_draw = call.func.overloadpacket in _DRAWS and len(call.operands) == 1
    return is_elementwise_draw and call.named().get("generator") is None


def run_drawing_shards(call: OpCall) -> Any:
    """Runs such a random op on the shards. Replicas get the same numbers, and other shards get others."""
    operand, seed = call.operands[0], int(torch.randint(1 << 62, (), device="cpu"))
    shard = tuple(call.context.coordinates[axis] for axis in operand.distribution.layout.cut_axes)
    with seeded(operand.local.device, seed, 0, shard):
        return run_elementwise(call)


def run_foreach(call: OpCall) -> Any:
    """Runs a foreach op or a fused optimizer as one call, on the shards of all its tensors."""
    arguments = [*call.args, *call.kwargs.values()]
    columns = [each for each in arguments if type(each) is list and each and type(each[0]) is LocalShard]
    if len({len(column) for column in columns}) != 1:
        return call.run_on(LocalShard.on_meta)  # Raises PyTorch's own error.
    written = set(map(id, call.written))
    rows = list(zip(*columns))
    targets = [_target(row, row[0] if written else None) for row in rows]
    moved = [
        (operand, target)
        for row, target in zip(rows, targets)
        for operand in row
        if not _is_aligned(operand, target)
    ]
    shared = [each for each in arguments if type(each) is LocalShard]
    if moved or not all(each.distribution.is_replicated for each in shared):
        results = _run_resharded(call, rows, targets, written)
    else:
        results = call.run_on(local_of)
    if written:
        return None
    return [
        LocalShard.of(target, local, _strides_like(row, target), _name_of(row))
        for local, row, target in zip(results, rows, targets)
    ]


def _run_resharded(
    call: OpCall, rows: Sequence[Sequence[LocalShard]], targets: Sequence[Distribution], written: set[int]
) -> Any:
    """Runs a foreach op whose operands must first be resharded, and copies back those that it wrote to."""
    copies: list[tuple[LocalShard, LocalShard]] = []

    def prepared(operand: LocalShard, target: Distribution) -> Tensor:
        if _is_aligned(operand, target):
            return operand.local
        local = _aligned(operand, target, call).contiguous()  # The fused kernels need equal strides.
        if id(operand) in written:
            copies.append((operand, LocalShard.of(target, local, target.contiguous_strides, operand.name)))
        return local

    def argument(given: Any) -> Any:
        if type(given) is LocalShard:
            return local_under(given, call.context.replicated(given.shape), call.description)
        if type(given) is list and given and type(given[0]) is LocalShard:
            return list(map(prepared, given, targets))
        return given

    results = call.func(*map(argument, call.args), **{k: argument(v) for k, v in call.kwargs.items()})
    for operand, copy in copies:
        operand.local.copy_(local_under(copy, operand.distribution, call.description))
    return results


def _name_of(row: Sequence[LocalShard]) -> str:
    return next((operand.name for operand in row if not operand.distribution.is_replicated), "")


def _is_aligned(operand: LocalShard, target: Distribution) -> bool:
    """Whether an operand's local tensor can be used as it is."""
    own = operand.distribution
    return own is target or (not own.shape and own.is_replicated) or own == target


def _aligned(operand: LocalShard, target: Distribution, call: OpCall) -> Tensor:
    """Returns the part of an operand that this rank needs for its part of the result."""
    if _is_aligned(operand, target):
        return operand.local
    local = local_under(operand, broadcast_to(target, operand.shape), call.description)
    return local if target.is_held else absent_local(local.ndim, local.dtype, local.device)


@functools.lru_cache(maxsize=1 << 12)
def broadcast_to(target: Distribution, shape: tuple[int, ...]) -> Distribution:
    """Returns the distribution that an operand of this shape needs, for a result under `target`."""
    torch.empty(shape, device="meta").expand(target.shape)  # Raises on all ranks if the shapes do not fit.
    dims = target.layout.dims[len(target.shape) - len(shape) :]
    layout = Layout(tuple(() if size == 1 else cuts for size, cuts in zip(shape, dims)))
    return distribution_of(target.context, shape, layout, target.holders)


def _target(operands: Sequence[LocalShard], written: LocalShard | None) -> Distribution:
    """Returns the distribution of the result."""
    first = (written or operands[0]).distribution
    if written is not None or all(_is_aligned(operand, first) for operand in operands):
        return first
    return _merged(tuple(operand.distribution for operand in operands))


@functools.lru_cache(maxsize=1 << 12)
def _merged(operands: tuple[Distribution, ...]) -> Distribution:
    """Returns the distribution of the result that moves the least, by the rule of element-wise ops."""
    context, shape = operands[0].context, tuple(torch.broadcast_shapes(*(each.shape for each in operands)))
    values = tuple(Value(operand.shape, torch.float32) for operand in operands)
    rule = pointwise(Op(aten.add.Tensor, {"operands": values}, (Value(shape, torch.float32),)))
    offers = [Operand(dims, each.layout, each.numel) for dims, each in zip(rule.inputs, operands)]
    (layout,) = output_layouts(rule, merge(rule, offers, context.mesh, Strategy()))
    return distribution_of(context, shape, layout, common_holders(operands))


def _result_strides(call: OpCall, target: Distribution) -> Strides:
    """Returns the strides that the result would have on one device."""
    memory_format = call.kwargs.get("memory_format")
    if memory_format in (None, torch.preserve_format):
        return _strides_like(call.operands, target)
    return torch.empty(target.shape, device="meta", memory_format=memory_format).stride()


def _strides_like(operands: Sequence[LocalShard], target: Distribution) -> Strides:
    """Returns the strides that PyTorch gives an element-wise result, which follow those of its operands."""
    if all(operand.strides == operand.distribution.contiguous_strides for operand in operands):
        return target.contiguous_strides
    return _permuted_strides(target.shape, tuple((operand.shape, operand.strides) for operand in operands))


@functools.lru_cache(maxsize=1 << 12)
def _permuted_strides(
    shape: tuple[int, ...], operands: tuple[tuple[tuple[int, ...], Strides], ...]
) -> Strides:
    metas = [torch.empty_strided(*operand, device="meta") for operand in operands]
    result = functools.reduce(
        torch.add, metas[1:], torch.empty_like(metas[0]) if len(metas) == 1 else metas[0]
    )
    return dense_strides(shape, result.stride())
