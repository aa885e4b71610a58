"""Splits a call's inputs among the ranks, and gathers its outputs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.results import withheld_output
from meshwright.distributed.host_copies import to_device
from meshwright.distributed.replicas import Sample, replica_checks
from meshwright.errors import UsageError
from meshwright.ir.layout import Layout, cuts_over
from meshwright.runtime.eager.distribution import MeshContext, dense_strides
from meshwright.runtime.eager.executor_state import ExecutorState
from meshwright.runtime.eager.reshard import own_part, resharded
from meshwright.runtime.eager.shard import LocalShard
from meshwright.runtime.eager.tensor import ShardedTensor, full_values
from meshwright.trees import map_nested, named_tensors

_DIFFERENT_GRADIENTS = (
    "{ranks} sent different gradients into backward, through {subject}. What is computed from the model's "
    "outputs must be the same on every rank. Draw random targets, noise and masks with one seed on all "
    "ranks, and do not scale the loss by rank."
)


def check_cotangent(name: str, grad: Tensor) -> None:
    """Queues the check that all ranks have the same gradient for a model's output."""
    subject = f"the output {name!r}" if name else "the model's output"
    replica_checks().add(Sample.of(grad, _DIFFERENT_GRADIENTS, subject))


def nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Yields the autograd nodes that lead to these tensors, back to a call's weights and inputs."""
    todo, seen = [x.grad_fn for x in outputs], set[Any]()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen and not getattr(node, "starts_a_call", False):
            seen.add(node)
            yield node
            todo += [following for following, _ in node.next_functions]


def check_all_leaves_unscaled(outputs: Iterable[Tensor]) -> None:
    """Raises if a gradient would keep its loss scale, by reaching neither a parameter nor an input."""
    if any(
        type(getattr(node, "variable", None)) in (Tensor, torch.nn.Parameter)
        for node in nodes_behind(outputs)
    ):
        raise UsageError(
            "The model uses a tensor that needs a gradient, and is neither in the batch nor a parameter. "
            "Under precision='fp16', register it or detach it."
        )


class Boundary:
    """Converts the tensors that enter and leave one call of a module."""

    def __init__(
        self,
        context: MeshContext,
        state: ExecutorState,
        batch_axes: Sequence[str],
        loss_scale: Tensor | None,
        readable: Callable[[Tensor], Any],
    ) -> None:
        self._context, self._state, self._batch_axes, self._loss_scale = (
            context,
            state,
            batch_axes,
            loss_scale,
        )
        self._readable = readable
        self._inputs: dict[int, tuple[Tensor, Tensor]] = {}  # By id, each input and what the model gets.

    def split(self, arguments: Any) -> Any:
        """Returns the arguments with every plain tensor that has the batch size split by rows.

        Any split gives the same results, so a wrong guess of the batch size only costs time. A batch that is
        all on the host moves to the rank's device.
        """
        tensors = named_tensors(arguments).values()
        lengths = Counter(x.shape[0] for x in tensors if x.ndim and x.shape[0] > 1)
        rows = max(lengths, key=lengths.__getitem__, default=0)
        device = self._context.connected().rank.device if all(x.is_cpu for x in tensors) else None

        def converted(_: str, x: Any) -> Any:
            if not isinstance(x, Tensor) or isinstance(x, ShardedTensor) or x.layout != torch.strided:
                return x
            if id(x) not in self._inputs:
                self._inputs[id(x)] = x, self._as_input(x, rows, device or x.device)
            return self._inputs[id(x)][1]

        return map_nested(converted, arguments)

    def _as_input(self, x: Tensor, rows: int, device: torch.device) -> Tensor:
        distribution = self._context.replicated(x.shape)
        if x.shape[:1] == (rows,):
            cuts = cuts_over(self._batch_axes, 1, rows, self._context.mesh)
            distribution = distribution.with_layout(Layout((cuts, *distribution.layout.dims[1:])))
        with torch.no_grad():
            source = self._readable(x)
            part = (
                own_part(source, distribution) if distribution.layout.cut_axes else source.to(source.device)
            )
        if distribution.is_replicated and not x.requires_grad:
            return to_device(x if type(x) is Tensor else part, device)
        local = to_device(part.detach(), device).clone()
        shard = LocalShard.of(distribution, local, dense_strides(x.shape, x.stride()), "")
        shard.executor = self._state
        return _Input.apply(x, shard, self._loss_scale)

    def write_back(self) -> None:
        """Copies each input that the model has written to back to the caller's."""
        for given, seen in self._inputs.values():
            if isinstance(seen, ShardedTensor) and seen.shard.memory.writes:
                with torch.no_grad():
                    given.copy_(full_values(seen, "the write to an input"))

    def outputs(self, result: Any, names: Collection[str], gathers: bool) -> Any:
        """Returns a result with the tensors in `names`, gathered or as they are. The others are withheld."""

        def converted(name: str, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if name not in names:
                return withheld_output(name, tuple(x.shape), x.dtype)
            has_gradient = x.requires_grad and torch.is_grad_enabled()
            if isinstance(x, ShardedTensor):
                stays_split = not gathers and x.numel() > 1 and not x.shard.distribution.is_replicated
                output = _SplitOutput.apply(x) if stays_split else x.full_tensor()
            else:
                output = x.clone() if has_gradient else x
            if (
                has_gradient
            ):  # It is a new tensor, so the hook sees only the gradient that comes from outside.
                output.register_hook(lambda grad: self._enter_backward(name, grad))
            return output

        return map_nested(converted, result)

    def _enter_backward(self, name: str, grad: Tensor | None) -> Tensor | None:
        self._state.needs_whole_calls |= torch.is_grad_enabled()
        if type(grad) is Tensor and len(self._context.mesh) > 1 and not self._state.per_rank:
            check_cotangent(name, grad)
        return grad if grad is None or self._loss_scale is None else (grad * self._loss_scale).to(grad.dtype)


class _Input(torch.autograd.Function):
    """Connects this rank's part of an input to that input, whose gradient it gathers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: LocalShard, scale: Tensor | None) -> Tensor:
        ctx.device, ctx.scale, ctx.starts_a_call = x.device, scale, True
        return ShardedTensor(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        full = grad.full_tensor() if isinstance(grad, ShardedTensor) else grad
        full = full if ctx.scale is None else (full / ctx.scale).to(full.dtype)
        return full.to(ctx.device), None, None


class _SplitOutput(torch.autograd.Function):
    """Copies an activation to a tensor that is no part of the call, and that the user may write to."""

    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        x.shard.memory.before_use()
        return ShardedTensor(resharded(x.shard, x.shard.distribution, "an output"))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
