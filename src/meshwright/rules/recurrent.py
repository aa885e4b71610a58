"""Recurrent layers, which split by batch, and the gates of their cells, which also split by feature."""

from meshwright.ir.program import Op
from meshwright.kernels.recurrent import (
    gru_gates,
    gru_gates_backward,
    lstm_gates,
    lstm_gates_backward,
    recurrent_layer,
    recurrent_layer_backward,
)
from meshwright.rules.registry import rule
from meshwright.rules.rule import LooseDims, Rule, einsum, factors


@rule(recurrent_layer, recurrent_layer_backward)
def _layer(op: Op) -> Rule:
    results: list[LooseDims] = [[None, "batch", None]] * (1 + len(op["states"]))
    operands = [*results, *([None] * weight.ndim for weight in op["weights"])]
    if op.target is recurrent_layer:
        return factors(op, operands, results)
    return factors(op, [*results, *operands], [operands[position] for position in op["wanted"]])


_GATES = {
    lstm_gates: "b (gate h), b (gate h), b h -> b h, b h, b (gate h)",
    lstm_gates_backward: "b h, b h, b h, b h, b (gate h) -> b (gate h), b h",
    gru_gates: "b (gate h), b (gate h), b h -> b h, b (part h)",
    gru_gates_backward: "b h, b (part h) -> b (gate h), b (gate h), b h",
}


@rule(*_GATES)
def _gates(op: Op) -> Rule:
    sizes = {"gate": 4 if op.target in (lstm_gates, lstm_gates_backward) else 3, "part": 5}
    return einsum(op, _GATES[op.target], sizes=sizes, pinned=sizes)
