"""Registers facts about ops, and looks up each op's `OpInfo`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from meshwright.ir.liveness import may_alias
from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import Shape
from meshwright.rules.op_info import OpInfo, RuleMaker, Treatment
from meshwright.rules.rule import Rule, RuleKind, factors, numbered
from meshwright.rules.strides import Extent, ResultStrides, Strided, strides_like_operand, view_of_operand
from meshwright.rules.work import LocalShape, LocalShapes, Work, look_up_work, streaming_work
from meshwright.torch_internals import OpOverload, schema, takes_symbolic_sizes

Facts = dict[str, Any]  # Values for some fields of `OpInfo`.

_FACTS: dict[Any, Facts] = {}
_OVERRIDES: dict[Any, Facts] = {}  # What users have declared, which wins over the rest.
_FACTS_BY_CLASS: dict[type, Callable[[Any], Facts]] = {}
_revision = 0

# Inductor wraps a negative index that torch would refuse, and scatters by atomic adds in no fixed order.
_INDEX_ARGUMENTS = frozenset({"index", "indices", "target"})
_UNTRACEABLE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def register(*targets: Any, **facts: Any) -> None:
    """Sets these fields of each target's `OpInfo`, and leaves its other fields as they are.

    A target is an ATen overload, one of our kernels, or a packet such as `aten.clamp` for all its overloads.
    """
    OpInfo(**facts)  # A misspelt field fails here, and not at the first look-up.
    for target in targets:
        _FACTS[target] = _FACTS.get(target, {}) | facts
    _forget_look_ups()


def rule(*targets: Any, **facts: Any) -> Callable[[RuleMaker], RuleMaker]:
    """Returns a decorator that registers a function as these ops' sharding rule, along with other `facts`.

    The function returns None for a call that it cannot describe. It must take sizes from shapes, not from
    arguments, because it is also asked about the op that a rank runs on its shards. It replaces any rule that
    these ops already have.
    """

    def decorate(maker: RuleMaker) -> RuleMaker:
        register(*targets, rule=maker, **facts)
        return maker

    return decorate


def register_class(kind: type, facts_of: Callable[[Any], Facts]) -> None:
    """Registers every target of the class `kind`. `facts_of` takes one such target and returns its facts."""
    _FACTS_BY_CLASS[kind] = facts_of
    _forget_look_ups()


def override(target: Any, **facts: Any) -> None:
    """Sets a user's facts for an op. They win over the package's, and replace the user's earlier ones."""
    _OVERRIDES[target] = facts
    _forget_look_ups()


def registered() -> list[Any]:
    """Returns the targets for which the package registers a sharding rule."""
    return [target for target, facts in _FACTS.items() if "rule" in facts]


@contextlib.contextmanager
def temporary_overrides() -> Iterator[None]:
    """A context manager that undoes, on exit, every `override` and `mw.register_rule` made inside it."""
    before = dict(_OVERRIDES)
    try:
        yield
    finally:
        _OVERRIDES.clear()
        _OVERRIDES.update(before)
        _forget_look_ups()


def revision() -> int:
    """Returns a number that changes with every registration. Caches of ops' costs put it in their keys."""
    return _revision


def _forget_look_ups() -> None:
    global _revision
    _revision += 1
    op_info.cache_clear()


@functools.cache
def op_info(target: Any) -> OpInfo:
    """Returns the record of any op's `target`. Planning asks for every op, so it is built only once."""
    facts: Facts = {}
    if may_alias(target):
        facts |= {"may_alias": True, "strides": view_of_operand}
    if isinstance(target, OpOverload):
        if torch.Tag.pointwise in target.tags:
            facts = {"rule": pointwise, "strides": strides_like_operand} | facts
        facts["treatment"] = _default_treatment(target)
        facts |= _FACTS.get(target.overloadpacket, {})
    elif type(target) in _FACTS_BY_CLASS:
        facts |= _FACTS_BY_CLASS[type(target)](target)
    return OpInfo(**facts | _FACTS.get(target, {}) | _OVERRIDES.get(target, {}))


def _default_treatment(target: OpOverload) -> Treatment | None:
    """Returns how the `compile` pass treats an op: None for users' ops, indexing ops and untraceable ops."""
    if target.namespace != "aten":
        return None
    if may_alias(target):
        return Treatment.VIEW
    if not _INDEX_ARGUMENTS.isdisjoint(schema(target).types) or any(t in target.tags for t in _UNTRACEABLE):
        return None
    if not takes_symbolic_sizes(target):
        return None
    return Treatment.ELEMENTWISE if torch.Tag.pointwise in target.tags else Treatment.LIBRARY


def rule_for(op: Op) -> Rule | None:
    """Returns the op's sharding rule, or None if it has none for this call."""
    maker = op_info(op.target).rule
    return maker(op) if maker else None


def is_matmul(op: Op) -> bool:
    """Whether the op is compute-bound. See `OpInfo.is_matmul`."""
    return op_info(op.target).is_matmul


def work_of(op: Op, inputs: Sequence[LocalShape], outputs: Sequence[LocalShape], is_strided: bool) -> Work:
    """Returns what the op runs on shards of these shapes.

    `is_strided` says that some operand is not contiguous.
    """
    info, shapes = op_info(op.target), LocalShapes(op, inputs, outputs, is_strided)
    if info.work:
        return info.work(op, shapes)
    if info.is_look_up:
        return look_up_work(shapes)
    return streaming_work(rule_for(op), shapes)


def result_strides(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    """Returns the strides of each result, and whether the results are views of the first operand."""
    return op_info(op.target).strides(op, inputs, outputs)


def pointwise(op: Op, **fields: Any) -> Rule:
    """Returns the rule of an element-wise op, with any other `fields` of `Rule`.

    Most ops are element-wise, and have only a few distinct shapes. So equal calls get the same `Rule` object,
    and share everything that is cached for it.
    """
    inputs = tuple(value.shape for value in op.inputs)
    outputs = tuple(value.shape for value in op.outputs)
    return _pointwise(op.target, inputs, outputs, tuple(fields.items()))


@functools.lru_cache(maxsize=1 << 12)
def _pointwise(
    target: Any, inputs: tuple[Shape, ...], outputs: tuple[Shape, ...], fields: tuple[Any, ...]
) -> Rule:
    operands = tuple(Value(shape, torch.float32) for shape in inputs)
    results = tuple(Value(shape, torch.float32) for shape in outputs)
    op, dims = Op(target, {"operands": operands}, results), numbered(len(outputs[0]))
    options: dict[str, Any] = {"kind": RuleKind.POINTWISE, **dict(fields)}
    return factors(op, [dims] * len(inputs), [dims] * len(outputs), **options)


def replicated(op: Op) -> Rule:
    """Returns the rule under which each rank computes all of the op, which is right for every op."""
    inputs = [[None] * value.ndim for value in op.inputs]
    outputs = [[None] * value.ndim for value in op.outputs]
    return factors(op, inputs, outputs, dense=True)
