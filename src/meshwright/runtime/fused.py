"""Finds the compiled version of a fused region that suits a call's operands, or compiles one."""

import functools
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.rank import Rank
from meshwright.errors import CompileWarning
from meshwright.ir.fusion import FusedRegion
from meshwright.ir.sizes import Size
from meshwright.runtime.inductor import Boxed, Compilation, can_keep_rounding
from meshwright.runtime.region_graph import RegionGraph, substitute

MAX_VERSIONS = 16  # For one region. Calls that would need another version run unfused.
_CALLS_KEPT = 256
_REGIONS_KEPT = 1024

# Kinds of stride: packed against the next inner dim, zero, or any other, which becomes a symbol.
_DENSE, _BROADCAST, _FREE = "dense", "broadcast", "free"
Strides = tuple[tuple[int, str], ...]  # Each dim with its kind of stride, innermost first.


class _Signature(NamedTuple):
    """What a compiled version is specialised to."""

    sizes: tuple[int | None, ...]  # None for a size that may vary.
    strides: tuple[Strides, ...]
    devices: tuple[torch.device, ...]


class _Version(NamedTuple):
    signature: _Signature
    function: Boxed
    suits: Callable[[Sequence[int]], bool]  # Checks Inductor's guards on the symbolic sizes and strides.


class FusedCall:
    """All the compiled versions of a region. Most regions have one."""

    _has_warned = False

    def __init__(self, graph: RegionGraph, backend: str, only_on_gpu: bool) -> None:
        self._graph, self._backend, self._only_on_gpu = graph, backend, only_on_gpu
        self.variables = graph.variables()
        self._versions: list[_Version] = []
        self._calls: dict[object, Boxed | None] = {}
        self._has_failed = False

    def find(self, rank: Rank, sizes: list[int], tensors: list[Tensor], label: str) -> Boxed | None:
        """Returns a function that takes `tensors` and empties it, or None if the ops must run unfused.

        `sizes` has the value of each of `self.variables`. `label` names the region in messages.
        """
        if self._only_on_gpu and rank.device.type == "cpu":
            return None
        key = (rank.device, torch.get_num_threads(), *sizes, *[x.stride() for x in tensors])
        if key not in self._calls:
            if len(self._calls) >= _CALLS_KEPT:
                self._calls.clear()
            self._calls[key] = self._choose(rank, sizes, tensors, label)
        return self._calls[key]

    def _choose(self, rank: Rank, sizes: list[int], tensors: list[Tensor], label: str) -> Boxed | None:
        """Does the work of `find` for sizes and strides that are not cached, and compiles if it must."""
        if self._has_failed or any(x.numel() == 0 for x in tensors):
            return None
        if not can_keep_rounding(rank.device) and self._graph.rounds_on_purpose():
            return None
        # Tracing assumes that a symbolic size is at least 2, so smaller ones are specialised.
        fixed = tuple(
            size if size < 2 or _is_constant(variable) else None
            for variable, size in zip(self.variables, sizes)
        )
        signature = _Signature(fixed, tuple(map(_strides_of, tensors)), tuple(x.device for x in tensors))
        numbers = [size for size, known in zip(sizes, fixed) if known is None]
        for x, strides in zip(tensors, signature.strides):
            numbers += [x.stride(dim) for dim, kind in strides if kind == _FREE]
        version = next((v for v in self._versions if v.signature == signature and v.suits(numbers)), None)
        if version is None:
            if len(self._versions) == MAX_VERSIONS:
                self._warn(
                    label, f"its code depends on the sizes, and it has {MAX_VERSIONS} versions already"
                )
                return None
            try:
                version = self._compile_with_progress(rank, signature, numbers, tensors, label)
            except Exception as error:
                self._has_failed = True
                self._warn(label, f"{type(error).__name__}: {str(error).strip()[:500]}")
                return None
            self._versions.append(version)
        return functools.partial(_call, version.function, numbers)

    def _compile_with_progress(
        self, rank: Rank, signature: _Signature, numbers: list[int], tensors: list[Tensor], label: str
    ) -> _Version:
        prints_progress = (
            self._backend == "inductor" and rank.number == rank.mesh.stage(rank.pp_rank).ranks[0]
        )
        if prints_progress:
            print(f"Compiling {label} ...", file=sys.stderr, flush=True)
        start = time.monotonic()
        version = self._compile(rank.device, signature, numbers, tensors)
        if prints_progress:
            print(f"Compiled {label} in {time.monotonic() - start:.1f} s.", file=sys.stderr, flush=True)
        return version

    def _compile(
        self, device: torch.device, signature: _Signature, numbers: list[int], tensors: list[Tensor]
    ) -> _Version:
        """Compiles a new version. `numbers` are example values of its symbolic sizes and then strides."""
        compilation = Compilation(self._graph.rounds_on_purpose())
        symbols = [compilation.size(number) for number in numbers]

        def bound(symbols: Sequence[Any]) -> dict[Size, Any]:
            rest = iter(symbols)
            return {
                v: next(rest) if size is None else size for v, size in zip(self.variables, signature.sizes)
            }

        sizes, free_strides = bound(symbols), iter(symbols[signature.sizes.count(None) :])
        examples = []
        for x, operand, kinds in zip(tensors, self._graph.operands, signature.strides):
            shape = [substitute(size, sizes) for size in operand.shape]
            strides, step = [0] * x.ndim, 1
            for dim, kind in kinds:
                if kind != _BROADCAST:
                    strides[dim] = next(free_strides) if kind == _FREE else step
                    step = strides[dim] * shape[dim]
            examples.append(compilation.tensor(shape, strides, x))

        def function(*arguments: Any) -> list[Tensor]:
            return self._graph.run(arguments[len(symbols) :], bound(arguments), device)

        return _Version(
            signature, compilation.compile(function, examples, self._backend), compilation.guard()
        )

    def _warn(self, label: str, reason: str) -> None:
        """Warns that a region runs unfused, at most once in a process."""
        if not FusedCall._has_warned:
            warnings.warn(
                f"Could not compile {label} ({reason}). It runs unfused, which is slower "
                "and may take more memory than planned. Inductor needs a C++ compiler, and Triton on a GPU. "
                "Pass compile=False to plan without it.",
                CompileWarning,
                stacklevel=1,
            )
            FusedCall._has_warned = True


