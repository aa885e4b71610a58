"""The dispatch mode that records each op as IR, and the data-less tensors that the model runs on."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from meshwright import torch_internals as internals
from meshwright.capture.custom_ops.library_ops import check_only_tensors, opaque_call
from meshwright.capture.example_values import ExampleValues
from meshwright.capture.functionalize import Alias, out_of_place
from meshwright.capture.one_device import check_no_collective
from meshwright.capture.rng import Draws
from meshwright.capture.watching.events import unwatched
from meshwright.decompositions.aten import DECOMPOSITIONS, wide_type
from meshwright.decompositions.canonical import CANONICALIZERS
from meshwright.decompositions.graph import Graph, ReadsValues
from meshwright.decompositions.packed_sequences import UnreadLengths
from meshwright.decompositions.selections import put_under_mask
from meshwright.decompositions.windows import as_windows
from meshwright.errors import CaptureError
from meshwright.ir.layout import Spec
from meshwright.ir.primitives import constrain
from meshwright.ir.program import Op, Port, Role, Symbolic, Value, map_leaves
from meshwright.ir.sizes import normal, quotient
from meshwright.kernels.library import OnCopies, is_library_op, tensors_of
from meshwright.rules.factories import FILLED_BY_CHANCE, is_random
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Ops that return a Python bool, each rewritten so that only its final result is read.
_PREDICATES: dict[Any, Callable[..., Any]] = {
    aten.equal.default: lambda x, y: x.shape == y.shape and (x == y).all(),
    aten.allclose.default: lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    aten.is_nonzero.default: lambda x: (x != 0).item(),
}
_CPU = torch.device("cpu")
_ANCHOR = torch.zeros((), dtype=torch.float32, device=_CPU)


@dataclass(frozen=True, eq=False, slots=True)
class TensorMeta:
    """A tensor's sizes, strides and dtype.

    A recorder keeps one object for equal metadata, so that it is a cheap key for caching shape inference.
    """

    fake: torch.Tensor  # For shape inference.
    shape: Any
    strides: Any
    type: Value  # The same shape and dtype as an IR value. Each tensor gets a `twin` of it.


class TracedTensor(internals.FakeTensor):
    """The tensor with no data that the model sees during capture. `alias` holds its current IR value.

    It is a `FakeTensor` because libraries take that as the sign that they must not read values.
    """

    __torch_function__ = internals.NO_TORCH_FUNCTION
    device = internals.PLAIN_DEVICE
    recorder: "Recorder"
    form: TensorMeta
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

    def tolist(self) -> Any:
        return self.recorder.read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.recorder.example is None:
            is_lengths = self.ndim == 1 and self.dtype in (torch.int32, torch.int64)
            return UnreadLengths(self) if is_lengths else super().numpy(force=force)
        contents = self.recorder.read(self)
        with internals.without_modes():
            return contents.numpy(force=True).copy()

    # `torch.tensor([x, y])` calls these two with dispatch turned off, and an op's arguments with it on.
    def __index__(self) -> int:
        is_number = self.numel() == 1 and not self.is_floating_point()
        return int(self._number()) if is_number else super().__index__()

    def __float__(self) -> float:
        return float(self._number())

    def _number(self) -> Any:
        contents = self.recorder.read(self)
        with internals.without_modes():
            return contents.item()

    # PyTorch would read a tensor into a number for these two, which fixes the sizes that it was made from.
    def uniform_(self, *bounds: Any, **options: Any) -> torch.Tensor:
        if len(bounds) != 2 or not _are_traced_numbers(*bounds):
            return super().uniform_(*bounds, **options)
        return self._filled_by(torch.Tensor.uniform_, options, bounds[0], bounds[1] - bounds[0])

    def normal_(self, mean: Any = 0.0, std: Any = 1.0, **options: Any) -> torch.Tensor:
        if not _are_traced_numbers(mean, std):
            return super().normal_(mean, std, **options)
        return self._filled_by(torch.Tensor.normal_, options, mean, std)

    def _filled_by(self, draw: Any, options: dict[str, Any], offset: Any, factor: Any) -> torch.Tensor:
        # The numbers depend on the dtype that they are drawn in, so take that of the unmodified model.
        wide = wide_type(self.dtype)
        draws = self.new_empty(self.shape, dtype=wide if self.recorder.has_cast_weights else self.dtype)
        return self.copy_(draw(draws, **options).to(wide) * factor + offset)

    def __format__(self, format_spec: str) -> str:
        if self.ndim or self.recorder.example is None:
            return super().__format__(format_spec)
        return format(self.item(), format_spec)  # It may name a module, as in f"expert_{index}".

    def data_ptr(self) -> int:
        raise ReadsValues  # A kernel that is launched by hand would get no memory, and record nothing.

    def __setitem__(self, key: Any, values: Any) -> None:
        is_mask = isinstance(key, torch.Tensor) and key.dtype == torch.bool
        if is_mask and isinstance(values, torch.Tensor) and key.shape == self.shape[: key.ndim]:
            # PyTorch's own gradient for `values` has a shape that depends on the mask.
            self.copy_(put_under_mask(self, key, values))
        else:
            super().__setitem__(key, values)

    def as_strided(self, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
        # PyTorch's own gradient goes through flat memory, which cannot be sharded.
        view = as_windows(self, size, stride) if storage_offset is None else None
        return super().as_strided(size, stride, storage_offset) if view is None else view

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"TracedTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CaptureError("This tensor was kept from a capture of the model, and has no data.")


def _are_traced_numbers(*numbers: Any) -> bool:
    """Whether each can be an op's scalar argument, and at least one is symbolic or a traced tensor."""
    are_scalars = not any(x.ndim or x.requires_grad for x in numbers if isinstance(x, torch.Tensor))
    return are_scalars and any(isinstance(x, (TracedTensor, *SYMBOLIC)) for x in numbers)


