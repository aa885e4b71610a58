"""Wrappers for PyTorch's private API, so that a new release of PyTorch can break only this folder.

Import from this package, and not from its modules.
"""

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._sympy.functions import FloorDiv, ToFloat
from torch.utils._sympy.printers import PythonPrinter

from meshwright.torch_internals.autocast import AutocastPolicy, cuda_autocast_policy
from meshwright.torch_internals.autograd import (
    APPLY_IS_PYTHON,
    FunctionNode,
    gradient_hooks,
    graph_is_retained,
    has_saved_tensor_hooks,
    intercepted_functions,
    is_below_autograd,
    next_autograd_id,
    replayed_views,
    running_autograd_id,
    with_autograd,
)
from meshwright.torch_internals.dispatch import (
    BUILT_IN_NAMESPACES,
    Schema,
    has_backward,
    has_fake_kernel,
    ops_with_kernel,
    overridden,
    schema,
    stock_decomposition,
    takes_symbolic_sizes,
)
from meshwright.torch_internals.distributed import (
    default_store,
    flat_collectives,
    local_part,
    strided_shard,
    wrap_like,
)
from meshwright.torch_internals.kernels import (
    attention_backend,
    chunk_cat,
    copy_each,
    cpu_has_arithmetic,
    foreach_copy,
    multiply_each,
    norm_of_each,
    onednn_linear,
    onednn_weight_gradient,
    runs_on_cuda,
)
from meshwright.torch_internals.tensors import MODULE_TABLES, same_storage, tensor_tables, writes_to
from meshwright.torch_internals.tracing import (
    NO_TORCH_FUNCTION,
    PLAIN_DEVICE,
    SymbolicShapes,
    expression_of,
    is_traced,
    literals_on_host,
    mark_parameter,
    plain_code_paths,
    reshape_stand_in,
    stand_in,
)

__all__ = [
    "APPLY_IS_PYTHON",
    "BUILT_IN_NAMESPACES",
    "MODULE_TABLES",
    "NO_TORCH_FUNCTION",
    "PLAIN_DEVICE",
    "AutocastPolicy",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FloorDiv",
    "FunctionNode",
    "OpOverload",
    "PythonPrinter",
    "Schema",
    "SymbolicShapes",
    "ToFloat",
    "TorchDispatchMode",
    "attention_backend",
    "chunk_cat",
    "copy_each",
    "cpu_has_arithmetic",
    "cuda_autocast_policy",
    "default_store",
    "expression_of",
    "flat_collectives",
    "foreach_copy",
    "gradient_hooks",
    "graph_is_retained",
    "has_backward",
    "has_fake_kernel",
    "has_saved_tensor_hooks",
    "intercepted_functions",
    "is_below_autograd",
    "is_traced",
    "literals_on_host",
    "local_part",
    "mark_parameter",
    "multiply_each",
    "next_autograd_id",
    "norm_of_each",
    "onednn_linear",
    "onednn_weight_gradient",
    "ops_with_kernel",
    "overridden",
    "plain_code_paths",
    "pytree",
    "replayed_views",
    "reshape_stand_in",
    "running_autograd_id",
    "runs_on_cuda",
    "same_storage",
    "schema",
    "stand_in",
    "stock_decomposition",
    "strided_shard",
    "takes_symbolic_sizes",
    "tensor_tables",
    "with_autograd",
    "without_modes",
    "wrap_like",
    "writes_to",
]
