"""Captures custom `autograd.Function`s.

A function is traced like any other code, unless it has a registered sharding rule or cannot be traced. Then
it becomes one opaque op, which calls it on real tensors at run time. A `torch.library` op gets its backward
from a `Function` too, so that backward is handled in the same way.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.custom_ops.probing import Probe
from meshwright.capture.recorder import Recorder, TracedTensor
from meshwright.capture.repeats.tape import as_one_call
from meshwright.errors import CaptureError, UsageError
from meshwright.ir.program import Op, Program, Role, Value
from meshwright.kernels.library import tensors_of
from meshwright.kernels.user import Opaque, name_of
from meshwright.rules.registry import rule_for
from meshwright.rules.user import BATCH_ONLY, batched_operands, declared_for
from meshwright.torch_internals import OpOverload, pytree, schema


@as_one_call
def apply_function(function: type, native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Replaces `Function.apply` during capture. `native` is the real `apply`.

    It traces the function if it can, and otherwise records it as one op. If only the backward cannot be
    traced, only the backward becomes one op.
    """
    recorder = next((x.recorder for x in args if isinstance(x, TracedTensor)), None)
    if recorder is None or function.__module__.startswith("meshwright."):
        return native(*args, **kwargs)
    recorder.has_custom_function = True
    call = FunctionCall(recorder, Opaque(function), args, kwargs)
    if declared_for(function):
        return call.as_one_op(call.traced_results(native))
    start, effects = len(recorder.graph.ops), _effects(recorder, args)
    try:
        result = native(*args, **kwargs)
    except Exception as error:
        if isinstance(error, UsageError) or _effects(recorder, args) != effects:
            raise
        try:
            return call.as_one_op(None)
        except Exception as second:
            raise (second if isinstance(second, CaptureError) and call.is_plain else error) from error
    made = recorder.graph.ops[start:]
    if function.__module__.startswith("torch.") and len(made) == 1 and isinstance(made[0].target, OpOverload):
        call = FunctionCall.of_op(recorder, made[0], args)
    node = next(
        (x.grad_fn for x in tensors_of(result) if isinstance(x.grad_fn, internals.FunctionNode)), None
    )
    if node is not None and call.is_plain and _effects(recorder, args) == effects:
        outputs = result if isinstance(result, tuple) else (result,)
        node.apply = functools.partial(call.backward_or_one_op, node.apply, args, list(map(_blank, outputs)))
    return result


def _effects(recorder: Recorder, args: Sequence[Any]) -> tuple[int, ...]:
    """Returns counters that change if a random op runs, or if one of `args` is written to."""
    writes = [x.alias.root.writes for x in tensors_of(args) if isinstance(x, TracedTensor)]
    return recorder.draw_count, *writes


def _blank(output: Any) -> Callable[[], Tensor] | None:
    """Returns a factory of zeros like `output`, which does not keep it or its autograd graph alive."""
    if not isinstance(output, Tensor):
        return None
    return functools.partial(torch.zeros, output.shape, dtype=output.dtype, device=output.device)


