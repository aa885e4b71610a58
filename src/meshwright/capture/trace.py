"""The entry point of capture: traces one forward and backward, and returns them as a flat program."""

import contextlib
import enum
import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch, DimOf
from meshwright.capture.cleanup import check_rules_fit, tidy
from meshwright.capture.custom_ops.functions import apply_function, check_batch_only
from meshwright.capture.custom_ops.library_ops import with_shapes_checked
from meshwright.capture.eager_modules import StateAtStart, check_all_calls_kept
from meshwright.capture.example_values import ExampleValues
from meshwright.capture.failures import explain
from meshwright.capture.guards.attributes import Place, Snapshot, tensor_places
from meshwright.capture.guards.carried_state import (
    ForwardCall,
    check_next_call,
    python_randomness,
    tensors_in,
    without_mirrors,
)
from meshwright.capture.guards.outside_state import frozen_by, put_back, undo
from meshwright.capture.guards.values import ValueGuards
from meshwright.capture.one_device import without_process_group
from meshwright.capture.plain_numbers import TypeOfSize, sizes_as_plain_numbers
from meshwright.capture.python_state import generators_kept
from meshwright.capture.recorder import SYMBOLIC, Recorder, TracedTensor, divided_out
from meshwright.capture.repeats.blocks import Repeats
from meshwright.capture.repeats.tape import Ghost
from meshwright.capture.results import Template, loss_name, result_tensors, returned_names
from meshwright.capture.scopes import Scopes, blocks_of
from meshwright.capture.size_tensors import symbolic_size_tensors
from meshwright.capture.transformers_moe import with_our_experts
from meshwright.capture.watching.events import unwatched
from meshwright.capture.watching.watch import Change, Setting, Watch
from meshwright.decompositions import flex, packed_sequences
from meshwright.decompositions.composites import composites
from meshwright.decompositions.graph import ReadsValues
from meshwright.errors import CaptureError, HintError, MeshwrightError, RuleError
from meshwright.files import bytes_of
from meshwright.ir.hints import check_ndim, spec_for
from meshwright.ir.layout import Spec
from meshwright.ir.program import Port, Program, Role, Value, live_ops
from meshwright.ir.sizes import Bindings, Size, evaluate, normal, symbol


class Extent(enum.Enum):
    """How much of a model a trace holds. Only a `PROGRAM` can run, and the others serve to plan."""

    PROGRAM = "the step, for any batch that passes its guards"
    EXAMPLE = "the path that the model takes on the example's values"
    INPUTS = "only the parameters and the batch, and no ops"


@dataclass(frozen=True)
class Request:
    """The options of a capture."""

    hints: Mapping[str, Spec] = field(default_factory=dict)
    outputs: Collection[str] | None = None  # As `Options.wanted_outputs`.
    training: bool = True
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    varying: frozenset[DimOf] = frozenset()  # Dims to keep symbolic, besides `Batch.likely_to_vary`.
    weight_dtype: torch.dtype | None = None  # Capture as if floating parameters had this type.
    only_planned: bool = False  # The program will never run, so a meta model's repeated blocks are copied.
    native_kernels: bool = False  # Capture norms and recurrent layers as ops with kernels of their own.
    probe: bool = False  # Also return each module's first output, named "@" and its path.
    only_compared: bool = False  # The trace is only compared with another, so it must leave no mark.
    extent: Extent = Extent.PROGRAM
    refuses_side_effects: bool = False  # Whether it is an error if each step changes state outside the model.


@dataclass(frozen=True)
class Watched:
    """What was learned by watching the model's code, and what it takes to trace the same call again."""

    settings: tuple[Setting, ...]  # What the code read outside the model.
    frozen: tuple[Change, ...]  # What it changes there on each step, and the program does not.
    is_complete: bool
    example: Batch  # The batch, with its integers on the host and its other tensors on meta.
    request: Request
    autocast: torch.dtype | None


