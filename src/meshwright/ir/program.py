"""Programs: immutable, single-assignment lists of ops, with repeated blocks held once as functions."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch

from meshwright.ir.fusion import Fusion
from meshwright.ir.layout import Layout
from meshwright.ir.sizes import Shape, Size
from meshwright.torch_internals import OpOverload

SCOPE = "*"  # In a function, module paths start with this in place of the caller's path.
_set = object.__setattr__
_SEQUENCES = frozenset({tuple, list, torch.Size})


class Symbolic(enum.Enum):
    """Arguments that only a running rank knows."""

    DEVICE = "device"
    RANK = "rank"  # The argument `rank` of a kernel that communicates, along the mesh axes in `axes`.


class Reshard(enum.StrEnum):
    """Ops that change a value's layout and nothing else."""

    SLICE = "slice"
    TO_PARTIAL = "to_partial"
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"

    @property
    def communicates(self) -> bool:
        return self not in _LOCAL


_LOCAL = (Reshard.SLICE, Reshard.TO_PARTIAL)


class Control(enum.StrEnum):
    WAIT = "wait"  # Gives the results of a collective that was started with `later`.


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor. Its shape is always the whole tensor's; it has a layout once the program is partitioned."""

    shape: Shape
    dtype: torch.dtype
    layout: Layout = None  # type: ignore[assignment]
    token: object = field(init=False, repr=False)  # Stands for those three in a key, and hashes much faster.

    def __post_init__(self) -> None:
        _set(self, "token", _token(self.shape, self.dtype, self.layout))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def twin(self) -> "Value":
        twin: Any = _UnfrozenValue()
        twin.shape, twin.dtype, twin.layout, twin.token = self.shape, self.dtype, self.layout, self.token
        twin.__class__ = Value
        return twin


class _UnfrozenValue:
    """A value while it is filled in. Setting a frozen one's fields takes three times as long."""

    __slots__ = Value.__slots__


@functools.lru_cache(maxsize=1 << 14)
def _token(*traits: Hashable) -> object:
    return object()


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if type(argument) in _SEQUENCES:
        return tuple([map_leaves(function, item) for item in argument])
    return function(argument)


def leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if type(argument) in (tuple, list):
            yield from leaves(argument)
        else:
            yield argument


def _values_in(arguments: Iterable[Any], found: list[Value]) -> list[Value]:
    for argument in arguments:
        if (kind := type(argument)) is Value:
            found.append(argument)
        elif kind is tuple or kind is list:
            _values_in(argument, found)
    return found


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """A call of an ATen op, one of our kernels, a `Reshard` or a `Function`."""

    target: Any
    args: Mapping[str, Any]
    outputs: tuple[Value, ...]
    module: str = ""
    slots: tuple[int, ...] | None = None  # Where the outputs lie in a returned sequence; None for a tensor.
    draws: tuple[int, ...] = ()  # The id of a random op, or the ids of those in a called function.
    extents: tuple[Size, ...] = ()  # Local sizes; a rank on which one is zero has nothing to compute.
    ranks: tuple[int, ...] = ()  # The sub-mesh on which a hint in the model's code puts it.
    fusion: Fusion | None = None  # Set by the `compile` pass.
    inputs: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        _set(self, "inputs", tuple(_values_in(self.args.values(), [])))

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def name(self) -> str:
        return target_name(self.target)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def talks(self) -> bool:
        """Whether it is a kernel that communicates, which every rank must run even on an empty shard."""
        return self.args.get("rank") is Symbolic.RANK

    @property
    def is_async(self) -> bool:
        """Whether it is a collective that only starts here. A `Control.WAIT` op then gives its results."""
        return bool(self.args.get("later"))

    @property
    def is_kept(self) -> bool:
        """Whether it is a gather whose result is kept for backward and for every later microbatch."""
        return bool(self.args.get("kept"))

    def with_args(self, target: Any = None, /, **args: Any) -> "Op":
        """The same op with some arguments changed, or another target with these arguments alone."""
        return replace(self, target=target or self.target, args=args if target else {**self.args, **args})

    def with_inputs(self, inputs: Iterable[Value], **changes: Any) -> "Op":
        """Passes spend much of their time here, so it goes round `replace` and the search for operands."""
        operands, args, count = tuple(inputs), dict(self.args), 0
        assert len(operands) == len(self.inputs), f"{self.name} has {len(self.inputs)} operands"
        for name, argument in self.args.items():
            if type(argument) is Value:
                args[name] = operands[count]
                count += 1
        if count < len(operands):
            rest = iter(operands)
            args = {
                k: map_leaves(lambda x: next(rest) if type(x) is Value else x, v)
                for k, v in self.args.items()
            }
        op: Any = _UnfrozenOp()
        op.target, op.args, op.inputs, op.outputs = self.target, args, operands, self.outputs
        op.module, op.slots, op.draws = self.module, self.slots, self.draws
        op.extents, op.ranks, op.fusion = self.extents, self.ranks, self.fusion
        for name, change in changes.items():
            setattr(op, name, change)
        op.__class__ = Op
        return op

    def with_fusion(self, fusion: Fusion) -> "Op":
        op: Any = _UnfrozenOp()
        op.target, op.args, op.inputs, op.outputs = self.target, self.args, self.inputs, self.outputs
        op.module, op.slots, op.draws = self.module, self.slots, self.draws
        op.extents, op.ranks, op.fusion = self.extents, self.ranks, fusion
        op.__class__ = Op
        return op

    def copy(
        self, renamed: dict[Value, Value], module: str, twin: Callable[[Value], Value] = Value.twin
    ) -> "Op":
        """It reads what `renamed` puts in its operands' place, and `renamed` gains its results."""
        op: Any = _UnfrozenOp()
        op.args, inputs, outputs = {**self.args}, [], []
        for name, argument in self.args.items():
            if type(argument) is Value:
                op.args[name] = operand = renamed.get(argument, argument)
                inputs.append(operand)
        if len(inputs) < len(self.inputs):
            inputs = [*map(renamed.get, self.inputs, self.inputs)]
            op.args = self.with_inputs(inputs).args
        for value in self.outputs:
            renamed[value] = result = twin(value)
            outputs.append(result)
        op.target, op.inputs, op.outputs, op.module = self.target, tuple(inputs), tuple(outputs), module
        op.slots, op.draws, op.extents, op.ranks = self.slots, self.draws, self.extents, self.ranks
        op.fusion = self.fusion
        op.__class__ = Op
        return op


