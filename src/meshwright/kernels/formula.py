"""`Formula`: a short sequence of element-wise ops, which is passed to a kernel as one argument.

The kernel can apply it to tensors of any shape. It holds an expert's activation, or how a mask is computed.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from meshwright.ir.liveness import last_reads
from meshwright.ir.program import Op, Value, target_name
from meshwright.torch_internals import OpOverload, schema


class _FormulaValue(NamedTuple):
    """A reference to a tensor. The operands are numbered first, and then the result of each step."""

    number: int


class _FormulaOp(NamedTuple):
    """One step of a formula."""

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    freed: tuple[int, ...]  # The numbers of the tensors that no later step reads.


@dataclass(frozen=True)
class Formula:
    """Element-wise ops as a callable, which takes the operands and returns a list of results.

    Formulas of the same ops compare equal, so the blocks that hold them can still be folded.
    """

    steps: tuple[_FormulaOp, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, operands: Sequence[Value], ops: Sequence[Op], results: Sequence[Value]) -> "Formula":
        """Returns the formula that computes `results` from `operands` by running `ops` in order."""
        numbers = {value: i for i, value in enumerate((*operands, *(op.output for op in ops)))}
        steps = []
        for op, last_read in zip(ops, last_reads(ops, results)):
            named = {k: _FormulaValue(numbers[v]) if type(v) is Value else v for k, v in op.args.items()}
            if "device" in named:
                named["device"] = "cpu"  # The op makes a scalar, and a CPU scalar works with every device.
            args, kwargs = (
                schema(op.target).unbind(named) if isinstance(op.target, OpOverload) else ([], named)
            )
            freed = tuple(numbers[value] for value in last_read)
            steps.append(_FormulaOp(op.target, tuple(args), tuple(kwargs.items()), freed))
        return cls(tuple(steps), tuple(numbers[value] for value in results))

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        return self.interpret(operands, operator.call)

    def interpret(self, operands: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """Evaluates the formula, calling `apply(target, *args, **kwargs)` in place of each op."""
        held: list[Any] = list(operands)

        def read(argument: Any) -> Any:
            return held[argument.number] if type(argument) is _FormulaValue else argument

        for target, args, kwargs, freed in self.steps:
            held.append(apply(target, *map(read, args), **{name: read(given) for name, given in kwargs}))
            for number in freed:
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
