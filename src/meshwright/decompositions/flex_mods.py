"""Traces FlexAttention's `score_mod` and `mask_mod` into `Mods`, and finds the tensors that they close over.

A mod is called once, on placeholders that write a line of source for each torch call. What it computes
without them is ordinary code of the model's. A tensor that it indexes by its own `b` or `h` can be split as
the batch or the heads are. Any other use of those two looks up the global index in such a tensor, a range.
"""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright.errors import UsageError
from meshwright.kernels.attention.flex import Mods
from meshwright.torch_internals import pytree, without_modes

_SYMBOLIC = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}  # With a value to infer dtypes from.
_IN_PLACE_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OUT_OF_PLACE = {f"__i{name}__": f"__{name}__" for name in (*_IN_PLACE_OPERATORS, "lshift", "rshift")}


@dataclass(frozen=True)
class _Named:
    """A variable of the source."""

    name: str
    meta: Tensor


@dataclass(frozen=True)
class _LookUp:
    """An outside tensor, with scalar indices for its first dims. It is written out once it is used."""

    tensor: Tensor
    indices: tuple["_Named | _LookUp", ...]
    counts: str | None = None  # "b" or "h", if it is that argument of the mod.


class _Placeholder(Tensor):
    """An argument of a mod, or something that the mod has computed from one."""

    tracer: "_Tracer"
    term: _Named | _LookUp

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        tracer = next(leaf for leaf in leaves if isinstance(leaf, cls)).tracer
        if func.__name__ == "__getitem__":
            return tracer.subscript(*args)
        return tracer.call(func, args, kwargs or {})


def trace_mods(score_mod: Any, mask_mod: Any, q: Tensor) -> tuple[Mods, list[Tensor], tuple[Any, ...]]:
    """Returns the mods for the queries `q`, and the tensors and symbolic sizes that they read."""
    tracer = _Tracer(
        q.device, torch.promote_types(q.dtype, torch.float32), {"b": q.shape[0], "h": q.shape[1]}
    )
    return tracer.trace(score_mod, mask_mod), tracer.tensors, tuple(tracer.sizes)


def trace_mask_mod(mask_mod: Any, device: torch.device) -> tuple[Mods, list[Tensor]]:
    """Returns a `mask_mod` apart from any call, so with global indices, and the tensors that it reads."""
    tracer = _Tracer(device, torch.float32, {})
    return tracer.trace(None, mask_mod), tracer.tensors


def _meta(shape: Any, dtype: torch.dtype) -> Tensor:
    shape = [int(size) for size in shape]  # This fixes a size only if a mod computes on a full row.
    with without_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


