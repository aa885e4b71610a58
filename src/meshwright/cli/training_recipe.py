"""Turns the flags of `meshwright train` into a `TrainingJob`, with every check that needs no ranks."""

import math
import os
import secrets
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from meshwright import api
from meshwright.checkpoint.export import clash_in
from meshwright.checkpoint.huggingface.revisions import HubModel, pinned
from meshwright.cli import corpus, flags, hub, output
from meshwright.cli.examples import BatchSize, example_batch, task_of, token_table
from meshwright.cli.folder_locks import LOCK
from meshwright.cli.lora import Lora
from meshwright.cli.models import Source, find_model, weight_bytes
from meshwright.cli.resuming import RunRecord, has_state, read_hub_model
from meshwright.cli.training_loop import Rates, TrainingJob
from meshwright.cost.parameters import OPTIMIZERS, Precision, parameter_bytes
from meshwright.distributed.job import Job
from meshwright.distributed.launchers import current_launch
from meshwright.errors import DataError, MeshError, UsageError
from meshwright.formatting import size
from meshwright.ir.mesh import Mesh
from meshwright.report.plan import Plan

_SHORTEST = 16  # The fewest tokens that the data may have, without --seq.
_EVALUATED_BATCHES = 50
# The options that a run keeps when it resumes on a number of ranks that its mesh does not fit.
_FOR_ANY_MESH = ("precision", "optimizer", "rng", "recompute", "memory_limit", "microbatches", "compile")


@dataclass(frozen=True)
class TrainArgs:
    """The flags of `meshwright train`."""

    name: str
    data: Path
    eval_data: Path | None
    eval_every: int
    steps: int
    size: BatchSize
    rate: float | None
    lr_schedule: str
    warmup: int
    lora: Lora | None
    seed: int
    out: Path | None
    overwrite: bool
    checkpoint: Path | None
    save_every: int
    options: dict[str, Any]
    plan_file: Path | None
    layers: int | None


def prepare(args: TrainArgs, ranks: int) -> TrainingJob:
    """Reads and checks the folders, options, model and data, and returns the job for `ranks` ranks.

    A mistake is thus reported once, before any rank starts or any weights are loaded.
    """
    earlier = _check_folders(args)
    text, options = corpus.read_text(args.data), args.options
    saved = flags.saved_plan(args.plan_file, options)
    ranks_of_flags = ranks
    if earlier and not _mesh_fits(options, saved, ranks) and _mesh_fits(options, saved, earlier.ranks):
        output.note(f"The run began on {earlier.ranks} ranks and now has {ranks}, so it is planned again.")
        ranks_of_flags = earlier.ranks
        chosen = vars(saved.options) if saved else options
        options = {name: chosen[name] for name in _FOR_ANY_MESH if name in chosen}
        saved = None
    if earlier and not saved and args.checkpoint and has_state(args.checkpoint):
        options = earlier.resumed_options(options)
    mesh = _checked_mesh(options, saved, ranks)

    source = find_model(args.name, args.layers, "fp32", lambda repo: _hub_model(repo, args.checkpoint))
    base, _ = source.outline()
    tokenizer = _tokenizer_for(base, source.home)
    vocabulary, width = token_table(base)
    asked = args.size
    rows, longest = asked.rows_on(mesh), asked.length_for(base)
    if earlier and args.checkpoint and has_state(args.checkpoint):
        rows = asked.rows or earlier.rows  # The default depends on the number of ranks.
    example = example_batch(base, None, replace(asked, rows=rows), mesh)
    outline = args.lora.added_to(base) if args.lora else base
    if saved:
        saved.check_model(outline)
    _check_memory(source, outline, mesh, "mesh" in options or bool(saved), _optimizer_of(options, saved))

    wanted = corpus.tokens_for(args.steps * rows, longest)
    tokens = corpus.tokenise(corpus.passages_of(text, args.data, tokenizer), tokenizer, wanted, args.seed)
    _check_tokens(tokens, args.data, asked.length or min(_SHORTEST, longest), vocabulary)
    record = _record(args, text, earlier, ranks_of_flags, rows, min(longest, len(tokens)))
    held_out = _held_out(args.eval_data, tokenizer, record, vocabulary) if args.eval_data else None

    if "hints" in options:  # Only planning finds a bad hint. It takes seconds, so other runs skip it.
        api.plan(outline, example, **{"mesh": mesh} | options)
    if source.weights is None and hasattr(source, "config"):
        output.note(f"{args.name} has no weights, so training starts from random ones.")
    return TrainingJob(
        source=source,
        lora=args.lora,
        tokenizer=tokenizer,
        tokens=tokens,
        held_out=held_out,
        record=record,
        steps=args.steps,
        rates=Rates(args.rate or flags.usual_rate(width), args.lr_schedule, args.warmup),
        seed=args.seed,
        options=options,
        plan=saved,
        out=args.out,
        checkpoint=args.checkpoint,
        save_every=args.save_every,
        eval_every=args.eval_every,
    )


def _hub_model(repo: str, checkpoint: Path | None) -> hub.Location:
    """Returns the hub model at the commit that the run began with, or else at rank 0's latest."""
    if checkpoint and has_state(checkpoint) and (kept := read_hub_model(checkpoint)) and kept.repo == repo:
        return kept
    found = pinned(repo, Job.join()) if current_launch().launcher else None
    return found if isinstance(found, HubModel) else HubModel.latest(repo)


