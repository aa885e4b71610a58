"""`ShardedTensor`, the type of a split model's parameters and gradients, which acts as the full tensor."""

import copy
import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshwright import torch_internals as internals
from meshwright.capture.functionalize import out_of_place
from meshwright.decompositions.composites import FOR_EAGER
from meshwright.errors import UsageError
from meshwright.ir.layout import Layout, Spec
from meshwright.runtime.eager import dispatch
from meshwright.runtime.eager.decompositions import ON_SPLIT_TENSORS
from meshwright.runtime.eager.distribution import Distribution
from meshwright.runtime.eager.gradient_layouts import SHRINKING, remember
from meshwright.runtime.eager.lost_aliases import watch_copy
from meshwright.runtime.eager.operand_checks import check_replicated, count_write
from meshwright.runtime.eager.pickling import check_own, describe_shard, described_shard
from meshwright.runtime.eager.reshard import gather, resharded
from meshwright.runtime.eager.shard import LocalShard, OpCall, describe, map_shards, map_tensors
from meshwright.runtime.eager.stock_dtensors import (
    SHARD_ADVICE,
    check_own_stock,
    layout_of,
    shard_of_stock,
    spec_for,
)
from meshwright.runtime.eager.views import is_view

aten = torch.ops.aten


class ShardedTensor(internals.DTensorParts, DTensor):
    """A tensor that is spread over a mesh and its pipeline stages. Every op on it means the full tensor.

    All ranks must make the same calls on it. A result that is replicated, as every reduction to a scalar is,
    may then be read by one rank alone.
    """

    __slots__ = ("shard",)
    shard: LocalShard

    def __new__(cls, shard: Any, spec: Any = None, *, requires_grad: bool = False) -> Any:
        if spec is not None:  # A library has called `type(tensor)(local, spec)`.
            return DTensor(shard, spec, requires_grad=requires_grad)
        local = shard.local
        tensor = internals.wrapper_tensor(cls, shard.shape, shard.strides, shard.offset, local)
        tensor.shard = shard
        return tensor

    def __init__(self, shard: LocalShard) -> None:
        """Skips the initialiser of `DTensor`, which is slow and sets nothing."""

    def dtensor_local(self) -> Tensor:
        return self.shard.local

    def dtensor_spec(self) -> Any:
        shard, connection = self.shard, self.shard.distribution.context.connection
        if connection is None or connection.device_mesh is None:
            return None
        return spec_for(shard.distribution, shard.strides, shard.local.dtype, connection.device_mesh)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, signature = kwargs or {}, internals.schema(func)
        if signature.is_composite:  # These arrive whole only under `inference_mode`.
            result = FOR_EAGER[func](**signature.bind(args, kwargs)) if func in FOR_EAGER else NotImplemented
            return func.decompose(*args, **kwargs) if result is NotImplemented else result
        if signature.changes_metadata:
            return _change_metadata(func, args, kwargs)
        call = _call_on_shards(func, args, kwargs)
        for operand in call.operands:
            if (state := operand.executor) is not None and state.has_loss_scale and not state.is_running:
                _check_not_differentiated(args, kwargs)
        if func in SHRINKING and args[0].requires_grad and torch.is_grad_enabled():
            remember(call.operands[0].distribution)
        if func in ON_SPLIT_TENSORS and any(each.distribution.layout.cut_axes for each in call.operands):
            results = ON_SPLIT_TENSORS[func](*args, **kwargs)
            if results is not NotImplemented:
                return results
        if signature.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch.no_grad():  # A view of a normal tensor is a normal one.
                return map_shards(cls, dispatch.run(call))
        if signature.outs and any(not each.distribution.numel for each in call.written):
            return _run_with_empty_outs(func, args, kwargs)
        results = dispatch.run(call)
        results = map_shards(_in_model if call.running and not is_view(func) else cls, results)
        return signature.with_written_results(results, args, kwargs) if signature.written else results

    @classmethod
    def run_kernel(cls, kernel: Any, like: Any, args: dict[str, Any]) -> Any:
        """Runs one of our kernels. `like` is an empty tensor, or several, that the results are to be like."""
        for placeholder in like if isinstance(like, tuple) else (like,):
            internals.local_part(placeholder).untyped_storage().resize_(0)
        return map_shards(cls, dispatch.run_kernel_op(_call_on_shards(kernel, (), args), like))

    def take_hint(self, spec: Spec) -> None:
        """Reshards an activation in place to the layout of a hint, unless other tensors share its memory."""
        shard, own = self.shard, self.shard.distribution
        target = own.with_layout(Layout.of(spec, own.shape, own.context.mesh))
        if target != own and not shard.memory.is_copy and not shard.is_aliased():
            shard.memory.before_use()
            _rebind(self, replace(resharded(shard, target, "a hint"), executor=shard.executor))

    @property
    def data(self) -> Tensor:
        return internals.data_of(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """Makes this tensor stand for `new`. A parameter keeps its own distribution."""
        own, shard = self.shard, shard_of_tensor(new, self.shard.distribution)
        is_parameter = isinstance(self, nn.Parameter)
        if is_parameter and shard.shape != own.shape:
            raise UsageError(
                f"{own.name} has shape {list(own.shape)}, and its .data cannot be given {list(shard.shape)}. "
                "Change the model first, and parallelize it last."
            )
        if is_parameter and own.memory.is_weight:  # It stands for the parameter during an eager call.
            self.data.copy_(new.detach())
            return
        if is_parameter and (shard.distribution != own.distribution or shard.strides != own.strides):
            call = f"the assignment to .data of {own.name}"
            shard.memory.before_use()
            if shard.distribution.is_replicated:
                check_replicated(shard.local, call)
            local = resharded(shard, own.distribution, call).local
            source, shard = shard, LocalShard.of(own.distribution, local, own.strides, own.name)
            watch_copy(source.local, shard.local)
        if not own.distribution.is_replicated and own.executor is None:
            count_write("the assignment to .data")
        _rebind(self, replace(shard, name=own.name))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Also refuses another rank's shard, since an optimizer calls nothing else on loaded state."""
        check_own(self.shard)
        return super().to(*args, **kwargs)

    # The methods of `DTensor`.

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """Returns the full tensor as a plain one, which is differentiable. Call it on every rank."""
        return _ToFullTensor.apply(self)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        """Returns this rank's shard. It is empty if another pipeline stage holds the tensor."""
        self.shard.memory.before_use()
        local = _ToLocal.apply(self) if torch.is_grad_enabled() and self.requires_grad else self.shard.local
        local = local.clone() if self.shard.memory.is_weight else local  # That memory is about to be freed.
        return local if self.shard.distribution.is_held else local.flatten()[:0]

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        own = self.shard.distribution
        if placements is None or (device_mesh is not None and device_mesh != self.device_mesh):
            raise UsageError("redistribute takes placements on the tensor's own device_mesh.")
        target = own.with_layout(layout_of(placements, own.shape, own.context))
        target = target if target.layout.cut_axes else own.context.replicated(own.shape)
        return _Redistribute.apply(self.to(options.get("forward_dtype") or self.dtype), target)

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        return super().__create_write_items__(fqn, object) if self.shard.distribution.is_held else []

    def __create_chunk_list__(self) -> Any:
        return super().__create_chunk_list__() if self.shard.distribution.is_held else []

    # Uses of the memory, which PyTorch does not dispatch.

    def tolist(self) -> Any:
        return full_values(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns the full tensor as an array. It is read-only, since a write would not reach the shards."""
        full = (
            full_values(self, "numpy").detach().requires_grad_(self.requires_grad and torch.is_grad_enabled())
        )
        is_own_memory = self.shard.distribution.is_replicated and not self.shard.memory.is_copy
        array = (full if is_own_memory else full.clone()).numpy(force=force)
        array.flags.writeable = False
        return array

    def apply_(self, callable: Any) -> Tensor:
        return self.copy_(full_values(self, "apply_").clone().apply_(callable))

    def map_(self, other: Tensor, callable: Any) -> Tensor:
        return self.copy_(full_values(self, "map_").clone().map_(full_values(other, "map_"), callable))

    def share_memory_(self) -> Tensor:
        self.shard.local.share_memory_()
        return self

    def data_ptr(self) -> int:
        shard = self.shard
        if shard.executor is not None and shard.executor.is_running and not shard.memory.is_weight:
            raise UsageError(
                "The model hands a tensor's memory to a kernel of its own, and each rank has only a shard. "
                "Wrap that kernel in torch.library.custom_op."
            )
        return super().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return full_values(self, "__dlpack__").clone().__dlpack__(**options)

    def __float__(self) -> float:
        return float(full_values(self, "item"))

    def __int__(self) -> int:
        return int(full_values(self, "item"))

    def __index__(self) -> int:
        return full_values(self, "item").__index__()

    def __format__(self, format_spec: str) -> str:
        is_in_model = self.shard.executor is not None and self.shard.executor.is_running
        if not self.ndim and (format_spec or is_in_model or self.shard.distribution.is_replicated):
            return format(full_values(self, "item"), format_spec)
        return object.__format__(self, format_spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """Shows the values that this rank has, so that one rank may print it alone."""
        distribution = self.shard.distribution
        if distribution.is_replicated:
            return repr(full_values(self, "repr"))
        where = distribution.layout.describe(distribution.shape)
        if self.shard.memory.is_weight or self.shard.memory.pending:
            return f"ShardedTensor({where})"
        if not distribution.is_held:
            return f"ShardedTensor({where}, on another stage)"
        return f"ShardedTensor({where}, rank {distribution.context.number}'s shard: {self.shard.local})"

    # Copies.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return Tensor.__deepcopy__(self, memo)  # Raises PyTorch's own error.
        memo[id(self)] = duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        if self.grad is not None and not isinstance(self, nn.Parameter):
            duplicate.grad = copy.deepcopy(self.grad, memo)
        return duplicate

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, nn.Parameter)
        if self.shard.distribution.is_replicated:
            full = full_values(self, "pickle").clone().requires_grad_(self.requires_grad)
            return (nn.Parameter(full, self.requires_grad) if is_parameter else full).__reduce_ex__(protocol)
        warnings.warn(
            "A sharded tensor is being pickled, as by torch.save. The file gets only this rank's shards, so "
            f"only the same rank under the same plan can load it. {SHARD_ADVICE}",
            stacklevel=1,
        )
        return load_shard, (self.shard.local, describe_shard(self.shard), self.requires_grad, is_parameter)


def load_shard(local: Tensor, record: dict[str, Any], requires_grad: bool, is_parameter: bool) -> Tensor:
    """Rebuilds a pickled `ShardedTensor`. Files refer to this function by its module and its name."""
    tensor = ShardedTensor(described_shard(local, record))
    internals.mark_parameter(tensor, is_parameter)
    return tensor.requires_grad_(requires_grad)


def full_values(tensor: Tensor, call: str) -> Tensor:
    """Returns the full tensor as a plain one, outside autograd. It may share the shard's memory."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    shard = tensor.shard
    check_own(shard)
    shard.memory.before_use()
    return gather(shard, f"{call} of {shard.name or 'a sharded tensor'}")


def check_loadable(entry: Any) -> None:
    """Raises if an entry of a state dict is another rank's shard."""
    if isinstance(entry, ShardedTensor):
        check_own(entry.shard)
    elif isinstance(entry, DTensor):
        check_own_stock(entry)


def sharded_like(like: Tensor, local: Tensor, suffix: str = "") -> Tensor:
    """Returns a tensor that is distributed as `like` is, from this rank's shard of it."""
    if not isinstance(like, ShardedTensor):
        return local
    shard = like.shard
    return ShardedTensor(LocalShard.of(shard.distribution, local, shard.strides, shard.name + suffix))


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Records that the shards of these tensors were written to directly. Call it on every rank.

    Views of them then show the new values, and autograd refuses a backward that needs the old ones.
    """
    for tensor in tensors:
        if type(tensor) is ShardedTensor:
            tensor.shard.memory.after_write()
    torch.autograd.graph.increment_version(tensors)


def write_count(x: Tensor) -> int:
    """Returns a number that changes when a tensor, sharded or plain, is written to in place."""
    if isinstance(x, ShardedTensor):
        return x.shard.memory.writes
    return 0 if x.is_inference() else internals.writes_to(x)


def shard_of_tensor(tensor: Tensor, beside: Distribution) -> LocalShard:
    """Returns any tensor as a shard on the mesh of `beside`. A plain one counts as replicated."""
    context = beside.context
    if not isinstance(tensor, ShardedTensor):
        if isinstance(tensor, DTensor):
            return shard_of_stock(tensor, context, beside.holders)
        return LocalShard.replicated(context, tensor.to_dense() if tensor.is_sparse else tensor)
    shard = tensor.shard
    if shard.distribution.context.connection is None:
        check_own(shard)
    if shard.distribution.context is context:
        return shard
    return LocalShard.replicated(context, full_values(tensor, "a use on another mesh"), shard.name)


def _call_on_shards(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> OpCall:
    """Returns the call with a `LocalShard` for each tensor, all on the mesh of the first sharded one."""
    first = args[0] if args else None
    if type(first) is not ShardedTensor:
        leaves = internals.pytree.tree_leaves((args, kwargs))
        first = next(leaf for leaf in leaves if isinstance(leaf, ShardedTensor))
    convert = functools.partial(shard_of_tensor, beside=first.shard.distribution)
    named = {name: map_tensors(convert, argument) for name, argument in kwargs.items()}
    return OpCall.of(func, map_tensors(convert, args), named)


def _in_model(shard: LocalShard) -> Tensor:
    """Returns a new result of a model's op. Replicated integers are plain: C++ may read their memory."""
    is_exact = not (shard.local.is_floating_point() or shard.local.is_complex())
    is_plain = is_exact and shard.distribution.is_replicated and not shard.memory.pending
    return shard.local if is_plain else ShardedTensor(shard)


def _check_not_differentiated(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises if an activation that was kept from forward may get a gradient with no loss scale."""
    tensors = [x for x in internals.pytree.tree_leaves((args, kwargs)) if isinstance(x, ShardedTensor)]
    if torch.is_grad_enabled() and any(x.requires_grad and x.shard.executor for x in tensors):
        raise UsageError(
            "Under precision='fp16', gradients may enter the model only through what forward returns. Return "
            "this tensor, read it under torch.no_grad(), or use precision='bf16'."
        )


def _rebind(tensor: ShardedTensor, shard: LocalShard) -> None:
    """Makes a tensor stand for another shard, with that one's shape, strides, dtype and device."""
    own = tensor.shard
    if (shard.local.dtype, shard.local.device) != (own.local.dtype, own.local.device):
        internals.set_data(tensor, ShardedTensor(shard))
    elif (shard.shape, shard.strides, shard.offset) != (own.shape, own.strides, own.offset):
        internals.reshape_stand_in(tensor, shard.shape, shard.strides, shard.offset)
    tensor.shard = shard


def _change_metadata(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Runs an op such as `squeeze_`, `resize_` or `set_`, which changes what a tensor stands for."""
    tensor, *rest = args
    if not isinstance(tensor, ShardedTensor):
        return func(tensor, *(full_values(each, "set_") for each in rest), **kwargs)
    if func is aten.set_.source_Tensor:
        new = rest[0]
    elif func.overloadpacket in (aten.resize_, aten.resize_as_):
        shape = rest[0].shape if isinstance(rest[0], Tensor) else rest[0]
        if tuple(shape) == tensor.shard.shape:
            return tensor
        new = full_values(tensor, "resize_").clone().resize_(shape, **kwargs)
    elif func.overloadpacket is aten.set_:
        raise UsageError("A sharded tensor has no storage of its own to replace. Use copy_, or assign .data.")
    else:
        new = out_of_place(func)(*args, **kwargs)
    if isinstance(tensor, nn.Parameter):
        tensor.data = new
    else:
        _rebind(tensor, shard_of_tensor(new, tensor.shard.distribution))
    return tensor


def _run_with_empty_outs(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op whose `out=` tensors are empty, and so take the shapes of its results."""
    call = describe(func, "")
    full = {name: map_tensors(lambda x: full_values(x, call), given) for name, given in kwargs.items()}
    results = func(*map_tensors(lambda x: full_values(x, call), args), **full)
    signature = internals.schema(func)
    for name in signature.outs:
        if isinstance(out := kwargs[name], ShardedTensor):
            _rebind(out, LocalShard.replicated(out.shard.distribution.context, full[name]))
    return signature.with_written_results(results, args, kwargs)


class _ToFullTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.distribution, ctx.name = tensor.shard.distribution, tensor.shard.name
        full = full_values(tensor, "full_tensor")
        return full.clone() if full is tensor.shard.local else full

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Redistribute.apply(grad, ctx.distribution)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.distribution, ctx.name = tensor.shard.distribution, tensor.shard.name
        return tensor.shard.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        strides = ctx.distribution.contiguous_strides
        return ShardedTensor(LocalShard.of(ctx.distribution, grad.detach().clone(), strides, ctx.name))


class _Redistribute(torch.autograd.Function):
    """Returns a copy of any tensor under a distribution. Its gradient passes through unchanged."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Distribution) -> Tensor:
        shard = shard_of_tensor(tensor, target)
        call = f"redistribute of {shard.name or 'a tensor'}"
        shard.memory.before_use()
        if shard.distribution.is_replicated and not target.is_replicated and shard.executor is None:
            check_replicated(shard.local, call)
        return ShardedTensor(replace(resharded(shard, target, call), executor=shard.executor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def distributed_like(like: Tensor, full: Tensor) -> Tensor:
    """Returns a full tensor distributed as `like` is, or itself if that is plain."""
    return _Redistribute.apply(full, like.shard.distribution) if isinstance(like, ShardedTensor) else full


def _as_data_of_plain(new: Tensor) -> Tensor:
    if not isinstance(new, ShardedTensor):
        return new
    full = full_values(new, "the assignment to .data")
    if full is not new.shard.local or new.shard.memory.is_copy:
        watch_copy(new.shard.local, full := full.clone())
    return full


@functools.cache
def prepare_torch() -> None:
    """Tells PyTorch about `ShardedTensor`. Call it before the first one is made."""
    internals.register_dtensor_subclass(ShardedTensor)
    # PyTorch would let `plain.data = sharded` leave the plain tensor with no memory.
    internals.convert_assigned_data(_as_data_of_plain)


torch.serialization.add_safe_globals([load_shard])
