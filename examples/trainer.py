"""Fine-tunes on a text file with Trainer: torchrun --nproc-per-node 2 SCRIPT MODEL TEXT OUT."""

import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import meshwright as mw

name, text, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
paragraphs = Path(text).read_text(encoding="utf-8").split("\n\n")
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    TrainingArguments(
        out,
        per_device_train_batch_size=2,
        max_steps=4,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    ),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(paragraph, truncation=True, max_length=64) for paragraph in paragraphs],
    processing_class=tokenizer,
)
mw.parallelize_trainer(trainer)  # the new line
trainer.train()
trainer.save_model()