def _check_folders(args: TrainArgs) -> RunRecord | None:
    """Checks `--out` and `--checkpoint`, and returns the record of an earlier attempt, if there is one.

    `--out` may hold files if that attempt wrote them.
    """
    out, checkpoint = args.out, args.checkpoint
    for flag, folder in (("--out", out), ("--checkpoint", checkpoint)):
        if folder:
            nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
            output.check_writable(folder, nearest, flag)
    earlier = RunRecord.read(checkpoint) if checkpoint else None
    is_ours = out and earlier and earlier.out == str(out.resolve())
    if out and out.is_dir() and not (args.overwrite or is_ours):
        others = (entry.resolve() for entry in out.iterdir() if entry.name != LOCK)
        if any(not (checkpoint and checkpoint.resolve() == entry) for entry in others):
            raise DataError(f"{out} already holds files. Choose another --out, or pass --overwrite.")
    if out and (clash := clash_in(out, as_adapters=bool(args.lora))):
        raise DataError(clash)
    return earlier


def _record(
    args: TrainArgs, text: str, earlier: RunRecord | None, ranks: int, rows: int, length: int
) -> RunRecord:
    """Returns this run's record. Raises if the checkpoint to resume belongs to another run."""
    lora, contents = args.lora, text.encode()
    fixed = {
        "MODEL": os.path.normpath(args.name),
        "--layers": args.layers,
        "--data": f"{len(contents)} bytes with the checksum {zlib.crc32(contents):08x}",
        "--seed": args.seed,
        "--lora": lora and lora.rank,
        "--lora-alpha": lora and lora.alpha,
        "--lora-targets": lora and ",".join(sorted(lora.targets)),
    }
    out = str(args.out.resolve()) if args.out else None
    record = RunRecord(ranks=ranks, rows=rows, length=length, out=out, fixed=fixed, id=secrets.token_hex(8))
    if earlier and args.checkpoint and has_state(args.checkpoint):
        record.check_continues(earlier, args.checkpoint)
        record.id = earlier.id
    return record


def _held_out(path: Path, tokenizer: Any, record: RunRecord, vocabulary: int) -> np.ndarray:
    """Returns the evaluation tokens, as rows of one length so that all count equally.

    They do not depend on `--seed`.
    """
    wanted = _EVALUATED_BATCHES * record.rows * record.length
    passages = corpus.passages_of(corpus.read_text(path, "--eval-data"), path, tokenizer)
    tokens = corpus.tokenise(passages, tokenizer, wanted, seed=0)[:wanted]
    _check_tokens(tokens, path, 2, vocabulary)
    length = min(record.length, len(tokens))
    return tokens[: len(tokens) // length * length].reshape(-1, length).astype(np.int64)


def _check_tokens(tokens: np.ndarray, data: Path, needed: int, vocabulary: int) -> None:
    """Raises if there are fewer than `needed` tokens, or one is outside the model's vocabulary."""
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


def _mesh_fits(options: dict[str, Any], saved: Plan | None, ranks: int) -> bool:
    """Whether the mesh that the flags ask for has exactly this many ranks."""
    return sorted(flags.mesh_of(options, saved, ranks).ranks) == list(range(ranks))


def _checked_mesh(options: dict[str, Any], saved: Plan | None, ranks: int) -> Mesh:
    mesh = flags.mesh_of(options, saved, ranks)
    if not _mesh_fits(options, saved, ranks):
        raise MeshError(
            f"{mesh} has {len(mesh)} ranks, and this job has {ranks}. "
            f"Start that many, as with --nproc {len(mesh)}, or use a mesh of {ranks}."
        )
    return mesh


def _optimizer_of(options: dict[str, Any], saved: Plan | None) -> str:
    return saved.options.optimizer if saved else options.get("optimizer", "adamw")


def _tokenizer_for(model: nn.Module, home: hub.Location | None) -> Any:
    """Returns the model's tokenizer, or else one of bytes. Raises unless it is a causal language model."""
    if task_of(model) is not hub.HubTask.CAUSAL:
        raise UsageError(
            f"`train` takes causal language models, with input_ids and labels, and {type(model).__name__} is "
            "not one. Train it in your own loop, with mw.parallelize."
        )
    tokenizer = hub.load_tokenizer(home)
    if tokenizer is None:
        output.note("The model has no tokenizer, so each UTF-8 byte is a token.")
        return hub.byte_tokenizer()
    return tokenizer


def _check_memory(
    source: Source, outline: nn.Module, mesh: Mesh, is_mesh_given: bool, optimizer: str
) -> None:
    """Raises if a lower bound on what this machine's ranks hold exceeds its memory."""
    shards = len(mesh) // (mesh.size("dp") if is_mesh_given and "dp" in mesh else 1)
    state = 0.0
    for parameter in outline.parameters():
        if parameter.requires_grad:
            per_element = parameter_bytes(Precision.of(parameter.dtype), OPTIMIZERS[optimizer])
            state += parameter.numel() * per_element.model_state
        else:  # A frozen weight may be kept in 16 bits.
            state += parameter.nbytes / 2
    training_bytes = 0 if torch.cuda.is_available() else state / shards
    loading_bytes = 0 if source.is_lazy else weight_bytes(outline)
    per_rank = max(training_bytes, loading_bytes)
    needed = math.ceil((current_launch().local_size or len(mesh)) * per_rank)
    if needed > (total := psutil.virtual_memory().total):
        raise UsageError(
            f"Training takes at least {size(needed)} of this machine's memory, and it has {size(total)}. "
            "Use more machines, fsdp in place of dp in --mesh, --lora, or a smaller model."
        )