@dataclass(frozen=True)
class Trace:
    """A captured program, with what is needed to call it and to tell whether it suits another batch."""

    program: Program
    blocks: Mapping[str, str]  # For each module in a repeated block, the block's path.
    constants: Mapping[str, torch.Tensor]  # Tensors that the model uses and has not registered.
    template: Template  # The structure of the model's result.
    loss: str | None  # The name of the loss among the outputs.
    guards: tuple[sympy.Basic, ...]  # What the program assumes of its sizes.
    marks: Mapping[str, Value]  # The first output of each module that ran.
    stashes: tuple[Place, ...]  # Attributes in which forward leaves a tensor.
    readings: ValueGuards | None = None  # What the program assumes of the batch's contents.
    literals: Mapping[str, int] = field(default_factory=dict)  # Checksums of the constants made from numbers.
    watched: Watched | None = None  # None if the program is only planned.

    def bind(self, batch: Batch) -> Bindings | None:
        """Returns the values of the symbols for a batch, or None if the batch fails a guard.

        The batch must have the signature that was captured.
        """
        pairs = [
            p
            for port in self.program.ports(Role.BATCH)
            for p in zip(port.value.shape, batch.tensors[port.name].shape)
        ]
        sizes = {size: actual for size, actual in pairs if isinstance(size, sympy.Symbol)}
        if any(actual < 2 for actual in sizes.values()):  # PyTorch takes a symbol to be 2 or more.
            return None
        if any(evaluate(size, sizes) != actual for size, actual in pairs):
            return None
        # Guards on sizes alone come first, since the value guards may rely on them.
        if not all(evaluate(g, sizes) for g in self.guards if g.free_symbols <= sizes.keys()):
            return None
        if self.readings is None:
            return sizes
        bound = self.readings.bind(batch.tensors, sizes)
        return bound if bound is not None and all(evaluate(g, bound) for g in self.guards) else None


def capture(model: nn.Module, batch: Batch, request: Request) -> Trace:
    """Traces one step of the model. The model and the global random generators are left as they were.

    It keeps as many sizes symbolic as it can, since a fixed dim costs a new capture for each new size. But
    some code takes only plain integers. So after a failure it fixes the counts that the model read from the
    batch, then every dim but the first, and then every dim.
    """
    if request.extent is Extent.INPUTS:
        return _inputs_only(model, batch, request)
    batch.check_capturable()
    is_program = request.extent is Extent.PROGRAM
    varying = batch.likely_to_vary() | request.varying if is_program else frozenset()
    first_dims = frozenset((name, dim) for name, dim in varying if dim == 0)
    for attempt in dict.fromkeys((varying, first_dims, frozenset[DimOf]())):
        counts: dict[int, torch.SymInt] = {}
        try:
            try:
                return _capture(model, batch, request, attempt, counts)
            except Exception as error:
                if _is_final(error) or not counts:
                    raise
            return _capture(model, batch, request, attempt, None)
        except Exception as error:
            if _is_final(error) or not attempt:
                raise explain(error) from error
    raise AssertionError("The last attempt returns or raises.")


def _inputs_only(model: nn.Module, batch: Batch, request: Request) -> Trace:
    """Returns the trace of a program that has the model's inputs, and does nothing."""

    def port(role: Role, name: str, tensor: torch.Tensor) -> Port:
        is_weight = role is Role.PARAMETER and tensor.is_floating_point()
        dtype = (request.weight_dtype if is_weight else None) or tensor.dtype
        return Port(role, name, Value(tuple(tensor.shape), dtype))

    inputs = [port(Role.PARAMETER, name, tensor) for name, tensor in model.named_parameters()]
    inputs += [port(Role.BUFFER, name, tensor) for name, tensor in model.named_buffers()]
    inputs += [port(Role.BATCH, name, tensor) for name, tensor in batch.tensors.items()]
    return Trace(Program(tuple(inputs), (), (), (), {}), {}, {}, Template(None), None, (), {}, ())


def _is_final(error: Exception) -> bool:
    """Whether another attempt, with more sizes fixed, would fail in the same way."""
    is_about_values = isinstance(error, ReadsValues | internals.DynamicOutputShapeException)
    return is_about_values or (isinstance(error, MeshwrightError) and not isinstance(error, RuleError))


