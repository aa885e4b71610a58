"""Shortens a folded program to the first and last block of each kind, which makes it quick to price."""

from collections import defaultdict

from meshwright.ir.program import Function, Op, Program, Value


def skeleton(program: Program) -> tuple[Program, dict[str, str]]:
    """Returns the shortened program, and a map from each block's path to the block that represents it.

    Blocks are of one kind if they call the same functions. The first represents those that are dropped, and
    the last represents itself. The program computes nothing useful, but each of its blocks costs what it does
    in the full program.
    """
    calls: dict[str, list[Function]] = defaultdict(list)
    for op in program.ops:
        if isinstance(op.target, Function) and op.module:
            calls[op.module].append(op.target)
    alike: dict[tuple[Function, ...], list[str]] = defaultdict(list)
    for block, functions in calls.items():
        alike[tuple(functions)].append(block)
    stands_for = {block: blocks[0] for blocks in alike.values() for block in blocks[:-1]}
    stands_for = {block: stands_for.get(block, block) for block in calls}
    latest: dict[Function, Op] = {}
    same: dict[Value, Value] = {}

    def shortened(ops: tuple[Op, ...]) -> tuple[Op, ...]:
        kept = []
        for op in ops:
            if op.target in latest and stands_for.get(op.module, op.module) != op.module:
                same.update(zip(op.outputs, latest[op.target].outputs))
                continue
            kept.append(op.with_inputs([same.get(value, value) for value in op.inputs]))
            if isinstance(op.target, Function):
                latest[op.target] = op
        return tuple(kept)

    forward, backward = shortened(program.forward), shortened(program.backward)
    outputs = tuple(port for port in program.outputs if port.value not in same)
    read, named = {v for op in forward + backward for v in op.inputs}, {port.name for port in outputs}
    read.update(port.value for port in outputs)  # An input may be returned as it is.
    inputs = tuple(port for port in program.inputs if port.value in read or port.key in named)
    return Program(inputs, forward, backward, outputs, program.sizes), stands_for
