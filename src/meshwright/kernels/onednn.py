"""fp32 matmuls by oneDNN, for AMD processors with AVX-512.

PyTorch gives fp32 matmuls to MKL, which uses AVX-512 only on Intel's processors. oneDNN, which PyTorch also
ships, uses it on any. They are `torch.library` ops, so that Inductor leaves their operands' strides alone.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.torch_internals import onednn_linear, onednn_weight_gradient

_MIN_WEIGHT_ELEMENTS = 1 << 16  # With a smaller weight, oneDNN's cost for each call outweighs its gain.

_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")
_LIBRARY.define("onednn_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.define("onednn_outer_sum(Tensor left, Tensor right) -> Tensor")


@functools.cache
def _beats_mkl() -> bool:
    cpu = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and cpu.get("avx512_f", False) and "AMD" in cpu.get("cpu_name", "")


def is_faster(x: Tensor, weight_shape: Sequence[int]) -> bool:
    """Whether oneDNN should multiply `x` in a linear layer whose weight has this shape."""
    if not (x.is_cpu and x.dtype == torch.float32 and _beats_mkl() and torch.backends.mkldnn.enabled):
        return False
    # A size that a compiler is tracing as a symbol is not compared, since that would guard its code.
    return all(type(size) is int for size in weight_shape) and math.prod(weight_shape) >= _MIN_WEIGHT_ELEMENTS


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.numel() or not (weight.is_contiguous() or weight.T.is_contiguous()):
        return torch.nn.functional.linear(x, weight, bias)
    return onednn_linear(x, weight, None if bias is None else bias.contiguous())


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    return onednn_weight_gradient(left, right) if len(left) else left.T @ right


_LIBRARY.impl("onednn_linear", _linear, "CPU")
_LIBRARY.impl("onednn_outer_sum", _outer_sum, "CPU")
torch.library.register_fake(
    "meshwright::onednn_linear", lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)), lib=_LIBRARY
)
torch.library.register_fake(
    "meshwright::onednn_outer_sum",
    lambda left, right: left.new_empty(left.shape[1], right.shape[1]),
    lib=_LIBRARY,
)

linear = torch.ops.meshwright.onednn_linear.default
outer_sum = torch.ops.meshwright.onednn_outer_sum.default