class _UnfrozenOp:
    __slots__ = Op.__slots__


def target_name(target: Any) -> str:
    if isinstance(target, Function):
        return target.name
    if isinstance(target, OpOverload | enum.StrEnum):
        return str(target)
    return getattr(target, "label", None) or f"mw.{target.__name__}"


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]


class Role(enum.StrEnum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    BATCH = "batch"
    HOST = "host"  # The host's copy of the input whose key is this port's name.
    COTANGENT = "cotangent"  # The gradient of the output of the same name.
    OUTPUT = "output"
    UPDATE = "update"  # The new contents of the input whose key is this port's name.
    GRADIENT = "gradient"  # The gradient of the input whose key is this port's name.
    RECEIVED = "received"  # From the port of the same name in another stage.
    SENT = "sent"

    def key(self, name: str) -> str:
        return name if self in (Role.PARAMETER, Role.BUFFER) else f"{self}:{name}"


class StageRoute(NamedTuple):
    """From one stage to another: to a later one after forward, and to an earlier one after backward."""

    source: int
    target: int
    is_once: bool = False  # With the last microbatch alone.


@dataclass(frozen=True)
class Port:
    """A value that enters or leaves a program."""

    role: Role
    name: str
    value: Value
    route: StageRoute | None = None

    @property
    def key(self) -> str:
        return self.role.key(self.name)

    @property
    def is_backward(self) -> bool:
        if self.route is not None:
            return self.route.target < self.route.source
        return self.role in (Role.COTANGENT, Role.GRADIENT)


@dataclass(frozen=True, eq=False)
class Program:
    """One step. Backward may read any value of forward."""

    inputs: tuple[Port, ...]
    forward: tuple[Op, ...]
    backward: tuple[Op, ...]
    outputs: tuple[Port, ...]
    sizes: Mapping[sympy.Symbol, int]  # The symbols, at the example batch's values.

    @functools.cached_property
    def ops(self) -> tuple[Op, ...]:
        return self.forward + self.backward

    @property
    def functions(self) -> list[Function]:
        """In the order of their first calls."""
        return list(dict.fromkeys(op.target for op in self.ops if isinstance(op.target, Function)))

    def ports(self, *roles: Role) -> list[Port]:
        return [port for port in self.inputs + self.outputs if port.role in roles]


def live_ops(ops: Sequence[Op], needed: set[Value]) -> tuple[Op, ...]:
    """The ops that `needed` depends on. It gains their inputs."""
    live = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            live.append(op)
            needed.update(op.inputs)
    return tuple(reversed(live))


def without_dead_ops(program: Program) -> Program:
    needed = {port.value for port in program.outputs}
    backward = live_ops(program.backward, needed)
    return replace(program, forward=live_ops(program.forward, needed), backward=backward)
