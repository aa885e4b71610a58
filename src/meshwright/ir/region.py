"""Several ops as one callable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meshwright.ir.program import Op


@dataclass(frozen=True, eq=False)
class Region:
    """A run of ops that has become one callable, which is priced as those ops."""

    function: Callable[..., Sequence[Tensor]]
    ops: tuple[Op, ...]

    __name__ = "region"

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        seen = {x.untyped_storage().data_ptr() for x in operands if isinstance(x, Tensor)}
        results = []
        for result in self.function(*operands):  # The program takes each result for new memory.
            results.append(result.clone() if result.untyped_storage().data_ptr() in seen else result)
            seen.add(results[-1].untyped_storage().data_ptr())
        return results
