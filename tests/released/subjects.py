"""The models and jobs whose files a release wrote. It uses only the public API, so any release can run it."""

from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn

import meshwright as mw

VOCABULARY = 256
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = {"model_type": "llama", "vocab_size": VOCABULARY, "num_hidden_layers": 2, **SIZES}
TRAIN = ["train", "config.json", "--data", "notes.txt", "--batch", "4", "--seq", "16", "--mesh", "fsdp=2"]
NOTES = "The quick brown fox jumps over the lazy dog, and the dog does not mind.\n" * 8
# Release 39b57f3 read only the last of these, and read it as plain text.
TRAIN_ON_TABLE = ["train", "config.json", "--data", "notes.txt", "--data", "table.csv", "--seq", "16"]
TABLE = "id,text\n" + "".join(f'{number},"Row {number}, in words."\n' for number in range(20))
SAVED_AT, STEPS = 2, 4


def llama(**changes):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**LLAMA | changes)).train()


def tokens(rows=4, length=16):
    ids = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


class Mixed(nn.Module):
    """Has each of the ops that may be captured whole or decomposed."""

    def __init__(self):
        super().__init__()
        self.conv, self.batch_norm = nn.Conv1d(8, 64, 3), nn.BatchNorm1d(64)
        self.lstm, self.rms_norm = nn.LSTMCell(64, 64), nn.RMSNorm(64)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(64, VOCABULARY)

    def forward(self, x, labels):
        x = self.batch_norm(self.conv(x)).relu().transpose(1, 2)
        logits = self.head(self.drop(self.rms_norm(x + self.lstm(x.mean(1))[0].unsqueeze(1))))
        shifted = logits[:, :-1].flatten(0, 1)
        return nn.functional.cross_entropy(shifted, labels.flatten()) + 1e-3 * logits.logsumexp(-1).mean()


def signals():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(VOCABULARY, (4, 9), generator=generator)
    return {"x": torch.randn(4, 8, 12, generator=generator), "labels": labels}


class Job(NamedTuple):
    model: Any
    batch: Any
    options: dict


def _small_cluster_job(model, batch, mesh, **options):
    return Job(model, batch, {"mesh": mesh, "cluster": "1x4xA100", **options})


def _wide_llama():
    return llama(hidden_size=128, intermediate_size=512)


# A tight limit makes the search split a tiny model, so that its plan holds a choice for every op.
JOBS = {
    "free-axes": _small_cluster_job(_wide_llama, tokens, mw.Mesh(a=2, b=2), memory_limit=3_500_000),
    "mixed": _small_cluster_job(Mixed, signals, mw.Mesh(a=2), memory_limit=700_000),
    "tp": _small_cluster_job(_wide_llama, tokens, mw.Mesh(dp=2, tp=2), zero=1, precision="bf16"),
    "fsdp": _small_cluster_job(llama, tokens, mw.Mesh(fsdp=4), recompute="selective"),
    "pipeline": _small_cluster_job(llama, tokens, mw.Mesh(pp=2, cp=2), microbatches=2),
    "experts": _small_cluster_job(
        lambda: llama(model_type="mixtral", num_local_experts=4), tokens, mw.Mesh(ep=2, tp=2)
    ),
    "compiled": _small_cluster_job(llama, tokens, mw.Mesh(dp=2), passes=["overlap", "fuse_loss", "compile"]),
}


def start_training(mesh):
    """The model, its optimizer and its loader, on this rank."""
    model = mw.parallelize(llama(attention_dropout=0.1), tokens(), mesh=mesh, passes=PASSES, search=False)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(rows=4 * STEPS)["input_ids"]]
    order = torch.Generator().manual_seed(1)
    loader = model.loader(torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, generator=order))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01), loader


PASSES = ["simplify", "bucket", "overlap", "fuse_loss", "fuse_attention", "fuse_bias"]


def step(model, optimizer, batch):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
