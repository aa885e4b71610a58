"""Direct preference optimisation, as a module that holds both models and returns the loss."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.data.corpus.packing import IGNORED


class Preference(nn.Module):
    """The DPO loss of a `policy` against a frozen `reference`.

    With no reference, the policy must be a PEFT model, and is its own reference with its adapters off.
    """

    def __init__(self, policy: nn.Module, reference: nn.Module | None, beta: float) -> None:
        super().__init__()
        self.policy: Any = policy
        self.reference = None if reference is None else reference.requires_grad_(False)
        self.beta = beta
        self.train()

    def train(self, mode: bool = True) -> "Preference":
        """Keeps dropout off in both models, since its noise would swamp the difference between them."""
        super().train(False)
        self.training = mode
        return self

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Takes `[pairs, 2, length]` tensors, with the chosen answer first and any padding on the right."""
        adapters_off = self.policy.disable_adapter if self.reference is None else contextlib.nullcontext
        with torch.no_grad(), adapters_off():
            before = _log_likelihoods(
                self.policy if self.reference is None else self.reference, input_ids, labels
            )
        rewards = self.beta * (_log_likelihoods(self.policy, input_ids, labels) - before)
        margins = rewards[:, 0] - rewards[:, 1]
        return {
            "loss": -nn.functional.logsigmoid(margins).mean(),
            "margin": margins.detach().mean(),
            "accuracy": (margins > 0).float().mean(),
        }


def _log_likelihoods(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Tensor:
    """Returns the log-probability of each row's labelled tokens, as `[pairs, 2]`."""
    logits = model(input_ids=input_ids.flatten(0, 1), use_cache=False).logits
    targets = nn.functional.pad(labels.flatten(0, 1)[:, 1:], (0, 1), value=IGNORED)
    chosen = logits.float().log_softmax(-1).gather(-1, targets.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return (chosen * (targets != IGNORED)).sum(-1).unflatten(0, (-1, 2))
