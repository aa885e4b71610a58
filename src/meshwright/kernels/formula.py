"""A few element-wise ops as one argument of a kernel, which applies them to tensors of any shape."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from meshwright.ir.liveness import last_reads
from meshwright.ir.program import Op, Value, target_name
from meshwright.torch_internals import OpOverload, schema


class _FormulaValue(NamedTuple):
    """An operand, or the result of a step, in the order in which they come."""

    number: int


class _FormulaOp(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    dying: tuple[int, ...]


@dataclass(frozen=True)
class Formula:
    """Formulas of the same ops are equal, so the blocks that hold them still fold."""

    steps: tuple[_FormulaOp, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, operands: Sequence[Value], ops: Sequence[Op], results: Sequence[Value]) -> "Formula":
        numbers = {value: i for i, value in enumerate((*operands, *(op.output for op in ops)))}
        steps = []
        for op, dying in zip(ops, last_reads(ops, results)):
            named = {k: _FormulaValue(numbers[v]) if type(v) is Value else v for k, v in op.args.items()}
            named |= {"device": "cpu"} if "device" in named else {}  # A scalar there suits every device.
            args, kwargs = (
                schema(op.target).unbind(named) if isinstance(op.target, OpOverload) else ([], named)
            )
            steps.append(
                _FormulaOp(
                    op.target, tuple(args), tuple(kwargs.items()), tuple(map(numbers.__getitem__, dying))
                )
            )
        return cls(tuple(steps), tuple(numbers[value] for value in results))

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        return self.interpret(operands, operator.call)

    def interpret(self, operands: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """With `apply(target, *args, **kwargs)` in place of each op."""
        held: list[Any] = list(operands)

        def read(argument: Any) -> Any:
            return held[argument.number] if type(argument) is _FormulaValue else argument

        for target, args, kwargs, dying in self.steps:
            held.append(apply(target, *map(read, args), **{name: read(given) for name, given in kwargs}))
            for number in dying:
                held[number] = None
        return [held[number] for number in self.results]

    def __repr__(self) -> str:
        def text(argument: Any) -> str:
            return f"${argument.number}" if type(argument) is _FormulaValue else str(argument)

        calls = (
            f"{target_name(s.target)}({', '.join(map(text, (*s.args, *dict(s.kwargs).values())))})"
            for s in self.steps
        )
        return f"<{'; '.join(calls)}>"
