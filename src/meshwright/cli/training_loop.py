"""What each rank does for `meshwright train`."""

import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from rich import progress
from rich.console import Console
from torch import nn

import meshwright as mw
from meshwright.cli import corpus
from meshwright.cli.models import Source
from meshwright.errors import DataError, UsageError
from meshwright.planning.plan_text import size
from meshwright.training.job import Job

_MAX_NORM = 1.0
_LINES_SHOWN = 20
_OPTIMIZERS: dict[str, Any] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


@dataclass(frozen=True)
class Recipe:
    """A run, already checked."""

    source: Source
    tokenizer: Any
    tokens: np.ndarray
    rows: int
    length: int
    steps: int
    rate: float
    seed: int
    options: dict[str, Any]
    plan: mw.Plan | None
    out: Path | None


def run_training(recipe: Recipe) -> dict[str, Any]:
    job = Job.join()
    torch.manual_seed(recipe.seed)
    original = recipe.source.build()[0].train()
    model = mw.parallelize(original, next(_batches(recipe, job.device)), recipe.plan, **recipe.options)
    mesh, start = model.plan.mesh, time.perf_counter()
    console = Console(stderr=True, quiet=job.rank != 0, markup=False, emoji=False, highlight=False)
    console.print(
        f"Training {model.plan.subject.name} on {mesh}, {recipe.rows} x {recipe.length} tokens a step"
    )
    if not model.plan.fits:
        console.print(f"Warning: a step is predicted to take {size(model.plan.peak_memory)}, over the limit.")
    losses = list(_with_progress(_steps(model, recipe, job.device), recipe.steps, console))
    seconds = time.perf_counter() - start
    if recipe.out:
        state = mw.full_state_dict(model)
        if job.rank == 0:
            _save(original, state, recipe.tokenizer, recipe.out)
    return {
        "mesh": dict(zip(mesh.axes, mesh.shape)),
        "losses": losses,
        "step_time": seconds / recipe.steps,
        "tokens_per_second": recipe.steps * recipe.rows * recipe.length / seconds,
        "out": str(recipe.out) if recipe.out else None,
    }


def _batches(recipe: Recipe, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
    for rows in corpus.batches(recipe.tokens, recipe.rows, recipe.length, recipe.seed):
        yield {name: torch.tensor(rows, device=device) for name in ("input_ids", "labels")}


def _steps(model: Any, recipe: Recipe, device: torch.device) -> Iterator[float]:
    optimizer = _OPTIMIZERS[model.plan.options.optimizer](model.parameters(), lr=recipe.rate, fused=True)
    for step, batch in zip(range(1, recipe.steps + 1), _batches(recipe, device)):
        loss = _loss_of(model(**batch))
        loss.backward()
        norm = mw.clip_grad_norm_(model, _MAX_NORM)
        skips_overflows = model.plan.options.precision == "fp16"
        if not math.isfinite(loss.item()) or not (skips_overflows or math.isfinite(norm.item())):
            raise UsageError(f"Training diverged at step {step}, so nothing was saved. Lower --lr.")
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def _loss_of(result: Any) -> torch.Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise UsageError("The model returns no loss. Return a scalar, or a result with a `loss` in it.")
    return loss


def _with_progress(losses: Iterator[float], steps: int, console: Console) -> Iterator[float]:
    """A bar, and above it some lines that also stay in a log."""
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(True, True)
    with progress.Progress(*columns, "{task.description}", console=console, refresh_per_second=2) as bar:
        task = bar.add_task("", total=steps)
        for step, loss in enumerate(losses, start=1):
            bar.update(task, advance=1, description=f"loss {loss:.4f}")
            if step in (1, steps) or step % math.ceil(steps / _LINES_SHOWN) == 0:
                console.print(f"step {step:>{len(str(steps))}}  loss {loss:.4f}")
            yield loss


def _save(model: nn.Module, state: dict[str, Any], tokenizer: Any, out: Path) -> None:
    """Files take their places only once all are whole, so a full disk spoils no earlier model."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as draft:
            if save_pretrained := getattr(model, "save_pretrained", None):
                save_pretrained(draft, state_dict=state)
            else:
                unshared = {name: tensor.contiguous().clone() for name, tensor in state.items()}
                safetensors.torch.save_file(unshared, Path(draft, "model.safetensors"))
            tokenizer.save_pretrained(draft)
            for file in sorted(path for path in Path(draft).rglob("*") if path.is_file()):
                place = out / file.relative_to(draft)
                place.parent.mkdir(exist_ok=True)
                file.replace(place)
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(f"Cannot save the model to {out}: {error}.") from error
