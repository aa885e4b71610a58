"""What TRL's trainers need beyond `Trainer`: frozen models, generated batches and a fused head."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.distributed.process_group import job_size
from meshwright.integrations.first_call import ModuleCall
from meshwright.integrations.like_ddp import parallelize_call
from meshwright.ir.mesh import Mesh
from meshwright.training.module import ParallelModule


def synthetic_call(trainer: Any) -> ModuleCall | None:
    """Returns an example call for a trainer that generates its batches, as GRPO's does. None for others.

    It takes the prompts to be as long as the completions.
    """
    if not hasattr(trainer, "reward_funcs"):
        return None
    rows, length = trainer.args.per_device_train_batch_size, 2 * (trainer.args.max_completion_length or 256)
    ids = torch.ones(rows, length, dtype=torch.long)
    mask = ids.index_fill(1, torch.tensor([0]), 0)
    kwargs = {"input_ids": ids, "attention_mask": mask, "use_cache": False, "labels": ids.clone()}
    return ModuleCall(trainer.model, (), kwargs | {"fused_lm_head": True})


def parallelize_frozen_models(trainer: Any, call: ModuleCall, options: Mapping[str, Any]) -> dict[str, Any]:
    """Shards the reference and reward models over all ranks. Returns the `memory_limit` that they leave."""
    _make_fused_head_splittable()
    shared = {name: options[name] for name in ("cluster", "memory_limit") if name in options}
    frozen: list[ParallelModule] = []

    def sharded(model: nn.Module, kwargs: dict[str, Any]) -> ParallelModule:
        example = ModuleCall(model.requires_grad_(False).eval(), (), kwargs)
        frozen.append(parallelize_call(example, shared | {"mesh": Mesh(fsdp=job_size()), "search": False}))
        return frozen[-1]

    if isinstance(getattr(trainer, "ref_model", None), nn.Module):
        trainer.ref_model = sharded(trainer.ref_model, call.kwargs)
    for index, reward in enumerate(getattr(trainer, "reward_funcs", ())):
        if isinstance(reward, nn.Module):
            tokens = {name: call.kwargs[name] for name in ("input_ids", "attention_mask")}
            trainer.reward_funcs[index] = sharded(reward, tokens)
    if not frozen:
        return {}
    taken = sum(model.plan.peak_memory for model in frozen)
    return {"memory_limit": max(1, int(frozen[0].plan.prediction.memory_limit - taken))}


def _make_fused_head_splittable() -> None:
    utils: Any = sys.modules.get("trl.trainer.utils")
    stock = getattr(utils, "_ChunkedLogProbFunction", None)
    if stock is not None and not isinstance(stock, _LogProbs):
        utils._ChunkedLogProbFunction = _LogProbs(stock)


class _LogProbs:
    """Stands for TRL's kernel of log-probabilities, and calls it for plain tensors.

    The kernel loops over the tokens in Python, which would fix their number, and cannot be split. So traced
    and sharded tensors get the formulas, which the compiler cuts into chunks by itself.
    """

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def apply(self, hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
        is_plain = type(hidden) is Tensor and type(weight) in (Tensor, nn.Parameter)
        return (self._stock.apply if is_plain else _log_probs)(hidden, weight, *rest)


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocabulary: int | None,
) -> tuple[Tensor | None, ...]:
    """Returns the per-token fields of TRL's `FusedCausalLMOutput`, in the order of its kernel."""
    if not torch.is_autocast_enabled(hidden.device.type):
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    logits = F.linear(hidden, weight, bias).float()
    if vocabulary is not None:
        logits = logits[:, :vocabulary]
    if scale != 1:
        logits = logits * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if temperature != 1:
        logits = logits / temperature
    log_p = sampled = logits.log_softmax(-1)
    if support_ids is not None:
        support = log_p.gather(-1, support_ids.clamp(min=0)).masked_fill(support_ids < 0, -torch.inf)
        sampled = log_p - support.logsumexp(-1, keepdim=True)
    return (
        sampled.gather(-1, targets[:, None]).squeeze(-1),
        -(log_p.exp() * log_p).sum(-1) if "entropy" in outputs else None,
        (2 * log_p.detach()).logsumexp(-1) if "log_sum_sq_probs" in outputs else None,
        logits.detach().mean(-1) if "mean_logits" in outputs else None,
        logits.argmax(-1) == targets if "is_top1" in outputs else None,
        None if score_ids is None else sampled.gather(-1, score_ids.clamp(min=0)) * (score_ids >= 0),
    )
