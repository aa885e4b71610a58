"""Preference tuning and distillation, each as one module that holds two models and their loss."""

import torch
import torch.nn.functional as F
from torch import nn

from tests import models


class Preferences(nn.Module):
    """DPO. It calls each model twice, or once on both answers if `joins`."""

    def __init__(self, policy, reference, joins=False):
        super().__init__()
        self.policy, self.reference, self.joins = policy, reference.requires_grad_(False), joins

    def forward(self, chosen, rejected):
        ours = self.margin(self.policy, chosen, rejected)
        with torch.no_grad():
            theirs = self.margin(self.reference, chosen, rejected)
        return -F.logsigmoid(0.1 * (ours - theirs)).mean()

    def margin(self, model, chosen, rejected):
        if not self.joins:
            return log_probability(model, chosen) - log_probability(model, rejected)
        first, second = log_probability(model, torch.cat([chosen, rejected])).chunk(2)
        return first - second


def log_probability(model, ids):
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1).sum(-1)


class Distillation(nn.Module):
    def __init__(self, policy, reference):
        super().__init__()
        self.policy, self.reference = policy, reference.requires_grad_(False)

    def forward(self, chosen, rejected=None):
        ours = self.policy(input_ids=chosen, use_cache=False).logits.float() / 2
        with torch.no_grad():
            theirs = self.reference(input_ids=chosen, use_cache=False).logits.float() / 2
        return F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="none").sum(-1).mean()


def tiny(kind, layers=2):
    """Returns a model and a batch. A teacher is wider and deeper than its student."""
    policy = models.randomised(models.llama(layers=layers, tied=False))
    sizes = {"heads": 8, "layers": 2 * layers} if kind == "distillation" else {"layers": layers}
    reference = models.randomised(models.llama(tied=False, **sizes))
    batch = {name: models.tokens(rows=4)["input_ids"] for name in ("chosen", "rejected")}
    if kind == "distillation":
        return Distillation(policy, reference), batch
    return Preferences(policy, reference, joins=kind == "joined"), batch