class Recorder(internals.TorchDispatchMode):
    """Records each dispatched op in `graph`, and returns `TracedTensor`s for its results.

    On the way, composite ops are decomposed, in-place ops are functionalized, and ops are rewritten in
    canonical form. Shapes come from fake tensors, and are cached so that a repeated layer only looks them up.
    """

    def __init__(self, device: torch.device, current_module: Callable[[], str]) -> None:
        super().__init__()
        self.device = device
        self.graph = Graph(current_module)
        self.shapes = internals.SymbolicShapes()
        self.inputs: list[tuple[Port, Alias]] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.symbols: dict[sympy.Basic, torch.SymInt] = {}
        self.given: dict[Value, torch.Tensor] = {}  # The batch's integer tensors, which Python may read.
        self.readings: list[tuple[Value, Any]] = []  # Each value read from them, and what it held.
        # The symbol for each integer that `.item()` has read, by its value. None to make no such symbols.
        self.counts: dict[int, torch.SymInt] | None = None
        self.example: ExampleValues | None = None  # Set if the model may read any value.
        self.draw_count = 0
        self.eager_calls = 0  # How many modules this forward has called eagerly.
        self.has_changed_state: Callable[[], bool] = lambda: False  # Python's, since this forward began.
        self.anchors: dict[str, TracedTensor] = {}  # By key. See `gradient_anchor`.
        self.has_custom_function = False  # Whether backward will run an `autograd.Function` that is not ours.
        self.has_cast_weights = False  # Whether `precision` has lowered the weights' dtype.
        self.tries_ops_out = True  # Whether an op with no fake kernel is run on zeros to learn its shapes.
        self._examples: dict[sympy.Basic, int] = {}
        self._draws = Draws()
        self._random_results: dict[int, Sequence[Value]] = {}
        self._forms: dict[Hashable, TensorMeta] = {}
        self._inferred: dict[Hashable, Any] = {}
        self._captured: dict[int, TracedTensor] = {}

    def new_size(self, name: str, example: int, is_count: bool = False) -> torch.SymInt:
        """Returns a new symbolic size, whose value in the example batch is `example`."""
        size = self.shapes.new_size(name, example, is_count)
        self.symbols[internals.expression_of(size)] = size
        self._examples[internals.expression_of(size)] = example
        return size

    def example_size(self, size: Any, at_most: float = math.inf) -> Any:
        """Returns a size's value for the example batch, with symbols capped at `at_most`. Adds no guard."""
        return _substituted(size, lambda symbol: min(self._examples[symbol], at_most))

    def fixed_size(self, size: Any) -> Any:
        """Returns a size's value for the example batch, and adds guards that fix its symbols."""
        return _substituted(size, lambda symbol: int(self.symbols[symbol]))

    def traced_size(self, size: Any) -> Any:
        """Returns an IR size as PyTorch takes it: an `int` or a `SymInt`."""
        return self.shapes.traced(size, self.example_size(size)) if isinstance(size, sympy.Basic) else size

    def new_input(self, role: Role, name: str, shape: Sequence[Any], dtype: torch.dtype) -> TracedTensor:
        """Adds an input to the program, and returns a contiguous tensor that stands for it."""
        with internals.without_modes():
            form = self._infer(
                aten.empty.memory_format, {"size": tuple(shape), "dtype": dtype, "device": _CPU}
            )
            tensor = self._tensor(form, Alias(form.type.twin()))
        self.inputs.append((Port(role, name, tensor.alias.value), tensor.alias))
        return tensor

    def tensor(self, form: TensorMeta, value: Value) -> TracedTensor:
        """Returns a new tensor that holds an IR value."""
        return self._tensor(form, Alias(value))

    def on_host(self, tensor: Any) -> torch.Tensor:
        """Returns an integer tensor that claims to be on the CPU, for PyTorch's checks of its device."""
        return self._tensor(tensor.form, tensor.alias, _CPU)

    def new_draw(self, outputs: Sequence[Value]) -> int:
        """Returns a new id for a random op that was copied, and not dispatched."""
        self.draw_count += 1
        with internals.without_modes():
            draw = self._draws.next_id(may_replay=False)
        self._random_results[draw] = outputs
        return draw

    def value_of(self, tensor: torch.Tensor) -> Value:
        """Returns the IR value that a tensor holds now. A real tensor becomes a constant input."""
        return self._traced(tensor).alias.read(self.graph)

    def define(self, results: Sequence[Any], kernel: Any, in_sequence: bool = False, **args: Any) -> None:
        """Records a call of one of our kernels, and makes the empty tensors in `results` hold its outputs.

        `in_sequence` says that the kernel returns a sequence even if it has only one result.
        """
        named = {name: map_leaves(self.argument, argument) for name, argument in args.items()}
        values = [result.form.type.twin() for result in results]
        slots = tuple(range(len(values))) if in_sequence or len(values) > 1 else None
        self.graph.add(kernel, named, values, slots)
        for result, value in zip(results, values):
            result.alias.value = value

    def assign(self, tensor: Any, new: torch.Tensor) -> None:
        """Records that the input behind `tensor` is updated to `new`, as when forward rebinds a buffer.

        `tensor` itself keeps its old value, which autograd may have saved.
        """
        for position, (port, alias) in enumerate(self.inputs):
            if alias is tensor.alias:
                self.inputs[position] = port, Alias(alias.value)
                self.inputs[position][1].write(self.graph, self.value_of(new))

    def forget_constants(self) -> None:
        """Makes the next forward call read unregistered tensors afresh, without this call's writes."""
        self._captured.clear()
        self.eager_calls = 0

    def gradient_anchor(self) -> TracedTensor:
        """Returns a new constant whose gradient the program computes, which keeps the op that gives it."""
        anchor = self._constant(_ANCHOR)
        self.anchors[self.inputs[-1][0].key] = anchor
        return anchor.requires_grad_()  # type: ignore[return-value]

    def pin(self, tensor: TracedTensor, spec: Spec) -> None:
        """Applies a layout hint to a tensor, by passing its value through a `constrain` op."""
        tensor.alias.value = self.graph.emit(constrain, tensor.form.type, x=self.value_of(tensor), spec=spec)

    @unwatched
    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = schema(func), kwargs or {}
        check_no_collective(func)
        if func in _PREDICATES or func is aten._local_scalar_dense.default:
            return self._read(func, args, kwargs)
        if func in DECOMPOSITIONS or signature.is_composite:
            with self:
                result = DECOMPOSITIONS.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten.lift_fresh.default and not isinstance(args[0], TracedTensor):
            return self._literal(args[0])
        named = {name: map_leaves(self._adopt, given) for name, given in signature.bind(args, kwargs).items()}
        if signature.written and is_library_op(func) and not is_random(func):
            return self._write_to_copies(func, named)
        if signature.written:
            return self._write(func, named, signature.bind(args, kwargs)[signature.written[0]])
        return self._record(func, named)

    def _record(self, func: OpOverload, named: dict[str, Any]) -> Any:
        """Records an op that writes to no argument, and returns what PyTorch expects of it."""
        forms = self._infer(func, named)
        is_single = isinstance(forms, TensorMeta)
        if not is_single and not isinstance(forms, tuple):
            return forms
        slots = (
            None if is_single else tuple(i for i, form in enumerate(forms) if isinstance(form, TensorMeta))
        )
        kept = [forms] if slots is None else [forms[slot] for slot in slots]
        args = {name: map_leaves(self.argument, argument) for name, argument in named.items()}
        values = self._emit(func, args, [form.type.twin() for form in kept], slots)
        parent = next(iter(named.values())).alias if schema(func).is_view else None
        tensors = [self._tensor(form, self._alias(value, parent)) for form, value in zip(kept, values)]
        if slots is None:
            return tensors[0]
        return [tensors[slots.index(i)] if i in slots else form for i, form in enumerate(forms)]

    def _emit(self, func: Any, args: dict[str, Any], outs: list[Value], slots: Any) -> Sequence[Value]:
        """Adds an op to the graph, in canonical form if it has one, and returns its results."""
        if "device" in args:
            args["device"] = Symbolic.DEVICE
            args.update({"dtype": outs[0].dtype} if "dtype" in args else {})  # The default may change.
        if is_random(func):
            if args.get("generator") is not None:
                raise CaptureError("The model draws from a generator of its own. Let it use the global one.")
            if func in FILLED_BY_CHANCE and not self.graph.is_zero(args["self"]):
                args["self"] = self.graph.full(args["self"], 0)  # Only its shape matters.
            self.draw_count += 1
            draw = self._draws.next_id(may_replay=internals.running_autograd_id() is not None)
            if draw not in self._random_results:  # A known id is a replay by gradient checkpointing.
                self._random_results[draw] = self.graph.add(func, args, outs, slots, (draw,)).outputs
            return self._random_results[draw]
        canonical = (
            CANONICALIZERS[func](self.graph, args, outs if slots else outs[0])
            if func in CANONICALIZERS
            else None
        )
        if canonical is None:
            return self.graph.add(func, args, outs, slots).outputs
        return [canonical] if isinstance(canonical, Value) else canonical

    def _alias(self, value: Value, parent: Alias | None) -> Alias:
        view: Op | None = self.graph.producers[value] if parent and value is not parent.value else None
        return Alias(value, parent, view)

    def _write(self, func: OpOverload, named: dict[str, Any], given: torch.Tensor) -> torch.Tensor:
        """Records an in-place or `out=` op as its functional form, followed by a write to the target."""
        target = named[schema(func).written[0]]
        functional = out_of_place(func)
        with self:
            args, kwargs = schema(functional).unbind({k: v for k, v in named.items() if k != "out"})
            result = functional(*args, **kwargs)
        is_resized = "out" in named and target.form.type.shape == (0,) and result.dtype == target.dtype
        if is_resized or (torch.Tag.inplace_view in func.tags and schema(functional).is_view):
            internals.reshape_stand_in(target, result.form.shape, result.form.strides)
            target.form, target.alias = result.form, result.alias
        elif result.shape != target.shape:
            raise CaptureError(
                f"{func} would resize the tensor that it writes to. Use a form that returns its result."
            )
        elif self.value_of(result) is not self.value_of(target):  # A parametrization sets a weight to itself.
            target.alias.write(self.graph, self.graph.cast(self.value_of(result), target.dtype))
        return given

    def _write_to_copies(self, func: OpOverload, named: dict[str, Any]) -> Any:
        """Records a library op that writes to its arguments as a call that writes to copies of them."""
        written: list[Any] = tensors_of([named[name] for name in schema(func).written])
        forms, structure = internals.pytree.tree_flatten(self._infer(func, named))
        check_only_tensors(func, [form for form in forms if not isinstance(form, TensorMeta)])
        results = [form and self._tensor(form, Alias(form.type.twin())) for form in forms]
        made = [x.alias.value for x in results if x is not None]
        contents = [x.form.type.twin() for x in written]
        args = {name: map_leaves(self.argument, argument) for name, argument in named.items()}
        call = opaque_call(OnCopies(func), args, made + contents)
        self.graph.add(call.target, call.args, call.outputs, call.slots)
        for tensor, value in zip(written, contents):
            tensor.alias.write(self.graph, value)
        return internals.pytree.tree_unflatten(results, structure)

    def _read(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Handles an op that returns a Python value: `.item()`, or one of `_PREDICATES`."""
        if func is not aten._local_scalar_dense.default:
            with self:  # Guard on the result, and not on the operands, which may differ in each batch.
                return bool(_PREDICATES[func](*args, **kwargs))
        before, answer = len(self.readings), self.read(args[0]).item()
        if self.counts is None or len(self.readings) == before or type(answer) is not int or answer < 2:
            return answer
        # A count, such as the number of labels, differs in each batch. A symbol avoids a new capture.
        if answer not in self.counts:
            self.counts[answer] = self.new_size(f"N{len(self.counts) or ''}", answer, is_count=True)
        self.readings[-1] = self.readings[-1][0], self.counts[answer]
        return self.counts[answer]

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor's real contents, or raises `ReadsValues` if capture cannot know them.

        They must follow from literals, sizes and the batch's integer tensors. A value that depends on the
        batch is added to `readings`, so that later batches can be checked against it.
        """
        value, literals = self.value_of(tensor), self.graph.literals
        with internals.without_modes():
            if self.example is not None:
                return self.example.read(value, self.fixed_size)
            if (contents := self.graph.evaluate(value, literals, self.fixed_size)) is not None:
                return contents
            contents = self.graph.evaluate(value, literals | self.given, self.example_size)
            if contents is None:
                raise ReadsValues
            self.readings.append((value, contents.clone()))  # It may be the batch's own tensor.
        return contents

    def _infer(self, func: OpOverload, named: dict[str, Any]) -> Any:
        """Returns an op's results with a `TensorMeta` for each tensor, cached by the op and its arguments."""
        key = (func, map_leaves(_memo_key, tuple(named.values())))
        if key not in self._inferred:
            args, kwargs = schema(func).unbind({k: map_leaves(_fake, v) for k, v in named.items()})
            if self.tries_ops_out and not internals.has_fake_kernel(func):
                fakes = self._run_on_zeros(func, args, kwargs)
            elif "upsample" in func.name() and "input_size" in named:  # Its fake kernel needs fixed sizes.
                fakes = self.shapes.infer(args[0].new_empty, named["input_size"])
            else:
                fakes = self.shapes.infer(func, *args, **kwargs)
            self._inferred[key] = map_leaves(self._form, fakes)
        return self._inferred[key]

    def _run_on_zeros(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Returns fake results for a custom op with no fake kernel, by running it. This fixes its sizes."""

        def real(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return torch.zeros(list(map(int, leaf.shape)), dtype=leaf.dtype, device=self.device)
            return self.fixed_size(self.argument(leaf))

        def fake(x: torch.Tensor) -> torch.Tensor:
            return self.shapes.infer(torch.empty, x.shape, dtype=x.dtype)

        args, kwargs = internals.pytree.tree_map(real, (args, kwargs))
        before = torch.get_rng_state()
        results = func(*args, **kwargs)
        if not torch.equal(before, torch.get_rng_state()):
            raise CaptureError(f"{func} draws random numbers. Draw them outside it, and pass them in.")
        check_only_tensors(func, results)
        return internals.pytree.tree_map_only(torch.Tensor, fake, results)

    def _form(self, fake: Any) -> Any:
        """Returns the shared `TensorMeta` for a fake tensor. Anything else is returned unchanged."""
        if not isinstance(fake, torch.Tensor):
            return fake
        if fake.layout != torch.strided:
            raise CaptureError("The model makes a sparse tensor. Use dense ones, as with `sparse=False`.")
        shape, strides = (map_leaves(self.argument, sizes) for sizes in (fake.shape, fake.stride()))
        form = TensorMeta(fake, fake.shape, fake.stride(), Value(shape, fake.dtype))
        return self._forms.setdefault((shape, strides, fake.dtype), form)

    def _tensor(self, form: TensorMeta, alias: Alias, device: torch.device | None = None) -> TracedTensor:
        device = device or self.device
        tensor = internals.stand_in(TracedTensor, form.shape, form.strides, form.type.dtype, device)
        self.shapes.adopt(tensor, device)
        tensor.recorder, tensor.form, tensor.alias = self, form, alias
        return tensor

    def argument(self, leaf: Any) -> Any:
        """Returns one argument in its IR form: a `Value` for a tensor, and an expression for a `SymInt`."""
        if isinstance(leaf, torch.Tensor):
            return self.value_of(leaf)
        if not isinstance(leaf, SYMBOLIC):
            return leaf
        return normal(divided_out(self.shapes.resolve(internals.expression_of(leaf))))

    def _adopt(self, leaf: Any) -> Any:
        return self._traced(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _traced(self, tensor: torch.Tensor) -> TracedTensor:
        """Returns a tensor of this capture as it is, and turns any other into a constant input."""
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
        constant = self.new_input(Role.CONSTANT, name, tensor.shape, tensor.dtype)
        if self.example is not None:
            self.example.inputs[constant.alias.value] = tensor
        return constant

    def _literal(self, tensor: torch.Tensor) -> TracedTensor:
        """Records a tensor that the model builds from Python numbers, as `torch.tensor([1, 2])` does."""
        constant = self._constant(tensor)
        if not tensor.is_meta:
            self.graph.literals[constant.alias.value] = tensor.cpu()
        return self._tensor(constant.form, Alias(constant.alias.value))  # Writes to it stay in the step.


@functools.lru_cache(maxsize=1 << 12, typed=True)
def divided_out(size: Any) -> Any:
    """Returns a size with its exact floor divisions carried out. PyTorch leaves some of them in place."""
    if not isinstance(size, sympy.Basic):
        return size
    exact = {
        division: result
        for division in size.atoms(internals.FloorDiv)
        if all(side.is_polynomial() for side in division.args) and (result := quotient(*division.args))
    }
    return divided_out(size.xreplace(exact)) if exact else size


def _substituted(size: Any, value_of: Callable[[sympy.Basic], Any]) -> Any:
    """Returns a size as a number, with each symbol replaced by `value_of(symbol)`."""
    if not isinstance(size, sympy.Basic):
        return size
    number = size.xreplace({symbol: value_of(symbol) for symbol in size.free_symbols})
    return int(number) if sympy.sympify(number).is_integer else float(number)


def _memo_key(leaf: Any) -> Any:
    if isinstance(leaf, TracedTensor):
        return leaf.form
    return type(leaf), internals.expression_of(leaf) if isinstance(leaf, SYMBOLIC) else leaf


def _fake(leaf: Any) -> Any:
    """Returns an argument as shape inference takes it, which is always on the CPU."""
    if isinstance(leaf, TracedTensor):
        return leaf.form.fake
    return _CPU if isinstance(leaf, torch.device) else leaf
