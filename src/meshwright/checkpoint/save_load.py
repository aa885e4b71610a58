"""`mw.save` and `mw.load`: checkpoints of all that a run needs to resume, under any plan."""

import hashlib
import logging
import os
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from meshwright.checkpoint.archive import Archive, Entries
from meshwright.checkpoint.optimizer_state import OptimizerState
from meshwright.checkpoint.reading import open_checkpoint
from meshwright.checkpoint.shards import StoredShard
from meshwright.checkpoint.values import packed, unpacked
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.errors import CheckpointError, UsageError
from meshwright.ir.layout import Layout
from meshwright.runtime.eager.tensor import mark_written
from meshwright.torch_internals import pytree
from meshwright.training.module import sharded_state
from meshwright.training.sharded_state import ShardedState
from meshwright.training.weight_replicas import WeightReplicas

PathLike: TypeAlias = str | os.PathLike[str]
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None

_MODEL = "model."
_writer = ThreadPoolExecutor(1, "meshwright-save")  # The interpreter waits for it before it exits.
_pending_saves: list[Future[None]] = []


def save(path: PathLike, model: nn.Module, optimizer: Optimizers, **extra: Any) -> None:
    """Writes a checkpoint that does not depend on the plan. Call it on every rank, between steps.

    `optimizer` may be one, a list or None. Each `extra` is plain data or has a `state_dict()`, and `load`
    returns it.
    """
    state = sharded_state(model, "save")
    write_checkpoint(Path(path).resolve(), _collect(path, state, optimizer, extra), state.job)


def save_in_background(path: PathLike, model: nn.Module, optimizer: Optimizers, **extra: Any) -> Future[None]:
    """As `save`, but returns a future as soon as the state is copied to the host's memory.

    The next save or load waits for it, and raises its error if it failed.
    """
    state = sharded_state(model, "save_in_background")
    entries = _collect(path, state, optimizer, extra)
    copies = state.job.run_on_all(lambda: _copied_to_host(entries), f"Cannot save to {path}", CheckpointError)
    future = _writer.submit(write_checkpoint, Path(path).resolve(), copies, state.job.for_background_thread())
    if state.job.rank == 0:
        future.add_done_callback(_report_failure)
    _pending_saves.append(future)
    return future


def load(path: PathLike, model: nn.Module, optimizer: Optimizers) -> dict[str, Any]:
    """Restores a checkpoint in place, and returns its extras. Call it on every rank.

    The checkpoint is checked before anything changes. If its last save is damaged, the one before is loaded,
    with a warning. With `optimizer=None`, no optimizer state is loaded.
    """
    return _load(path, sharded_state(model, "load"), optimizer)


def save_trained(path: PathLike, model: nn.Module, optimizer: Optimizers) -> None:
    """As `save`, without the frozen weights. A trainer has those in its own files."""
    state = sharded_state(model, "save")
    write_checkpoint(Path(path).resolve(), _collect(path, state, optimizer, {}, has_frozen=False), state.job)


def load_trained(path: PathLike, model: nn.Module, optimizer: Optimizers) -> None:
    """Restores what `save_trained` wrote."""
    _load(path, sharded_state(model, "load"), optimizer, has_frozen=False)


def _load(
    path: PathLike, state: ShardedState, optimizer: Optimizers, has_frozen: bool = True
) -> dict[str, Any]:
    _wait_for_background()
    with open_checkpoint(Path(path), state.job) as archive:
        restore = state.job.run_on_all(
            lambda: _TrainingState(state, optimizer, has_frozen).restorer(archive),
            f"Cannot load {path}",
            CheckpointError,
        )
        return state.job.run_on_all(
            restore, f"Loading {path} failed midway, so the model is not usable", CheckpointError
        )


def _collect(
    path: PathLike, state: ShardedState, optimizer: Optimizers, extra: dict[str, Any], has_frozen: bool = True
) -> Entries:
    """Returns this rank's entries for a checkpoint, once any background save has finished."""
    _wait_for_background()
    WeightReplicas(state).warn_if_different()
    entries, own = state.job.run_on_all(
        lambda: (
            _TrainingState(state, optimizer, has_frozen).entries(),
            _per_rank_values(state.rank.device, extra),
        ),
        f"Cannot save to {path}",
        CheckpointError,
    )
    # Named by their contents, so that what is equal on all ranks is written once.
    keys = {name: f"value.{hashlib.sha256(contents).hexdigest()}" for name, contents in own.items()}
    entries |= {keys[name]: contents for name, contents in own.items()}
    return entries | {"ranks": packed(state.job.all_gather_object(keys), "The extras' names")}


