"""Tunes LoRA adapters on chats of varied length: python SCRIPT MODEL CHATS.jsonl OUT [STEPS]."""

import itertools
import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

name, chats, out = sys.argv[1:4]
steps = int(sys.argv[4]) if len(sys.argv) > 4 else 20
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)


def encode(line):
    """The chat's tokens, and its labels, which leave out all but the last answer."""
    *turns, answer = json.loads(line)["messages"]
    prompt = "".join(f"{turn['role']}: {turn['content']}\n" for turn in turns) + "assistant:"
    asked, answered = tokenizer([prompt, f" {answer['content']}\n"], add_special_tokens=False).input_ids
    return torch.tensor(asked + answered), torch.tensor([-100] * len(asked) + answered)


def collate(pairs):
    ids, labels = zip(*pairs)
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


torch.manual_seed(0)
data = [encode(line) for line in Path(chats).read_text(encoding="utf-8").splitlines()]
loader = DataLoader(data, batch_size=4, shuffle=True, collate_fn=collate)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
model = model.train().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

epochs = itertools.chain.from_iterable(itertools.repeat(loader))
for step, batch in zip(range(1, steps + 1), epochs):
    loss = model(**{key: tensor.to(device) for key, tensor in batch.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    print(f"step {step}  length {batch['input_ids'].shape[1]}  loss {loss.item():.6f}")
model.save_pretrained(out)
