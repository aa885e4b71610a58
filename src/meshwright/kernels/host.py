"""Marks the kernels whose results stay on the host."""

from collections.abc import Callable
from typing import Any, TypeVar

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_HOST_KERNELS: set[Any] = set()


def host_kernel(kernel: Kernel) -> Kernel:
    """Marks a kernel that returns a host tensor on every device, or whose tensors' shapes follow from data.

    The program's values do not describe such tensors, so the op must stay out of compiled regions. An opaque
    op in a region may still take a host tensor as an operand.
    """
    _HOST_KERNELS.add(kernel)
    return kernel


def is_host_kernel(target: Any) -> bool:
    return target in _HOST_KERNELS
