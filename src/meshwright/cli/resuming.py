"""The folder of `train --checkpoint`: a checkpoint, and a record of the run that it belongs to."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

import pydantic

from meshwright.checkpoint.huggingface.revisions import HubModel
from meshwright.compiler.options import Options
from meshwright.errors import CheckpointError
from meshwright.files import write_atomically, write_whole
from meshwright.passes import STANDARD
from meshwright.passes.base import as_pass
from meshwright.passes.compile import Compile
from meshwright.passes.keep_gathered import KeepGathered
from meshwright.plans.file import as_released, pass_entry

_RECORD, _STATE = "run.json", "latest"
_HUB_MODEL = "hub.json"
_PASSES_OF_VERSION_1 = ("simplify", "bucket", "overlap", "fuse_loss", "fuse_attention", "fuse_bias")


class RunRecord(pydantic.BaseModel):
    version: Literal[1, 2, 3, 4] = 4
    ranks: int  # Those that the flags were written for, however often the job has been planned again.
    rows: int
    length: int
    out: str | None
    fixed: dict[str, Any]  # What a resumed run may not change, by its flag.
    # The passes and their options, once planning has decided on `compile`. Version 1 lacks them.
    passes: list[dict[str, Any]] | None = None
    id: str | None = None  # Drawn when the run begins. A run that began before version 3 has none.
    # A run that began before version 4 goes on reading only its last file, and a CSV as plain text.
    reads_as_released: bool = False

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        try:
            record = cls.model_validate_json((folder / _RECORD).read_bytes())
        except (OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not has_state(folder):
                return None
            raise CheckpointError(
                f"{folder / _RECORD} is missing, damaged or of a newer release. Choose another --checkpoint."
            ) from error
        return record.model_copy(update={"reads_as_released": True}) if record.version < 4 else record

    def write(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / _RECORD, self.model_dump_json(indent=1).encode(), durable=True)
        except OSError as error:
            raise CheckpointError(f"Cannot write to {folder}: {error.strerror}.") from error

    def with_passes_of(self, options: Options) -> "RunRecord":
        """Returns the record with a plan's passes, less those that suit only its mesh, which may change."""
        passes = [pass_entry(each) for each in options.passes.passes if not isinstance(each, KeepGathered)]
        return self.model_copy(update={"passes": passes})

    def resumed_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the flags' options with this run's passes, so that it goes on rounding as it began."""
        if self.version == 1:
            return given | {"passes": list(map(as_released, given.get("passes", _PASSES_OF_VERSION_1)))}
        if "passes" in given or self.passes is None:
            return given
        unfused = [each for each in self.passes if each.get("name") != Compile.name]
        if unfused == [pass_entry(as_pass(name)) for name in STANDARD]:
            # With no list of passes, the search stays free to keep weights gathered, as it was at first.
            return {"compile": len(unfused) < len(self.passes)} | given
        return given | {"passes": unfused if "compile" in given else self.passes}

    def identity(self) -> dict[str, Any]:
        """Returns what each of the run's checkpoints stores, to tell it from another run's."""
        return {"id": self.id, **self.fixed, "--batch": self.rows, "--seq": self.length}

    def check_owns(self, identity: dict[str, Any] | None, folder: Path) -> None:
        """Raises unless the checkpoint that stores `identity` is this run's. Older releases stored none."""
        if identity != self.identity() and (identity is not None or self.id is not None):
            raise CheckpointError(
                f"{state_in(folder)} was not saved by the run that {folder / _RECORD} describes. Put back "
                f"the {_RECORD} that belongs to it, or choose another --checkpoint to start afresh."
            )

    def check_continues(self, earlier: "RunRecord", folder: Path) -> None:
        now, then = ({**x.fixed, "--batch": x.rows, "--seq": x.length} for x in (self, earlier))
        for flag in sorted(now | then, key=lambda flag: flag != "--task"):  # A task changes other settings.
            was, has = (x.get(flag, "text" if flag == "--task" else None) for x in (then, now))
            if has != was:
                raise CheckpointError(
                    f"{folder} holds another run: {flag} was {was}, and is now {has}. "
                    "Give the same to resume it, or choose another --checkpoint to start afresh."
                )


def keep_hub_model(folder: Path, model: HubModel) -> None:
    """Stores the model's commit, so that a resumed run reads the same config and tokenizer."""
    write_whole(json.dumps(dataclasses.asdict(model)), folder / _HUB_MODEL, "the model's commit")


def read_hub_model(folder: Path) -> HubModel | None:
    try:
        return pydantic.TypeAdapter(HubModel).validate_json((folder / _HUB_MODEL).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{folder / _HUB_MODEL} is damaged. Delete it, to resume with the model's latest commit."
        ) from error


def state_in(folder: Path) -> Path:
    return folder / _STATE


def has_state(folder: Path) -> bool:
    """Whether there is a checkpoint to resume. `mw.save` makes the path only once it can be loaded."""
    return state_in(folder).exists()
