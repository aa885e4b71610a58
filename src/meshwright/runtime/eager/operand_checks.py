"""Queues the checks that what an op takes to be replicated is equal on all ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.call_sites import users_line
from meshwright.distributed.replicas import Sample, replica_checks
from meshwright.runtime.eager.shard import OpCall

_MESSAGE = (
    "{ranks} passed different plain tensors to {subject}. A plain tensor that meets a sharded one must be "
    "the same on every rank. If it is random, seed all ranks alike, or draw it with torch.randn_like."
)


def check_operands(call: OpCall) -> None:
    """Notes the replicated operands and the Python numbers of an op on split tensors."""
    numbers = _numbers_in([*call.args, *call.kwargs.values()])
    written = set(map(id, call.written))
    for operand in call.operands:
        if operand.distribution.is_replicated and id(operand) not in written:
            if not operand.shape and operand.local.is_cpu:
                numbers += _numbers_in([operand.local.item()])
            else:
                check_replicated(operand.local, call.description)
    is_write = any(not each.distribution.is_replicated for each in call.written)
    replica_checks().count_op(call.func, numbers, is_write)


def count_write(call: str, settings: Sequence[Any] = ()) -> None:
    """Notes a write to split tensors that no op was dispatched for, and the numbers that it depended on."""
    numbers = []
    for setting in settings:
        if isinstance(setting, Tensor) and not setting.is_cpu:
            check_replicated(setting, call)
        else:
            numbers.append(float(setting))
    replica_checks().count_op(call, numbers, is_write=True)


def check_replicated(tensor: Tensor, call: str) -> None:
    """Queues a check that a plain tensor, which `call` uses, is the same on all ranks."""
    if tensor.numel() and not tensor.is_meta and tensor.layout == torch.strided:
        replica_checks().add(Sample.of(tensor, _MESSAGE, f"{call}, at {users_line()}"))


def _numbers_in(arguments: Any) -> list[Any]:
    """Returns the Python numbers among an op's arguments. NaN is left out, since it cannot be sorted."""
    numbers = []
    for argument in arguments:
        kind = type(argument)
        if kind is list:
            numbers += _numbers_in(argument)
        elif (kind is float or kind is int or kind is complex) and argument == argument:
            numbers += (argument.real, argument.imag) if kind is complex else (argument,)
    return numbers
