"""Symbolic sizes: integers, or sympy expressions in the batch's sizes and a rank's coordinates."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch

from meshwright.torch_internals import PythonPrinter

Size: TypeAlias = Any  # int | sympy.Expr, always expanded, so that equal sizes compare equal
Shape: TypeAlias = tuple[Size, ...]
Bindings: TypeAlias = Mapping[sympy.Symbol, int]


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


# A microbatch's size, and where it starts in the batch.
ROWS = symbol("b")
FIRST_ROW = sympy.Symbol("o", integer=True, nonnegative=True)


def coordinate_symbol(axis: str) -> sympy.Symbol:
    """Returns the symbol for a rank's index along a mesh axis."""
    return sympy.Symbol(f"@{axis}", integer=True, nonnegative=True)


@functools.lru_cache(maxsize=1 << 14, typed=True)
def normal(size: Size) -> Size:
    """Returns a size in canonical form: expanded, and a plain `int` if it is constant."""
    if not isinstance(size, sympy.Expr):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def is_whole(number: Any) -> bool:
    """Whether this is an integer, or an expression that is known to be one."""
    return isinstance(number, int) or (isinstance(number, sympy.Expr) and bool(number.is_integer))


def product(sizes: Iterable[Size]) -> Size:
    return _product(tuple(sizes))


@functools.lru_cache(maxsize=1 << 14)
def _product(sizes: Shape) -> Size:
    return normal(math.prod(sizes))


@functools.lru_cache(maxsize=1 << 14)
def quotient(size: Size, divisor: Size) -> Size | None:
    """Returns `size / divisor`, or None unless the division is exact for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    if divisor == 0:
        return None
    ratio = sympy.cancel(size / divisor)
    return normal(ratio) if ratio.as_numer_denom()[1] == 1 else None


def divides(divisor: Size, size: Size) -> bool:
    return quotient(size, divisor) is not None


def chunk_start(size: int, parts: int, index: int) -> int:
    return min(size, -(-size // parts) * index)


def chunk_size(size: int, parts: int, index: int) -> int:
    return chunk_start(size, parts, index + 1) - chunk_start(size, parts, index)


_CHUNK_START = sympy.Function("chunk_start", integer=True)
_CHUNK_SIZE = sympy.Function("chunk_size", integer=True)


def chunk(size: Size, parts: int, index: Size) -> tuple[Size, Size]:
    """Returns the start and length of piece `index` of `torch.chunk`. The last pieces may be empty."""
    if isinstance(size, int) and size % parts == 0:
        return size // parts * index, size // parts
    if isinstance(size, int) and isinstance(index, int):
        return chunk_start(size, parts, index), chunk_size(size, parts, index)
    return _CHUNK_START(size, parts, index), _CHUNK_SIZE(size, parts, index)


class _Printer(PythonPrinter):
    """Prints a size, or a condition on sizes, as Python source."""

    def _print_Function(self, call: sympy.Function) -> str:
        return f"{call.func.__name__}({', '.join(map(self._print, call.args))})"

    def _print_Piecewise(self, choice: sympy.Piecewise) -> str:
        cases = [f"{self._print(value)} if {self._print(test)} else " for value, test in choice.args]
        return f"({''.join(cases)}None)"

    def _print_Not(self, test: sympy.Not) -> str:
        return f"(not ({self._print(test.args[0])}))"

    def _print_Relational(self, test: sympy.Rel) -> str:
        return f"(({self._print(test.lhs)}) {test.rel_op} ({self._print(test.rhs)}))"


def evaluator(expressions: Sequence[Size], symbols: Sequence[sympy.Symbol]) -> Callable[..., tuple[Any, ...]]:
    """Compiles expressions to one Python function, which takes the values of `symbols` in order."""
    renamed = {old: sympy.Symbol(f"s{i}", **old.assumptions0) for i, old in enumerate(symbols)}
    printer = _Printer()
    body = "".join(f"{printer.doprint(sympy.sympify(e).xreplace(renamed))}, " for e in expressions)
    scope = {"math": math, "torch": torch, "chunk_start": chunk_start, "chunk_size": chunk_size}
    return eval(f"lambda {', '.join(map(str, renamed.values()))}: ({body})", scope)


@functools.lru_cache(maxsize=1 << 12)
def _compiled(expression: sympy.Basic) -> tuple[tuple[sympy.Symbol, ...], Callable[..., tuple[Any, ...]]]:
    symbols = tuple(expression.free_symbols)
    return symbols, evaluator([expression], symbols)


def evaluate(size: Size, bindings: Bindings) -> Any:
    """Returns the value of a size, or of a condition on sizes, for the given values of its symbols."""
    if not isinstance(size, sympy.Basic):
        return size
    symbols, function = _compiled(size)
    return function(*(bindings[s] for s in symbols))[0]


def evaluate_shape(shape: Shape, bindings: Bindings) -> tuple[int, ...]:
    return tuple(evaluate(size, bindings) for size in shape)


def magnitude(size: Size) -> int:
    """Returns the size with every symbol set to a large number, for sorting sizes that divide one another."""
    return size if isinstance(size, int) else evaluate(size, dict.fromkeys(size.free_symbols, 1 << 20))
