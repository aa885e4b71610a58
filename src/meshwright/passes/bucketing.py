"""The `bucket` pass, which joins collectives so that their latency is paid once."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pydantic

from meshwright.cluster import Device
from meshwright.cost.collectives import wire_time
from meshwright.cost.kernels import memory_time
from meshwright.cost.pricing import Pricer
from meshwright.ir.accumulation import AccumulationPhases
from meshwright.ir.analysis import gradient_tails, is_collective, weight_ops
from meshwright.ir.program import Op, Reshard, Role, Value
from meshwright.ir.rewrite import map_phases
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.block_buckets import bucket_of, with_block_buckets, with_casts_in_buckets
from meshwright.passes.blocks import compound_blocks

_LATENCY_SHARE = 0.05  # A bucket is full once latency is this share of its time.
# A bucket holds its members unsharded, and a copy of them, so it is at most this share of the weights.
_MEMORY_SHARE = 1 / 16
_NEGLIGIBLE_BYTES = 1 << 22  # That share never limits a bucket to less than this.
SIZES = [1 << power for power in range(10, 29)]  # The sizes in bytes at which collectives are priced.


@register
class Bucket(Pass):
    """Joins collectives: first those of each block's weights and gradients, and then other small ones.

    A collective is small if copying it into a bucket takes less time than its own latency. With
    `by_block=False`, which older saved plans get, or with `max_bytes`, all buckets are made by size alone.
    """

    name = "bucket"
    kind = Kind.COMMUNICATION
    runs_before = frozenset({"overlap"})

    max_bytes: pydantic.PositiveInt | None = None  # By default the cost model sizes each kind of bucket.
    by_block: bool = True  # Whether each block gets one all-gather and one reduce-scatter.

    @property
    def groups_blocks(self) -> bool:
        return self.by_block and self.max_bytes is None

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if sum(map(is_collective, programs.step.ops)) > 1 else "there are no collectives to fuse"

    def run(self, programs: Programs, context: Context) -> Programs:
        step = programs.step
        if self.groups_blocks:
            step = with_block_buckets(step, compound_blocks(step, context), context.pricer(step))
        packer = _Packer(context.pricer(step), self.max_bytes)
        step = map_phases(step, packer.pack)
        return replace(programs, step=with_casts_in_buckets(step) if self.groups_blocks else step)


def bucket_limits(pricer: Pricer, kind: Reshard, axes: tuple[str, ...]) -> tuple[int, int]:
    """Returns the limits of `limits_for`, for one kind of collective over these axes."""
    weights = sum(
        math.prod(port.value.shape) * port.value.dtype.itemsize
        for port in pricer.program.ports(Role.PARAMETER)
    )
    times = [wire_time(kind, size, axes, pricer.mesh, pricer.cluster) for size in SIZES]
    return limits_for(times, pricer.device, weights)


def limits_for(times: Sequence[float], device: Device, weights: float) -> tuple[int, int]:
    """Returns the bytes of the largest collective that is worth bucketing, and of the largest bucket.

    `times` has the collective's time at each of `SIZES`, of which the first is taken as its latency.
    `weights` is the bytes of all parameters.
    """
    full = next((size for size, time in zip(SIZES, times) if time * _LATENCY_SHARE >= times[0]), SIZES[-1])
    full = min(full, max(int(weights * _MEMORY_SHARE), _NEGLIGIBLE_BYTES))
    small = max((size for size, time in zip(SIZES, _copy_times(device)) if time <= times[0]), default=0)
    return min(small, full // 2), full


@functools.lru_cache(maxsize=16)
def _copy_times(device: Device) -> list[float]:
    """Returns the seconds that it takes to copy each of `SIZES` into a bucket."""
    return [memory_time(device, 2 * size) for size in SIZES]


@dataclass
class _OpenBucket:
    """A bucket that may still gain members."""

    members: list[Op] = field(default_factory=list)
    nbytes: int = 0


class _Packer:
    """Packs small collectives into buckets by size."""

    def __init__(self, pricer: Pricer, max_bytes: int | None) -> None:
        step = pricer.program
        self._pricer, self._accumulation = pricer, AccumulationPhases(step)
        self._weights, self._tails = weight_ops(step), gradient_tails(step)
        self._limits = functools.cache(
            lambda kind, axes: (max_bytes, max_bytes) if max_bytes else bucket_limits(pricer, kind, axes)
        )

    def pack(self, ops: Sequence[Op]) -> Iterator[Op]:
        """Yields one phase's ops, with the small collectives in buckets."""
        return self._bucket_others(list(self._bucket_weights(ops)))

    def _size(self, op: Op) -> int:
        return max(map(self._pricer.nbytes, op.inputs + op.outputs))

    def _key(self, op: Op) -> Hashable:
        """Returns what the members of one bucket must share, or None if the op is not to be bucketed."""
        if not is_collective(op) or op.target is Reshard.ALL_TO_ALL or len(op.inputs) > 1:
            return None
        if self._size(op) > self._limits(op.target, op["axes"])[0]:
            return None
        reduction = dict(op["x"].layout.partial).get(op["axes"][0])
        return op.target, op["axes"], op.output.dtype, reduction, self._accumulation.of(op)

    def _has_room(self, bucket: _OpenBucket, op: Op) -> bool:
        return bucket.nbytes + self._size(op) <= self._limits(op.target, op["axes"])[1]

    def _bucket_weights(self, ops: Sequence[Op]) -> Iterator[Op]:
        """Yields the ops, with weights' collectives moved up into a bucket at the first one's place.

        They can move up because weights are ready from the start of the step.
        """
        weights = list(filter(self._weights.__contains__, ops))
        maker = {value: op for op in weights for value in op.outputs}
        buckets: dict[Op, _OpenBucket] = {}
        filling: dict[Hashable, _OpenBucket] = {}
        casts: dict[Op, list[Op]] = {}
        for op in weights:
            if (key := self._key(op)) is None:
                continue
            casts[op] = list(lineage(op, maker))
            if any(map(is_collective, casts[op])):
                continue
            if key not in filling or not self._has_room(filling[key], op):
                filling[key] = _OpenBucket()
            buckets[op] = filling[key]
            filling[key].members.append(op)
            filling[key].nbytes += self._size(op)
        if not buckets:
            yield from ops
            return
        done: set[Op] = set()
        for op in ops:
            if op in done:
                continue
            if op not in buckets:
                done.add(op)
                yield op
                continue
            members = buckets[op].members
            yield from dict.fromkeys(cast for member in members for cast in casts[member] if cast not in done)
            yield bucket_of(members)
            done.update(members, *(casts[member] for member in members))

    def _bucket_others(self, ops: Sequence[Op]) -> Iterator[Op]:
        """Yields the ops, with other collectives delayed so that later ones can join their bucket.

        A bucket runs when it is full, or when an op needs one of its results. Ops that only finish a gradient
        do not force that, and are delayed with it.
        """
        filling: dict[Hashable, _OpenBucket] = {}
        unmade: dict[Value, Hashable] = {}  # The bucket on which each delayed value waits.
        followers: dict[Hashable, list[Op]] = {}

        def flush(key: Hashable) -> Iterator[Op]:
            for op in (bucket_of(filling.pop(key).members), *followers.pop(key)):
                yield op
                for value in op.outputs:
                    del unmade[value]

        for op in ops:
            if not is_collective(op) and unmade.keys().isdisjoint(op.inputs):
                yield op
                continue
            awaited = list(dict.fromkeys(unmade[value] for value in op.inputs if value in unmade))
            key = None if op in self._weights else self._key(op)
            if len(awaited) == 1 and op in self._tails and key is None:
                followers[awaited[0]].append(op)
                unmade.update(dict.fromkeys(op.outputs, awaited[0]))
                continue
            for other in awaited:
                yield from flush(other)
            if key is None:
                yield op
                continue
            if key in filling and not self._has_room(filling[key], op):
                yield from flush(key)
            bucket = filling.setdefault(key, _OpenBucket())
            bucket.members.append(op)
            bucket.nbytes += self._size(op)
            followers.setdefault(key, [])
            unmade[op.output] = key
        for key in list(filling):
            yield from flush(key)


def lineage(op: Op, maker: dict[Value, Op]) -> Iterator[Op]:
    """Yields the ops that `op` depends on, each after its own sources. One may come more than once."""
    for source in filter(None, map(maker.get, op.inputs)):
        yield from lineage(source, maker)
        yield source
