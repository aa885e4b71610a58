"""What a profile's weights cost to store, to fetch and to update, on one mesh under one ZeRO stage."""

import numpy as np
import torch

from meshwright.cost.memory import STATES
from meshwright.ir.mesh import DATA_AXES
from meshwright.search.links import Links, Shape, size_of
from meshwright.search.profile import Profile, Weights

_BUCKET_BYTES = 1 << 25  # Smaller weights travel together.


class Upkeep:
    """Each array has an entry for each unit."""

    def __init__(self, profile: Profile, shape: Shape, zero: int, links: Links) -> None:
        self._shape, self._zero, self._links, options = shape, zero, links, profile.options
        self.dtype = torch.float32 if options.precision else profile.dtype  # Of what the optimizer steps.
        self._narrow, self._wide, self._states = (
            profile.dtype.itemsize,
            self.dtype.itemsize,
            STATES[options.optimizer],
        )
        self._replicas = size_of(shape, "dp") if zero else 1  # Those that share one optimizer's state.
        self.is_sharded = self._replicas > 1 or size_of(shape, "fsdp", "tp", "ep") > 1

        def zeros(count: int) -> np.ndarray:
            return np.zeros((count, len(profile)))

        # Seconds on the wire: in each phase of a microbatch, in its backward, and before and after them all.
        self.gathers, self.scatters, self.opening, self.closing = zeros(4)
        # Bytes streamed: in each phase, in backward, and to add a microbatch's gradients to the others'.
        self.casts, self.widening, self.summing = zeros(3)
        # Bytes held: throughout, as final gradients, as sums over microbatches, and while a unit runs.
        self.resting, self.gradients, self.sums, self.gathered = zeros(4)
        self.stepped, self.tensors = zeros(2)  # The optimizer's elements and tensors.
        self.tied = 0.0  # Bytes of the gradients that two stages exchange.
        for in_use, weights in profile.weights.items():
            data = [axis for axis in DATA_AXES if axis not in in_use and size_of(shape, axis) > 1]
            stored = [axis for axis in data if axis != "dp"] if "fsdp" in dict(shape) else []
            own = (
                weights.trained
                / size_of(shape, *stored)
                * (1 if size_of(shape, "pp") > 1 else weights.first_use)
            )
            self._add_traffic(weights, own, stored, [axis for axis in data if axis not in stored])
            self._add_bytes(weights, own, size_of(shape, *stored))

    def _add_traffic(self, weights: Weights, own: np.ndarray, stored: list[str], others: list[str]) -> None:
        """`own` are the trained elements that a rank has, when they are stored in shards along `stored`."""

        def wire(op: str, nbytes: np.ndarray, axes: list[str]) -> np.ndarray:
            if not axes or not nbytes.any():
                return np.zeros_like(nbytes)
            calls = np.minimum(nbytes / _BUCKET_BYTES, np.maximum(weights.tensors, 1))
            calls = np.maximum(calls, nbytes / nbytes.sum()) + np.finfo(float).tiny
            return calls * self._links.time(op, nbytes / calls, self._shape, axes)

        self.gathers += wire("all_gather", (weights.trained + weights.frozen) * self._narrow, stored)
        self.scatters += wire("reduce_scatter", weights.trained * self._wide, stored)
        if self._replicas == 1:
            self.closing += wire("all_reduce", own * self._wide, others)
            return
        self.opening += wire("all_gather", own * self._narrow, ["dp"])
        reductions = self.scatters if self._zero == 2 else self.closing
        reductions += wire("reduce_scatter", own * self._wide, others)

    def _add_bytes(self, weights: Weights, own: np.ndarray, shards: int) -> None:
        narrow, wide, replicas = self._narrow, self._wide, self._replicas
        cast = (wide + narrow) * (wide != narrow)
        sums = own * wide / (replicas if self._zero == 2 else 1)
        self.casts += cast * weights.trained / shards * (replicas == 1)
        self.widening += cast * weights.trained
        self.summing += 3 * sums
        self.resting += own * (wide * (1 + self._states) / replicas + narrow * (replicas > 1))
        self.resting += weights.frozen * weights.first_use * narrow / shards
        self.gradients += own * wide / replicas
        self.sums += sums
        if shards > 1 or replicas > 1 or cast:
            self.gathered += (narrow + wide) * (
                weights.largest + (weights.trained + weights.frozen) * (shards > 1)
            )
        self.tied += (own * (1 - weights.first_use)).sum() * wide / replicas
        self.stepped += own / replicas
        self.tensors += weights.tensors
