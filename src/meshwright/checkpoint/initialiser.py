"""Runs a `meta` model's own initialisers, with only one module's tensors in memory at a time.

The rest stay on `meta`, where a write does nothing and draws no random numbers. With a seed for each module,
its values then depend neither on the plan nor on which other modules this rank needs.
"""

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.guards.attributes import Place, tensor_places
from meshwright.checkpoint.huggingface.adapters import adapter_tensors, is_instance
from meshwright.errors import UsageError

Steps: TypeAlias = list[Callable[[], Any]]

_RESETS = "reset_parameters", "_reset_parameters"
_SCHEMES = "_init_weights", "init_weights"
_ADVICE = "Build the model with real values, or give its module a reset_parameters() that fills it."


class Initialiser:
    def __init__(self, model: nn.Module, seed: int) -> None:
        self._model, self._seed = model, seed
        self._adapters = adapter_tensors(model)
        self._places = tensor_places(model)
        self._writes = {id(tensor): internals.writes_to(tensor) for _, tensor in self._places}
        self.customised: list[str] = []  # Tensors that construction wrote more often than the methods do.

    def values(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For tensors of the module at `path`, by their full names."""
        values = self._run(path, tensors, blank=0)
        # Whole numbers have no NaN to mark what was left unwritten, so they get a second run.
        exact = [name for name, x in tensors.items() if not (x.is_floating_point() or x.is_complex())]
        again = self._run(path, tensors, blank=1) if exact else {}
        for name, value in values.items():
            if value.is_meta or value.shape != tensors[name].shape or not _is_filled(value, again.get(name)):
                raise UsageError(f"{name} is on the meta device, and no initialiser fills it. {_ADVICE}")
            if 0 < internals.writes_to(value) < self._writes[id(tensors[name])]:
                self.customised.append(name)
        return values

    def _run(self, path: str, tensors: Mapping[str, Tensor], blank: int) -> dict[str, Tensor]:
        module, steps = self._model.get_submodule(path), self._steps(path, next(iter(tensors)))
        _put(self._places, {id(tensor): _blank_like(tensor, blank) for tensor in tensors.values()})
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"), _Alone(path):
                torch.default_generator.manual_seed(zlib.crc32(path.encode(), self._seed))
                for step in steps:
                    step()
            return {name: getattr(module, name.rpartition(".")[2]).detach() for name in tensors}
        finally:
            _put(self._places, {})

    def _steps(self, path: str, name: str) -> Steps:
        """What each constructor would have called, from the module outwards."""
        atoms = path.split(".") if path else []
        chain = [self._model.get_submodule(".".join(atoms[:n])) for n in range(len(atoms), -1, -1)]
        if name in self._adapters:
            reset = _method(chain[0], 0, *_RESETS)
            return [*filter(None, [reset]), _adapter_step(self._adapters[name], name, self._model)]
        # An `init_weights()` calls those of its children. That of transformers would also tie weights anew.
        ours = [module for module in chain if not is_instance(module, "transformers", "PreTrainedModel")]
        outermost = next((module for module in reversed(ours) if _method(module, 0, *_SCHEMES)), None)
        steps: Steps = []
        covered = 0
        for depth, module in enumerate(chain, start=1):
            steps += filter(None, [_method(module, 0, *_RESETS)])
            if module is outermost:
                steps.append(_method(module, 0, *_SCHEMES))
            elif scheme := _method(module, 1, *_SCHEMES):  # As in `self.apply(self._init_weights)`.
                steps += [functools.partial(scheme, inner) for inner in chain[covered:depth]]
                covered = depth
        return steps


def _method(module: nn.Module, arguments: int, *names: str) -> Any:
    """Looked up on the class, since wrappers forward their attributes."""
    for name in names:
        if callable(getattr(type(module), name, None)):
            method = getattr(module, name)
            needed = [
                p
                for p in inspect.signature(method).parameters.values()
                if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
            if len(needed) == arguments:
                return method
    return None


def _adapter_step(layer: Any, name: str, model: Any) -> Callable[[], None]:
    adapter = next((atom for atom in reversed(name.split(".")) if atom in getattr(layer, "r", ())), None)
    configs = next(vars(m)["peft_config"] for m in model.modules() if "peft_config" in vars(m))
    config = configs.get(adapter)
    if not (config and config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")):
        raise UsageError(
            f"{name} is on the meta device, where only LoRA with init_lora_weights=True, False or 'gaussian' "
            "can be initialised. Load the model's weights before PEFT wraps it."
        )
    return functools.partial(layer.reset_lora_parameters, adapter, config.init_lora_weights)


def _blank_like(tensor: Tensor, blank: int) -> Tensor:
    fill = torch.nan if tensor.is_floating_point() or tensor.is_complex() else blank
    values = torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")
    real = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(real).update({key: value for key, value in vars(tensor).items() if key != "_is_hf_initialized"})
    return real


def _is_filled(value: Tensor, again: Tensor | None) -> bool:
    return torch.equal(value, value if again is None else again)  # NaN equals nothing.


def _put(places: Sequence[tuple[Place, Tensor]], stand_ins: Mapping[int, Tensor]) -> None:
    for (container, key), tensor in places:
        container[key] = stand_ins.get(id(tensor), tensor)


class _Alone(internals.TorchDispatchMode):
    """Skips writes to `meta`, and refuses reads from it, some of which PyTorch would skip in silence."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, internals.schema(op)
        if schema.written:
            target = schema.bind(args, kwargs)[schema.written[0]]
            if _is_meta(target) and len(schema.written) == 1 and torch.Tag.inplace_view not in op.tags:
                return target
            if not _is_meta(target) and any(map(_is_meta, internals.pytree.tree_leaves((args, kwargs)))):
                raise UsageError(
                    f"{self._path or 'The model'} is initialised from another module's values, which are not "
                    "in memory at the same time. Build the model with real values."
                )
        return op(*args, **kwargs)


def _is_meta(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_meta
