"""GPU models in their vendors' usual servers. docs/clusters.md gives the sources."""

import math
import re
from dataclasses import dataclass, replace

from meshwright.cluster.hardware import (
    MAX_DEVICES,
    MAX_DEVICES_PER_MACHINE,
    Device,
    MachineGroup,
    Network,
    Wire,
)
from meshwright.cluster.topology import Topology
from meshwright.cluster.units import NETWORK_RATE
from meshwright.errors import ClusterError

GB = 1e9
GBIT = GB / 8
GIB = 2**30
USUAL_GPUS_PER_MACHINE = 8
# Of one hop, with NCCL's proxy threads: between InfiniBand's and that of Ethernet-based fabrics.
NETWORK_LATENCY = 16e-6
PRESET = re.compile(r"(\d{1,12})x(\d{1,12})x([\w-]+?)(?:@(.*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Server:
    """A GPU, and how its vendor's usual server connects it."""

    device: Device
    interconnect: Wire
    nics: int
    nic_bandwidth: float
    collective_startup: float = 7.7e-6
    switch_reduction: bool = False
    nvlinks: int = 0

    @property
    def pcie_bandwidth(self) -> float:
        """Vendors pair a GPU with the fastest NIC that its slot can feed."""
        return self.nic_bandwidth

    def machines(self, count: int, gpus: int, network_bandwidth: float | None = None) -> MachineGroup:
        total = network_bandwidth or self.nics * self.nic_bandwidth
        network = Network(
            bandwidth=total,
            nics=math.ceil(total / self.nic_bandwidth),
            latency=NETWORK_LATENCY,
            # Leaving GPUs out of a server does not widen the PCIe slots of the others.
            device_bandwidth=max(self.nic_bandwidth, total / USUAL_GPUS_PER_MACHINE),
        )
        return MachineGroup(
            count=count,
            devices=(self.device,) * gpus,
            interconnect=self.interconnect,
            network=network,
            switch_reduction=self.switch_reduction,
            collective_startup=self.collective_startup,
        )


def _gpu(
    model: str, tflops: tuple[float, ...], gib: float, gb_per_s: int, mhz: int, cores: int, sustained: float
) -> Device:
    dtypes = ("bfloat16", "float16", "float32", "float64")
    return Device(
        type="gpu",
        model=model,
        flops={dtype: float(round(rate * 1e12)) for dtype, rate in zip(dtypes, tflops)},
        memory=int(gib * GIB),
        memory_bandwidth=gb_per_s * GB,
        clock=mhz * 1e6,
        cores=cores,
        sustained=sustained,
        launch_time=4.5e-6,
        host_overhead=10e-6,
    )


def _nvlink(gb_per_s: int, latency: float) -> Wire:
    return Wire(type="NVL", bandwidth=gb_per_s * GB, latency=latency)


# Sixteen lanes of PCIe 4.0, less the protocol's share.
PCIE = Wire(type="PHB", bandwidth=25 * GB, latency=1.5e-6)


# Peaks are for bfloat16, float16, float32 without TF32, and float64. V100 has no bfloat16 matrix unit.
_V100 = _gpu("V100", (15.7, 125, 15.7, 7.8), 32, 900, 1530, 80, 0.80)
_A100 = _gpu("A100", (312, 312, 19.5, 19.5), 80, 2039, 1410, 108, 0.87)
_A100_40GB = _gpu("A100-40GB", (312, 312, 19.5, 19.5), 40, 1555, 1410, 108, 0.87)
# On an H200, products that last over 5 ms meet the 700 W limit: they run at 700 TFLOP/s, and not at 810.
_H100 = replace(_gpu("H100", (989.4, 989.4, 66.9, 66.9), 80, 3350, 1980, 132, 0.83), throttled=0.86)
_H200 = replace(_gpu("H200", (989.4, 989.4, 66.9, 66.9), 140, 4800, 1980, 132, 0.83), throttled=0.86)
_B200 = _gpu("B200", (2250, 2250, 80, 40), 179, 8000, 1965, 148, 0.78)
_L40S = _gpu("L40S", (362, 362, 91.6, 1.4), 45, 864, 2520, 142, 0.70)
_RTX4090 = _gpu("RTX4090", (165.15, 165.15, 82.58, 1.29), 24, 1008, 2520, 128, 0.95)
_MI300X = _gpu("MI300X", (1307.4, 1307.4, 163.4, 163.4), 192, 5300, 2100, 304, 0.51)
_INFINITY_FABRIC = Wire(type="XGMI", bandwidth=64 * GB, latency=1.5e-6, dedicated=True)

SERVERS = {
    server.device.model: server
    for server in (
        Server(_V100, _nvlink(150, 1e-6), 4, 100 * GBIT, nvlinks=6),
        Server(_A100, _nvlink(300, 1.07e-6), 8, 200 * GBIT, nvlinks=12),
        Server(_A100_40GB, _nvlink(300, 1.07e-6), 8, 200 * GBIT, nvlinks=12),
        Server(_H100, _nvlink(450, 0.8e-6), 8, 400 * GBIT, 4.6e-6, switch_reduction=True, nvlinks=18),
        Server(_H200, _nvlink(450, 0.8e-6), 8, 400 * GBIT, 4.6e-6, switch_reduction=True, nvlinks=18),
        Server(_B200, _nvlink(900, 1.4e-6), 8, 400 * GBIT, 6.2e-6, switch_reduction=True, nvlinks=18),
        Server(_L40S, PCIE, 2, 200 * GBIT),
        # No peer-to-peer copies: traffic goes through host memory.
        Server(_RTX4090, replace(PCIE, bandwidth=12.5 * GB), 1, 100 * GBIT),
        Server(_MI300X, _INFINITY_FABRIC, 8, 400 * GBIT),
    )
}


def server_named(model: str) -> Server | None:
    return SERVERS.get(model.upper().removesuffix("-80GB"))


def server_resembling(product_name: str) -> Server | None:
    """The preset behind a name such as `NVIDIA A100-SXM4-40GB`, if there is one."""
    words = re.split(r"[\W_]+", product_name.upper().replace("RTX ", "RTX").replace("RTX-", "RTX"))
    model = next((word for word in words if word in SERVERS), None)
    if model == "A100" and "40GB" in words:
        model = "A100-40GB"
    return SERVERS[model] if model else None


def assumed_network(group: MachineGroup) -> str:
    return f"a network of {NETWORK_RATE.show(group.network.bandwidth)} a machine"


def preset(spec: str) -> Topology:
    """`NODESxGPUSxMODEL[@GBPS]`."""
    match = PRESET.fullmatch(spec)
    assert match, spec
    nodes, gpus, server = int(match[1]), int(match[2]), server_named(match[3])
    if server is None:
        raise ClusterError(f"{spec}: unknown GPU model {match[3]!r}; choose from {', '.join(SERVERS)}")
    check_size(nodes, gpus, spec)
    if match[4] is not None:
        return Topology((server.machines(nodes, gpus, _network_rate(match[4], spec)),))
    group = server.machines(nodes, gpus)
    return Topology((group,), assumed=(assumed_network(group),) if nodes > 1 else ())


def check_size(machines: int, devices_each: int, place: str) -> None:
    if machines < 1 or devices_each < 1:
        raise ClusterError(f"{place}: a cluster needs at least one machine, with at least one device")
    if machines * devices_each > MAX_DEVICES or devices_each > MAX_DEVICES_PER_MACHINE:
        raise ClusterError(
            f"{place}: too many devices; the limit is {MAX_DEVICES:,}, "
            f"and {MAX_DEVICES_PER_MACHINE:,} in one machine"
        )


def _network_rate(text: str, spec: str) -> float:
    rate = float(text) * GBIT if re.fullmatch(r"\d{1,9}(\.\d+)?", text) else 0.0
    if rate <= 0:
        raise ClusterError(f"{spec}: after '@' give a node's network rate in Gb/s, above zero, as in @1600")
    return rate
