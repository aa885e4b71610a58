"""Saves and restores what running a module's Python can change, beside its parameters."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from meshwright.capture.guards.attributes import Snapshot
from meshwright.distributed.checksums import checksum


class GeneratorStates(NamedTuple):
    """The states of the global random generators."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpu: torch.Tensor | None

    @classmethod
    def now(cls, device: torch.device | None = None) -> "GeneratorStates":
        gpu = torch.cuda.get_rng_state(device) if device is not None and device.type == "cuda" else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu)

    def checksum(self) -> int:
        """Returns a number that is the same in all processes whose generators are in the same states."""
        words = repr((hash(self.python[1]), self.python[2], zlib.crc32(self.numpy[1]), self.numpy[2:]))
        return checksum(words, [self.cpu] if self.gpu is None else [self.cpu, self.gpu])

    def restore(self, device: torch.device | None = None) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.gpu is not None and device is not None:
            torch.cuda.set_rng_state(self.gpu, device)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Puts the generators of Python, NumPy and torch on the CPU back as they were."""
    before = GeneratorStates.now()
    try:
        yield
    finally:
        before.restore()


class ModuleState:
    """A module's attributes and buffers, and the global random generators, at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._snapshot, self._generators = module, Snapshot(module), GeneratorStates.now()
        self._buffers = [(buffer, buffer.data, buffer.detach().clone()) for buffer in module.buffers()]

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """A context in which all is as it was then. Whatever is changed inside is dropped afterwards."""
        now = ModuleState(self._module)
        self._restore([values.clone() for _, _, values in self._buffers])
        try:
            yield
        finally:
            now._restore([memory for _, memory, _ in now._buffers])

    def _restore(self, buffers: list[torch.Tensor]) -> None:
        self._snapshot.restore()
        self._generators.restore()
        for (buffer, _, _), memory in zip(self._buffers, buffers):
            buffer.data = memory
