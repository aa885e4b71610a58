"""Adds LoRA adapters with PEFT, which is an optional dependency."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from meshwright.errors import DataError, UsageError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Lora:
    """The settings of `--lora`, `--lora-alpha` and `--lora-targets`."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # With none, every linear layer but the head.

    def added_to(self, model: Any, *, is_random: bool = False) -> nn.Module:
        """Adds the adapters to the model, in place, and returns PEFT's wrapper around it.

        They start with no effect, unless `is_random`.
        """
        try:
            import peft
        except ImportError:
            raise DataError("--lora needs peft. Run: pip install 'meshwright[hf]'.") from None
        paths = [path for path, _ in model.named_modules()]
        for target in self.targets:
            # PEFT ignores a name that matches nothing, so long as another matches.
            if not any(f".{path}".endswith(f".{target}") for path in paths):
                names = {
                    name.split(".")[-2] for name, p in model.named_parameters() if p.ndim == 2 and "." in name
                }
                raise UsageError(
                    f"--lora-targets names {target!r}, and the model has no such module. "
                    f"It has {', '.join(sorted(names))}."
                )
        settings: dict[str, Any] = {
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": list(self.targets) or "all-linear",
            "init_lora_weights": not is_random,
            "task_type": "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None,
        }
        try:
            return peft.get_peft_model(model, peft.LoraConfig(**settings))
        except ValueError as error:
            raise UsageError(f"Cannot add LoRA: {error} Check --lora-targets.") from error
