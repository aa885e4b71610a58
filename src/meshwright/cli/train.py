"""`meshwright train`: checks all that it can in this process, and then starts the ranks."""

import functools
import math
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from meshwright.cli import flags, output
from meshwright.cli.folder_locks import FolderLocks

_ROWS, _LENGTH, _EVERY = 4, 64, 100
_FILE, _FOLDER = click.Path(path_type=Path), click.Path(file_okay=False, path_type=Path)
# Flags that would do nothing without another.
_NEEDS = {"lora_alpha": "lora", "lora_targets": "lora", "eval_every": "eval_data", "save_every": "checkpoint"}


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a positive number, such as 1e-4.")
    return float(text)


@click.command(epilog=flags.MODEL_HELP)
@click.argument("name", metavar="MODEL")
@click.option("--data", required=True, type=_FILE, help="Text or .jsonl, up to 256 MiB.")
@click.option("--eval-data", type=_FILE, help="Another such file, on which to measure the loss.")
@click.option("--eval-every", type=flags.COUNT, metavar="N", help=f"Steps. Default: {_EVERY}.")
@flags.nproc_flag
@click.option("--steps", type=flags.COUNT, default=100, metavar="N", help="Default: 100.")
@flags.batch_flags(_ROWS, _LENGTH)
@click.option("--lr", "rate", type=_positive, metavar="RATE", help=f"Default: {flags.USUAL_RATE}.")
@click.option(
    "--lr-schedule",
    type=click.Choice(["constant", "linear", "cosine"]),
    default="constant",
    help="After the warm-up. Default: constant.",
)
@click.option("--warmup", type=click.IntRange(0), default=0, metavar="N", help="Steps. Default: 0.")
@click.option("--lora", type=flags.COUNT, metavar="RANK", help="Train only LoRA adapters of this rank.")
@click.option("--lora-alpha", type=_positive, metavar="A", help="Default: twice the rank.")
@click.option("--lora-targets", metavar="NAMES", help="As in q_proj,v_proj. Default: all linear layers.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Default: 0.")
@click.option("--out", type=_FOLDER, help="Save the model, or its adapters, and the tokenizer.")
@click.option("--overwrite", is_flag=True, help="Let --out be a folder that already holds files.")
@click.option("--checkpoint", type=_FOLDER, help="Keep a checkpoint here, and resume from one that is here.")
@click.option("--save-every", type=flags.COUNT, metavar="N", help=f"Steps. Default: {_EVERY}.")
@flags.plan_flags
@flags.plan_file_flag
@flags.layers_flag
@flags.json_flag
def train(nproc: int | None, as_json: bool, **given: Any) -> None:
    """Train MODEL, a causal language model, on a file.

    Weights are trained in fp32. A model with no tokenizer reads UTF-8 bytes. Under a launcher, drop --nproc.
    With --checkpoint, the same command carries on where it stopped, on any number of ranks.
    On SIGTERM it saves after the current step, and exits with status 143.

    \b
    Examples:
      meshwright train tiny-llama --data README.md --nproc 2 --steps 20
      meshwright train HuggingFaceTB/SmolLM2-135M --data README.md --nproc 2 --steps 20 --out tuned/
      torchrun --nproc-per-node 8 --max-restarts 3 -m meshwright train ./model --data chats.jsonl \\
          --lora 16 --checkpoint run/ --out adapter/
    """
    given["checkpoint"] = given["checkpoint"] or _default_checkpoint(**given)
    for name, needed in _NEEDS.items():
        if given[name] is not None and given[needed] is None:
            raise click.UsageError(f"--{name} needs --{needed}.".replace("_", "-"))
    with FolderLocks({"--checkpoint": given["checkpoint"], "--out": given["out"]}) as locks:
        locks.take(make=False)
        from meshwright.cli import launch
        from meshwright.cli.training_loop import run_training

        ranks = launch.rank_count(nproc, default=1)
        with output.chatter_to_stderr():
            recipe = _recipe(ranks, **given)
        locks.take(make=True)  # Only now, so that a mistake in the flags leaves no folder behind.
        report = launch.run_on_ranks(functools.partial(run_training, recipe), ranks)
    if report["stopped_at"] and launch.is_launched():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The launcher sends one as soon as a rank has exited.
    if launch.is_first_rank():
        output.show(_summary(report, recipe), report, as_json)
    if report["stopped_at"]:
        sys.exit(128 + signal.SIGTERM)


def _default_checkpoint(out: Path | None, save_every: int | None, overwrite: bool, **_: Any) -> Path | None:
    """Returns `checkpoint` inside `--out`, if the run is to save there or an earlier attempt has."""
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if out is None:
        if may_restart:
            output.note("With no --checkpoint or --out, a restart begins again from the first step.")
        return None
    has_begun = not overwrite and os.path.exists(out / "checkpoint" / "run.json")
    return out / "checkpoint" if save_every or may_restart or has_begun else None


def _summary(report: dict[str, Any], recipe: Any) -> str:
    losses = report["losses"]
    if not report["stopped_at"]:
        ending = f"Saved to {recipe.out}." if recipe.out else "No model was exported: that takes --out."
    elif recipe.checkpoint:
        ending = "SIGTERM stopped the run. To resume, run the same command again."
    else:
        ending = f"SIGTERM stopped the run. To resume, add --checkpoint {recipe.out / 'checkpoint'}."
    return f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps. {ending}"


def _recipe(
    ranks: int,
    *,
    rows: int | None,
    length: int | None,
    lora: int | None,
    lora_alpha: float | None,
    lora_targets: str | None,
    eval_every: int | None,
    save_every: int | None,
    **others: Any,
) -> Any:
    """Fills in the flags' defaults, and returns the checked `TrainingJob`."""
    from meshwright.cli.examples import BatchSize
    from meshwright.cli.lora import Lora
    from meshwright.cli.training_recipe import TrainArgs, prepare

    targets = tuple((lora_targets or "").replace(",", " ").split())
    args = TrainArgs(
        size=BatchSize(rows, length, _ROWS, _LENGTH),
        lora=Lora(lora, lora_alpha or 2 * lora, targets) if lora else None,
        eval_every=eval_every or _EVERY,
        save_every=save_every or _EVERY,
        **others,
    )
    return prepare(args, ranks)
