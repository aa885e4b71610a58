"""Every use of PyTorch's private API, so that a new release breaks one file."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FloorDiv",
    "OpOverload",
    "PythonPrinter",
    "TorchDispatchMode",
    "pytree",
    "without_modes",
]

FunctionNode: Any = torch.autograd.function.BackwardCFunction
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
PLAIN_DEVICE: Any = torch._C.TensorBase.device
APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
chunk_cat: Any = torch._chunk_cat
foreach_copy: Any = torch._foreach_copy_
BUILT_IN_NAMESPACES = ("aten", "prim", "prims", "profiler")
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


@dataclass(frozen=True)
class Schema:
    """What an op's signature says."""

    defaults: Mapping[str, Any]
    types: Mapping[str, str]
    positional: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.positional, args)), **kwargs}

    def unbind(self, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [named.get(name, self.defaults[name]) for name in self.positional]
        return args, {k: v for k, v in named.items() if k not in self.positional and v is not None}


def _has_own_kernel(op: OpOverload) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


@functools.cache
def schema(op: OpOverload) -> Schema:
    arguments = op._schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    return Schema(
        defaults={a.name: a.default_value for a in arguments},
        types={a.name: str(a.type) for a in arguments},
        positional=tuple(a.name for a in arguments if not a.kwarg_only),
        written=written,
        is_view=not written and any(a.alias_info for a in arguments),
        is_composite=op._can_decompose() and not _has_own_kernel(op),
    )


class SymbolicShapes:
    """Infers the shapes of results over symbolic sizes, and remembers what it assumed."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._mode = FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)
        self._mode.cache_enabled = False  # The recorder keeps a much cheaper one.

    def new_size(self, name: str, example: int) -> torch.SymInt:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        symbol = self._env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        size: Any = self._env.create_symintnode(symbol, hint=example)
        return size

    def traced(self, expression: sympy.Basic, example: int) -> Any:
        return self._env.create_symintnode(expression, hint=example)

    def infer(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._mode, enable_python_dispatcher():
            return op(*args, **kwargs)

    def resolve(self, expression: sympy.Basic) -> sympy.Basic:
        """Apply the equalities that tracing has found."""
        return self._env.replace(expression)

    def assumptions(self) -> list[sympy.Basic]:
        deferred = [a.expr for asserts in self._env.deferred_runtime_asserts.values() for a in asserts]
        equalities = [sympy.Eq(a, b, evaluate=False) for a, b in self._env.replacements.items()]
        return [guard.expr for guard in self._env.guards] + deferred + equalities

    def adopt(self, tensor: Any, device: torch.device) -> None:
        """Give a stand-in the attributes that code which detects fake tensors reads."""
        tensor.__dict__.update(fake_mode=self._mode, fake_device=device, constant=None, real_tensor=None)
        tensor.__dict__.update(_fake_device=device, pytype=None, dispatch_keys=None)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a compiler is tracing the kernel that got this tensor."""
    return torch.compiler.is_compiling() or is_fake(tensor)


def runs_on_cuda(tensor: torch.Tensor) -> bool:
    """Whether to call a kernel that only CUDA has. A compiler can trace few of those, and needs none."""
    return tensor.is_cuda and not is_traced(tensor)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd on, even inside the kernel of a library op, which runs below it."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def expression_of(number: Any) -> sympy.Basic:
    return number.node._expr


def stand_in(cls: type, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of class `cls` that has no data."""
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides, dtype=dtype, device=device, storage_size=0
    )


def next_autograd_id() -> int:
    return torch._C._autograd._get_sequence_nr()


def running_autograd_id() -> int | None:
    """The id of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    """As inside `torch.utils.checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def replayed_views() -> Iterator[None]:
    """Make autograd undo a write to a view by replaying the view, not through strides."""
    with torch.autograd._force_original_view_tracking(True), torch.autograd.set_multithreading_enabled(False):
        yield


@contextlib.contextmanager
def overridden(
    kernels: Mapping[OpOverload, Callable[..., Any]], keys: tuple[str, ...] = ("AutogradCPU", "AutogradCUDA")
) -> Iterator[None]:
    """Replace ops' kernels, for calls from C++ too. The default keys lie below autocast, above autograd."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):
            for op, kernel in kernels.items():
                for key in keys:
                    library.impl(op, kernel, key)
        yield
    finally:
        library._destroy()


@functools.cache
def ops_with_kernel(key: str) -> tuple[OpOverload, ...]:
    """The ATen ops that have a kernel of their own for a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    parts = [name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::")]
    return tuple(getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts)


@dataclass(frozen=True)
class AutocastPolicy:
    """What autocast does with one kind of call."""

    op: OpOverload  # It may turn to an overload that takes a dtype.
    casts: tuple[
        tuple[int, torch.dtype], ...
    ]  # In order: the position among the call's tensors, and the dtype.
    result_dtype: torch.dtype | None


def cuda_autocast_policy(op: OpOverload, named: Mapping[str, Any]) -> AutocastPolicy:
    """Watch CUDA's autocast, which must be on, handle a call on tensors with no data. A CPU build can too."""
    positions: dict[int, int] = {}
    casts: list[tuple[int, torch.dtype]] = []

    class Dispatched(Exception):
        pass

    class Blank(torch.Tensor):
        __torch_function__ = NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            if func is not torch.ops.aten.to.dtype:
                raise Dispatched(func, schema(func).bind(args, kwargs or {}).get("dtype"))
            casts.append((positions[id(args[0])], args[1]))
            return blank(args[1])

    def blank(dtype: torch.dtype) -> torch.Tensor:
        tensor = stand_in(Blank, (), (), dtype, torch.device("cuda", 0))
        positions[id(tensor)] = len(positions)
        return tensor

    # In inference mode, a composite op reaches `__torch_dispatch__` whole.
    with without_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        blanks = pytree.tree_map_only(torch.Tensor, lambda x: blank(x.dtype), dict(named))
        args, kwargs = schema(op).unbind(blanks)
        try:
            op(*args, **kwargs)
        except Dispatched as call:
            return AutocastPolicy(call.args[0], tuple(casts), call.args[1])
    raise AssertionError(f"{op} was not dispatched")


@contextlib.contextmanager
def intercepted_functions(intercept: Callable[..., Any]) -> Iterator[None]:
    """Send each `Function.apply` to `intercept(cls, native, *args)`.

    While it is Python that calls its base's, this also catches one that was bound earlier.
    """
    base = torch.autograd.function._SingleLevelFunction if APPLY_IS_PYTHON else torch.autograd.Function
    native = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept(cls, native.__get__(None, cls), *args, **kwargs)

    with mock.patch.object(base, "apply", classmethod(apply)):
        yield


def has_fake_kernel(op: OpOverload) -> bool:
    return op.namespace in BUILT_IN_NAMESPACES or torch._library.utils.has_fake_kernel(op)


def has_backward(op: OpOverload) -> bool:
    if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
        return definition._backward_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Those that run before, and after, a gradient is accumulated."""
    return [*(tensor._backward_hooks or {}).values()], [*(tensor._post_accumulate_grad_hooks or {}).values()]


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been written in place, other than through `.data`. That counts on `meta` too."""
    return tensor._version


def strided_shard(dim: int, blocks: int) -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=blocks)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, or a plain tensor itself, with no dispatch."""
    return getattr(tensor, "_local_tensor", tensor)


def wrap_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """`local` as the shard of a tensor that is placed as `like` is."""
    if not hasattr(like, "_local_tensor"):
        return local
    return type(like)(local, like._spec, requires_grad=False)


def norm_of_each(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    """In `dtype`, with a few kernels for all the real tensors together."""
    real = [x for x in tensors if not x.is_complex()]
    others = [
        torch.linalg.vector_norm(x, order, dtype=torch.promote_types(x.dtype, dtype))
        for x in tensors
        if x.is_complex()
    ]
    return [*(torch._foreach_norm(real, order, dtype=dtype) if real else ()), *others]


def multiply_each(tensors: list[torch.Tensor], scalar: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, scalar)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU, it takes a kernel for each dtype and not for each tensor."""
    for dtype in {target.dtype for target in targets}:
        chosen = [position for position, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[i] for i in chosen], [sources[i] for i in chosen])