def _capture(
    model: nn.Module,
    batch: Batch,
    request: Request,
    varying: frozenset[DimOf],
    counts: dict[int, Any] | None,
    copies_repeats: bool = True,
) -> Trace:
    """Makes one attempt, with the dims in `varying` symbolic. `counts` is as in `Recorder.counts`."""
    original = Snapshot(model)
    watch = None if request.only_planned else Watch(model, original.containers(), TracedTensor)
    kernels = {op: unwatched(f) for op, f in composites(request.device, request.native_kernels).items()}
    with (
        generators_kept(),
        torch.inference_mode(False),
        torch.set_grad_enabled(request.training),
    ):
        step = _StepTracer(model, batch, request, varying, tensor_places(model, original), watch)
        step.recorder.counts = counts
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(step.scopes.following(model, step.on_result))
                stack.enter_context(internals.overridden(kernels))
                stack.enter_context(with_our_experts())
                stack.enter_context(without_process_group())
                stack.enter_context(internals.intercepted_functions(apply_function))
                stack.enter_context(internals.plain_code_paths())
                stack.enter_context(internals.literals_on_host(request.only_compared))
                stack.enter_context(sizes_as_plain_numbers())
                stack.enter_context(symbolic_size_tensors())
                stack.enter_context(internals.redirected(packed_sequences.REDIRECTS))
                stack.enter_context(flex.as_one_op())
                stack.enter_context(step.recorder.shapes.memoized())
                stack.enter_context(step.repeats.among(step.plain_blocks() if copies_repeats else {}))
                with internals.replayed_views(), step.recorder:
                    return step.run()
        except Exception:
            for change in reversed(step.outside_changes()):
                undo(change)
            if not step.repeats.was_tried:
                raise
        finally:
            original.restore()
            if watch:
                watch.clear_caches()
            step.recorder.graph.clear()
            torch.clear_autocast_cache()
    # It failed while copying repeated blocks. Tracing them all either works or raises the real error.
    if counts:
        counts.clear()
    return _capture(model, batch, request, varying, counts, copies_repeats=False)


