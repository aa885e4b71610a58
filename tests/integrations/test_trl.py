"""TRL's trainers give the numbers that they give under DDP."""

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from trl.kernels import ChunkedLogProbFunction

import meshwright as mw
from meshwright.integrations.trl import _log_probs
from tests.integrations.common import as_under_torchrun, llama, options_for, records

LOGGED = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "rewards/margins", "reward", "kl")


def tokenizer(size):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def texts(count):
    return ["".join(f" w{n}" for n in row["input_ids"]) for row in records(count)]


def trainer_for(method, folder):
    model = llama()
    shared = {"processing_class": tokenizer(model.config.vocab_size)}
    arguments = {
        "output_dir": folder,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    if method == "sft":
        data = Dataset.from_dict({"text": texts(29)})
        return trl.SFTTrainer(model, trl.SFTConfig(**arguments), train_dataset=data, **shared)
    if method == "dpo":
        data = Dataset.from_dict({"prompt": texts(29), "chosen": texts(31)[2:], "rejected": texts(30)[1:]})
        return trl.DPOTrainer(model, llama(seed=1), trl.DPOConfig(**arguments), train_dataset=data, **shared)
    if dist.get_rank() == 0:  # TRL loads the reference model from the policy's folder.
        model.save_pretrained(folder / "start")
    dist.barrier()
    model.config._name_or_path = str(folder / "start")
    reward = transformers.LlamaForSequenceClassification(llama(num_labels=1).config)
    config = trl.GRPOConfig(**arguments, num_generations=2, max_completion_length=5, beta=0.1)
    data = Dataset.from_dict({"prompt": texts(29)})
    return trl.GRPOTrainer(
        model, reward, config, data, reward_processing_classes=[*shared.values()], **shared
    )


def results(trainer, folder):
    trainer.train()
    trainer.save_model(folder)
    dist.barrier()
    log = [
        {name: float(entry[name]) for name in LOGGED if name in entry} for entry in trainer.state.log_history
    ]
    return log, dict(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())


@as_under_torchrun()
def compare(folder, method, mesh):
    ours = mw.parallelize_trainer(trainer_for(method, folder / "ours"), **options_for(mesh))
    found = results(ours, folder / "ours")
    expected = results(trainer_for(method, folder / "ddp"), folder / "ddp")
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)
    assert all(entry["grad_norm"] > 0 for entry in found[0][:3])
    assert method == "sft" or ours.ref_model.plan.mesh == mw.Mesh(fsdp=2)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("method", "mesh"),
    [
        ("sft", {"fsdp": 2}),
        ("dpo", {"fsdp": 2}),
        ("grpo", {"fsdp": 2}),
        ("sft", {"pp": 2}),
        ("dpo", {"tp": 2}),
    ],
    ids=str,
)
def test_on_two_ranks(two_ranks, tmp_path, method, mesh):
    two_ranks.run(compare, tmp_path, method, mesh)


@pytest.mark.parametrize("has_support", [False, True])
def test_the_formulas_equal_trls_kernel(has_support):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((5, 4), (11, 4), (11,))]
    ids = torch.stack([torch.randperm(9)[:4] for _ in range(5)])
    ids[0, -1] = -1
    fields = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    arguments = (*tensors, ids[:, 0], 0.7, 4, 3.0, 1.5, fields, ids if has_support else None, ids, 9)
    found = []
    for function in (_log_probs, ChunkedLogProbFunction.apply):
        outputs = function(*arguments)
        total = sum(x.square().sum() for x in outputs if x.requires_grad)
        found.append((outputs, torch.autograd.grad(total, tensors)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
