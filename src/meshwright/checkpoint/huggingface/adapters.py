"""What PEFT has done to a model. A model that it has wrapped has already imported it."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def is_instance(module: nn.Module, library: str, kind: str) -> bool:
    """Neither transformers nor PEFT is imported for a model that does not use it."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


def saves_only_adapters(model: nn.Module) -> bool:
    return is_instance(model, "peft", "PeftModel") or vars(model).get("_hf_peft_config_loaded", False)


def base_of(model: Any) -> tuple[str, nn.Module]:
    """The model that the weights' files describe, and the prefix that its names have gained."""
    base = model.get_base_model() if is_instance(model, "peft", "PeftModel") else model
    path = next(path for path, module in model.named_modules() if module is base)
    return f"{path}." if path else "", base


def name_in_base(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", name)


def original_of(name: str) -> str:
    """A tensor in `modules_to_save` starts as a copy of the frozen one."""
    return re.sub(r"\.modules_to_save\.[^.]+(?=\.)", ".original_module", name)


def tuner_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        if is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
            yield path, module


def adapter_tensors(model: nn.Module) -> dict[str, Any]:
    """The layer that owns each tensor that PEFT has added, by the tensor's name."""
    return {
        f"{path}.{name}": layer
        for path, layer in tuner_layers(model)
        for name, _ in (*layer.named_parameters(), *layer.named_buffers())
        if not name.startswith("base_layer.")
    }
