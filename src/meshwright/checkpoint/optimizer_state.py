"""Saves and restores an optimizer's state and parameter groups, by the names of their parameters."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from meshwright.checkpoint.archive import Archive
from meshwright.checkpoint.shards import StoredShard
from meshwright.checkpoint.values import packed, unpacked
from meshwright.errors import CheckpointError
from meshwright.runtime.eager.tensor import ShardedTensor, distributed_like
from meshwright.torch_internals import pytree

# The parameters themselves, and the settings that choose a kernel, which is up to the machine that resumes.
_NOT_RESTORED = frozenset({"params", "param_names", "foreach", "fused", "capturable"})


class OptimizerState:
    """One optimizer's part of a checkpoint, under the entry names that start with `prefix`.

    State that is shaped like its parameter, such as Adam's moments, is stored as shards. The rest is
    stored in full, and is gathered first if it is split.
    """

    def __init__(
        self, optimizer: Optimizer, prefix: str, names: Mapping[int, str], shards: Mapping[str, StoredShard]
    ) -> None:
        """`names` maps each parameter's id to its name. `shards` has the parameters that this rank holds."""
        self._optimizer, self._prefix, self._shards = optimizer, prefix, shards
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(id(p) not in names for p in parameters):
            raise CheckpointError(
                "the optimizer trains a tensor that is no parameter of the model. Register it in the model, "
                "or give it an optimizer of its own, passed as an extra."
            )
        self._groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        self._parameters = {names[id(p)]: p for p in parameters}

    def entries(self) -> dict[str, StoredShard | bytes]:
        """Returns the archive's entries: a summary, and a record and shards for each parameter."""
        optimizer = self._optimizer
        settings = [{k: v for k, v in g.items() if k not in _NOT_RESTORED} for g in optimizer.param_groups]
        summary = {"class": type(optimizer).__name__, "groups": self._groups, "settings": settings}
        entries: dict[str, StoredShard | bytes] = {
            self._prefix: packed(summary, "The optimizer's param_groups")
        }
        states = {name: optimizer.state[p] for name, p in self._parameters.items() if optimizer.state.get(p)}
        # Keys of scalars, such as the step count, which would pass for a shard of a scalar parameter.
        scalar_keys = {"step"} | {
            key
            for name, state in states.items()
            for key, value in state.items()
            if self._parameters[name].ndim and isinstance(value, Tensor) and not value.ndim
        }
        for name, state in states.items():
            parameter = self._parameters[name]
            sharded = [
                key for key in state if key not in scalar_keys and _is_placed_like(state[key], parameter)
            ]
            full = {key: _gathered(value) for key, value in state.items() if key not in sharded}
            record = {"dtype": parameter.dtype, "sharded": sharded, "whole": full}
            entries[f"{self._prefix}.{name}"] = packed(record, f"The optimizer's state for {name}")
            if shard := self._shards.get(name):
                entries |= {f"{self._prefix}.{name}.{key}": shard.holding(state[key]) for key in sharded}
        return entries

    def restorer(self, archive: Archive) -> Callable[[], None]:
        """Checks the archive, and returns the function that restores from it. Nothing changes until then."""
        summary = unpacked(archive.read_bytes(self._prefix))
        self._check(summary)
        records = {
            name: unpacked(archive.read_bytes(f"{self._prefix}.{name}"))
            for name in self._parameters
            if f"{self._prefix}.{name}" in archive.entries
        }

        def restore() -> None:
            self._optimizer.state.clear()
            shards: dict[str, StoredShard] = {}
            for group, names, settings in zip(
                self._optimizer.param_groups, self._groups, summary["settings"]
            ):
                group.update(copy.deepcopy(settings))
                for name in filter(records.__contains__, names):
                    shards |= self._make_state(name, records[name], group, archive)
            archive.fill(shards)

        return restore

    def _check(self, summary: Mapping[str, Any]) -> None:
        """Raises unless the saved optimizer had the same class and parameter groups."""
        if summary["class"] != (kind := type(self._optimizer).__name__):
            raise CheckpointError(
                f"it was saved with {summary['class']}, and this optimizer is {kind}. Build the same one, "
                "or pass None for it to load only the weights."
            )
        saved_groups, current_groups = (
            {name: f"in group {index}" for index, names in enumerate(groups) for name in names}
            for groups in (summary["groups"], self._groups)
        )
        for name in saved_groups | current_groups:
            if saved_groups.get(name) != current_groups.get(name):
                raise CheckpointError(
                    f"{name} was {saved_groups.get(name, 'in no group')} of the optimizer, and is now "
                    f"{current_groups.get(name, 'in no group')}. Build the optimizer with the same groups."
                )

    def _make_state(
        self, name: str, record: Mapping[str, Any], group: Mapping[str, Any], archive: Archive
    ) -> dict[str, StoredShard]:
        """Rebuilds one parameter's state, and returns its shards, which are still to be read."""
        parameter, shard = self._parameters[name], self._shards.get(name)
        state, unfilled = self._optimizer.state[parameter], {}

        def dtype_for(saved: torch.dtype) -> torch.dtype:
            return parameter.dtype if saved == record["dtype"] else saved

        def placed(value: Tensor) -> Tensor:
            if value.ndim:
                value = value.to(parameter.device, dtype_for(value.dtype))
                return distributed_like(parameter, value) if value.shape == parameter.shape else value
            return value.to(parameter.device) if group.get("fused") or group.get("capturable") else value

        state.update(pytree.tree_map_only(Tensor, placed, record["whole"]))
        for key in record["sharded"]:
            entry = f"{self._prefix}.{name}.{key}"
            dtype = dtype_for(archive.entries[entry].properties.dtype)
            state[key] = torch.zeros_like(parameter.detach(), dtype=dtype)
            if shard is not None:
                unfilled[entry] = shard.holding(state[key])
        return unfilled


def _is_placed_like(value: Any, parameter: Tensor) -> bool:
    """Whether a value is a tensor with the parameter's shape, of which this rank holds the same part."""
    if isinstance(parameter, ShardedTensor):
        return isinstance(value, ShardedTensor) and value.shard.distribution == parameter.shard.distribution
    return type(value) is Tensor and value.shape == parameter.shape


def _gathered(value: Any) -> Any:
    """Returns a value with each DTensor in it as a full, plain tensor."""
    return pytree.tree_map_only(DTensor, lambda tensor: tensor.detach().full_tensor(), value)