def stock_decomposition(op: OpOverload) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def flat_collectives() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """All-gather and reduce-scatter on one buffer, which torch 2.13 renamed."""
    dist: Any = torch.distributed
    if hasattr(dist, "all_gather_single"):
        return dist.all_gather_single, dist.reduce_scatter_single
    return dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def attention_backend(
    q: Any, k: Any, v: Any, bias: Any, causal: bool, dropout: float, bias_grad: bool, may_use_cudnn: bool
) -> int:
    """The `SDPBackend` that PyTorch would pick for a call that has a backward."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and may_use_cudnn)
    try:
        with torch.enable_grad():
            bias = bias.detach().requires_grad_() if bias_grad else bias
            return torch._fused_sdp_choice(
                q.detach().requires_grad_(), k, v, bias, dropout, causal, enable_gqa=q.shape[1] != k.shape[1]
            )
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@functools.cache
def cpu_has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of a float type without emulating it."""
    if dtype.itemsize > 2:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


def reshape_stand_in(tensor: torch.Tensor, shape: Any, strides: Any) -> None:
    meta_in_tls = torch._C._meta_in_tls_dispatch_include()
    with torch._C._DisableTorchDispatch():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            torch.ops.aten.set_.source_Storage_storage_offset(
                tensor, tensor.untyped_storage(), 0, shape, strides
            )
        finally:
            torch._C._set_meta_in_tls_dispatch_include(meta_in_tls)


def mark_parameter(tensor: Any, is_parameter: bool) -> None:
    """Decide whether `isinstance(tensor, nn.Parameter)` holds for a tensor subclass."""
    tensor._is_param = is_parameter


def graph_is_retained() -> bool:
    """Whether the running backward was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextlib.contextmanager
def plain_code_paths() -> Iterator[None]:
    """Turn off PyTorch's checks and short cuts that read values, and its log of errors that we explain."""
    distribution, log = torch.distributions.Distribution, logging.getLogger(FakeTensor.__module__)
    saved = distribution._validate_args, torch.backends.mha.get_fastpath_enabled(), log.disabled
    libraries = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    distribution._validate_args, log.disabled = False, True
    torch.backends.mha.set_fastpath_enabled(False)
    torch._C._set_mkldnn_enabled(False)  # Their recurrent kernels keep workspaces of no known size.
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(libraries[0])
        torch._C._set_cudnn_enabled(libraries[1])
        distribution._validate_args, was_fast, log.disabled = saved
        torch.backends.mha.set_fastpath_enabled(was_fast)


def same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors share memory. They may be fake, and so have no address."""
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata
