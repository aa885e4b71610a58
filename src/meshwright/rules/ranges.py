"""Works out which values cannot be infinite or zero, so that partial sums pass only where that is exact.

A product is linear in a partial sum only if its other factor is finite, and a quotient only if its divisor is
not zero. Otherwise terms of both signs give NaN, where one device gives infinity. Parameters and incoming
gradients are taken to be finite, and sums and products not to overflow.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from meshwright.ir.primitives import cast
from meshwright.ir.program import Function, Op, Program, Role, Value
from meshwright.kernels.batch_norm import batch_normalize
from meshwright.kernels.rms_norm import rms_normalize
from meshwright.rules.registry import op_info, rule_for
from meshwright.rules.rule import Groups, Rule, RuleKind
from meshwright.torch_internals import ToFloat

aten = torch.ops.aten

_HUGE = 1e30  # Masks hold the lowest float in place of -inf, and a product with it overflows.


class Range(enum.IntFlag):
    """What is known of every element of a value, NaN aside."""

    UNKNOWN = 0
    FINITE = 1
    NONNEGATIVE = 2
    NONZERO = 4
    POSITIVE = NONNEGATIVE | NONZERO


def _ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


# Finite for any operands. A norm of infinity is NaN.
_BOUNDED = _ops(
    "sin cos tanh sigmoid erf sign sgn histc _softmax _safe_softmax native_layer_norm native_group_norm"
) | {rms_normalize, batch_normalize}
# Finite for finite operands. So are matmuls, and every op with a linear rule.
_WITHOUT_POLES = _ops(
    "add sub rsub abs sqrt relu leaky_relu gelu silu softplus where masked_fill clamp clamp_min clamp_max "
    "maximum minimum amax amin max topk sort cumsum full arange rand randn bernoulli"
)


def exact_rules(program: Program) -> dict[Op, Rule | None]:
    """Returns the rule of each op of a folded program, less the `linear` groups that might give NaN."""
    rules = {op: rule_for(op) for function in program.functions for op in function.ops}
    exact = dict(rules)

    @functools.cache
    def results(function: Function, arguments: tuple[Range, ...]) -> list[Range]:
        body = _Body(dict(zip(function.inputs, arguments)), rules)
        for op in function.ops:
            body.add(op)
            if (rule := exact[op]) and (groups := body.exact_groups(op, rule.linear)) != rule.linear:
                exact[op] = _with_linear(rule, groups)
        return [body.of(value) for value in function.outputs]

    known = {
        port.value: Range.FINITE if port.role in (Role.PARAMETER, Role.COTANGENT) else _of_type(port.value)
        for port in program.inputs
    }
    for call in program.ops:
        known.update(zip(call.outputs, results(call.target, tuple(known[value] for value in call.inputs))))
    return exact


@functools.lru_cache(maxsize=1 << 12)
def _with_linear(rule: Rule, groups: Groups) -> Rule:
    return replace(rule, linear=groups)


def _of_type(value: Value) -> Range:
    if value.dtype == torch.bool:
        return Range.FINITE | Range.NONNEGATIVE
    return Range.UNKNOWN if value.dtype.is_floating_point or value.dtype.is_complex else Range.FINITE


def _of_number(number: Any) -> Range:
    """Returns the range of a Python number or a symbolic size."""
    if isinstance(number, sympy.Basic):
        number = number.replace(ToFloat, lambda size: size)
        return _range(True, number.is_nonnegative, number.is_zero is False)
    return _range(abs(number) < _HUGE, not isinstance(number, complex) and number >= 0, number != 0)


def _range(finite: Any, nonnegative: Any = False, nonzero: Any = False) -> Range:
    return Range(bool(finite) | bool(nonnegative) << 1 | bool(nonzero) << 2)


class _Body:
    """The ranges of one function's values, for given ranges of its inputs."""

    def __init__(self, ranges: dict[Value, Range], rules: Mapping[Op, Rule | None]) -> None:
        self._ranges, self._rules = ranges, rules
        self._makers: dict[Value, Op] = {}

    def of(self, operand: Any) -> Range:
        """Returns the range of a value or a number."""
        return self._ranges[operand] if isinstance(operand, Value) else _of_number(operand)

    def add(self, op: Op) -> None:
        """Works out the ranges of an op's results."""
        signs = _SIGNS.get(op.target)
        is_real = not any(value.dtype.is_complex for value in op.inputs + op.outputs)
        if self._only_copies(op):
            found = self.of(op.inputs[0])
        else:
            found = _range(self._is_finite(op)) | (signs(self, op) if signs and is_real else Range.UNKNOWN)
        for value in op.outputs:
            self._ranges[value], self._makers[value] = found | _of_type(value), op

    def exact_groups(self, op: Op, groups: Groups) -> Groups:
        """Returns those of the op's linear groups whose terms cannot become infinite in it."""
        if groups and op.target in _DIVISIONS:
            return groups if Range.NONZERO in self.of(op["other"]) or self._is_mean_of_counted(op) else ()
        return tuple(
            group
            for group in groups
            if self._are_finite(op, [value for i, value in enumerate(op.inputs) if i not in group])
        )

    def _are_finite(self, op: Op, operands: Sequence[Value]) -> bool:
        """Whether these operands are finite, and the op's numbers too."""
        numbers = [given for given in op.args.values() if isinstance(given, (float, complex))]
        return all(Range.FINITE in self.of(operand) for operand in (*operands, *numbers))

    def _is_finite(self, op: Op) -> bool:
        family, info, rule = (
            getattr(op.target, "overloadpacket", op.target),
            op_info(op.target),
            self._rules[op],
        )
        if family in _BOUNDED:
            return True
        if op.target in _DIVISIONS:
            return Range.FINITE in self.of(op["self"]) and Range.NONZERO in self.of(op["other"])
        if info.is_attention:
            return self._are_finite(op, op.inputs[:3])  # The mask comes after those.
        has_no_pole = (
            family in _WITHOUT_POLES or op.target is cast or info.is_matmul or (rule and rule.linear)
        )
        return bool(has_no_pole) and self._are_finite(op, op.inputs)

    def _only_copies(self, op: Op) -> bool:
        """Whether the op is a view or an upcast. A sum over microbatches counts, since it keeps signs."""
        if op.target is cast:
            return (
                torch.promote_types(op["x"].dtype, op["dtype"]) == op["dtype"] and not op["dtype"].is_complex
            )
        rule = self._rules[op]
        return rule is not None and rule.kind is RuleKind.VIEW and len(op.inputs) == 1

    def _source(self, value: Any, target: Any) -> Op | None:
        """Returns the op behind a value and any views or upcasts of it, if that is a call of `target`."""
        op = self._makers.get(value) if isinstance(value, Value) else None
        if op is not None and self._only_copies(op):
            return self._source(op.inputs[0], target)
        return op if op is not None and op.target is target else None

    def maker(self, value: Any, target: Any) -> Op | None:
        """Returns the op that makes this very value, if that is a call of `target`."""
        op = self._makers.get(value)
        return op if op is not None and op.target is target else None

    def _is_mean_of_counted(self, op: Op) -> bool:
        """Whether the op is `x.masked_fill(~counted, 0).sum() / counted.sum()`, as a mean over labels is.

        Where that count is zero, so is every term, and one device gives NaN too.
        """
        total, count = (self._source(op[name], aten.sum.dim_IntList) for name in ("self", "other"))
        if not total or not count or total.output.ndim or count.output.ndim:
            return False
        masked = self._source(total["self"], aten.masked_fill.Scalar)
        skipped = masked and masked["value"] == 0 and self._source(masked["mask"], aten.bitwise_not.default)
        return bool(skipped and skipped["self"] is count["self"])


def _of_add(body: _Body, op: Op) -> Range:
    left, right, alpha = (body.of(op[name]) for name in ("self", "other", "alpha"))
    if Range.NONNEGATIVE in left & right and Range.POSITIVE in alpha:
        return (left | right) & Range.POSITIVE
    return Range.UNKNOWN


def _of_product(body: _Body, op: Op) -> Range:
    is_square = op["self"] is op["other"]
    return body.of(op["self"]) & body.of(op["other"]) & Range.POSITIVE | _range(False, is_square)


def _of_quotient(body: _Body, op: Op) -> Range:
    top, bottom = body.of(op["self"]), body.of(op["other"])
    return top & bottom & (Range.POSITIVE if Range.FINITE in bottom else Range.NONNEGATIVE)


def _of_power(body: _Body, base: Value, exponent: Any) -> Range:
    if not isinstance(exponent, (int, float)):
        return Range.UNKNOWN
    known = body.of(base)
    is_finite, is_nonzero = Range.FINITE in known, Range.NONZERO in known
    if exponent < 0:
        is_finite, is_nonzero = is_nonzero, is_finite
    return _range(is_finite, Range.NONNEGATIVE in known or exponent % 2 == 0, is_nonzero)


def _of_sum(body: _Body, op: Op) -> Range:
    """A sum of the largest probabilities is positive. A router divides by it."""
    largest = body.maker(op["self"], aten.topk.default)
    if largest and largest["largest"] and largest["k"] and op["self"] is largest.output:
        softmax, ndim = body.maker(largest["self"], aten._softmax.default), op["self"].ndim or 1
        if softmax and len({dim % ndim for dim in (softmax["dim"], largest["dim"], *(op["dim"] or ()))}) == 1:
            return Range.POSITIVE
    known = body.of(op["self"])
    has_terms = all(size != 0 for size in op["self"].shape)
    return _range(False, Range.NONNEGATIVE in known, Range.POSITIVE in known and has_terms)


def _of_clamp(body: _Body, op: Op) -> Range:
    floor = Range.UNKNOWN if op["min"] is None or op.args.get("max") is not None else body.of(op["min"])
    return floor & Range.POSITIVE if Range.NONNEGATIVE in floor else Range.UNKNOWN


_DIVISIONS = (aten.div.Tensor, aten.div.Scalar)
# What is known of the real results of these ops, beyond what `_Body._is_finite` finds.
_SIGNS: dict[Any, Callable[[_Body, Op], Range]] = {
    aten.add.Tensor: _of_add,
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _of_product),
    **dict.fromkeys(_DIVISIONS, _of_quotient),
    aten.pow.Tensor_Scalar: lambda body, op: _of_power(body, op["self"], op["exponent"]),
    aten.sqrt.default: lambda body, op: _of_power(body, op["self"], 0.5),
    aten.rsqrt.default: lambda body, op: _of_power(body, op["self"], -0.5),
    aten.reciprocal.default: lambda body, op: _of_power(body, op["self"], -1),
    aten.sum.dim_IntList: _of_sum,
    **dict.fromkeys((aten.clamp.default, aten.clamp_min.default), _of_clamp),
    **dict.fromkeys((aten.abs.default, aten.relu.default), lambda body, op: Range.NONNEGATIVE),
    aten.full.default: lambda body, op: body.of(op["fill_value"]),
}
