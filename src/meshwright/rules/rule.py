"""`Rule`, which says how an op may be sharded, and the two functions that build one: `einsum` and `factors`.

A rule is like an einsum. Each dim of each tensor is a product of named *factors*, and a factor is sharded in
the same way wherever it appears.
"""

import enum
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from meshwright.errors import RuleError
from meshwright.ir.layout import Cuts, local_size, local_start
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import Shape, Size, product, quotient

Dim: TypeAlias = tuple[str, ...]  # Its factors, outermost first. A dim with none is never sharded.
Dims: TypeAlias = tuple[Dim, ...]
LooseDims: TypeAlias = Sequence[str | Sequence[str] | None]  # For each dim: one factor, several, or None.
Groups: TypeAlias = tuple[tuple[int, ...], ...]  # Groups of operands, by their positions in `op.inputs`.


class RuleKind(enum.Enum):
    """The broad class of an op, for the code that treats views, matmuls or attention specially."""

    VIEW = enum.auto()  # Moves no data, and its result may share memory with its operand.
    POINTWISE = enum.auto()
    OTHER = enum.auto()
    CONTRACTION = enum.auto()
    ATTENTION = enum.auto()


@dataclass(frozen=True)
class OpShard:
    """One rank's share of an op, which is what `Rule.lower` is given.

    Sizes and offsets are expressions in the rank's mesh coordinates, so that one program suits every rank.
    """

    sizes: Mapping[str, Size]
    cuts: Mapping[str, Cuts]
    mesh: Mesh
    shape: Shape  # The local shape of the first output.

    def is_cut(self, factor: str) -> bool:
        return bool(self.cuts.get(factor))

    def size(self, factor: str) -> Size:
        """Returns a factor's size on this rank."""
        return local_size(self.sizes.get(factor, 1), self.cuts.get(factor, ()), self.mesh)

    def start(self, factor: str) -> Size:
        """Returns the offset of this rank's shard of a factor, which must be in `Rule.ranged`."""
        return local_start(self.sizes[factor], self.cuts[factor], self.mesh) if self.is_cut(factor) else 0


@dataclass(frozen=True, eq=False)
class Rule:
    """How one call of an op may be sharded: the factors of each dim of its inputs and outputs.

    If a sharded factor is missing from an output, that output is partial, and `reduction` says how to combine
    it.
    """

    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    sizes: Mapping[str, Size]  # The full size of each factor.
    pinned: frozenset[str] = frozenset()  # Factors that cannot be sharded.
    ranged: frozenset[str] = frozenset()  # Factors whose shard must be one range, since its offset is used.
    # The op is linear in the operands of any one group, taken together. So those may be partial sums.
    linear: Groups = ()
    reduction: str = "sum"  # Or "max" or "min".
    kind: RuleKind = RuleKind.OTHER
    dense: bool = False  # Whether the operands must be made contiguous for its kernel.
    # Returns the op that a rank runs, if that needs another kernel or other arguments, such as local sizes.
    lower: Callable[[OpShard], Op] | None = None
    # Two factors that one axis may shard together. The kernel then communicates, as ring attention does.
    exchanged: frozenset[str] = frozenset()
    # The positions of outputs that mean something only on the rank that made them, such as the experts'
    # routes. They are never reduced or resharded, so an op that reads one must use this op's strategy.
    private: Sequence[int] = ()

    @property
    def free(self) -> list[str]:
        """The factors that may be sharded."""
        return [factor for factor in self.sizes if factor not in self.pinned]


def factors(
    op: Op,
    inputs: Sequence[LooseDims] | Mapping[str, LooseDims],
    outputs: Sequence[LooseDims],
    *,
    sizes: Mapping[str, Size] | None = None,
    pinned: Iterable[str] = (),
    ranged: Iterable[str] = (),
    **facts: Any,
) -> Rule:
    """Builds a rule from the factors of each operand's dims, and of each returned tensor's.

    `inputs` are in order, or keyed by argument name. A tensor with fewer dims than are listed takes the last
    ones, as in broadcasting, and a dim of size 1 gets no factor. Factors' sizes are inferred from the shapes,
    so give in `sizes` only those that cannot be. `facts` are further fields of `Rule`.
    """
    if isinstance(inputs, Mapping):
        inputs = [inputs[name] for name, argument in op.args.items() if isinstance(argument, Value)]
    if op.slots is not None and len(outputs) != len(op.outputs):
        outputs = [outputs[slot] for slot in op.slots]
    if (len(inputs), len(outputs)) != (len(op.inputs), len(op.outputs)):
        raise RuleError(
            f"The rule for {op.name} describes {len(inputs)} inputs and {len(outputs)} outputs, "
            f"and the op has {len(op.inputs)} and {len(op.outputs)}."
        )
    values = op.inputs + op.outputs
    operands = [_aligned(op, dims, value) for dims, value in zip([*inputs, *outputs], values)]
    known = _solve_sizes(op, operands, values, dict(sizes or {}))
    operands = [tuple(tuple(f for f in dim if known[f] != 1) for dim in dims) for dims in operands]
    used = {factor: known[factor] for dims in operands for dim in dims for factor in dim}
    empty = (factor for factor, size in used.items() if size == 0)
    fixed = frozenset(pinned).union(empty, *map(_repeated, operands))
    count = len(op.inputs)
    return Rule(tuple(operands[:count]), tuple(operands[count:]), used, fixed, frozenset(ranged), **facts)


