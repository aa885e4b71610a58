"""The dispatch mode that turns each op on stand-in tensors into IR."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from meshwright import torch_internals as internals
from meshwright.capture.aliases import Alias, out_of_place
from meshwright.capture.canonical import SPELLINGS
from meshwright.capture.decompositions import DECOMPOSITIONS
from meshwright.capture.draws import Draws
from meshwright.capture.graph import Graph
from meshwright.errors import CaptureError
from meshwright.ir.layout import Spec
from meshwright.ir.program import Op, Port, Role, Symbolic, Value, map_leaves
from meshwright.ir.sizes import normal, quotient
from meshwright.rules.factories import is_random
from meshwright.rules.pointwise import constrain
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_READS = (
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.allclose.default,
    aten.is_nonzero.default,
)
_CPU = torch.device("cpu")


class ReadsValues(Exception):
    """The model's Python asked for something that only real data can tell."""


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """Sizes, strides and dtype. Equal forms are one object, which makes results cheap to remember."""

    fake: torch.Tensor
    shape: Any
    strides: Any
    type: Value


class TracedTensor(internals.FakeTensor):
    """What the model sees. Libraries take a fake tensor as the sign that they must not read values."""

    __torch_function__ = internals.NO_TORCH_FUNCTION
    device = internals.PLAIN_DEVICE
    recorder: "Recorder"
    form: Form
    alias: Alias

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if new.shape != self.shape or new.dtype != self.dtype:
            raise CaptureError(
                "The model gives a tensor's .data another shape or dtype. Make a new tensor instead."
            )
        self.detach().copy_(new.detach())

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"TracedTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CaptureError("This tensor was kept from a capture of the model, and has no data.")


