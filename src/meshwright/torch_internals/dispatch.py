"""Ops' schemas, and the dispatcher's kernels for them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

BUILT_IN_NAMESPACES = ("aten", "prim", "prims", "profiler")


@dataclass(frozen=True)
class Schema:
    """What an op's signature says: its arguments, which of them it writes, and whether it is a view."""

    defaults: Mapping[str, Any]
    types: Mapping[str, str]
    positional: tuple[str, ...]
    required: frozenset[str]  # Those with no default, which must be passed even if they are None.
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool
    changes_metadata: bool  # Whether it changes a tensor's shape or storage in place, as `squeeze_` does.
    outs: tuple[str, ...]  # Its `out=` arguments.
    returned: tuple[str | None, ...]  # For each result, the written argument that it is, if any.

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments by name, with the defaults filled in."""
        return {**self.defaults, **dict(zip(self.positional, args)), **kwargs}

    def unbind(self, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the positional and keyword arguments for a call. It is the inverse of `bind`."""
        args = [named.get(name, self.defaults[name]) for name in self.positional]
        return args, {
            k: v
            for k, v in named.items()
            if k not in self.positional and (v is not None or k in self.required)
        }

    def with_written_results(self, results: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Returns a call's results, with each written argument itself wherever the op returns it."""
        if self.returned == ("self",):
            return args[0]
        named, listed = self.bind(args, kwargs), results if isinstance(results, tuple) else None
        merged = [
            named[name] if name else listed[i] if listed else results for i, name in enumerate(self.returned)
        ]
        return tuple(merged) if len(merged) > 1 else next(iter(merged), None)


def _has_own_kernel(op: OpOverload) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


@functools.cache
def schema(op: OpOverload) -> Schema:
    arguments = op._schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    by_alias = {
        frozenset(a.alias_info.before_set): a.name for a in arguments if a.alias_info and a.name in written
    }
    return Schema(
        defaults={a.name: a.default_value for a in arguments},
        types={a.name: str(a.type) for a in arguments},
        positional=tuple(a.name for a in arguments if not a.kwarg_only),
        required=frozenset(a.name for a in arguments if not a.has_default_value()),
        written=written,
        is_view=not written and any(a.alias_info for a in arguments),
        is_composite=op._can_decompose() and not _has_own_kernel(op),
        changes_metadata=torch.Tag.inplace_view in op.tags,
        outs=tuple(a.name for a in arguments if a.is_out),
        returned=tuple(
            by_alias.get(frozenset(r.alias_info.before_set)) if r.alias_info else None
            for r in op._schema.returns
        ),
    )


@contextlib.contextmanager
def overridden(
    kernels: Mapping[OpOverload, Callable[..., Any]], keys: tuple[str, ...] = ("AutogradCPU", "AutogradCUDA")
) -> Iterator[None]:
    """Replaces ATen ops' kernels, for calls from C++ too.

    The default dispatch keys lie below autocast and above autograd.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):
            for op, kernel in kernels.items():
                for key in keys:
                    library.impl(op, kernel, key)
        yield
    finally:
        library._destroy()


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs a composite op's own C++ kernel. `op.decompose` would prefer a slower one, written in Python."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def ops_with_kernel(key: str) -> tuple[OpOverload, ...]:
    """Returns the ATen ops that have a kernel of their own for a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    parts = [name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::")]
    return tuple(getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts)


def has_fake_kernel(op: OpOverload) -> bool:
    """Whether the shapes of the op's results can be inferred without running it."""
    return op.namespace in BUILT_IN_NAMESPACES or torch._library.utils.has_fake_kernel(op)


def takes_symbolic_sizes(op: OpOverload) -> bool:
    """Whether an ATen op can be traced at symbolic sizes. Shape functions written in C++ need numbers."""
    from torch._decomp import global_decomposition_table

    return any(op in table for table in global_decomposition_table.values())


def has_backward(op: OpOverload) -> bool:
    """Whether a library op has an autograd formula."""
    if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
        return definition._backward_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")


def stock_decomposition(op: OpOverload) -> Callable[..., Any]:
    """Returns PyTorch's own decomposition of an op."""
    from torch._decomp import decomposition_table

    return decomposition_table[op]
