"""Errors of whole-step predictions, from the H200 preset, against steps timed on an H200."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import meshwright as mw
from benchmarks.tables import by_cause, markdown

TIME_BAR, MEMORY_BAR = 0.15, 0.10
IMAGE_SHAPE = (3, 224, 224)


@dataclass(frozen=True)
class Comparison:
    measured: dict[str, Any]
    plan: mw.Plan

    @property
    def seconds(self) -> float:
        return (self.measured["forward_backward_ms"] + self.measured["optimizer_ms"]) / 1e3

    @property
    def time_error(self) -> float:
        return self.plan.step_time / self.seconds - 1

    @property
    def memory_error(self) -> float:
        return self.plan.peak_memory / self.measured["peak_bytes"] - 1


def compare(reference: Path, limit: int | None = None) -> list[Comparison]:
    lines = (reference / "measured" / "h200_steps.jsonl").read_text().splitlines()
    return [Comparison(row, plan_for(row)) for row in map(json.loads, lines[:limit])]


def plan_for(row: dict[str, Any]) -> mw.Plan:
    model_class = getattr(transformers, row["model_class"])
    with torch.device("meta"):
        model = model_class(model_class.config_class(**row["config"])).to(torch.bfloat16).train()
        batch = batch_for(row["batch"], row["seq"])
    if row["recompute"]:
        model.gradient_checkpointing_enable()
    return mw.plan(model, batch, cluster="1x1xH200", passes=[], recompute="none", optimizer="fused_adamw")


def batch_for(size: int, length: int) -> dict[str, torch.Tensor]:
    """A length of 0 means images."""
    if length == 0:
        images = torch.empty(size, *IMAGE_SHAPE, dtype=torch.bfloat16)
        return {"pixel_values": images, "labels": torch.empty(size, dtype=torch.long)}
    return {name: torch.empty(size, length, dtype=torch.long) for name in ("input_ids", "labels")}


def rows(comparisons: list[Comparison]) -> list[tuple[str, float, float]]:
    """What was compared, the relative error, and the bar."""
    found = []
    for recompute, subject in ((False, "H200 steps"), (True, "H200 steps with gradient checkpointing")):
        if chosen := [each for each in comparisons if each.measured["recompute"] == recompute]:
            time = statistics.median(abs(each.time_error) for each in chosen)
            memory = statistics.median(abs(each.memory_error) for each in chosen)
            found += [
                (f"{subject}, time, median", time, TIME_BAR),
                (f"{subject}, memory, median", memory, MEMORY_BAR),
            ]
    return found


def listing(comparisons: list[Comparison]) -> str:
    return markdown(
        {
            "Model": each.measured["name"],
            "Batch": f"{each.measured['batch']} x {each.measured['seq'] or 'image'}",
            "Checkpointing": "yes" if each.measured["recompute"] else "no",
            "Measured ms": f"{each.seconds * 1e3:.0f}",
            "Time error": f"{each.time_error:+.1%}",
            "Predicted ms": by_cause(each.plan.prediction.time),
            "Measured GiB": f"{each.measured['peak_bytes'] / 2**30:.1f}",
            "Memory error": f"{each.memory_error:+.1%}",
        }
        for each in comparisons
    )
