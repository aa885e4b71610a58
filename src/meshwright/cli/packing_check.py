"""Finds out by trial whether a model keeps the documents of a packed row apart.

Most of transformers' models mask attention where `position_ids` start again. But some accept the argument and
attend across documents all the same, and a convolution or a recurrence carries state across them.
"""

import copy
import dataclasses
import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from meshwright.cli import hub
from meshwright.cli.examples import token_table
from meshwright.cli.models import Configured, Source
from meshwright.cli.objective import Objective, loss_of
from meshwright.data.corpus.packing import row_of
from meshwright.data.corpus.rendering import Document

_LENGTH, _TOKENS = 6, 64  # Of a trial's documents, and the tokens that they are drawn from.
_HEADS, _WIDTH = 2, 32
_WIDE = ("ffn_dim", "ffn_hidden_size", "n_inner", "q_lora_rank", "kv_lora_rank")
_MOST_PARAMETERS = 2 * 10**8
_ROUNDING = 1e-4  # A leak moves the loss by a hundred times this.


def takes_use_cache(model: nn.Module) -> bool:
    return "use_cache" in inspect.signature(model.forward).parameters


def why_not_packed(source: Source, outline: nn.Module) -> str | None:
    """Returns why the model's documents cannot share a row, or None if they can."""
    if "position_ids" not in inspect.signature(outline.forward).parameters:
        return "it takes no position_ids"
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        try:
            model = _narrow_copy(source) if isinstance(source, Configured) else source.build()[0]
            if model is None:
                return "it is too large for a trial of packing"
            difference = _leak(model)
        except Exception as error:  # A model may raise anything, and a row for each document is always right.
            return f"a trial of packing failed with {type(error).__name__}"
    return None if difference < _ROUNDING else "its documents would see one another"


def _narrow_copy(source: Configured) -> nn.Module | None:
    """Returns the model with all of its layers, but narrow, or None if it would still be large."""
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    changes: dict[str, Any] = {
        name: _WIDTH for name in vars(text) if "intermediate_size" in name or name in _WIDE
    }
    changes |= {"hidden_size": _HEADS * head, "num_attention_heads": _HEADS, "num_key_value_heads": _HEADS}
    changes |= {"vocab_size": _TOKENS, "pad_token_id": 0, "output_router_logits": False}
    for name, value in changes.items():
        if isinstance(getattr(text, name, None), int):
            setattr(text, name, value)
    narrow = dataclasses.replace(source, config=config, weights=None)
    if sum(parameter.numel() for parameter in narrow.outline()[0].parameters()) > _MOST_PARAMETERS:
        return None
    return hub.build(config, torch.float32, None)


def _leak(model: nn.Module) -> float:
    """Returns how far a document's loss moves when another comes before it. It overwrites the weights."""
    for parameter in model.float().eval().parameters():
        # Layers that start small, or at zero, would hide what passes through them.
        parameter.add_(
            torch.randn_like(parameter), alpha=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
        )
    objective = Objective("sft", None, 0.0, packs=True, takes_use_cache=takes_use_cache(model))
    tokens = torch.randint(min(_TOKENS, token_table(model)[0]), (3, _LENGTH)).numpy()
    last = Document(tokens[0], np.ones(_LENGTH, bool))
    others = [Document(ids, np.zeros(_LENGTH, bool)) for ids in tokens[1:]]
    rows = [row_of(row, _LENGTH * len(row), 0) for row in ([last], *([other, last] for other in others))]
    losses = torch.stack([loss_of(model(**objective.batch(row[None].astype(np.int64)))) for row in rows])
    return (losses.max() - losses.min()).item()