class FunctionCall:
    """One call of a user's function, whose forward or backward can be recorded as one opaque op.

    It keeps the IR values that the arguments held at the time of the call. `extra` are further arguments for
    the op.
    """

    def __init__(
        self, recorder: Recorder, kernel: Opaque, args: Sequence[Any], kwargs: Any, **extra: Any
    ) -> None:
        self.recorder, self.kernel, self.function, self.extra = recorder, kernel, kernel.function, extra
        self.args, self.kwargs = tuple(args), kwargs
        leaves, self.structure = pytree.tree_flatten((self.args, kwargs))
        self.leaves = tuple(map(recorder.argument, leaves))
        device = recorder.device.type
        self.autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        self.probe = Probe(recorder, Opaque(self.function), self.leaves, self.structure, self.autocast)

    @classmethod
    def of_op(cls, recorder: Recorder, op: Op, args: Sequence[Any]) -> "FunctionCall":
        """Returns the call for a library op that was recorded. `args` are those of its `Function`."""
        call = cls(recorder, Opaque(op.target), *schema(op.target).unbind(op.args))
        call.args = tuple(args)
        return call

    @property
    def is_plain(self) -> bool:
        """Whether every argument is a tensor or a plain, hashable value. A callable could hide tensors."""
        return all(not callable(leaf) and type(leaf).__hash__ for leaf in self.leaves)

    def traced_results(self, native: Callable[..., Any]) -> Any:
        """Traces the function only to learn its results' shapes. Returns None if it cannot be traced.

        This is preferred to running it, since tracing needs no memory and keeps the sizes symbolic. Raises
        `CaptureError` if the function has side effects or reads tensors that it was not given.
        """
        recorder, given = self.recorder, (self.args, self.kwargs)
        start, effects = len(recorder.graph.ops), _effects(recorder, given)
        try:
            with torch.no_grad():
                result = native(*self.args, **self.kwargs)
        except UsageError:
            raise
        except Exception:
            result = None
        ops = recorder.graph.ops[start:]
        own = {port.value for port, _ in recorder.inputs if port.role is Role.CONSTANT}
        own.update(leaf for leaf in self.leaves if isinstance(leaf, Value))
        own.update(value for op in ops for value in op.outputs)
        read = [value for op in ops for value in op.inputs] + list(map(recorder.value_of, tensors_of(result)))
        if _effects(recorder, given) != effects or not own.issuperset(read):
            raise CaptureError(
                f"{name_of(self.function)} runs as one op, so it may not draw random numbers, write to its "
                "arguments, or use other tensors of the model than those. Pass in whatever it needs."
            )
        return result

    def as_one_op(self, like: Any) -> Any:
        """Records the call as one op, and returns its results.

        `like` is an example of the results. If it is None, the function is run on made-up tensors to get one.
        """
        if not self.is_plain:
            raise CaptureError(
                f"{name_of(self.function)} must run as one op, so it may take only tensors and plain values."
            )
        like = self.probe.results() if like is None else like
        leaves, structure = pytree.tree_flatten(like)
        self.blanks = list(map(_blank, tensors_of(leaves)))
        results = iter(_OneOp.apply(self, *tensors_of((self.args, self.kwargs))))
        return pytree.tree_unflatten(
            [next(results) if isinstance(x, Tensor) else x for x in leaves], structure
        )

    def emit(self, kernel: Opaque, results: Sequence[Tensor], **args: Any) -> None:
        """Records a call of `kernel` on this call's arguments, and makes `results` hold its outputs."""
        shapes = tuple(tuple(x.shape) for x in results)
        common = {"leaves": self.leaves, "structure": self.structure, "autocast": self.autocast}
        self.recorder.define(results, kernel, in_sequence=True, **common, **self.extra, **args, shapes=shapes)

    def gradients(self, grads: Sequence[Tensor], wanted: Sequence[int], must_run: bool = False) -> list[Any]:
        """Records the backward as one op. Returns a gradient, or None, for each tensor argument."""
        wanted, is_linear = self.probe.backward(wanted, must_run)
        operands = [leaf for leaf in self.leaves if isinstance(leaf, Value)]
        found = {i: self.probe.stand_in(operands[i]) for i in wanted}
        if found:
            kernel = replace(self.kernel, is_backward=True, is_linear=is_linear)
            self.emit(kernel, list(found.values()), grads=tuple(grads), wanted=tuple(wanted))
        return [found.get(position) for position in range(len(operands))]

    def backward_or_one_op(self, native: Any, args: Sequence[Any], blanks: Sequence[Any], *grads: Any) -> Any:
        """Traces the backward `native`, and falls back to recording it as one op.

        It falls back if tracing fails, or if the function has a sharding rule and some traced op has none.
        """
        ops, failure = self.recorder.graph.ops, None
        start, declared = len(ops), declared_for(self.function)
        # Running an op on zeros would fix the sizes, even if the traced backward is then dropped.
        self.recorder.tries_ops_out = not declared
        try:
            result = native(*grads)
            if not declared or all(map(rule_for, ops[start:])):
                return result
        except UsageError:
            raise
        except Exception as error:
            failure = None if declared else error
        finally:
            self.recorder.tries_ops_out = True
        filled = [blank() if grad is None else grad for grad, blank in zip(grads, blanks) if blank]
        tensors = tensors_of(args)
        direct = {id(x) for x in args if isinstance(x, Tensor) and x.requires_grad}
        try:
            wanted = [position for position, x in enumerate(tensors) if id(x) in direct]
            found = iter(self.gradients(filled, wanted, must_run=failure is not None))
        except Exception as second:
            raise (second if isinstance(second, CaptureError) else failure or second) from failure
        taken = [[next(found) for _ in tensors_of(x)] for x in args]
        return tuple(own[0] if isinstance(x, Tensor) else None for x, own in zip(args, taken))


class _OneOp(torch.autograd.Function):
    """Connects an opaque op, and the opaque op of its backward, to autograd."""

    @staticmethod
    def forward(ctx: Any, call: FunctionCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, results = call, tuple(blank() for blank in call.blanks if blank)
        call.emit(call.kernel, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted = [position for position, is_wanted in enumerate(ctx.needs_input_grad[1:]) if is_wanted]
        return None, *ctx.call.gradients(grads, wanted)


def check_batch_only(program: Program) -> None:
    """Raises `CaptureError` where the rule `BATCH_ONLY` could mistake a weight for part of the batch.

    That happens if the batch size is fixed, and a weight's first dim happens to equal it.
    """
    varies = {port.value for port in program.ports(Role.BATCH)}
    for op in program.forward:
        if varies.isdisjoint(op.inputs):
            continue
        varies.update(op.outputs)
        declared = declared_for(op.target.function if isinstance(op.target, Opaque) else op.target)
        if declared and declared.notation == BATCH_ONLY and op.output.ndim:
            is_fixed = isinstance(op.output.shape[0], int) and op.output.shape[0] > 1
            if is_fixed and not varies.issuperset(batched_operands(op)):
                raise CaptureError(
                    f"The rule {BATCH_ONLY!r} cannot tell which operands of {op.name} hold the batch, since "
                    f"one that is not made from it has {op.output.shape[0]} rows too. Write its factors out."
                )
