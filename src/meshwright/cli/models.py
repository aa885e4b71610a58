"""What MODEL names, and building it with or without its weights."""

import difflib
import functools
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meshwright.checkpoint.huggingface.revisions import HubModel
from meshwright.cli import hub
from meshwright.cli.flags import DTYPES
from meshwright.cli.output import note
from meshwright.cli.shapes import SHAPES
from meshwright.errors import DataError

_FUNCTION = re.compile(r"(.+\.py)(?::(.*))?")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Configured:
    """A transformers model. `weights` and `home`, which may hold a tokenizer, are folders or on the hub."""

    config: Any
    dtype: torch.dtype
    weights: hub.Home | None = None
    home: hub.Home | None = None

    def outline(self) -> tuple[nn.Module, Any]:
        with torch.device("meta"):
            return hub.build(self.config, self.dtype, None), None

    def build(self) -> tuple[nn.Module, Any]:
        return hub.build(self.config, self.dtype, self.weights), None

    @property
    def is_lazy(self) -> bool:
        """Whether each rank can read or draw just its own share of the weights."""
        return self.weights is None or hub.has_safetensors(self.weights)

    def for_training(self) -> tuple[nn.Module, hub.Home | None]:
        """The model, and the `weights=` that fill it."""
        if not self.is_lazy:
            return self.build()[0], None
        model, _ = self.outline()
        hub.add_generation_config(model, self.home)
        return model, self.weights


@dataclass(frozen=True)
class Scripted:
    """A function in the user's file. Its model keeps its own dtypes unless one is asked for."""

    path: Path
    function: str
    dtype: torch.dtype | None
    weights = home = None
    is_lazy = False

    def for_training(self) -> tuple[nn.Module, str | None]:
        return self.build()[0], None

    def outline(self) -> tuple[nn.Module, Any]:
        self._builder()
        try:
            with torch.device("meta"):
                return self.build()
        except DataError:
            made = self.build()
        note(f"{self.function} does not run on the meta device, so its weights were built in memory.")
        return made

    def build(self) -> tuple[nn.Module, Any]:
        builder = self._builder()
        try:
            made = builder()
        except Exception as error:
            raise _failure_in(self.path, error) from error
        model, batch = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module):
            raise DataError(
                f"{self.path}:{self.function} returned {type(model).__name__}, not a model. "
                "Return a torch.nn.Module, or a module and an example batch."
            )
        return (model, batch) if self.dtype is None else (model.to(self.dtype), _cast(batch, self.dtype))

    def _builder(self) -> Any:
        names = {
            name: value for name, value in vars(_imported(self.path.resolve())).items() if callable(value)
        }
        if self.function not in names:
            near = ", ".join(difflib.get_close_matches(self.function, names, cutoff=0)) or "none"
            raise DataError(f"{self.path} has no function {self.function!r}. The nearest names are {near}.")
        return names[self.function]


Source = Configured | Scripted


def find_model(
    name: str,
    layers: int | None = None,
    dtype: str | None = None,
    resolve: Callable[[str], hub.Home] = HubModel.latest,
) -> Source:
    """Reads the config, and no weights. `resolve` chooses the commit of a hub id."""
    chosen = getattr(torch, DTYPES[dtype or "fp32"])
    if script := _FUNCTION.fullmatch(name):
        if not Path(script[1]).is_file():
            raise DataError(f"There is no file {script[1]}. Check the path.")
        if not script[2]:
            raise DataError(f"Name the function that builds the model, as in {script[1]}:build.")
        if layers:
            raise DataError(f"--layers cannot change a model from {script[1]}. Set its depth there.")
        return Scripted(Path(script[1]), script[2], chosen if dtype else None)
    path = Path(name)
    weights: hub.Home | None = None
    home: hub.Home | None = None
    if name in SHAPES:
        if path.exists():
            note(f"{name} is taken as the built-in shape. For the path of that name, write ./{name}.")
        config = hub.make_config(SHAPES[name])
    elif name and path.is_dir():
        if not (path / "config.json").is_file():
            raise DataError(f"{name} holds no config.json. Give the folder that save_pretrained wrote.")
        config, home = hub.read_config(name), name
        weights = name if any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin")) else None
    elif path.is_file():
        config = hub.read_config(name)
    else:
        weights = home = _on_hub(name, resolve)
        config = hub.read_config(home)
    return Configured(hub.with_layers(config, layers) if layers else config, chosen, weights, home)


def _on_hub(name: str, resolve: Callable[[str], hub.Home]) -> hub.Home:
    near = difflib.get_close_matches(name.lower(), SHAPES, n=1)
    advice = f"Did you mean {near[0]}?" if near else f"The built-in shapes are {', '.join(SHAPES)}."
    if not _HUB_ID.fullmatch(name) or name.endswith(".json"):
        raise DataError(f"{name!r} is not a file, a folder, a hub id or a built-in shape. {advice}")
    try:
        return resolve(name)
    except DataError as error:
        raise DataError(f"{error}. It is not a file or a built-in shape either. {advice}") from error


@functools.cache
def _imported(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"_meshwright_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As `python file.py` would, so that it finds its neighbours.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise _failure_in(path, error) from error
    return module


def _failure_in(path: Path, error: Exception) -> DataError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    return DataError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}")


def _cast(batch: Any, dtype: torch.dtype) -> Any:
    from meshwright.trees import map_nested

    def cast(name: str, leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf

    return map_nested(cast, {"batch": batch})["batch"]


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