class Recorder(internals.TorchDispatchMode):
    def __init__(self, device: torch.device, current_module: Callable[[], str]) -> None:
        super().__init__()
        self.device = device
        self.graph = Graph(current_module)
        self.shapes = internals.SymbolicShapes()
        self.inputs: list[tuple[Port, Alias]] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.symbols: dict[sympy.Basic, torch.SymInt] = {}
        self._draws = Draws()
        self._drawn: dict[int, Sequence[Value]] = {}
        self._forms: dict[Hashable, Form] = {}
        self._inferred: dict[Hashable, Any] = {}
        self._captured: dict[int, TracedTensor] = {}

    def new_size(self, name: str, example: int) -> torch.SymInt:
        size = self.shapes.new_size(name, example)
        self.symbols[internals.expression_of(size)] = size
        return size

    def new_input(self, role: Role, name: str, shape: Sequence[Any], dtype: torch.dtype) -> TracedTensor:
        with internals.without_modes():
            form = self._infer(
                aten.empty.memory_format, {"size": tuple(shape), "dtype": dtype, "device": _CPU}
            )
            tensor = self._tensor(form, Alias(form.type.twin()))
        self.inputs.append((Port(role, name, tensor.alias.value), tensor.alias))
        return tensor

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self._traced(tensor).alias.read(self.graph)

    def define(self, results: Sequence[Any], kernel: Callable[..., Any], **args: Any) -> None:
        """Say that some empty tensors hold what one of our kernels returns."""
        named = {name: map_leaves(self._argument, argument) for name, argument in args.items()}
        values = [result.form.type.twin() for result in results]
        self.graph.add(kernel, named, values, tuple(range(len(values))) if len(values) > 1 else None)
        for result, value in zip(results, values):
            result.alias.value = value

    def assign(self, tensor: Any, new: torch.Tensor) -> None:
        """Give an input new contents, and leave `tensor` with those that autograd may have saved."""
        for position, (port, alias) in enumerate(self.inputs):
            if alias is tensor.alias:
                self.inputs[position] = port, Alias(alias.value)
                self.inputs[position][1].write(self.graph, self.value_of(new))

    def forget_constants(self) -> None:
        """The next call reads unregistered tensors afresh, without this call's writes."""
        self._captured.clear()

    def pin(self, tensor: TracedTensor, spec: Spec) -> None:
        tensor.alias.value = self.graph.emit(constrain, tensor.form.type, x=self.value_of(tensor), spec=spec)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = schema(func), kwargs or {}
        if func in _READS:
            return self._read(func, args, kwargs)
        if func in DECOMPOSITIONS or signature.is_composite:
            with self:
                result = DECOMPOSITIONS.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten.lift_fresh.default and not isinstance(args[0], TracedTensor):
            return self._literal(args[0])
        named = {name: map_leaves(self._adopt, given) for name, given in signature.bind(args, kwargs).items()}
        if signature.written:
            return self._write(func, named, signature.bind(args, kwargs)[signature.written[0]])
        return self._record(func, named)

    def _record(self, func: OpOverload, named: dict[str, Any]) -> Any:
        forms = self._infer(func, named)
        is_single = isinstance(forms, Form)
        if not is_single and not isinstance(forms, tuple):
            return forms
        slots = None if is_single else tuple(i for i, form in enumerate(forms) if isinstance(form, Form))
        kept = [forms] if slots is None else [forms[slot] for slot in slots]
        args = {name: map_leaves(self._argument, argument) for name, argument in named.items()}
        values = self._emit(func, args, [form.type.twin() for form in kept], slots)
        parent = next(iter(named.values())).alias if schema(func).is_view else None
        tensors = [self._tensor(form, self._alias(value, parent)) for form, value in zip(kept, values)]
        if slots is None:
            return tensors[0]
        return [tensors[slots.index(i)] if i in slots else form for i, form in enumerate(forms)]

    def _emit(self, func: Any, args: dict[str, Any], outs: list[Value], slots: Any) -> Sequence[Value]:
        if "device" in args:
            args["device"] = Symbolic.DEVICE
            args.update({"dtype": outs[0].dtype} if "dtype" in args else {})  # The default may change.
        if is_random(func):
            if args.get("generator") is not None:
                raise CaptureError("The model draws from a generator of its own. Let it use the global one.")
            draw = self._draws.next_id(may_replay=internals.running_autograd_id() is not None)
            if draw not in self._drawn:  # Else the model's own checkpointing replays it.
                self._drawn[draw] = self.graph.add(func, args, outs, slots, (draw,)).outputs
            return self._drawn[draw]
        spelled = SPELLINGS[func](self.graph, args, outs if slots else outs[0]) if func in SPELLINGS else None
        if spelled is None:
            return self.graph.add(func, args, outs, slots).outputs
        return [spelled] if isinstance(spelled, Value) else spelled

    def _alias(self, value: Value, parent: Alias | None) -> Alias:
        view: Op | None = self.graph.producers[value] if parent and value is not parent.value else None
        return Alias(value, parent, view)

    def _write(self, func: OpOverload, named: dict[str, Any], given: torch.Tensor) -> torch.Tensor:
        target = named[schema(func).written[0]]
        twin = out_of_place(func)
        with self:
            args, kwargs = schema(twin).unbind({k: v for k, v in named.items() if k != "out"})
            result = twin(*args, **kwargs)
        is_resized = "out" in named and target.form.type.shape == (0,) and result.dtype == target.dtype
        if is_resized or (torch.Tag.inplace_view in func.tags and schema(twin).is_view):
            internals.reshape_stand_in(target, result.form.shape, result.form.strides)
            target.form, target.alias = result.form, result.alias
        elif result.shape != target.shape:
            raise CaptureError(
                f"{func} would resize the tensor that it writes to. Use a form that returns its result."
            )
        else:
            target.alias.write(self.graph, self.graph.cast(self.value_of(result), target.dtype))
        return given

    def _read(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        def concrete(leaf: Any) -> Any:
            if not isinstance(leaf, sympy.Basic):
                return leaf
            fixed = leaf.xreplace({s: int(self.symbols[s]) for s in leaf.free_symbols})  # `int` adds a guard.
            return int(fixed) if sympy.sympify(fixed).is_integer else float(fixed)

        def contents(leaf: Any) -> Any:
            known = (
                self.graph.evaluate(self.value_of(leaf), concrete) if isinstance(leaf, torch.Tensor) else leaf
            )
            if known is None:
                raise ReadsValues
            return known

        return func(*map(contents, args), **kwargs)

    def _infer(self, func: OpOverload, named: dict[str, Any]) -> Any:
        key = (func, map_leaves(_memo_key, tuple(named.values())))
        if key not in self._inferred:
            args, kwargs = schema(func).unbind({k: map_leaves(_fake, v) for k, v in named.items()})
            self._inferred[key] = map_leaves(self._form, self.shapes.infer(func, *args, **kwargs))
        return self._inferred[key]

    def _form(self, fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return fake
        if fake.layout != torch.strided:
            raise CaptureError("The model makes a sparse tensor. Use dense ones, as with `sparse=False`.")
        shape, strides = (map_leaves(self._argument, sizes) for sizes in (fake.shape, fake.stride()))
        form = Form(fake, fake.shape, fake.stride(), Value(shape, fake.dtype))
        return self._forms.setdefault((shape, strides, fake.dtype), form)

    def _tensor(self, form: Form, alias: Alias) -> TracedTensor:
        tensor = internals.stand_in(TracedTensor, form.shape, form.strides, form.type.dtype, self.device)
        self.shapes.adopt(tensor, self.device)
        tensor.recorder, tensor.form, tensor.alias = self, form, alias
        return tensor

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.value_of(leaf)
        if not isinstance(leaf, SYMBOLIC):
            return leaf
        return normal(divided_out(self.shapes.resolve(internals.expression_of(leaf))))

    def _adopt(self, leaf: Any) -> Any:
        return self._traced(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _traced(self, tensor: torch.Tensor) -> TracedTensor:
        if isinstance(tensor, TracedTensor) and tensor.recorder is self:
            return tensor
        if id(tensor) not in self._captured:
            if tensor.requires_grad or isinstance(tensor, TracedTensor):
                raise CaptureError(
                    "The model uses a tensor that needs a gradient, or comes from an earlier call, and that "
                    "is neither in the batch nor a registered parameter. Register it, or detach it."
                )
            self._captured[id(tensor)] = self._constant(tensor)
        return self._captured[id(tensor)]

    def _constant(self, tensor: torch.Tensor) -> TracedTensor:
        name = str(len(self.constants))
        self.constants[name] = tensor
        return self.new_input(Role.CONSTANT, name, tensor.shape, tensor.dtype)

    def _literal(self, tensor: torch.Tensor) -> TracedTensor:
        constant = self._constant(tensor)
        if not tensor.is_meta:
            self.graph.literals[constant.alias.value] = tensor.cpu()
        return self._tensor(constant.form, Alias(constant.alias.value))  # Writes to it stay in the step.


@functools.lru_cache(maxsize=1 << 12, typed=True)
def divided_out(size: Any) -> Any:
    """Without the floor divisions that are exact, some of which PyTorch leaves in place."""
    if not isinstance(size, sympy.Basic):
        return size
    exact = {
        division: whole
        for division in size.atoms(internals.FloorDiv)
        if all(side.is_polynomial() for side in division.args) and (whole := quotient(*division.args))
    }
    return divided_out(size.xreplace(exact)) if exact else size


def _memo_key(leaf: Any) -> Any:
    if isinstance(leaf, TracedTensor):
        return leaf.form
    return type(leaf), internals.expression_of(leaf) if isinstance(leaf, SYMBOLIC) else leaf


def _fake(leaf: Any) -> Any:
    return (
        leaf.form.fake if isinstance(leaf, TracedTensor) else _CPU if isinstance(leaf, torch.device) else leaf
    )