@functools.lru_cache(_REGIONS_KEPT)
def _shared_call(graph: RegionGraph, backend: str, only_on_gpu: bool) -> FusedCall:
    return FusedCall(graph, backend, only_on_gpu)


def fused_call(graph: RegionGraph, region: FusedRegion) -> FusedCall:
    """Returns the `FusedCall` of a region. Equal regions share one, across blocks, tasks and programs."""
    return _shared_call(graph, region.backend, region.only_on_gpu)


def _call(function: Boxed, numbers: list[int], tensors: list[Any]) -> Sequence[Tensor]:
    tensors[:0] = numbers
    return function(tensors)


def _is_constant(variable: Size) -> bool:
    """Whether the size depends only on the rank's coordinates, and not on the batch."""
    return all(symbol.name.startswith("@") for symbol in variable.free_symbols)


def _strides_of(x: Tensor) -> Strides:
    """Returns a tensor's dims, innermost first, each with its kind of stride.

    Unlike the strides themselves, this stays the same when the sizes change. The stride of a dim of size 1 is
    arbitrary, so it is ignored.
    """
    kinds, step = [], 1
    spanned = [dim for dim in reversed(range(x.ndim)) if x.shape[dim] > 1]
    order = sorted(spanned, key=x.stride)
    for dim in reversed(range(x.ndim)):
        if x.shape[dim] == 1:  # It goes where a contiguous tensor has it.
            order.insert(order.index(dim + 1) + 1 if dim + 1 < x.ndim else 0, dim)
    for dim in order:
        stride = step if x.shape[dim] == 1 else x.stride(dim)
        kinds.append((dim, _DENSE if stride == step else _BROADCAST if stride == 0 else _FREE))
        step = stride * x.shape[dim] or step
    return tuple(kinds)
