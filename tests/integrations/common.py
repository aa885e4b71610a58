"""Data and an environment for trainers on the tests' ranks."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

import meshwright as mw
from tests import models


@contextlib.contextmanager
def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, names, MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1"):
        yield


def llama(seed=0, **config):
    torch.manual_seed(seed)
    return models.randomised(
        models.llama(use_cache=False, pad_token_id=0, eos_token_id=1, bos_token_id=2, **config)
    )


def records(count, vocabulary=20):
    generator = torch.Generator().manual_seed(count)
    return [
        {"input_ids": torch.randint(3, vocabulary, (4 + 5 * index % 7,), generator=generator).tolist()}
        for index in range(count)
    ]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def options_for(mesh):
    """With `eager=False`, a step that is not captured is an error."""
    return {"mesh": mw.Mesh(**mesh), "search": "tp" in mesh, "eager": False}
