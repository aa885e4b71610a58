"""Each op of a flat rank program, with its time and its bytes on one device."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from meshwright.cluster import Cluster, Device
from meshwright.cost.collectives import collective_bytes, first_rank_sizes, packing_copies, wire_time
from meshwright.cost.kernels import attention_time, matmul_time, memory_time, under_load
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Control, Op, Program, Reshard, Value
from meshwright.ir.region import Region
from meshwright.ir.sizes import evaluate_shape
from meshwright.rules.strides import Extent, dense, result_strides
from meshwright.rules.work import Attention, Exchange, Product, Stream, work_of

_TELLING = frozenset({"axes", "dims", "dim"})
_token = operator.attrgetter("token")


@dataclass(frozen=True, slots=True)
class Price:
    launches: int = 1  # Calls that the host makes.
    compute: float = 0.0  # Seconds on the compute stream.
    wire: float = 0.0  # Seconds on the communication stream.
    wire_bytes: int = 0
    flops: float = 0.0
    scratch: int = 0  # Bytes held only while the op runs.
    is_view: bool = False  # Whether the results live in the first operand's memory.
    exchanges: tuple[tuple[Exchange, float], ...] = ()  # A kernel's own collectives, and the seconds of one.


@dataclass
class _Known:
    """What every pass and every attempt at a program would find again, by values' tokens."""

    shapes: dict[object, Extent] = field(default_factory=dict)
    nbytes: dict[object, int] = field(default_factory=dict)
    prices: dict[object, tuple[Price, tuple[Extent, ...]]] = field(default_factory=dict)


@functools.lru_cache(maxsize=64)
def _known(mesh: Mesh, cluster: Cluster, device: Device, sizes: frozenset[tuple[object, int]]) -> _Known:
    return _Known()


class Pricer:
    """Prices at the example's sizes, for the rank with the largest shards."""

    def __init__(self, program: Program, mesh: Mesh, cluster: Cluster, device: Device) -> None:
        self.program, self.mesh, self.cluster, self.device = program, mesh, cluster, device
        self._sizes = first_rank_sizes(program.sizes, mesh)
        self._known = _known(mesh, cluster, device, frozenset(self._sizes.items()))

    def shape(self, value: Value) -> Extent:
        if (shape := self._known.shapes.get(value.token)) is None:
            local = value.layout.local_shape(value.shape, self.mesh)
            shape = self._known.shapes[value.token] = evaluate_shape(local, self._sizes)
        return shape

    def nbytes(self, value: Value) -> int:
        if (size := self._known.nbytes.get(value.token)) is None:
            size = self._known.nbytes[value.token] = math.prod(self.shape(value)) * value.dtype.itemsize
        return size

    def prices(self, ops: Iterable[Op] | None = None) -> Iterator[Price]:
        """Of the program's ops, or of others like them. What they read from outside is taken as dense."""
        return self._prices(self.program.ops if ops is None else ops, {})

    def _prices(self, ops: Iterable[Op], strides: dict[Value, Extent]) -> Iterator[Price]:
        for op in ops:
            if isinstance(op.target, Region):
                yield self._region(op, list(self._prices(op.target.ops, strides)))
                continue
            # An op's other arguments show in its shapes, or are the flags and axes kept here.
            flags = [x for name, x in op.args.items() if type(x) is bool or name in _TELLING]
            key = (op.target, *flags, *map(_token, op.inputs + op.outputs), *map(strides.get, op.inputs))
            if (known := self._known.prices.get(key)) is None:
                given = [strides.get(v) or dense(self.shape(v)) for v in op.inputs]
                known = self._known.prices[key] = self._price(op, given)
            strides.update(zip(op.outputs, known[1]))
            yield known[0]

    def _region(self, op: Op, inner: list[Price]) -> Price:
        kept = [price for price in inner if price.flops or not op.target.is_compiled]
        seconds = sum(price.compute for price in kept)
        if op.target.is_compiled:
            seconds += memory_time(self.device, sum(map(self.nbytes, op.inputs + op.outputs)))
        made = (value for inside in op.target.ops for value in inside.outputs if value not in op.outputs)
        scratch = max(map(self.nbytes, made), default=0)
        return Price(len(kept) + 1, seconds, flops=sum(price.flops for price in inner), scratch=scratch)

    def _price(self, op: Op, strides: list[Extent]) -> tuple[Price, tuple[Extent, ...]]:
        inputs, outputs = [self.shape(v) for v in op.inputs], [self.shape(v) for v in op.outputs]
        made, is_view = result_strides(op, list(zip(inputs, strides)), outputs)
        if is_view or op.target is Control.WAIT:
            return Price(is_view=True), made
        if isinstance(op.target, Reshard) and op.target.communicates:
            return self._collective(op), made
        work = work_of(op, inputs, outputs, any(s != dense(shape) for shape, s in zip(inputs, strides)))
        dtype = str((op.inputs + op.outputs)[0].dtype).removeprefix("torch.")
        seconds = sum(self._kernel_time(kernel, dtype) for kernel in work.kernels)
        flops = sum(kernel.flops for kernel in work.kernels)
        timed = tuple((e, wire_time(e.op, e.nbytes, e.axes, self.mesh, self.cluster)) for e in work.exchanges)
        hidden = sum(e.times * time for e, time in timed if e.is_overlapped and self.device.type != "cpu")
        exposed = sum(e.times * time for e, time in timed) - min(hidden, seconds)
        launches = len(work.kernels) + sum(exchange.times for exchange in work.exchanges)
        return Price(launches, seconds, exposed, flops=flops, scratch=work.scratch, exchanges=timed), made

    def _kernel_time(self, kernel: Product | Attention | Stream, dtype: str) -> float:
        if isinstance(kernel, Stream):
            return memory_time(self.device, kernel.nbytes, access=kernel.access, elements=kernel.elements)
        if not kernel.flops:
            return 0.0
        if isinstance(kernel, Product):
            return matmul_time(under_load(self.device), dtype, *kernel)
        return attention_time(under_load(self.device), dtype, *kernel)

    def _collective(self, op: Op) -> Price:
        pairs, kind = list(zip(op.inputs, op.outputs)), op.target
        in_bucket = (True, kind is Reshard.ALL_GATHER)
        copies = [
            self.nbytes(value)
            for pair in pairs
            for value, is_copied in zip(pair, in_bucket if len(pairs) > 1 else packing_copies(kind, *pair))
            if is_copied
        ]
        nbytes = sum(collective_bytes(kind, *pair, self.mesh, self._sizes) for pair in pairs)
        wire = wire_time(kind, nbytes, op["axes"], self.mesh, self.cluster)
        compute = memory_time(self.device, 2 * sum(copies)) if copies else 0.0
        return Price(1 + len(copies), compute, wire, nbytes, scratch=sum(copies))