class _Tracer:
    """Writes the source of the mods, and lists their operands. `extents` are the sizes of `b` and `h`."""

    def __init__(self, device: torch.device, score_dtype: torch.dtype, extents: dict[str, Any]) -> None:
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.dims: list[tuple[str | None, ...]] = []
        self.sizes: list[Any] = []
        self._device, self._score_dtype, self._extents = device, score_dtype, extents

    def trace(self, score_mod: Any, mask_mod: Any) -> Mods:
        self._define("score_mod", score_mod, ("score", "b", "h", "q", "k"))
        self._define("mask_mod", mask_mod, ("b", "h", "q", "k"))
        return Mods("\n".join(self.lines), tuple(self.dims))

    def _define(self, name: str, mod: Callable[..., Any] | None, parameters: tuple[str, ...]) -> None:
        if mod is None:
            self.lines.append(f"{name} = None")
            return
        self.lines.append(f"def {name}({', '.join(parameters)}):")
        result = self._source(mod(*(self._placeholder(self._parameter(each)) for each in parameters)))
        self.lines.append(f"    return {result}")

    def _parameter(self, name: str) -> _Named | _LookUp:
        if name in self._extents:
            return _LookUp(torch.arange(self._extents[name], device=self._device), (), counts=name)
        return _Named(name, _meta((), self._score_dtype if name == "score" else torch.int64))

    def _placeholder(self, term: _Named | _LookUp) -> Tensor:
        with without_modes():
            placeholder = torch.empty((), device="meta").as_subclass(_Placeholder)
        placeholder.tracer, placeholder.term = self, term
        return placeholder

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Writes one call, and returns placeholders for its tensors. An in-place call rebinds its target."""
        is_property = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_property else func.__name__
        if name == "device" or name == f"is_{self._device.type}":
            return self._device if name == "device" else True
        plain = _OUT_OF_PLACE.get(name, name if name.endswith("__") else name.removesuffix("_"))
        if name == "__setitem__" or (plain != name and not isinstance(args[0], _Placeholder)):
            raise UsageError(
                "A FlexAttention mod writes to a tensor. Compute a new one, as with torch.where."
            )
        if plain != name:
            args[0].term = getattr(args[0], plain)(*args[1:], **kwargs).to(args[0].dtype).term
            return args[0]
        meta_args, meta_kwargs = pytree.tree_map(self._meta_of, (args, kwargs))
        with without_modes():
            found = func(*meta_args, **meta_kwargs)
        if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(found)):
            return found
        given = [*map(self._source, args), *(f"{key}={self._source(x)}" for key, x in kwargs.items())]
        path = torch.overrides.resolve_name(func) or f"torch.Tensor.{name}"
        if is_property or path.startswith("torch.Tensor."):
            text = f"{given[0]}.{name}" + ("" if is_property else f"({', '.join(given[1:])})")
        else:
            text = f"{path if path.startswith('torch.') else f'torch.ops.{path}'}({', '.join(given)})"
        variable = self._assign(text)
        if isinstance(found, Tensor):
            return self._placeholder(_Named(variable, found))
        return type(found)([self._placeholder(_Named(f"{variable}[{i}]", x)) for i, x in enumerate(found)])

    def subscript(self, x: Tensor, key: Any) -> Tensor:
        """Handles `x[key]`. Scalar tensors in the key come last, once the rest of it has been applied."""
        key = key if isinstance(key, tuple) else (key,)
        scalars = [entry for entry in key if isinstance(entry, Tensor)]
        term = x.term if isinstance(x, _Placeholder) else _LookUp(x, ())
        if any(entry.ndim for entry in scalars) or (isinstance(term, _Named) and not scalars):
            return self.call(Tensor.__getitem__, (x, key), {})
        earlier = term.indices if isinstance(term, _LookUp) else ()
        base = term.tensor if isinstance(term, _LookUp) else x
        key = (*[slice(None)] * len(earlier), *key)
        base = _with_indexed_dims_first(base, key, len(earlier))
        indices = tuple(
            each.term if isinstance(each, _Placeholder) else _LookUp(each, ()) for each in scalars
        )
        if not isinstance(base, _Placeholder):
            return self._placeholder(_LookUp(base, earlier + indices))
        text = f"take({self._source(base)}, {', '.join(map(self._written, indices))})"
        return self._placeholder(_Named(self._assign(text), _meta(base.shape[len(indices) :], base.dtype)))

    def _assign(self, text: str) -> str:
        self.lines.append(f"    v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def _meta_of(self, leaf: Any) -> Any:
        term = leaf.term if isinstance(leaf, _Placeholder) else leaf
        if isinstance(term, _LookUp):
            return _meta(() if term.counts else term.tensor.shape[len(term.indices) :], term.tensor.dtype)
        if isinstance(term, _Named | Tensor):
            return term.meta if isinstance(term, _Named) else _meta(term.shape, term.dtype)
        if type(leaf) is slice:
            return slice(*map(self._meta_of, (leaf.start, leaf.stop, leaf.step)))
        return torch.device("meta") if self._is_device(leaf) else _SYMBOLIC.get(type(leaf), leaf)

    def _is_device(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.device) or (type(leaf) is str and leaf.split(":")[0] in ("cpu", "cuda"))

    def _source(self, item: Any) -> str:
        """Returns the expression for an argument. Each use of an outside tensor is an operand of its own."""
        if isinstance(item, Tensor):
            return self._written(item.term if isinstance(item, _Placeholder) else _LookUp(item, ()))
        if type(item) in _SYMBOLIC:
            self.sizes.append(item)
            return f"n[{len(self.sizes) - 1}]"
        if isinstance(item, tuple | list):
            entries = "".join(f"{self._source(entry)}, " for entry in item)
            return f"[{entries}]" if isinstance(item, list) else f"({entries})"
        if type(item) is slice:
            return f"slice{self._source((item.start, item.stop, item.step))}"
        if isinstance(item, numbers.Real) and not isinstance(item, bool):  # NumPy's numbers too.
            return repr(int(item) if isinstance(item, numbers.Integral) else float(item))
        return "device" if self._is_device(item) else repr(item)

    def _written(self, term: _Named | _LookUp) -> str:
        if isinstance(term, _Named):
            return term.name
        split: list[str | None] = [term.counts] if term.counts else []
        for index, size in zip(term.indices, term.tensor.shape):
            counts = index.counts if isinstance(index, _LookUp) else None
            # A constant size is not compared with a symbol, since that would fix the batch size.
            fits = counts and type(size) is type(self._extents[counts]) and size == self._extents[counts]
            split.append(counts if fits and counts not in split else None)
        indices = (
            [term.counts] if term.counts else [s or self._written(i) for s, i in zip(split, term.indices)]
        )
        self.tensors.append(term.tensor)
        self.dims.append((*split, *[None] * (term.tensor.ndim - len(split))))
        operand = f"t[{len(self.tensors) - 1}]"
        return self._assign(f"take({operand}, {', '.join(indices)})") if indices else operand


class IndexingUnderVmap(TorchFunctionMode):
    """Lets a mod run under `vmap` as it is. There `x[i]` would try to read a scalar tensor into Python."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            scalars = [entry for entry in key if isinstance(entry, Tensor)]
            if scalars and not any(entry.ndim for entry in scalars):
                return torch.ops.aten.index(_with_indexed_dims_first(args[0], key, 0), scalars)
        return func(*args, **kwargs or {})


def _with_indexed_dims_first(x: Tensor, key: tuple[Any, ...], kept: int) -> Tensor:
    """Applies all of a key but its tensors, and moves their dims to just after the first `kept`."""
    spare = x.ndim - sum(entry is not None and entry is not ... for entry in key)
    entries = [each for entry in key for each in ([slice(None)] * spare if entry is ... else [entry])]
    staying = [entry for entry in entries if entry is None or isinstance(entry, Tensor | slice)]
    dims = [dim for dim, entry in enumerate(staying) if isinstance(entry, Tensor)]
    basic = tuple(slice(None) if isinstance(entry, Tensor) else entry for entry in entries)
    x = x if all(entry == slice(None) for entry in basic) else x[basic]
    places = list(range(kept, kept + len(dims)))
    return x if dims == places else x.movedim(dims, places)
