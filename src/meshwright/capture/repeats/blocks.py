"""Speeds up planning by copying the ops of a repeated block, in place of tracing it again.

The first block of each kind, the original, is traced, and its torch calls are noted on a tape. A later
block's Python still runs, but against that tape, with no op dispatched. Its forward and backward ops are then
copies of the original's. Any difference raises `Diverged`, and capture starts again and traces every block.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from meshwright import torch_internals as internals
from meshwright.capture.recorder import Recorder, TensorMeta, TracedTensor
from meshwright.capture.repeats.tape import Diverged, Ghost, Playback, Tape
from meshwright.ir.program import Op, Value
from meshwright.torch_internals import pytree

_SETTINGS = (type(None), bool, float, str)  # Not integers, since each layer may hold its own index.


class _BlockCall(NamedTuple):
    path: str
    modules: list[nn.Module]
    sources: list[TracedTensor]  # Its arguments, parameters and buffers.
    run: Callable[[], Any]


class Repeats:
    """Intercepts the calls of blocks, and decides whether to trace each one or copy an earlier one."""

    def __init__(self, recorder: Recorder, marks: dict[str, Value]) -> None:
        self._recorder, self._marks = recorder, marks
        self.was_tried = False  # Whether any block was taped, so that a failure may be ours.
        self._originals: dict[Hashable, _Original] = {}
        self._differentiated: set[Value] = set()
        self._is_in_block = False

    @contextlib.contextmanager
    def among(self, blocks: Mapping[str, nn.Module]) -> Iterator[None]:
        """Intercepts the `forward` of these blocks, given by path, while the context is open."""

        def watched(path: str, block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
            return functools.wraps(forward)(
                lambda *args, **kwargs: self._call(path, block, forward, args, kwargs)
            )

        with contextlib.ExitStack() as stack:
            for path, block in blocks.items():
                stack.enter_context(mock.patch.object(block, "forward", watched(path, block, block.forward)))
            yield

    def check(self, backward: Sequence[Op]) -> None:
        """Raises `Diverged` if the step's backward reads a value from an original's separate backward.

        That happens if a custom function of the model's kept a tensor from it.
        """
        template_values = set[Value]().union(
            *(original.template_values for original in self._originals.values())
        )
        if template_values and not all(template_values.isdisjoint(op.inputs) for op in backward):
            raise Diverged

    def _call(self, path: str, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_in_block or internals.running_autograd_id() is not None:
            return forward(*args, **kwargs)
        modules = list(block.modules())
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, TracedTensor)]
        held = [x for m in modules for table in internals.tensor_tables(m) for x in table.values()]
        sources = [*given, *(x for x in held if isinstance(x, TracedTensor))]
        call = _BlockCall(path, modules, sources, functools.partial(forward, *args, **kwargs))
        kind, self._is_in_block = self._kind(call, given), True
        try:
            if kind is None:
                return call.run()
            if kind in self._originals:
                return self._originals[kind].repeat(call)
            self.was_tried = True
            self._originals[kind] = _Original(self._recorder, self._marks, call)
            return self._originals[kind].result
        finally:
            self._is_in_block = False

    def _kind(self, call: _BlockCall, given: list[TracedTensor]) -> tuple[Any, ...] | None:
        """Returns a key that is equal for calls that are likely to be alike, or None if it must be traced.

        A copy's backward would be wrong under checkpointing, or if an input that needs a gradient is shared
        with an earlier block.
        """
        values = list(map(self._recorder.value_of, call.sources))
        differentiated = {value for value, x in zip(values, call.sources) if x.requires_grad}
        is_shared = not self._differentiated.isdisjoint(differentiated)
        self._differentiated |= differentiated
        is_ordinary = torch.is_grad_enabled() and not internals.has_saved_tensor_hooks()
        if is_shared or not is_ordinary or not any(x.requires_grad for x in given):
            return None
        first: dict[Value, int] = {}
        settings = [(type(m), *(x for x in vars(m).values() if type(x) in _SETTINGS)) for m in call.modules]
        types = [
            (x.form, x.requires_grad, first.setdefault(v, len(first))) for x, v in zip(call.sources, values)
        ]
        # These must be the same values, since how a mask was made decides the ops that read it.
        fixed = [value for value, x in zip(values, given) if not x.requires_grad]
        return tuple(settings), tuple(types), tuple(fixed), self._recorder.graph.ranks


class _Backward(NamedTuple):
    """An original's backward ops, from its outputs' gradients (`seeds`) to its inputs' `gradients`."""

    seeds: list[Value]
    ops: list[Op]
    gradients: list[tuple[TensorMeta, Value] | None]