def _repeated(dims: Dims) -> list[str]:
    """Returns the factors that appear twice in one tensor, as in a diagonal. No layout can shard those."""
    named = [factor for dim in dims for factor in dim]
    return [factor for factor in named if named.count(factor) > 1]


def _aligned(op: Op, dims: LooseDims, value: Value) -> Dims:
    """Returns the last `value.ndim` of `dims`, each as a tuple of factors. A dim of size 1 gets none."""
    if len(dims) < value.ndim:
        raise RuleError(f"The rule for {op.name} gives {len(dims)} dims to a tensor of shape {value.shape}.")
    return tuple(
        () if dim is None or size == 1 else (dim,) if isinstance(dim, str) else tuple(dim)
        for dim, size in zip(dims[len(dims) - value.ndim :], value.shape)
    )


def _solve_sizes(
    op: Op, operands: list[Dims], values: Sequence[Value], known: dict[str, Size]
) -> dict[str, Size]:
    """Adds every factor's size to `known`, and returns it. Raises if the shapes do not fit."""
    dims = [
        (dim, size) for dims, value in zip(operands, values) for dim, size in zip(dims, value.shape) if dim
    ]
    for dim, size in sorted(dims, key=lambda pair: len(pair[0])):
        unknown = [factor for factor in dim if factor not in known]
        rest = product(known[factor] for factor in dim if factor in known)
        if len(unknown) == 1 and (solved := quotient(size, rest)) is not None:
            known[unknown[0]] = solved
        elif unknown or rest != size:
            shapes = ", ".join(str(list(value.shape)) for value in values)
            raise RuleError(
                f"The rule for {op.name} cannot fit factors {dim} to size {size}, given {shapes}."
            )
    return known


def numbered(ndim: int, without: Iterable[int] = ()) -> list[str | None]:
    """Returns one factor for each dim, and None for the dims in `without`.

    The factors are numbered from the right, so that those of tensors that broadcast together match.
    """
    skipped = {dim % ndim for dim in without} if ndim else set()
    return [None if dim in skipped else f"d{ndim - 1 - dim}" for dim in range(ndim)]


def einsum(op: Op, notation: str, **options: Any) -> Rule:
    """Builds a rule from text such as `... k, n k -> ... n` or `b (h d) -> b h d`.

    `_` is a dim that is never sharded. `options` are those of `factors`.
    """
    operands = []
    for terms, values in zip(split_notation(notation, op.name), (op.inputs, op.outputs)):
        terms = terms if values or "".join(terms).strip() else []
        if len(terms) != len(values):
            raise RuleError(
                f"The rule {notation!r} lists {len(terms)} tensors where {op.name} has {len(values)}."
            )
        operands.append([_parse_term(op, term, value) for term, value in zip(terms, values)])
    return factors(op, operands[0], operands[1], **options)


def split_notation(notation: str, name: str) -> list[list[str]]:
    """Checks the notation's syntax, and returns two lists: the terms of the inputs, and of the outputs."""
    sides = [side.split(",") for side in notation.split("->")]
    terms = [term for side in sides for term in side]
    pattern = r"(?:\(\s*\w[\w\s]*\)|\.\.\.|[\w\s])*"
    if len(sides) != 2 or not all(re.fullmatch(pattern, t) and t.count("...") < 2 for t in terms):
        raise RuleError(f"The rule {notation!r} for {name} must read like 'm k, k n -> m n'.")
    return sides


def _parse_term(op: Op, term: str, value: Value) -> LooseDims:
    tokens = re.findall(r"\([^)]*\)|\.\.\.|\w+", term)
    spare = value.ndim - len(tokens) + 1
    if spare < 0 or (spare != 1 and "..." not in tokens):
        raise RuleError(
            f"The rule for {op.name} describes a tensor of shape {value.shape} as {term.strip()!r}."
        )
    dims: list[Any] = []
    for token in tokens:
        dims += [f".{i}" for i in reversed(range(spare))] if token == "..." else [_parse_dim(token)]
    return dims


def _parse_dim(token: str) -> Dim:
    return () if token == "_" else tuple(token.strip("()").split())


def each(op: Op) -> Groups:
    """Returns the `linear` groups of an op that is linear in one operand at a time, as a matmul is."""
    return tuple((position,) for position in range(len(op.inputs)))


def together(op: Op) -> Groups:
    """Returns the `linear` groups of an op that is linear in all its operands at once, as an add is.

    There are none if the op changes an operand's dtype, or works on booleans.
    """
    keeps_type = all(value.dtype == op.output.dtype != torch.bool for value in op.inputs)
    return (tuple(range(len(op.inputs))),) if keeps_type else ()


FIRST: Groups = ((0,),)  # The `linear` groups of an op that is linear in its first operand.
