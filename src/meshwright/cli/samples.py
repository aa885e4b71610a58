"""The samples that `meshwright train` generates at each evaluation."""

from typing import Any

import numpy as np
import torch

from meshwright.data.corpus.packing import IGNORED

_NEW_TOKENS, _TEXT_PROMPT = 32, 16


def prompt_in(row: np.ndarray) -> list[int]:
    """Returns the tokens before a row's first answer or, if it is all text, its first few."""
    ids, labels = (row, row) if row.ndim == 1 else row.reshape(-1, row.shape[-1])[:2]
    first = int(np.argmax(labels != IGNORED))
    if first > 1:
        return ids[:first].tolist()
    counted = int(np.argmax(np.append(labels[1:], IGNORED) == IGNORED))
    return ids[: max(1, min(_TEXT_PROMPT, counted // 2))].tolist()


def generate(
    model: Any, tokenizer: Any, prompts: list[list[int]], device: torch.device
) -> list[dict[str, str]]:
    """Returns each prompt with its greedy completion. Call it on every rank, in `eval()` mode."""
    longest = max(map(len, prompts))
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    room = min(_NEW_TOKENS, positions - longest) if positions > longest else _NEW_TOKENS
    padding = next(each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if each is not None)
    ids = torch.tensor([[padding] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor(
        [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device
    )
    with torch.random.fork_rng([]):  # Whether samples are drawn must not change the run's dropout.
        settings = {"max_new_tokens": room, "max_length": None, "do_sample": False, "num_beams": 1}
        tokens = model.generate(input_ids=ids, attention_mask=mask, pad_token_id=padding, **settings)
    return [
        {"prompt": tokenizer.decode(prompt), "completion": tokenizer.decode(new, skip_special_tokens=True)}
        for prompt, new in zip(prompts, tokens[:, longest:].tolist())
    ]
