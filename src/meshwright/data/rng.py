"""The random state behind an epoch's order, which all ranks must share and a resumed run must restore."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def global_states() -> list[Any]:
    """Returns the states of the global generators of torch, Python and NumPy."""
    return [torch.get_rng_state(), random.getstate(), np.random.get_state()]


def _set_global_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


@contextlib.contextmanager
def borrowed(states: list[Any] | None = None) -> Iterator[None]:
    """Restores the global generators on exit. Inside, they start from `states` if those are given."""
    own = global_states()
    try:
        if states is not None:
            _set_global_states(states)
        yield
    finally:
        _set_global_states(own)


def reseed(*place: int) -> None:
    """Seeds the global generators from a position in the data, whichever rank or worker reads it."""
    seed = int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def generators_of(loader: Any) -> list[torch.Generator]:
    """Returns the generators that a DataLoader and its samplers were given, each once."""
    batches = getattr(loader, "batch_sampler", None)
    owners = loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)
    found = [getattr(owner, "generator", None) for owner in owners]
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def are_same(first: list[Any], second: list[Any]) -> bool:
    """Whether two results of `global_states` are equal."""
    return (
        torch.equal(first[0], second[0])
        and first[1] == second[1]
        and all(map(np.array_equal, first[2], second[2]))
    )