def _per_rank_values(device: torch.device, extra: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns what may differ from rank to rank, as bytes: the random state and the extras."""
    generators = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(device)
    values = {"random": packed(generators, "The random state")}
    for name, value in extra.items():
        state = pytree.tree_map(lambda x: x.state_dict() if hasattr(x, "state_dict") else x, value)
        values[f"extra.{name}"] = packed(state, f"The extra {name!r}")
    return values


def _set_generators(generators: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(generators["torch"])
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    if device.type == "cuda" and "cuda" in generators:
        torch.cuda.set_rng_state(generators["cuda"], device)


class _TrainingState:
    """A model and its optimizers, as this rank holds them."""

    def __init__(self, state: ShardedState, optimizer: Optimizers, has_frozen: bool) -> None:
        self._state, model, rank = state, state.module, state.rank
        persistent = {id(entry) for entry in model.state_dict(keep_vars=True).values()}
        updated = {
            id(p)
            for each in _optimizer_list(optimizer)
            for group in each.param_groups
            for p in group["params"]
        }
        tensors: dict[str, torch.Tensor] = {
            name: p for name, p in model.named_parameters() if has_frozen or id(p) in updated
        }
        tensors |= {name: buffer for name, buffer in model.named_buffers() if id(buffer) in persistent}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._shards = {
            name: StoredShard.of(tensor, state.layouts.get(name) or Layout.replicated(tensor.ndim), rank)
            for name, tensor in tensors.items()
            if state.holds(name)
        }
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._optimizers = [
            OptimizerState(each, f"optimizer{index}", names, self._shards)
            for index, each in enumerate(_optimizer_list(optimizer))
        ]
        self._stateful = {
            path: module
            for path, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def entries(self) -> dict[str, StoredShard | bytes]:
        """Returns the archive's entries for the model, the optimizers and the loss scale."""
        scale = self._state.loss_scale
        summary = {
            "optimizers": len(self._optimizers),
            "loss scale": scale and scale.state_dict(),
            "modules": {path: module.get_extra_state() for path, module in self._stateful.items()},
        }
        entries: dict[str, StoredShard | bytes] = {"run": packed(summary, "A module's extra state")}
        entries |= {_MODEL + name: shard for name, shard in self._shards.items()}
        for optimizer in self._optimizers:
            entries |= optimizer.entries()
        return entries

    def restorer(self, archive: Archive) -> Callable[[], dict[str, Any]]:
        """Checks the archive, and returns a function that restores from it and returns the extras.

        Nothing changes until that function is called.
        """
        state, summary = self._state, unpacked(archive.read_bytes("run"))
        self._check(archive, summary)
        restorers = [optimizer.restorer(archive) for optimizer in self._optimizers]
        ranks = unpacked(archive.read_bytes("ranks"))
        # On another number of ranks, all get rank 0's random state and extras.
        keys = ranks[state.job.rank if len(ranks) == len(state.rank.mesh) else 0]
        own = {name: unpacked(archive.read_bytes(key)) for name, key in keys.items()}

        def restore() -> dict[str, Any]:
            nn.Module.zero_grad(state.module)
            archive.fill({_MODEL + name: shard for name, shard in self._shards.items()})
            mark_written(list(state.module.parameters()))
            for path, module in self._stateful.items():
                module.set_extra_state(summary["modules"][path])
            for restore_optimizer in restorers:
                restore_optimizer()
            if state.loss_scale and summary["loss scale"]:
                state.loss_scale.load_state_dict(summary["loss scale"])
            _set_generators(own.pop("random"), state.rank.device)
            return {name.removeprefix("extra."): value for name, value in own.items()}

        return restore

    def _check(self, archive: Archive, summary: Mapping[str, Any]) -> None:
        """Raises unless the archive has this model's tensors and extra state, and as many optimizers."""
        saved = {
            name.removeprefix(_MODEL): f"of shape {list(entry.size)}"
            for name, entry in archive.entries.items()
            if name.startswith(_MODEL)
        }
        saved |= {f"The extra state of {path!r}": "present" for path in summary["modules"]}
        ours = {name: f"of shape {list(shape)}" for name, shape in self._shapes.items()}
        ours |= {f"The extra state of {path!r}": "present" for path in self._stateful}
        for name in ours | saved:
            if ours.get(name) != saved.get(name):
                raise CheckpointError(
                    f"it is another model's. {name} is {saved.get(name, 'absent')} there, and "
                    f"{ours.get(name, 'absent')} here. Build the model as it was built for saving."
                )
        if len(self._optimizers) not in (0, summary["optimizers"]):
            raise CheckpointError(
                f"it has the state of {summary['optimizers']} optimizers, and {len(self._optimizers)} were "
                "given. Pass the same ones, or None to load only the weights."
            )


def _optimizer_list(optimizer: Any) -> Sequence[Optimizer]:
    if optimizer is None:
        return ()
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in listed:
        if not isinstance(each, Optimizer):
            raise UsageError(
                f"the optimizer is a {type(each).__name__}. Give a torch.optim.Optimizer, a list of them, or "
                "None. Anything else goes by keyword, as an extra."
            )
    return listed


def _copied_to_host(entries: Entries) -> Entries:
    return {
        name: entry.holding(entry.local.to("cpu", copy=True)) if isinstance(entry, StoredShard) else entry
        for name, entry in entries.items()
    }


def _wait_for_background() -> None:
    while _pending_saves:
        _pending_saves.pop().result()


def _report_failure(future: Future[None]) -> None:
    """Logs a background save's error, since after a run's last save no later call would raise it."""
    if future.exception():
        logging.getLogger("meshwright").error("A save in the background failed. %s", future.exception())
