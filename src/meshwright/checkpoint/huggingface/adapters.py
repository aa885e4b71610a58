"""Finds what PEFT has added to a model, and how it has changed the model's names."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def is_instance(module: nn.Module, library: str, kind: str) -> bool:
    """Whether `module` is a `library.kind`. It imports nothing: a model that uses a library already has."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


def saves_only_adapters(model: nn.Module) -> bool:
    """Whether the model's `save_pretrained` writes adapters in place of its weights."""
    return is_instance(model, "peft", "PeftModel") or vars(model).get("_hf_peft_config_loaded", False)


def base_of(model: Any) -> tuple[str, nn.Module]:
    """Returns the prefix that PEFT has put on the base model's names, and the base model."""
    base = model.get_base_model() if is_instance(model, "peft", "PeftModel") else model
    path = next(path for path, module in model.named_modules() if module is base)
    return f"{path}." if path else "", base


def name_in_base(name: str) -> str:
    """Returns a tensor's name without the wrappers that PEFT puts around layers."""
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", name)


def original_of(name: str) -> str:
    """Returns the name of the frozen tensor that one in `modules_to_save` is copied from, or else `name`."""
    return re.sub(r"\.modules_to_save\.[^.]+(?=\.)", ".original_module", name)


def tuner_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the path and the module of each layer that has adapters."""
    for path, module in model.named_modules():
        if is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
            yield path, module


def adapter_tensors(model: nn.Module) -> dict[str, Any]:
    """Returns the layer that owns each tensor that PEFT has added, by the tensor's name."""
    return {
        f"{path}.{name}": layer
        for path, layer in tuner_layers(model)
        for name, _ in (*layer.named_parameters(), *layer.named_buffers())
        if not name.startswith("base_layer.")
    }
