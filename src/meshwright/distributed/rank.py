"""What generated code needs from the rank that it runs on."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from meshwright.distributed.collectives import Transport
from meshwright.ir.mesh import Mesh

Activity = tuple[str, bool]  # A module, and whether its ops are collectives.


@dataclass(frozen=True, eq=False)
class Rank:
    mesh: Mesh
    number: int
    device: torch.device
    transport: Transport = field(repr=False)
    # While a step is profiled, the last is told whenever an activity starts, and with None when one ends.
    stopwatches: list[Callable[[Activity | None], None]] = field(default_factory=list, repr=False)

    @functools.cached_property
    def coordinates(self) -> dict[str, int]:
        return self.mesh.coordinates(self.number)

    @property
    def home(self) -> int:
        """Its index along `pp`."""
        return self.coordinates.get("pp", 0)

    @functools.cached_property
    def peers(self) -> tuple[int, ...]:
        """The rank that stands in its place in each of the pipeline's sub-meshes."""
        return self.mesh.submesh(**{axis: i for axis, i in self.coordinates.items() if axis != "pp"}).ranks


@contextlib.contextmanager
def seeded(device: torch.device, step_seed: int, draw: int, shard: tuple[int, ...] = ()) -> Iterator[None]:
    """Give one random op its own stream: the same on replicas, and another on each shard."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    generator.manual_seed(
        int.from_bytes(hashlib.blake2b(repr((step_seed, draw, shard)).encode(), digest_size=7).digest())
    )
    try:
        yield
    finally:
        generator.set_state(state)


def neutral(shape: tuple[int, ...], dtype: torch.dtype, reduction: str, device: torch.device) -> torch.Tensor:
    """The result of an op on an empty shard, which leaves a pending reduction as it is."""
    fill: float = 0
    if reduction != "sum" and dtype == torch.bool:
        fill = reduction == "min"
    elif reduction != "sum":
        low, high = (
            (-torch.inf, torch.inf)
            if dtype.is_floating_point
            else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fill = low if reduction == "max" else high
    return torch.full(shape, fill, dtype=dtype, device=device)
