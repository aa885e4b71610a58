"""Runs a replica's batches op by op, and returns the result of this rank's own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.capture.python_state import GeneratorStates
from meshwright.capture.results import Withheld
from meshwright.distributed.calls import within_replica
from meshwright.distributed.process_group import all_gather_object
from meshwright.errors import UsageError
from meshwright.runtime.eager_executor.averaging import Averaging
from meshwright.runtime.eager_executor.executor import EagerExecutor
from meshwright.runtime.per_rank.replica import Replica
from meshwright.torch_internals import backward_fills_all_grads, graph_is_retained
from meshwright.training.per_rank.compiled_call import BACKWARD
from meshwright.training.sharded_state import ShardedState
from meshwright.trees import map_nested, named_tensors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Graph:
    """One batch's outputs by name, and the leaves that stand for its inputs."""

    outputs: dict[str, Tensor]
    leaves: list[Tensor]


class EagerCall:
    """One call of the model or a submodule.

    If the replica has several ranks, each batch gets a graph of its own. One autograd node then stands for
    all, since every rank must run the backward of each, with the gradients that its owner sends.
    """

    def __init__(
        self,
        state: ShardedState,
        replica: Replica,
        executor: EagerExecutor,
        module: nn.Module,
        averaging: Averaging,
    ) -> None:
        self._state, self._replica, self._executor, self._module = state, replica, executor, module
        self._averaging, self._graphs, self._is_in_backward = averaging, list[_Graph](), False
        self._parameters = executor.trained_in(module) if torch.is_grad_enabled() else {}
        self._sources: dict[str, Tensor] = {}
        self._fills_all = [True]  # Of the user's backward. The graphs share it, and must not hold `self`.

    def forward(self, calls: Sequence[Arguments]) -> Any:
        if len(calls) == 1:
            return self._run(calls[0], self._averaging)
        device, own = self._state.rank.device, self._replica.own
        self._sources = {name: self._leaf(p) for name, p in self._parameters.items()}
        generators = all_gather_object(GeneratorStates.now(device), len(self._state.rank.mesh))
        buffers = [(x, x.detach().clone()) for x in self._module.buffers()] if self._module.training else []
        results, kept, after = [], buffers, GeneratorStates.now(device)
        for number, arguments in enumerate(calls):
            generators[self._replica.members[number]].restore(device)
            _put_back(buffers if number else [])
            results.append(self._run_alone(arguments, is_last=number == len(calls) - 1))
            after = GeneratorStates.now(device) if number == own else after
            kept = kept if number else [(x, x.detach().clone()) for x, _ in buffers]
        after.restore(device)
        _put_back(kept)
        outputs = self._graphs[own].outputs
        if not outputs:
            return results[own]
        inputs = [x for x in named_tensors(calls[own]).values() if x.requires_grad]
        tied = dict(zip(outputs, _AllBatches.apply(self, *self._parameters.values(), *inputs)))
        return map_nested(lambda name, x: tied.get(name, x), results[own])

    def _run(self, arguments: Arguments, averaging: Averaging) -> Any:
        self._executor.averaging = averaging
        scale = None if self._state.loss_scale is None else self._state.loss_scale.value
        with within_replica():
            return self._executor.call(self._module, *arguments, scale, self._sources)

    def _run_alone(self, arguments: Arguments, is_last: bool) -> Any:
        """Runs one batch on leaves of its own, and keeps its graph."""
        leaves: list[Tensor] = []

        def detached(_: str, x: Any) -> Any:
            if not isinstance(x, Tensor) or not x.requires_grad or not torch.is_grad_enabled():
                return x
            leaves.append(self._leaf(x))
            return leaves[-1]

        fills_all = self._fills_all
        averaging = replace(self._averaging, is_last=is_last, fills_all=lambda: fills_all[0])
        result = self._run(map_nested(detached, arguments), averaging)
        outputs = {
            name: x
            for name, x in named_tensors(result).items()
            if not isinstance(x, Withheld) and x.requires_grad
        }
        self._graphs.append(_Graph(outputs, leaves))
        return result

    def _leaf(self, x: Tensor) -> Tensor:
        leaf = x.detach().requires_grad_()
        leaf.register_hook(self._check_is_in_backward)
        return leaf

    def _check_is_in_backward(self, _: Tensor) -> None:
        if not self._is_in_backward:
            raise UsageError(
                "The loss uses a tensor that a hook or an attribute took from inside the model. Under "
                "per_rank=True, that needs a mesh of only dp and fsdp. Return the tensor from forward."
            )

    def own_outputs(self) -> dict[str, Tensor]:
        return self._graphs[self._replica.own].outputs

    def gradients(self, own_cotangents: dict[str, Tensor]) -> list[Tensor | None]:
        """Returns the gradients of the parameters, and then those of this rank's own inputs."""
        if torch.is_grad_enabled():
            raise UsageError("Under per_rank=True, create_graph=True needs a mesh of only dp and fsdp.")
        shared, keep = self._replica.share(own_cotangents, BACKWARD), graph_is_retained()
        sources, by_batch = list(self._sources.values()), []
        self._is_in_backward, self._fills_all[0] = True, backward_fills_all_grads()
        try:
            with within_replica():
                for graph, cotangents in zip(self._graphs, shared):
                    roots, seeds = [graph.outputs[name] for name in cotangents], list(cotangents.values())
                    found = torch.autograd.grad(roots, sources + graph.leaves, seeds, keep, allow_unused=True)
                    by_batch.append(found)
        finally:
            self._is_in_backward = False
        terms = ([found[at] for found in by_batch if found[at] is not None] for at in range(len(sources)))
        totals = [functools.reduce(torch.add, own) if own else None for own in terms]
        return [*totals, *by_batch[self._replica.own][len(sources) :]]


class _AllBatches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: EagerCall, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.names = call, list(call.own_outputs())
        return tuple(x.detach().clone() for x in call.own_outputs().values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *ctx.call.gradients({name: x for name, x in zip(ctx.names, grads) if x is not None})


def _put_back(buffers: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Gives buffers other contents, in other memory, since a backward may still read the old."""
    for buffer, values in buffers:
        buffer.data = values.clone()
