"""Explains why each collective of a rank program is there, and counts them for a plan's report."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from meshwright.cost.prediction import Call
from meshwright.cost.pricing import Price
from meshwright.formatting import folded
from meshwright.ir.analysis import Flow, gradient_tails, is_collective, is_relabelling, weight_ops
from meshwright.ir.program import Op, Program, Reshard, Role, Value
from meshwright.plans.details import Traffic


def op_name(op: Op) -> str:
    """Returns an op's name without its namespace and overload, as `add` for `aten.add.Tensor`."""
    parts = op.name.split(".")
    return parts[min(1, len(parts) - 1)]


class Causes:
    """Explains the collectives of one rank program."""

    def __init__(self, program: Program) -> None:
        self._flow, self._weights = Flow(program), weight_ops(program)
        self._tails = gradient_tails(program)
        self._received = {port.value for port in program.ports(Role.RECEIVED)}
        self._sent = {port.value for port in program.outputs if port.role is Role.SENT}
        self.forward = set(program.forward)

    def of(self, op: Op) -> str:
        """Returns a sentence that says why the collective `op` runs."""
        source, target = op.inputs[0], op.output
        if op in self._weights:
            return "Weights are stored in shards, and used in larger pieces."
        if op in self._tails:
            if op.target is Reshard.ALL_REDUCE:
                return "Gradients of replicated weights are summed."
            if op.target is Reshard.REDUCE_SCATTER:
                return "Gradients are summed, and each rank keeps its shard."
            return "Gradients go back to the layout in which their weights are stored."
        if source in self._received and op.target is Reshard.ALL_GATHER:
            return "Each rank receives a part of a value from another stage, and the parts are joined."
        given, needed = (value.layout.describe(value.shape) for value in (source, target))
        more = f" {len(op.inputs) - 1} more share the call." if len(op.inputs) > 1 else ""
        phase = "Forward" if op in self.forward else "Backward"
        return (
            f"{phase}: {self._maker(source)} gives {given}, and {self._reader(target)} needs {needed}.{more}"
        )

    def _maker(self, value: Value) -> str:
        """Returns the name of what makes a value, looking through views, casts and reshards."""
        while (op := self._flow.maker.get(value)) and is_relabelling(op):
            value = _partner(value, op.outputs, op.inputs)
        return op_name(op) if op else "another stage" if value in self._received else "an input"

    def _reader(self, value: Value) -> str:
        """Returns the name of what first reads a value, looking through views, casts and reshards."""
        while (op := next(iter(self._flow.readers.get(value, ())), None)) and is_relabelling(op):
            value = _partner(value, op.inputs, op.outputs)
        return op_name(op) if op else "another stage" if value in self._sent else "an output"


def _partner(value: Value, own: tuple[Value, ...], others: tuple[Value, ...]) -> Value:
    """Returns the value on the other side of an op. A bucket pairs operands and results by position."""
    return others[own.index(value) if len(own) == len(others) else 0]


class Tally:
    """Counts collectives, and merges those that differ only in the number of their block."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, int, tuple[str, ...], str, float, str]] = Counter()
        self._exposed: dict[object, float] = {}
        self._modules: dict[object, dict[str, None]] = defaultdict(dict)

    def add_op(self, op: Op, price: Price, causes: Causes, exposed: float, runs: int) -> None:
        """Counts the collectives of an op that runs `runs` times.

        `exposed` is the seconds for which one run holds up compute.
        """
        if is_collective(op):
            call = op.target.value, price.wire_bytes, op["axes"], op.module, price.wire
            self._add(call, causes.of(op), runs, exposed * runs)
        total = sum(exchange.times * time for exchange, time in price.exchanges) or 1.0
        for exchange, time in price.exchanges:
            call = exchange.op, exchange.nbytes, exchange.axes, op.module, time
            count = exchange.times * runs
            cause = f"The kernel {op_name(op)} exchanges its operands' pieces."
            self._add(call, cause, count, exposed * count * time / total)

    def add_sends(self, sends: Mapping[Call, int]) -> None:
        """Counts the messages between stages."""
        for call, count in sends.items():
            if count:
                self._add(call, "Another stage needs the value.", count, None)

    def _add(self, call: Call, cause: str, count: int, exposed: float | None) -> None:
        op, nbytes, axes, module, time = call
        self._counts[key := (op, nbytes, tuple(axes), folded(module), time, cause)] += count
        self._modules[key][module] = None
        if exposed is not None:
            self._exposed[key] = self._exposed.get(key, 0.0) + exposed

    def listed(self) -> list[Traffic]:
        """Returns the collectives, the most expensive first."""
        found = []
        for key, count in self._counts.items():
            op, nbytes, axes, _, time, cause = key
            modules = tuple(self._modules[key])
            found.append(Traffic(op, nbytes, axes, modules, cause, count, time, self._exposed.get(key)))
        return sorted(found, key=lambda traffic: -traffic.time * traffic.count)
