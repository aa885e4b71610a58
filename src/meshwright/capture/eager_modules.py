"""Records a call of a module that cannot be captured as one op, which runs it eagerly.

The module's code does not run during capture. The shapes of its results come from an example: a call that the
eager executor has made.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.guards.attributes import Snapshot
from meshwright.capture.recorder import Recorder, TracedTensor
from meshwright.capture.watching.events import unwatched
from meshwright.capture.watching.watch import Watch
from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Program, Symbolic
from meshwright.kernels.eager_module import EagerModule
from meshwright.trees import map_nested, named_tensors

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_SLOT = object()  # Stands for a tensor.
_COLLECTOR = "output_collector"  # transformers always sets it, and leaves it empty if no hook is to fill it.


def signature_of(nested: Any) -> str | None:
    """Describes arguments or a result, but for the tensors' sizes. None if they hold an unknown object."""
    leaves: list[tuple[str, Any]] = []
    map_nested(lambda name, leaf: leaves.append((name, leaf)), nested)
    if not all(isinstance(leaf, (Tensor, *_PLAIN)) for _, leaf in leaves):
        return None
    return repr([(name, (x.ndim, x.dtype) if isinstance(x, Tensor) else x) for name, x in leaves])


def _emptied(nested: Any) -> Any:
    return map_nested(lambda _, leaf: _SLOT if isinstance(leaf, Tensor) else leaf, nested)


def filled(emptied: Any, tensors: Sequence[Tensor]) -> Any:
    """Returns the arguments or the result of an example, with these tensors in order."""
    remaining = iter(tensors)
    return map_nested(lambda _, leaf: next(remaining) if leaf is _SLOT else leaf, emptied)


class ExampleOutput(NamedTuple):
    """A tensor that a module has returned."""

    sizes: tuple[int | tuple[int, int], ...]  # Each is a number, or the operand and the dim that have it.
    dtype: torch.dtype
    needs_grad: bool
    is_split: bool  # By rows.


@dataclass(frozen=True)
class ExampleCall:
    """What one call of a module took and returned, without the tensors."""

    arguments: Any
    splits: tuple[bool, ...]  # For each operand, whether its rows were split.
    result: Any
    result_signature: str
    outputs: tuple[ExampleOutput, ...]

    @classmethod
    def of(cls, arguments: Any, result: Any, is_split: Callable[[Tensor], bool]) -> "ExampleCall | None":
        """Returns None unless the result holds tensors, and nothing else that might vary."""
        operands, results = (list(named_tensors(each).values()) for each in (arguments, result))
        others: list[Any] = []
        map_nested(lambda _, leaf: others.append(leaf is None or isinstance(leaf, Tensor)), result)
        if not results or not all(others):
            return None
        outputs = tuple(
            ExampleOutput(
                tuple(_source(size, dim, operands) for dim, size in enumerate(x.shape)),
                x.dtype,
                x.requires_grad,
                is_split(x),
            )
            for x in results
        )
        return cls(
            _emptied(arguments),
            tuple(map(is_split, operands)),
            _emptied(result),
            signature_of(result) or "",
            outputs,
        )


def _source(size: int, dim: int, operands: Sequence[Tensor]) -> int | tuple[int, int]:
    """Guesses which operand's dim gives a result its size. Each call of the step checks the guess."""
    equal = [(i, d) for i, x in enumerate(operands) for d, own in enumerate(x.shape) if own == size]
    in_place = [found for found in equal if found[1] == dim]
    return next(iter(in_place or (equal if size > 1 else ())), size)


class StateAtStart:
    """Python's state as a traced forward begins.

    A step calls its eager modules in this state. So they would miss what their callers set for a while, as
    PEFT's `disable_adapter` and `functional_call` do.
    """

    def __init__(self, attributes: Snapshot, watch: Watch | None) -> None:
        self._attributes, self._watch, self._context = attributes, watch, contextvars.copy_context()

    @unwatched
    def has_changed(self) -> bool:
        """Whether an attribute, a context variable, a global or the like has another value now."""
        has_set_variable = any(
            value is not self._context.get(variable)
            for variable, value in contextvars.copy_context().items()
            if variable.name != _COLLECTOR or value
        )
        has_written = self._watch is not None and self._watch.has_written()
        return has_set_variable or has_written or not self._attributes.is_current()


