"""The predicted time and memory of a step, and the collectives in it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.cluster import Cluster, Device
from meshwright.cost.kernels import optimizer_time
from meshwright.cost.memory import peak_memory
from meshwright.cost.pricing import Price, Pricer
from meshwright.cost.timeline import timeline
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Program, Reshard, Role

# What a device's memory must also hold: the runtime's own buffers, and the allocator's fragmentation.
RESERVED_SHARE = 0.08
# A CPU's optimizer runs so many ops on each parameter. On a DTensor, each costs the host as much as twelve
# plain ones, as measured with AdamW on two gloo ranks.
_LOOP_OPS = {"adamw": 8, "sgd": 1}
_DTENSOR_DISPATCH = 12


@dataclass(frozen=True)
class Collective:
    """`bytes` is the size that nccl-tests would print, and `time` is for one of the `count` in a step."""

    op: str
    bytes: int
    axes: tuple[str, ...]
    module: str
    count: int
    time: float


@dataclass(frozen=True)
class Prediction:
    time: dict[str, float]  # Seconds of the slowest device, by cause.
    memory: dict[str, int]  # Bytes at the peak of the fullest device, by kind.
    memory_limit: int
    utilisation: float  # Of that device's peak rate, by matrix products and attention.
    collectives: tuple[Collective, ...]


def predict(
    program: Program, mesh: Mesh, cluster: Cluster, optimizer: str, memory_limit: int | None
) -> Prediction:
    """For a flat rank program. Ranks meet in collectives, so the slowest kind of device sets the pace."""
    devices = cluster.kinds(mesh.ranks)
    found = [
        _predict_on(Pricer(program, mesh, cluster, device), optimizer, memory_limit) for device in devices
    ]
    slowest = max(found, key=lambda prediction: sum(prediction.time.values()))
    fullest = max(found, key=lambda prediction: sum(prediction.memory.values()) - prediction.memory_limit)
    return Prediction(
        slowest.time, fullest.memory, fullest.memory_limit, slowest.utilisation, slowest.collectives
    )


def limit_of(device: Device, memory_limit: int | None) -> int:
    return memory_limit or int(device.memory * (1 - RESERVED_SHARE))


def memory_excess(
    program: Program, mesh: Mesh, cluster: Cluster, optimizer: str, memory_limit: int | None
) -> int:
    """By how many bytes the fullest device is over its limit; not positive if the step fits."""
    prediction = predict(program, mesh, cluster, optimizer, memory_limit)
    return sum(prediction.memory.values()) - prediction.memory_limit


def _predict_on(pricer: Pricer, optimizer: str, memory_limit: int | None) -> Prediction:
    prices, device = list(pricer.prices()), pricer.device
    spent = timeline(pricer.program.ops, prices, device)
    time = {
        "compute": spent.compute,
        "communication": spent.exposed_communication,
        "host": spent.waiting_for_host,
        "optimizer": _optimizer_time(pricer, optimizer),
    }
    limit = limit_of(device, memory_limit)
    utilisation = _ideal_time(pricer.program, prices, device) / (sum(time.values()) or 1)
    return Prediction(
        time, peak_memory(pricer, prices, optimizer), limit, utilisation, _collectives(pricer.program, prices)
    )


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _optimizer_time(pricer: Pricer, optimizer: str) -> float:
    device, gradients = pricer.device, pricer.program.ports(Role.GRADIENT)
    sizes: dict[str, list[int]] = {}
    for port in gradients:
        sizes.setdefault(_name(port.value.dtype), []).append(math.prod(pricer.shape(port.value)))
    seconds = sum(optimizer_time(device, optimizer, dtype, sum(n), len(n)) for dtype, n in sizes.items())
    if device.type == "cpu" and any(port.value.layout.cut_axes for port in gradients):
        seconds += len(gradients) * _LOOP_OPS[optimizer] * _DTENSOR_DISPATCH * device.host_overhead
    return seconds


def _ideal_time(program: Program, prices: Sequence[Price], device: Device) -> float:
    flops: Counter[object] = Counter()
    for op, price in zip(program.ops, prices):
        if price.flops:
            flops[op.inputs[0].dtype] += price.flops  # type: ignore[assignment]
    return sum(count / device.peak_flops(_name(dtype)) for dtype, count in flops.items())


def _collectives(program: Program, prices: Sequence[Price]) -> tuple[Collective, ...]:
    counts = Counter(
        (op.target.value, price.wire_bytes, op["axes"], op.module, price.wire)
        for op, price in zip(program.ops, prices)
        if isinstance(op.target, Reshard) and op.target.communicates
    )
    for op, price in zip(program.ops, prices):
        for exchange, time in price.exchanges:
            counts[exchange.op, exchange.nbytes, exchange.axes, op.module, time] += exchange.times
    return tuple(
        Collective(op, size, axes, module, count, time)
        for (op, size, axes, module, time), count in counts.items()
    )