class _Original:
    """The first call of a kind of block. The constructor runs it, traces it and records its tape."""

    def __init__(self, recorder: Recorder, marks: dict[str, Value], call: _BlockCall) -> None:
        self.recorder, self._marks = recorder, marks
        self.backward = functools.cache(self._backward)
        # The values of `backward`. Only copies of them belong in the program.
        self.template_values: set[Value] = set()
        self._call, self._inputs = call, list(map(recorder.value_of, call.sources))
        self._input_edges = [get_gradient_edge(x) for x in call.sources if x.requires_grad]
        start, writes, marked = len(recorder.graph.ops), self._writes(), len(self._marks)
        with Tape(recorder, call.sources) as self._tape:
            self.result = call.run()
        self._tape.end(returned := pytree.tree_leaves(self.result))
        made = self._tape.tensors[len(call.sources) :]
        self._ghosts = list(map(Ghost.like, made))
        self._places = [place for place, x in enumerate(made) if any(x is leaf for leaf in returned)]
        self._results: list[TracedTensor] = [made[place] for place in self._places]
        self.outputs = [(x.form, recorder.value_of(x)) for x in self._results]
        self.output_edges = [get_gradient_edge(x) if x.requires_grad else None for x in self._results]
        self._ops, self._own_marks = recorder.graph.ops[start:], list(self._marks.items())[marked:]
        self._views = [(x.alias, x.alias.root.writes) for x in self._results if x.alias.parent]
        # A copy's results are new tensors, so the original's must not alias its inputs or each other.
        roots = [x.alias.root for x in self._results]
        is_apart = len({*roots} - {x.alias.root for x in call.sources}) == len(roots)
        self._can_repeat = self._tape.is_complete and is_apart and writes == self._writes()

    def _writes(self) -> list[int]:
        aliases = [*(x.alias for x in self._call.sources), *(alias for _, alias in self.recorder.inputs)]
        return [alias.root.writes for alias in aliases if alias.root.writes]

    def repeat(self, call: _BlockCall) -> Any:
        """Runs a later block against the tape, adds a copy of this block's ops, and returns its result."""
        if not self._can_repeat:
            return call.run()
        renamed = dict(zip(self._inputs, map(self.recorder.value_of, call.sources)))
        with Playback(self.recorder, self._tape, [*call.sources, *self._ghosts]) as playback:
            result = call.run()
        playback.end(pytree.tree_leaves(result))
        self.copy(self._ops, renamed, call.path)
        for path, value in self._own_marks:
            self._marks.setdefault(self._moved(path, call.path), renamed.get(value, value))
        made = _Repeat.apply(self, renamed, call.path, *(x for x in call.sources if x.requires_grad))
        real = {id(self._ghosts[place]): x for place, x in zip(self._places, made)}
        return pytree.tree_map(lambda leaf: real.get(id(leaf), leaf), result)

    def _moved(self, module: str, path: str) -> str:
        """Returns the path that a module of this block has in the block at `path`."""
        own = self._call.path
        return path + module[len(own) :] if f"{module}.".startswith(f"{own}.") else module

    def copy(self, ops: Sequence[Op], renamed: dict[Value, Value], path: str) -> None:
        """Appends copies of ops to the graph for the block at `path`. Adds their results to `renamed`."""
        moved = functools.cache(functools.partial(self._moved, path=path))
        for op in ops:
            copy = op.copy(renamed, moved(op.module))
            self.recorder.graph.append(
                replace(copy, draws=(self.recorder.new_draw(copy.outputs),)) if op.draws else copy
            )

    def _backward(self, forms: tuple[TensorMeta | None, ...]) -> _Backward:
        """Traces this block's backward alone, for output gradients of these forms, outside the graph.

        A later block's backward needs the copy before the step's own backward reaches this block.
        """
        if any(internals.gradient_hooks(x)[0] for x in self._tape.tensors):
            raise Diverged  # They would run here, and belong to this block alone.
        if any(alias.root.writes != writes for alias, writes in self._views):
            raise Diverged  # A repeat's result is no view, so a write to it is not put back.
        recorder, start = self.recorder, len(self.recorder.graph.ops)
        seeds = [recorder.tensor(form, form.type.twin()) for form in forms if form]
        values = list(map(recorder.value_of, seeds))
        edges = [edge for edge, form in zip(self.output_edges, forms) if edge and form]
        found: Any = torch.autograd.grad(
            edges, self._input_edges, seeds, retain_graph=True, allow_unused=True
        )
        gradients = [None if x is None else (x.form, recorder.value_of(x)) for x in found]
        ops = recorder.graph.ops[start:]
        del recorder.graph.ops[start:]
        self.template_values.update(values, *(op.outputs for op in ops))
        return _Backward(values, ops, gradients)


class _Repeat(torch.autograd.Function):
    """Connects a copied block to autograd. Its backward adds a copy of the original's backward ops."""

    @staticmethod
    def forward(ctx: Any, original: _Original, renamed: dict[Value, Value], path: str, *sources: Any) -> Any:
        ctx.original, ctx.renamed, ctx.path = original, renamed, path
        results = [original.recorder.tensor(form, renamed.get(v, v)) for form, v in original.outputs]
        ctx.mark_non_differentiable(*(x for x, edge in zip(results, original.output_edges) if edge is None))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise Diverged  # A copy has no second derivative.
        original, recorder = ctx.original, ctx.original.recorder
        seeds, ops, gradients = original.backward(tuple(None if x is None else x.form for x in grads))
        renamed = ctx.renamed | dict(zip(seeds, (recorder.value_of(x) for x in grads if x is not None)))
        original.copy(ops, renamed, ctx.path)

        def copied(form: TensorMeta, value: Value) -> TracedTensor:
            return recorder.tensor(form, renamed.get(value, value))

        return None, None, None, *(None if gradient is None else copied(*gradient) for gradient in gradients)
