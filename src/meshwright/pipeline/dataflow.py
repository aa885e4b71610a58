"""Finds which ops of a step run on one stage, and which are repeated on every stage that needs them."""

from meshwright.ir.analysis import Flow, weight_forms
from meshwright.ir.program import Op, Program, Value


class Dataflow(Flow):
    """A program's data flow. `forward` and `backward` list the ops that must be given a stage.

    The other ops are rebuilt wherever they are read. They are those that need no weights, such as masks and
    rotary tables, and the casts, views and gathers of a weight. Every rank has the batch and the buffers, so
    none of their results has to be sent.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program = program
        self.position = {op: position for position, op in enumerate(program.ops)}
        # The parameter's name, for each parameter and for each of its casts, views and gathers.
        self.weights = weight_forms(program)
        self.on_one_stage: set[Value] = set()
        self.forward = [op for op in program.forward if self._is_placed(op)]
        self.backward = [op for op in program.backward if self._is_placed(op)]

    def _is_placed(self, op: Op) -> bool:
        """Returns whether an op runs on one stage, and records its results. Call it in program order."""
        if op.output in self.weights:
            return False
        if self.on_one_stage.isdisjoint(op.inputs) and self.weights.keys().isdisjoint(op.inputs):
            return False
        self.on_one_stage.update(op.outputs)
        return True

    def parameters(self, op: Op) -> list[str]:
        """Returns the names of the parameters that an op reads, directly or as a cast, view or gather."""
        return [self.weights[value] for value in op.inputs if value in self.weights]
