"""An op target that runs several ops as one callable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meshwright.ir.program import Op


@dataclass(frozen=True, eq=False)
class Region:
    """A callable that replaces a run of ops. The cost model still prices it as those `ops`."""

    function: Callable[..., Sequence[Tensor]]
    ops: tuple[Op, ...]

    __name__ = "region"

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        seen = {x.untyped_storage().data_ptr() for x in operands if isinstance(x, Tensor)}
        results = []
        for result in self.function(*operands):  # The program assumes that no result is an alias.
            results.append(result.clone() if result.untyped_storage().data_ptr() in seen else result)
            seen.add(results[-1].untyped_storage().data_ptr())
        return results
