"""What a pass is, what it works on, and what passes tell one another."""

import difflib
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import pydantic
import torch

from meshwright.cluster import Cluster
from meshwright.cost.pricing import Pricer
from meshwright.errors import PassError
from meshwright.ir.accumulation import MicrobatchSplit
from meshwright.ir.mesh import Mesh
from meshwright.ir.printing import format_program
from meshwright.ir.program import Op, Program, Value

UNLIMITED = 1 << 60  # As a memory limit.


class NotApplicable(Exception):
    """Raised with the reason by a pass that learns only while it runs that it has nothing to do."""


class Kind(enum.StrEnum):
    COMMUNICATION = "communication"
    COMPUTATION = "computation"
    PARALLELISM = "parallelism"
    FUSION = "fusion"


@dataclass(frozen=True)
class Programs:
    """What each rank runs. `setup` turns each whole parameter, as it was loaded, into what `step` reads."""

    step: Program
    setup: Program

    def __str__(self) -> str:
        return f"# setup\n{format_program(self.setup)}\n# step\n{format_program(self.step)}"


@dataclass
class Context:
    """Give one context to several managers, and each knows what the others did."""

    mesh: Mesh
    cluster: Cluster
    memory_limit: int
    optimizer: str = "adamw"
    whole_draws: bool = False  # Whether random ops draw the whole tensor.
    loss: str | None = None  # The name of the output that is the loss.
    rows: Any = 1  # The batch size, as the program has it.
    block_of: Callable[[Op], str] = lambda op: ""  # The repeated block in which an op lies, if any.
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # The step's, by name.
    renamed: dict[Value, Value] = field(default_factory=dict)  # What `prepare` has made of captured values.
    applied: list["Pass"] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # Reasons, by name.
    facts: dict[str, Any] = field(default_factory=dict)  # For users' passes to tell one another things.
    chosen: Sequence["Pass"] = ()  # Those that the running manager has put in order.
    trained: frozenset[str] | None = None  # The parameters that were trainable when the model was set up.
    microbatch_split: MicrobatchSplit | None = None
    sharded_gradient_axes: tuple[str, ...] = ()  # ZeRO-2 scatters each microbatch's gradients over these.

    def pricer(self, program: Program) -> Pricer:
        return Pricer(program, self.mesh, self.cluster, self.cluster.device(self.mesh.ranks[0]))


class Pass(pydantic.BaseModel):
    """Subclass it: set `name` and `kind`, declare options as typed fields, and write `run`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    name: ClassVar[str]
    kind: ClassVar[Kind]
    conflicts: ClassVar[frozenset[str]] = frozenset()  # Passes that cannot run with this one.
    runs_before: ClassVar[frozenset[str]] = frozenset()  # Passes that must not come earlier.
    may_precede: ClassVar[frozenset[str] | None] = None  # If given, the only passes that may come later.
    may_follow: ClassVar[frozenset[str] | None] = None  # If given, the only passes that may come earlier.
    fusion_order: ClassVar[int] = 100  # Fusions come last, the lowest of these first.

    def prepare(self, captured: Program, context: Context) -> Program:
        """Rewrite the one-device program, before any layout is chosen."""
        return captured

    def why_not(self, programs: Programs, context: Context) -> str | None:
        """The reason for which the pass does not apply, if there is one."""
        return None

    def run(self, programs: Programs, context: Context) -> Programs:
        """Rewrite the ranks' programs. A pass that only prepares leaves them as they are."""
        return programs


PassType = TypeVar("PassType", bound=type[Pass])
_REGISTERED: dict[str, type[Pass]] = {}


def register(cls: PassType) -> PassType:
    """Make a pass known by its name, to `passes=[...]`, `create` and saved plans."""
    if not (
        isinstance(cls, type) and issubclass(cls, Pass) and hasattr(cls, "name") and hasattr(cls, "kind")
    ):
        raise PassError(f"{cls!r} must be a subclass of Pass that sets name and kind.")
    other = _REGISTERED.get(cls.name, cls)
    if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
        raise PassError(f"The name {cls.name!r} belongs to {other.__qualname__}. Give the new pass another.")
    _REGISTERED[cls.name] = cls
    return cls


def create(name: str, /, **options: Any) -> Pass:
    if name not in _REGISTERED:
        near = ", ".join(difflib.get_close_matches(name, _REGISTERED, cutoff=0))
        raise PassError(f"No pass is registered as {name!r}. The nearest names are {near}.")
    try:
        return _REGISTERED[name](**options)
    except pydantic.ValidationError as error:
        first, known = error.errors()[0], ", ".join(_REGISTERED[name].model_fields) or "none"
        place = ".".join(map(str, first["loc"]))
        raise PassError(
            f"Option {place!r} of pass {name!r}: {first['msg']}. Its options are {known}."
        ) from None


def as_pass(entry: Any) -> Pass:
    """From a pass, its name, or a mapping of its `name` and options."""
    if isinstance(entry, Pass):
        return entry
    if isinstance(entry, str):
        return create(entry)
    if isinstance(entry, Mapping) and isinstance(entry.get("name"), str):
        return create(entry["name"], **{key: value for key, value in entry.items() if key != "name"})
    raise PassError(f"{entry!r} is no pass. Give a registered name, or an instance of a subclass of Pass.")
