"""Runs the modules that a compiled step calls eagerly, forward and backward."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.eager_modules import ExampleCall, filled, signature_of
from meshwright.capture.python_state import GeneratorStates
from meshwright.errors import UsageError
from meshwright.ir.sizes import Shape
from meshwright.kernels.eager_module import EagerModule, layout_of_rows
from meshwright.runtime.eager.distribution import Distribution, context_of
from meshwright.runtime.eager.reshard import local_under
from meshwright.runtime.eager.shard import LocalShard
from meshwright.runtime.eager.tensor import ShardedTensor, shard_of_tensor
from meshwright.runtime.eager_executor.boundary import nodes_behind
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.partial_capture import argument_versions
from meshwright.training.sharded_state import ShardedState
from meshwright.trees import named_tensors


@dataclass(frozen=True)
class _Saved:
    """One call of a module, as backward needs it."""

    operands: list[Tensor]  # Those that get a gradient.
    parameters: dict[str, Tensor]  # A view of each trained one, by name.
    outputs: list[Tensor]


class ModuleCalls:
    """The eager calls of modules within one call of a compiled step. The step's ops call this object."""

    def __init__(
        self, state: ShardedState, eager: EagerRunner, examples: Mapping[Any, ExampleCall | None]
    ) -> None:
        self._state, self._eager, self._examples = state, eager, examples
        self._context = context_of(state.rank.mesh, state.rank.number)
        self._saved: dict[int, _Saved] = {}
        self._generators = GeneratorStates.now(state.rank.device)
        self._buffers: list[tuple[Tensor, Tensor]] = []  # The modules' buffers, each with its earlier values.
        self._weights: set[int] = set()  # The ids of the modules' parameters.
        self._is_in_backward = False
        self.parameters: dict[str, Tensor] = {}  # The trained ones of the modules.
        self.gradients: dict[str, Tensor] = {}
        # Why the step does not suit this call after all. Its results are then not valid.
        self.mismatch: str | None = None
        self.has_dropped_gradient = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context in which the step's forward or backward runs."""
        self._state.rank.module_calls.append(self)
        try:
            yield
        finally:
            self._state.rank.module_calls.pop()

    @property
    def has_side_effects(self) -> bool:
        """Whether running the modules again might give other results."""
        return (
            bool(self._buffers)
            or self._generators.checksum() != GeneratorStates.now(self._state.rank.device).checksum()
        )

    def uses_any(self, tensors: Iterable[Tensor]) -> bool:
        """Whether one of these buffers or parameters belongs to a module that was called."""
        return not (self._weights | {id(buffer) for buffer, _ in self._buffers}).isdisjoint(map(id, tensors))

    def undo(self) -> None:
        """Puts the modules' buffers and the random generators back as they were before the step."""
        self._generators.restore(self._state.rank.device)
        for buffer, values in reversed(self._buffers):
            buffer.data.copy_(values)

    def release(self) -> None:
        self._saved.clear()

    def __call__(
        self,
        target: EagerModule,
        operands: Sequence[Tensor],
        splits: Sequence[bool],
        full_shapes: Sequence[Shape],
        dtypes: Sequence[torch.dtype],
        axes: Sequence[str],
        shapes: Sequence[Shape],
        **args: Any,
    ) -> list[Tensor]:
        """Runs one op. Its operands and results are copied, since the step may write to both in place."""
        distributions = [
            self._context.replicated(shape).with_layout(
                layout_of_rows(tuple(shape), axes if is_split else (), self._context.mesh)
            )
            for shape, is_split in zip(full_shapes, splits)
        ]
        tensors = [self._wrapped(local.clone(), own) for local, own in zip(operands, distributions)]
        wanted = distributions[len(operands) :]
        results: Sequence[Tensor | None] = [None] * len(wanted)
        if target.is_backward:
            results = [*self._backward(self._saved[target.number], tensors, args["given"]), None]
        elif target.number in self._saved:  # The step recomputes the op.
            results = self._saved[target.number].outputs
        elif self.mismatch is None:
            results = self._forward(target, tensors, [each.shape for each in wanted], **args) or results
        device = self._state.rank.device
        return [
            torch.zeros(shape, dtype=dtype, device=device) if x is None else _local_copy(x, own, target.label)
            for x, own, shape, dtype in zip(results, wanted, shapes, dtypes)
        ]

    def _wrapped(self, local: Tensor, distribution: Distribution) -> Tensor:
        if distribution.is_replicated and not (local.is_floating_point() or local.is_complex()):
            return local
        shard = LocalShard.of(distribution, local, distribution.contiguous_strides, "")
        shard.executor = self._eager.executor.state
        return ShardedTensor(shard)

    def _forward(
        self,
        target: EagerModule,
        operands: list[Tensor],
        shapes: list[tuple[int, ...]],
        wanted: Sequence[int],
        autocast: torch.dtype | None,
        has_grad: bool,
    ) -> list[Tensor] | None:
        """Returns the module's outputs, or None if they are not what the step was compiled for."""
        module, example = (
            self._state.module.get_submodule(target.path),
            self._examples[target.path, target.signature],
        )
        assert example is not None
        self._buffers += [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
        self._weights.update(map(id, module.parameters()))
        executor = self._eager.executor
        scale, device = self._state.loss_scale, self._state.rank.device.type
        with torch.set_grad_enabled(has_grad), torch.autocast(device, autocast, enabled=autocast is not None):
            leaves = [operands[i].requires_grad_() for i in wanted]
            for leaf in leaves:
                leaf.register_hook(self._check_in_backward)
            trained = executor.trained_in(module) if has_grad else {}
            views = {name: parameter.view_as(parameter) for name, parameter in trained.items()}
            with executor.running(module, None if scale is None else scale.value, views):
                given = [
                    x.clone() if x.requires_grad else x for x in operands
                ]  # A write to a leaf would raise.
                before = argument_versions(arguments := filled(example.arguments, given))
                result = executor.call_inner(module, *arguments)
        outputs = list(named_tensors(result).values())
        if before != argument_versions(arguments):
            self.mismatch = f"{target.path} has written to its arguments."
        elif not _is_like(result, outputs, example, shapes):
            self.mismatch = f"{target.path} has returned other shapes than in the first call."
        elif not _reaches_only(outputs, leaves):
            self.mismatch = f"{target.path} sends gradients to tensors that are not its own."
        else:
            self.parameters |= trained
            self._saved[target.number] = _Saved(leaves, views, outputs)
            return outputs
        return None

    def _backward(self, saved: _Saved, grads: list[Tensor], given: Sequence[int]) -> list[Tensor | None]:
        """Returns the operands' gradients, and adds the parameters' to `gradients`."""
        pairs = [(saved.outputs[i], grad) for i, grad in zip(given, grads) if saved.outputs[i].requires_grad]
        sources = [*saved.operands, *saved.parameters.values()]
        found: Sequence[Tensor | None] = [None] * len(sources)
        if pairs and sources:
            self._is_in_backward, keep = True, internals.graph_is_retained()
            try:
                found = torch.autograd.grad(
                    [x for x, _ in pairs], sources, [grad for _, grad in pairs], keep, allow_unused=True
                )
            finally:
                self._is_in_backward = False
        for name, grad in zip(saved.parameters, found[len(saved.operands) :]):
            if grad is not None:
                self.gradients[name] = self.gradients[name] + grad if name in self.gradients else grad
        self.has_dropped_gradient |= any(grad is None for grad in found[: len(saved.operands)])
        return list(found[: len(saved.operands)])

    def _check_in_backward(self, grad: Tensor | None) -> None:
        if not self._is_in_backward:
            raise UsageError(
                "The loss uses a tensor that was kept from inside a module which runs op by op, and its "
                "gradient cannot reach the compiled layers before it. Return that tensor, or pass eager=True."
            )


def _is_like(result: Any, outputs: list[Tensor], example: ExampleCall, shapes: list[tuple[int, ...]]) -> bool:
    if signature_of(result) != example.result_signature or [tuple(x.shape) for x in outputs] != shapes:
        return False
    return all(known.needs_grad or not x.requires_grad for x, known in zip(outputs, example.outputs))


def _reaches_only(outputs: list[Tensor], leaves: list[Tensor]) -> bool:
    """Whether all gradients of the outputs end at these leaves or at the module's weights."""
    own = set(map(id, leaves))
    return not any(
        internals.is_reentrant_checkpoint(node)
        or (hasattr(node, "variable") and id(node.variable) not in own)
        for node in nodes_behind(outputs)
    )


def _local_copy(tensor: Tensor, distribution: Distribution, call: str) -> Tensor:
    shard = shard_of_tensor(tensor, distribution)
    shard.memory.before_use()
    return local_under(shard, distribution, call).detach().clone(memory_format=torch.contiguous_format)