def may_be_recomputed() -> bool:
    """Whether a call lies in `torch.utils.checkpoint`, whose replay a step would take for a new call."""
    return internals.has_saved_tensor_hooks() or internals.backward_id() is not None


def check_all_calls_kept(traced: Sequence[Op], program: Program) -> None:
    """Raises if the program has dropped an eager call, which may write to buffers or draw random numbers."""
    kept = {op.target for op in program.forward if isinstance(op.target, EagerModule)}
    for op in traced:
        if isinstance(op.target, EagerModule) and op.target not in kept:
            raise CaptureError(f"{op.target.path} runs op by op, and nothing uses its result.")


def record_call(
    path: str, example: ExampleCall, arguments: Any, axes: tuple[str, ...], recorder: Recorder
) -> Any:
    """Records a call like the example's as one op, and returns its result. `axes` split the batch."""
    operands = list(named_tensors(arguments).values())
    target = EagerModule(path, recorder.eager_calls, signature_of(arguments) or "")
    recorder.eager_calls += 1
    device = recorder.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    call = _Call(recorder, target, example, axes, autocast, torch.is_grad_enabled())
    return filled(example.result, _OneOp.apply(call, recorder.gradient_anchor(), *operands))


def recorder_in(nested: Any) -> Recorder | None:
    return next((x.recorder for x in named_tensors(nested).values() if isinstance(x, TracedTensor)), None)


class _Call(NamedTuple):
    recorder: Recorder
    target: EagerModule
    example: ExampleCall
    axes: tuple[str, ...]
    autocast: torch.dtype | None
    has_grad: bool

    def emit(
        self,
        target: EagerModule,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        splits: Any,
        **args: Any,
    ) -> None:
        common = {
            "splits": tuple(splits),
            "full_shapes": tuple(tuple(x.shape) for x in (*operands, *results)),
        }
        common |= {"dtypes": tuple(x.dtype for x in results), "axes": self.axes}
        self.recorder.define(
            results, target, True, operands=tuple(operands), rank=Symbolic.RANK, **common, **args
        )

    def blank(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.recorder.device)


class _OneOp(torch.autograd.Function):
    """Connects the ops of the module's forward and backward to autograd.

    The `anchor` always gets a gradient, so that backward runs even if only the module's weights need one.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, anchor: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        outputs = call.example.outputs
        shapes = [
            [n if isinstance(n, int) else operands[n[0]].shape[n[1]] for n in each.sizes] for each in outputs
        ]
        results = tuple(call.blank(shape, each.dtype) for shape, each in zip(shapes, outputs))
        wanted = tuple(i for i, x in enumerate(operands) if x.requires_grad and call.has_grad)
        splits = [*call.example.splits, *(each.is_split for each in outputs)]
        call.emit(
            call.target,
            operands,
            results,
            splits,
            wanted=wanted,
            autocast=call.autocast,
            has_grad=call.has_grad,
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, each in zip(results, outputs) if not each.needs_grad))
        ctx.call, ctx.wanted, ctx.types = call, wanted, [(x.shape, x.dtype) for x in operands]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        call, given = ctx.call, {i: grad for i, grad in enumerate(grads) if grad is not None}
        found = {i: call.blank(*ctx.types[i]) for i in ctx.wanted}
        anchor = call.blank((), torch.float32)
        splits = [
            *(call.example.outputs[i].is_split for i in given),
            *(call.example.splits[i] for i in found),
            False,
        ]
        target = replace(call.target, is_backward=True)
        call.emit(target, list(given.values()), [*found.values(), anchor], splits, given=tuple(given))
        return None, anchor, *map(found.get, range(len(ctx.types)))
