"""What `--task` changes on the ranks: the module that is trained, and the batch that it takes."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.cli.lora import Lora
from meshwright.cli.models import Source
from meshwright.cli.preference import Preference
from meshwright.data.corpus.packing import IGNORED
from meshwright.errors import UsageError


@dataclass(frozen=True)
class Objective:
    """A task, with its settings."""

    task: str
    lora: Lora | None
    beta: float
    packs: bool = False  # Whether a row holds several documents, which `position_ids` keep apart.
    takes_use_cache: bool = False

    def module_of(self, model: nn.Module) -> nn.Module:
        """Returns the module to parallelize, which returns only scalars. It changes `model`."""
        reference = copy.deepcopy(model) if self.task == "dpo" and not self.lora else None
        policy = self.lora.added_to(model) if self.lora else model
        if self.task == "dpo":
            return Preference(policy, reference, self.beta)
        policy.register_forward_hook(_keep_only_loss, with_kwargs=True)
        return policy.train()

    def needs_equal_copies(self, source: Source) -> bool:
        """Whether the model must be built in full, for its reference to have the same random weights."""
        return self.task == "dpo" and not self.lora and source.weights is None

    def for_training(self, source: Source) -> tuple[nn.Module, Any]:
        """Returns the module to parallelize, and the `weights=` that fill it."""
        model, weights = (
            (source.build()[0], None) if self.needs_equal_copies(source) else source.for_training()
        )
        module = self.module_of(model)
        if weights and self.task == "dpo":
            return module, {name: weights for name, _ in module.named_children()}
        return module, weights

    def language_model_in(self, module: Any) -> Any:
        """Returns the part of the module that generates, and that is exported."""
        return module.policy if self.task == "dpo" else module

    def batch(self, rows: np.ndarray, device: Any = "cpu") -> dict[str, Any]:
        """Returns the module's arguments for rows of a `Corpus`."""
        fields = {"input_ids": rows, "labels": rows}
        if self.task != "text":
            names = ("input_ids", "labels", "position_ids") if self.packs else ("input_ids", "labels")
            fields = {name: rows[..., at, :] for at, name in enumerate(names)}
        batch = {name: torch.tensor(values, device=device) for name, values in fields.items()}
        # With a cache, transformers lets attention cross documents.
        return batch | {"use_cache": False} if self.packs and self.takes_use_cache else batch

    def terms_in(self, rows: np.ndarray) -> int:
        """Returns the weight of these rows in a mean of losses."""
        return int((rows[:, 1] != IGNORED).sum()) if self.task == "sft" else len(rows)


def metrics_of(result: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the scalars of a call by name, with the loss first."""
    return dict(result) if isinstance(result, Mapping) else {"loss": result}


def loss_of(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise UsageError("The model returns no loss. Return a scalar, or a result with a `loss` in it.")
    return loss


def _keep_only_loss(model: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """A forward hook that returns only the loss. An evaluation would otherwise gather the logits."""
    return loss_of(result) if "labels" in kwargs else result
