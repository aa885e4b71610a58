"""`LocalShard`, a rank's part of a tensor, and `OpCall`, an op with such parts as its operands."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.runtime.eager.distribution import Distribution, MeshContext, Strides, dense_strides
from meshwright.runtime.eager.executor_state import ExecutorState


class Memory:
    """The local memory that a tensor shares with its views. It counts the writes to any of them."""

    __slots__ = ("__weakref__", "root", "writes")
    is_copy = False  # Whether it only stands for another tensor's memory. See `views.py`.
    is_weight = False  # Whether it is that of a weight in an eager call.
    pending: tuple[str, ...] = ()  # The axes over which it is still to be summed. See `partials.py`.

    def __init__(self, root: Tensor) -> None:
        self.root, self.writes = root, 0

    def version(self) -> tuple[int, int]:
        """Returns a value that changes with each write, also with one to the result of `to_local()`."""
        return self.writes, 0 if self.root.is_inference() else internals.writes_to(self.root)

    def before_use(self) -> None:
        """Is called before an op reads or writes the memory."""

    def after_write(self) -> None:
        self.writes += 1


@dataclass(slots=True, eq=False)
class LocalShard:
    """This rank's part of a tensor, with what it knows of the full tensor.

    `local` orders its dims in memory as `strides` do. So it has every view that the full tensor has.
    """

    distribution: Distribution
    local: Tensor
    strides: Strides  # Those that the tensor would have on one device.
    offset: int
    memory: Memory
    name: str  # The parameter that it is a view of or, if it is split, was computed from. Or empty.
    executor: ExecutorState | None = None  # Set if it is a weight or an activation of an eager call.

    @classmethod
    def of(cls, distribution: Distribution, local: Tensor, strides: Strides, name: str) -> "LocalShard":
        """Returns the shard of a tensor that is no view. `local` is copied if its strides do not suit."""
        if strides == distribution.contiguous_strides:
            local = local.contiguous()
        elif local.stride() != (wanted := dense_strides(local.shape, strides)):
            local = local.new_empty_strided(local.shape, wanted).copy_(local)
        return cls(distribution, local, strides, 0, Memory(local), name)

    @classmethod
    def replicated(cls, context: MeshContext, full: Tensor, name: str = "") -> "LocalShard":
        """Returns a plain tensor as one that every rank has. They share their memory."""
        distribution = context.replicated(full.shape)
        return cls(distribution, full, full.stride(), int(full.storage_offset()), Memory(full), name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.distribution.shape

    def is_aliased(self) -> bool:
        """Whether another tensor shares this one's memory, as a view or a base does."""
        shared, self.memory = weakref.ref(self.memory), Memory(self.local)
        self.memory = shared() or self.memory
        return shared() is not None

    def on_meta(self) -> Tensor:
        """Returns the full tensor on the `meta` device, on which an op gives its results' shapes."""
        return meta_tensor(self.shape, self.strides, self.offset, self.local.dtype)


def meta_tensor(shape: Sequence[int], strides: Strides, offset: int, dtype: torch.dtype) -> Tensor:
    end = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    return torch.empty(end, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def absent_local(ndim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the local tensor for a stage that does not hold a tensor. Element-wise ops can run on it.

    It is empty, except for a scalar, where it holds a 1 that nothing reads.
    """
    return torch.ones((0,) * ndim, dtype=dtype, device=device)


def map_shards(function: Callable[[LocalShard], Any], argument: Any) -> Any:
    """Returns an op's argument or result with each `LocalShard` in it replaced by `function(shard)`."""
    kind = type(argument)
    if kind is LocalShard:
        return function(argument)
    if kind is list or kind is tuple:
        return kind([map_shards(function, item) for item in argument])
    return argument


def map_tensors(function: Callable[[Tensor], Any], argument: Any) -> Any:
    """Returns an op's argument or result with each tensor in it replaced by `function(tensor)`."""
    kind = type(argument)
    if kind is list or kind is tuple:
        return kind([map_tensors(function, item) for item in argument])
    return function(argument) if isinstance(argument, Tensor) else argument


@dataclass(slots=True, eq=False)
class OpCall:
    """A call of an op in which every tensor is a `LocalShard`."""

    func: Any  # An ATen op, or one of our kernels, which takes only keywords.
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    operands: Sequence[LocalShard]  # All the shards among the arguments, in order.
    written: Sequence[LocalShard]  # Those that the op writes to.
    running: ExecutorState | None = None  # Set if the op is part of an eager call's forward or backward.

    @classmethod
    def of(
        cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], running: ExecutorState | None = None
    ) -> "OpCall":
        written: list[LocalShard] = []
        if isinstance(func, internals.OpOverload) and (signature := internals.schema(func)).written:
            named = signature.bind(tuple(args), kwargs)
            written = _shards_in(named[name] for name in signature.written)
        return cls(func, args, kwargs, _shards_in([*args, *kwargs.values()]), written, running)

    @property
    def context(self) -> MeshContext:
        return self.operands[0].distribution.context

    @property
    def name(self) -> str:
        """The parameter that the results are computed from: that of the first operand that is split."""
        for operand in self.operands:
            if not operand.distribution.is_replicated:
                return operand.name
        return ""

    @property
    def description(self) -> str:
        return describe(self.func, self.name)

    def named(self) -> dict[str, Any]:
        """Returns all the arguments by name."""
        if not isinstance(self.func, internals.OpOverload):
            return dict(self.kwargs)
        return internals.schema(self.func).bind(tuple(self.args), self.kwargs)

    def run_on(self, tensor_for: Callable[[LocalShard], Any]) -> Any:
        """Calls the op, with `tensor_for(shard)` in place of each shard."""
        kwargs = {name: map_shards(tensor_for, argument) for name, argument in self.kwargs.items()}
        return self.func(*map_shards(tensor_for, self.args), **kwargs)


def local_of(shard: LocalShard) -> Tensor:
    return shard.local


@functools.lru_cache(maxsize=1 << 12)
def describe(func: Any, name: str) -> str:
    """Returns text such as "sum of head.weight", by which ranks compare their calls."""
    op = (
        getattr(func, "overloadpacket", func)
        .__name__.replace("_local_scalar_dense", "item")
        .replace("linalg_vector_", "")
    )
    return f"{op.lstrip('_')} of {name or 'a sharded tensor'}"


def _shards_in(arguments: Iterable[Any]) -> list[LocalShard]:
    shards = []
    for argument in arguments:
        if type(argument) is LocalShard:
            shards.append(argument)
        elif type(argument) in (list, tuple):
            shards += _shards_in(argument)
    return shards