class _StepTracer:
    """The state of one attempt at capture. `places` are where the model holds its parameters and buffers."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        request: Request,
        varying: frozenset[DimOf],
        places: list[tuple[Place, torch.Tensor]],
        watch: Watch | None,
    ) -> None:
        self.watch = watch
        self.model, self.batch, self.request, self.places = model, batch, request, places
        self.scopes = Scopes()
        self.recorder = Recorder(request.device, self.scopes.current)
        self.recorder.has_cast_weights = request.weight_dtype is not None
        self.is_example = request.extent is Extent.EXAMPLE
        if self.is_example:
            self.recorder.example = ExampleValues(self.recorder.graph)
        self.paths: dict[nn.Module, list[str]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths.setdefault(module, []).append(path)
        self.marks: dict[str, Value] = {}
        self.symbol_names = batch.symbol_names(varying)
        self.examples = {
            name: batch.tensors[tensor].shape[dim] for (tensor, dim), name in self.symbol_names.items()
        }
        self.sizes = {name: self.recorder.new_size(name, size) for name, size in self.examples.items()}
        self.state: list[tuple[Role, str, torch.Tensor]] = []
        self.state += [(Role.PARAMETER, *p) for p in model.named_parameters()]
        self.state += [(Role.BUFFER, *b) for b in model.named_buffers()]
        self.blocks, self.repeats = blocks_of(model), Repeats(self.recorder, self.marks)
        self.is_only_planned = request.only_planned and any(tensor.is_meta for _, _, tensor in self.state)

    def plain_blocks(self) -> dict[str, nn.Module]:
        """Returns the blocks that may be copied from an earlier one. One with a hint inside is traced."""
        if not self.is_only_planned:
            return {}
        hinted = {
            b
            for path, b in self.blocks.items()
            if path != b and spec_for([path], self.request.hints) is not None
        }
        firsts = {paths[0]: module for module, paths in self.paths.items()}
        return {path: firsts[path] for path in firsts.keys() & {*self.blocks.values()} - hinted}

    def on_result(self, module: nn.Module, result: Any) -> None:
        """Applies any hint on a module to its first output, and notes that output in `marks`."""
        paths = self.paths[module]
        spec = spec_for(filter(None, paths), self.request.hints)
        first = next(iter(result_tensors(result).values()), None)
        if isinstance(first, TracedTensor) and first.recorder is not self.recorder:
            return  # It is an expert's activation, which has its own recorder, or in a copied block.
        if spec is not None:
            if not isinstance(first, TracedTensor):
                raise HintError(
                    f"A hint matches module {paths[0]}, which returns no tensor. Narrow its pattern."
                )
            check_ndim(spec, map(self.size_of, first.shape), f"the output of {paths[0]}")
            self.recorder.pin(first, spec)
        if isinstance(first, TracedTensor) and paths[0] not in self.marks:
            self.marks.update(dict.fromkeys(paths, self.recorder.value_of(first)))

    def run(self) -> Trace:
        """Traces forward and backward, checks that the program holds for later calls, and cleans it up."""
        recorder, graph = self.recorder, self.recorder.graph
        leaves, result, first = self._forward()
        tensors = result_tensors(result)
        withholds = self.request.training and not self.batch.module
        returned = {name: tensors[name] for name in returned_names(tensors, self.request.outputs, withholds)}
        outputs = [Port(Role.OUTPUT, name, recorder.value_of(tensor)) for name, tensor in returned.items()]
        if self.request.probe:
            firsts = {paths[0] for paths in self.paths.values()}
            outputs += [
                Port(Role.OUTPUT, f"@{path}", value) for path, value in self.marks.items() if path in firsts
            ]
        outputs += self._updates()
        outputs += self._backward(returned, leaves | recorder.anchors)
        backward, inputs = graph.ops[len(first.ops) :], tuple(port for port, _ in recorder.inputs)
        self.repeats.check(backward)
        readings = list(recorder.readings)
        stashes: list[Place] = []
        # Trace forward again, since state may hide where no snapshot looks. Planning on meta skips this.
        if not self.is_example and (first.changes or not self.is_only_planned):
            stashes = check_next_call(
                self.model,
                recorder,
                first,
                lambda: self._forward()[2],
                self._resolver(),
                self.outside_changes,
            )
        sizes = {
            ours: recorder.example_size(traced)
            for traced, ours in self._symbols().items()
            if self.size_of(traced) == ours
        }
        program = Program(inputs, tuple(first.ops), tuple(backward), tuple(outputs), sizes)
        program, marks = tidy(with_shapes_checked(program), self.marks, self._resolver())
        check_all_calls_kept(first.ops, program)
        check_rules_fit(program)
        check_batch_only(program)
        guards = {self.size_of(guard) for guard in recorder.shapes.assumptions()} - {sympy.true}
        template = Template.of(result, self.size_of)
        return Trace(
            program=program,
            blocks=self.blocks,
            constants=recorder.constants,
            template=template,
            loss=loss_name(tensors, self.request.outputs),
            guards=tuple(guards),
            marks=marks,
            stashes=tuple(stashes),
            readings=self._value_guards(readings, inputs, sizes),
            literals=self._literal_checksums(inputs),
            watched=self._finish_watch(self.watch, program, inputs) if self.watch else None,
        )

    def outside_changes(self) -> list[Change]:
        """Returns what the model's code has changed outside the model so far."""
        return self.watch.findings()[1] if self.watch else []

    @contextlib.contextmanager
    def _watching(self, phase: Callable[[Watch], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
        with phase(self.watch) if self.watch else contextlib.nullcontext():
            yield
        if self.watch and self.watch.has_seen_type_of_size and self.recorder.symbols:
            raise TypeOfSize

    def _finish_watch(self, watch: Watch, program: Program, inputs: tuple[Port, ...]) -> Watched:
        """Puts back what the model's code changed outside the model, and returns what was learned."""
        settings, changes = watch.findings()
        if self.request.refuses_side_effects and (frozen := frozen_by(program, changes)):
            raise CaptureError(
                f"The model changes {frozen[0]} on each step, and a captured step would not. Change it in "
                "the training loop, keep it in a registered buffer, or return it."
            )
        for change in reversed(changes) if self.is_example else ():
            undo(change)
        given = {port.name: self.recorder.given.get(port.value) for port in inputs if port.role is Role.BATCH}
        with internals.without_modes():
            put_back(() if self.is_example else changes, keeps_stand_ins=not self.request.only_compared)
            example = self.batch.without_floats(given)
        device, frozen = self.request.device.type, frozen_by(program, changes)
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return Watched(tuple(settings), frozen, watch.is_complete, example, self.request, autocast)

    def _literal_checksums(self, inputs: tuple[Port, ...]) -> dict[str, int]:
        literals = self.recorder.graph.literals if self.watch else {}
        with internals.without_modes():
            return {
                p.name: zlib.crc32(bytes_of(literals[p.value]).data) for p in inputs if p.value in literals
            }

    def _value_guards(
        self, read: list[tuple[Value, Any]], inputs: tuple[Port, ...], sizes: Any
    ) -> ValueGuards | None:
        """Returns the guards on what the model read of the batch's contents, or None if it read nothing."""
        if not read:
            return None
        graph, needed = self.recorder.graph, {value for value, _ in read}
        ops, outputs = live_ops(graph.ops, needed), tuple(Port(Role.OUTPUT, "", value) for value, _ in read)
        used = tuple(port for port in inputs if port.value in needed)
        literals = {port.name: graph.literals[port.value] for port in used if port.role is Role.CONSTANT}
        answers = tuple(x if isinstance(x, torch.Tensor) else self.size_of(x) for _, x in read)
        shapes = [self.size_of(n) for port in inputs if port.role is Role.BATCH for n in port.value.shape]
        counts = set(self._symbols().values()) - set(map(symbol, self.sizes))
        if sympy.Tuple(*shapes).free_symbols & counts:
            raise RuleError("A size of the batch has been expressed by a count that is read from it.")
        return ValueGuards(
            tidy(Program(used, ops, (), outputs, sizes), {}, self._resolver())[0], literals, answers
        )

    def _symbols(self) -> dict[sympy.Basic, sympy.Symbol]:
        """Maps PyTorch's symbols to ours: first the batch's sizes, then the counts `N`, `N1` and so on."""
        names = itertools.chain(self.sizes, (f"N{number or ''}" for number in itertools.count()))
        return {traced: symbol(name) for traced, name in zip(self.recorder.symbols, names)}

    def _resolver(self) -> Callable[[Any], Any]:
        """Returns a cached `size_of` that leaves anything but a sympy expression unchanged."""
        size_of = functools.lru_cache(maxsize=None, typed=True)(self.size_of)
        return lambda argument: size_of(argument) if isinstance(argument, sympy.Basic) else argument

    def size_of(self, size: Any) -> Size:
        """Returns a traced number as an expression in our own symbols."""
        size = internals.expression_of(size) if isinstance(size, SYMBOLIC) else size
        if not isinstance(size, sympy.Basic):
            return size
        return normal(divided_out(self.recorder.shapes.resolve(size).xreplace(self._symbols())))

    def _forward(self) -> tuple[dict[str, torch.Tensor], Any, ForwardCall]:
        """Traces one forward call on new stand-ins. Returns them by key, the result, and what it did."""
        recorder = self.recorder
        leaves: dict[str, torch.Tensor] = {}
        recorder.forget_constants()
        first_op, first_input = len(recorder.graph.ops), len(recorder.inputs)

        def stand_in(role: Role, name: str, tensor: torch.Tensor) -> torch.Tensor:
            shape = [
                self.sizes.get(self.symbol_names.get((name, dim), ""), size)
                for dim, size in enumerate(tensor.shape)
            ]
            is_weight = role is Role.PARAMETER and tensor.is_floating_point()
            dtype = (self.request.weight_dtype if is_weight else None) or tensor.dtype
            leaf = self.recorder.new_input(role, name, shape if role is Role.BATCH else tensor.shape, dtype)
            if role is Role.BATCH and not (
                tensor.is_meta or tensor.is_floating_point() or tensor.is_complex()
            ):
                with internals.without_modes():
                    recorder.given[leaf.alias.value] = tensor.cpu()
            if recorder.example is not None:
                recorder.example.inputs[leaf.alias.value] = tensor
            internals.mark_parameter(leaf, role is Role.PARAMETER)
            leaves[role.key(name)] = leaf.requires_grad_(tensor.requires_grad)
            return leaf

        state = {id(tensor): stand_in(role, name, tensor) for role, name, tensor in self.state}
        tensors = {name: stand_in(Role.BATCH, name, tensor) for name, tensor in self.batch.tensors.items()}
        for (container, key), tensor in self.places:
            container[key] = state[id(tensor)]
        before, randomness = Snapshot(self.model), python_randomness()
        recorder.has_changed_state = StateAtStart(before, self.watch).has_changed
        with self._watching(Watch.forward):
            result = self.batch.call(self.model.get_submodule(self.batch.module), tensors)
        if python_randomness() != randomness and not self.is_example:
            raise CaptureError(
                "The model draws from Python's or NumPy's random generator, which a program would freeze. "
                "Draw with torch instead. If it is SpecAugment that draws, turn it off or pass its mask in."
            )
        self._take_assignments(state)
        changes = without_mirrors(before.changes())
        results = {
            name: recorder.value_of(x) for name, x in result_tensors(result).items() if type(x) is not Ghost
        }
        updates = [
            port for port in self._updates(first_input) if not port.name.startswith(Role.CONSTANT.key(""))
        ]
        results |= {f"={port.name}": port.value for port in updates}
        left = tensors_in(changes)
        inputs = [port for port, _ in recorder.inputs[first_input:]]
        return leaves, result, ForwardCall(inputs, recorder.graph.ops[first_op:], results, changes, left)

    def _take_assignments(self, state: Mapping[int, torch.Tensor]) -> None:
        """Records `self.buffer = new` in forward as an update of the buffer.

        A buffer that gets another shape or dtype is treated as a plain attribute from then on.
        """
        tables = {id(table) for module in self.paths for table in internals.tensor_tables(module)}
        kept = []
        for place, tensor in self.places:
            old, new = state[id(tensor)], place.get()
            if new is not old and id(place.container) in tables and isinstance(new, torch.Tensor):
                if (new.shape, new.dtype) != (old.shape, old.dtype):
                    continue
                self.recorder.assign(old, new)
                place.container[place.key] = old
            kept.append((place, tensor))
        self.places = kept

    def _updates(self, first_input: int = 0) -> list[Port]:
        """Returns an output port for each input that the model has written to."""
        inputs = self.recorder.inputs[first_input:]
        return [Port(Role.UPDATE, port.key, alias.value) for port, alias in inputs if alias.writes]

    def _backward(
        self, returned: Mapping[str, torch.Tensor], leaves: Mapping[str, torch.Tensor]
    ) -> list[Port]:
        """Traces backward from the outputs that need a gradient, and returns the gradients' ports."""
        roots = {name: tensor for name, tensor in returned.items() if tensor.requires_grad}
        if not roots or not self.request.training:
            return []
        cotangents = [
            self.recorder.new_input(Role.COTANGENT, name, t.shape, t.dtype) for name, t in roots.items()
        ]
        if example := self.recorder.example:  # A hook may branch on a gradient.
            with internals.without_modes():
                example.inputs |= {x.alias.value: torch.ones(()).expand(x.shape) for x in cotangents}
        writes = [alias.writes for _, alias in self.recorder.inputs]
        with (
            torch.autocast(self.request.device.type, enabled=False),
            self._watching(lambda watch: watch.backward(self.recorder.has_custom_function)),
        ):
            torch.autograd.backward(list(roots.values()), cotangents)
        if any(
            alias.writes != count
            for (port, alias), count in zip(self.recorder.inputs, writes)
            if port.role is not Role.COTANGENT
        ):
            raise CaptureError(
                "The model writes to a buffer or an input during backward, as batch norm does inside "
                "torch.utils.checkpoint. Move that layer out of the checkpointed part."
            )
        grads = {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
        return [Port(Role.GRADIENT, key, self.recorder.value_of(grad)) for key, grad in grads.items()]
