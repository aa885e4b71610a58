"""Tunes a chat model by SFT and then DPO, with TRL: torchrun --nproc-per-node 2 SCRIPT MODEL OUT."""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import meshwright as mw

name, out = sys.argv[1:]
has_gpu = torch.cuda.is_available()
shared = {
    "per_device_train_batch_size": 2,
    "max_steps": 3,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": has_gpu,
    "use_cpu": not has_gpu,
    "model_init_kwargs": {"dtype": torch.float32, "device_map": None},
}


def records(file):
    return Dataset.from_json(str(Path(__file__).with_name(file)))


def run(trainer):
    mw.parallelize_trainer(trainer)  # the new line
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()


run(SFTTrainer(name, SFTConfig(f"{out}/sft", **shared), train_dataset=records("chats.jsonl")))
run(
    DPOTrainer(
        f"{out}/sft", args=DPOConfig(f"{out}/dpo", **shared), train_dataset=records("preferences.jsonl")
    )
)
