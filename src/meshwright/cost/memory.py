"""The bytes that a rank holds over a step, by liveness."""

import itertools
from collections import Counter
from collections.abc import Sequence

from meshwright.cost.pricing import Price, Pricer
from meshwright.ir.program import Control, Op, Reshard, Role, Value
from meshwright.rules.lifetimes import last_reads
from meshwright.rules.pointwise import cast

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer state"
ACTIVATIONS, GATHERED, TEMPORARIES = "saved activations", "gathered weights", "temporaries"
KINDS = (WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, GATHERED, TEMPORARIES)

_STATES = {"adamw": 2, "sgd": 0}


def peak_memory(pricer: Pricer, prices: Sequence[Price], optimizer: str) -> dict[str, int]:
    """What is held, by kind, at the fullest moment of a step that follows `zero_grad`."""
    program = pricer.program
    roots = _roots(program.ops, prices)
    kinds = _kinds(pricer, roots)
    trained = [pricer.nbytes(port.value) for port in program.ports(Role.GRADIENT)]
    held = Counter({OPTIMIZER: _STATES[optimizer] * sum(trained)})
    for port in program.inputs:
        held[kinds[port.value]] += pricer.nbytes(port.value)
    readers = Counter({port.value: 2 for port in program.inputs})  # The caller keeps these too.
    total = peak = sum(held.values())
    fullest = held.copy()
    for op, price, dying in zip(
        program.ops, prices, last_reads(program.ops, [p.value for p in program.outputs])
    ):
        for value in op.outputs:
            readers[roots.get(value, value)] += 1
            if not price.is_view:
                held[kinds.get(value, TEMPORARIES)] += (size := pricer.nbytes(value))
                total += size
        if total + price.scratch > peak:
            peak, fullest = total + price.scratch, held + Counter({TEMPORARIES: price.scratch})
        for value in dying:
            root = roots.get(value, value)
            readers[root] -= 1
            if not readers[root]:
                held[kinds.get(root, TEMPORARIES)] -= (size := pricer.nbytes(root))
                total -= size
    # On a CPU, Adam's loop makes two temporaries of each parameter.
    scratch = 2 * max(trained, default=0) if optimizer == "adamw" and pricer.device.type == "cpu" else 0
    if total + scratch > peak:
        fullest = held + Counter({TEMPORARIES: scratch})
    return {kind: fullest[kind] for kind in KINDS}


def _roots(ops: Sequence[Op], prices: Sequence[Price]) -> dict[Value, Value]:
    roots: dict[Value, Value] = {}
    for op, price in zip(ops, prices):
        if price.is_view:
            bases = op.inputs if op.target is Control.WAIT else itertools.repeat(op.inputs[0])
            roots.update((value, roots.get(base, base)) for value, base in zip(op.outputs, bases))
    return roots


def _kinds(pricer: Pricer, roots: dict[Value, Value]) -> dict[Value, str]:
    program = pricer.program
    made_in_forward = {value for op in program.forward for value in op.outputs}
    kinds = {
        roots.get(v, v): ACTIVATIONS for op in program.backward for v in op.inputs if v in made_in_forward
    }
    if program.derive:  # Microbatches run their backward inside the forward call.
        trained = {port.value.shape for port in program.ports(Role.GRADIENT)}
        for value in made_in_forward:
            has_rows = not all(isinstance(size, int) for size in value.shape)
            kinds[value] = ACTIVATIONS if has_rows else GRADIENTS if value.shape in trained else TEMPORARIES
    kinds |= {
        port.value: ACTIVATIONS if port.role in (Role.BATCH, Role.COTANGENT) else WEIGHTS
        for port in program.inputs
    }
    for op in program.ops:
        if op.target is cast or (isinstance(op.target, Reshard) and op.target.communicates):
            for source, result in zip(op.inputs, op.outputs):
                if kinds.get(roots.get(source, source)) in (WEIGHTS, GATHERED):
                    kinds[result] = GATHERED
    return kinds | {roots.get(port.value, port.value): GRADIENTS for port in program.ports(Role.GRADIENT)}
