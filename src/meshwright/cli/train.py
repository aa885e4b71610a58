"""`meshwright train`: check everything that can be checked, then start the ranks."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.cli import flags, output
from meshwright.errors import DataError, MeshError, UsageError

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from meshwright.cli.examples import BatchSize
    from meshwright.cli.training_loop import Recipe
    from meshwright.ir.mesh import Mesh
    from meshwright.planning.plan import Plan

_ROWS, _LENGTH, _SHORTEST = 4, 64, 16
# Adam's stable learning rate falls as a model widens.
_RATE_TIMES_WIDTH, _HIGHEST_RATE = 0.15, 1e-3
_COPIES_HELD = {"adamw": 4, "sgd": 2}  # Weights, gradients and the optimizer's state.


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a positive number, such as 1e-4.")
    return float(text)


@click.command(epilog=flags.MODEL_HELP)
@click.argument("name", metavar="MODEL")
@click.option("--data", required=True, type=click.Path(path_type=Path), help="Text or .jsonl, up to 256 MiB.")
@flags.nproc_flag
@click.option("--steps", type=flags.COUNT, default=100, metavar="N", help="Default: 100.")
@flags.batch_flags(_ROWS, _LENGTH)
@click.option(
    "--lr",
    "rate",
    type=_rate,
    metavar="RATE",
    help=f"Default: {_RATE_TIMES_WIDTH} / the hidden size, at most {_HIGHEST_RATE}.",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Default: 0.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Save the model and tokenizer.")
@click.option("--overwrite", is_flag=True, help="Let --out be a folder that already holds files.")
@flags.plan_flags
@flags.plan_file_flag
@flags.layers_flag
@flags.json_flag
def train(nproc: int | None, out: Path | None, overwrite: bool, as_json: bool, **given: Any) -> None:
    """Train MODEL, a causal language model, on a file.

    Weights are trained in fp32. A model with no tokenizer reads UTF-8 bytes. Under torchrun, drop --nproc.

    \b
    Examples:
      meshwright train tiny-llama --data README.md --nproc 2 --steps 20
      meshwright train HuggingFaceTB/SmolLM2-135M --data README.md --nproc 2 --steps 20 --out tuned/
      torchrun --nproc-per-node 8 -m meshwright train ./model --data chats.jsonl --mesh fsdp=8
    """
    from meshwright.cli import launch
    from meshwright.cli.training_loop import run_training

    ranks = launch.rank_count(nproc, default=1)
    if out:
        _check_out(out, overwrite)
    with output.chatter_to_stderr():
        recipe = _prepare(ranks, out, **given)
    report = launch.run_on_ranks(functools.partial(run_training, recipe), ranks)
    if launch.is_first_rank():
        losses = report["losses"]
        fate = f"Saved to {out}." if out else "Nothing was saved: that takes --out."
        text = f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps. {fate}"
        output.show(text, report, as_json)


def _prepare(
    ranks: int,
    out: Path | None,
    *,
    name: str,
    data: Path,
    steps: int,
    rows: int | None,
    length: int | None,
    rate: float | None,
    seed: int,
    options: dict[str, Any],
    plan_file: Path | None,
    layers: int | None,
) -> Recipe:
    from meshwright.cli import corpus
    from meshwright.cli.examples import BatchSize, token_table
    from meshwright.cli.models import find_model
    from meshwright.cli.training_loop import Recipe

    text, saved = corpus.read_text(data), flags.saved_plan(plan_file, options)
    mesh = _checked_mesh(options, saved, ranks)
    source = find_model(name, layers, "fp32")
    outline, _ = source.outline()
    if saved:
        saved.check_model(outline)
    _check_room(outline, mesh, saved.options.optimizer if saved else options.get("optimizer", "adamw"))
    tokenizer = _tokenizer_for(outline, source.home)
    size = BatchSize(rows, length, _ROWS, _LENGTH)
    rows, longest = size.rows_on(mesh), size.length_for(outline)
    tokens = corpus.tokenise(
        corpus.passages_of(text, data, tokenizer), tokenizer, steps * rows * longest, seed
    )
    vocabulary, width = token_table(outline)
    _check_tokens(tokens, data, length or min(_SHORTEST, longest), vocabulary)
    length = min(longest, len(tokens))
    _check_hints(outline, size, mesh, options)
    if source.weights is None and hasattr(source, "config"):
        output.note(f"{name} has no weights, so training starts from random ones.")
    rate = rate or min(_RATE_TIMES_WIDTH / width, _HIGHEST_RATE)
    return Recipe(source, tokenizer, tokens, rows, length, steps, rate, seed, options, saved, out)


def _check_tokens(tokens: np.ndarray, data: Path, needed: int, vocabulary: int) -> None:
    if len(tokens) < needed:
        raise DataError(
            f"{data} is too short: it has {len(tokens)} tokens, and a row needs {needed}. "
            "Add text, or lower --seq."
        )
    if tokens.max() >= vocabulary:
        raise DataError(
            f"The tokenizer gives token {tokens.max()}, and the model has only {vocabulary}. "
            "Use the tokenizer that the model was made with, or raise its vocab_size."
        )


def _check_out(out: Path, overwrite: bool) -> None:
    output.check_writable(
        out, next(place for place in (out, *out.absolute().parents) if os.path.lexists(place))
    )
    if not overwrite and out.is_dir() and any(out.iterdir()):
        raise DataError(f"{out} already holds files. Choose another --out, or pass --overwrite.")


def _checked_mesh(options: dict[str, Any], saved: Plan | None, ranks: int) -> Mesh:
    mesh = flags.mesh_of(options, saved, ranks)
    if sorted(mesh.ranks) != list(range(ranks)):
        raise MeshError(
            f"{mesh} has {len(mesh)} ranks, and this job has {ranks}. "
            f"Start that many, as with --nproc {len(mesh)}, or use a mesh of {ranks}."
        )
    return mesh


def _tokenizer_for(model: nn.Module, home: str | None) -> Any:
    from meshwright.cli import hub
    from meshwright.cli.examples import task_of

    if task_of(model) is not hub.Task.CAUSAL:
        raise UsageError(
            f"`train` takes causal language models, with input_ids and labels, and {type(model).__name__} is "
            "not one. Train it in your own loop, with mw.parallelize."
        )
    tokenizer = hub.load_tokenizer(home)
    if tokenizer is None:
        output.note("The model has no tokenizer, so each UTF-8 byte is a token.")
        return hub.byte_tokenizer()
    return tokenizer


def _check_room(outline: nn.Module, mesh: Mesh, optimizer: str) -> None:
    """A lower bound. Every rank loads the whole model before it keeps its share."""
    import psutil
    import torch

    from meshwright.cli.models import weight_bytes
    from meshwright.planning.plan_text import size

    shards = len(mesh) // (mesh.size("dp") if "dp" in mesh else 1)
    copies = 0 if torch.cuda.is_available() else _COPIES_HELD[optimizer] / shards
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", len(mesh))) * weight_bytes(outline) * max(1, copies)
    if needed > (total := psutil.virtual_memory().total):
        raise UsageError(
            f"Training takes at least {size(needed)} of this machine's memory, and it has {size(total)}. "
            "Use fewer ranks here, fsdp in place of dp in --mesh, or a smaller model."
        )


def _check_hints(outline: nn.Module, size: BatchSize, mesh: Mesh, options: dict[str, Any]) -> None:
    """Only planning finds a bad hint. It takes seconds, so a run with no hints is spared it."""
    from meshwright import api
    from meshwright.cli.examples import example_batch

    if "hints" in options:
        api.plan(outline, example_batch(outline, None, size, mesh), **{"mesh": mesh} | options)
