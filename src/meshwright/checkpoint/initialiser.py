"""Runs a `meta` model's own initialisers, with only one module's tensors in memory at a time.

The other tensors stay on `meta`, where a write does nothing and uses no random numbers. Each module gets its
own seed, so its values depend neither on the plan nor on which other modules this rank needs.
"""

import functools
import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.guards.attributes import Place, tensor_places
from meshwright.checkpoint.huggingface.adapters import adapter_tensors, is_instance
from meshwright.errors import UsageError

Steps: TypeAlias = list[Callable[[], Any]]

_RESET_PARAMETERS = "reset_parameters", "_reset_parameters"
_INIT_WEIGHTS = "_init_weights", "init_weights"
_ADVICE = "Build the model with real values, or give its module a reset_parameters() that fills it."


class Initialiser:
    """Computes the initial values of a `meta` model's tensors, one module at a time."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._model, self._seed = model, seed
        self._adapters = adapter_tensors(model)
        self._places = tensor_places(model)
        self._writes = {id(tensor): internals.writes_to(tensor) for _, tensor in self._places}
        # Tensors that `__init__` wrote more often than the methods do, so their values may not be as meant.
        self.customised: list[str] = []
        # Tied tensors whose layers have different defaults. Which of them made the tensor is not known.
        self.tied: list[str] = []
        self.owners: dict[nn.Module, None] = {}  # The modules around the tensors that were initialised.
        self._holders: dict[int, set[Any]] = defaultdict(set)  # Each one's `reset_parameters`, by tensor.
        for module in model.modules():
            if reset := getattr(type(module), "reset_parameters", None):
                for tensor in module.parameters(recurse=False):
                    self._holders[id(tensor)].add(reset)

    def values(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns initial values for tensors of the module at `path`, by their full names.

        Raises if the initialisers leave any element unwritten.
        """
        values = self._run(path, tensors, blank=0)
        # Integers have no NaN to mark what was left unwritten, so they get a second run from another fill.
        integers = [name for name, x in tensors.items() if not (x.is_floating_point() or x.is_complex())]
        again = self._run(path, tensors, blank=1) if integers else {}
        for name, value in values.items():
            if value.is_meta or value.shape != tensors[name].shape or not _is_filled(value, again.get(name)):
                raise UsageError(f"{name} is on the meta device, and no initialiser fills it. {_ADVICE}")
            if 0 < internals.writes_to(value) < self._writes[id(tensors[name])]:
                self.customised.append(name)
            elif len(self._holders[id(tensors[name])]) > 1 and len(self._steps(path, name)) == 1:
                self.tied.append(name)
        self.owners |= dict.fromkeys(self._chain(path))
        return values

    def _run(self, path: str, tensors: Mapping[str, Tensor], blank: int) -> dict[str, Tensor]:
        """Swaps in real tensors, runs the initialisers, and puts the `meta` ones back.

        Integer tensors start as `blank`, and others as NaN.
        """
        module, steps = self._model.get_submodule(path), self._steps(path, next(iter(tensors)))
        _substitute(self._places, {id(tensor): _blank_like(tensor, blank) for tensor in tensors.values()})
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.no_grad(),
                torch.device("cpu"),
                _MetaIsolation(path),
            ):
                torch.default_generator.manual_seed(zlib.crc32(path.encode(), self._seed))
                for step in steps:
                    step()
            return {name: getattr(module, name.rpartition(".")[2]).detach() for name in tensors}
        finally:
            _substitute(self._places, {})

    def _chain(self, path: str) -> list[nn.Module]:
        """Returns the module at `path` and those around it, from the inside out."""
        parts = path.split(".") if path else []
        return [self._model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]

    def _steps(self, path: str, name: str) -> Steps:
        """Returns the initialiser calls that the constructors would have made, from the module outwards."""
        chain = self._chain(path)
        if name in self._adapters:
            reset = _find_method(chain[0], 0, *_RESET_PARAMETERS)
            reset_adapter = _adapter_step(self._adapters[name], name, self._model)
            return [reset, reset_adapter] if reset else [reset_adapter]
        # An `init_weights()` calls those of its children. That of transformers would also tie weights anew.
        candidates = [
            module for module in chain if not is_instance(module, "transformers", "PreTrainedModel")
        ]
        outermost = next(
            (module for module in reversed(candidates) if _find_method(module, 0, *_INIT_WEIGHTS)), None
        )
        steps: Steps = []
        covered = 0
        for depth, module in enumerate(chain, start=1):
            if reset := _find_method(module, 0, *_RESET_PARAMETERS):
                steps.append(reset)
            if module is outermost:
                steps.append(_find_method(module, 0, *_INIT_WEIGHTS))
            elif init_weights := _find_method(
                module, 1, *_INIT_WEIGHTS
            ):  # As in `self.apply(self._init_weights)`.
                steps += [functools.partial(init_weights, inner) for inner in chain[covered:depth]]
                covered = depth
        return steps


def is_run_again(module: nn.Module, name: str) -> bool:
    """Whether the module's method of this name is one that `Initialiser` calls."""
    if name in _INIT_WEIGHTS:
        return any(_find_method(module, arguments, name) for arguments in (0, 1))
    return name in _RESET_PARAMETERS and _find_method(module, 0, name) is not None


def _find_method(module: nn.Module, arguments: int, *names: str) -> Any:
    """Returns the first of the named methods that takes this many required arguments, or None.

    The method must be on the module's class, since wrappers forward the attributes of what they wrap.
    """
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
    """Returns the call that initialises a LoRA tensor. Raises for any other kind of adapter."""
    adapter = next((part for part in reversed(name.split(".")) if part in getattr(layer, "r", ())), None)
    configs = next(vars(m)["peft_config"] for m in model.modules() if "peft_config" in vars(m))
    config = configs.get(adapter)
    if not (config and config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")):
        raise UsageError(
            f"{name} is on the meta device, where only LoRA with init_lora_weights=True, False or 'gaussian' "
            "can be initialised. Load the model's weights before PEFT wraps it."
        )
    return functools.partial(layer.reset_lora_parameters, adapter, config.init_lora_weights)


def _blank_like(tensor: Tensor, blank: int) -> Tensor:
    """Returns a CPU tensor like `tensor`, filled with NaN or, for integers, with `blank`."""
    fill = torch.nan if tensor.is_floating_point() or tensor.is_complex() else blank
    values = torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")
    real = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(real).update({key: value for key, value in vars(tensor).items() if key != "_is_hf_initialized"})
    return real


def _is_filled(value: Tensor, again: Tensor | None) -> bool:
    """Whether every element was written: none is NaN, and a second run, if any, gave the same."""
    return torch.equal(value, value if again is None else again)  # NaN equals nothing.


def _substitute(places: Sequence[tuple[Place, Tensor]], stand_ins: Mapping[int, Tensor]) -> None:
    """Puts each tensor's stand-in, by its id, in its attribute, or else the tensor itself."""
    for (container, key), tensor in places:
        container[key] = stand_ins.get(id(tensor), tensor)


class _MetaIsolation(internals.TorchDispatchMode):
    """Skips writes to `meta` tensors, and refuses to copy from them, which PyTorch may skip in silence."""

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
