"""Which ops of a step live on one stage, and which are rebuilt wherever they are used."""

from meshwright.ir.analysis import Flow, weight_forms
from meshwright.ir.program import Op, Program, Value


class Dataflow(Flow):
    """Rebuilt are values that need no weights, such as masks and rotary tables, and weights' own casts,
    views and gathers. Every rank has the batch and the buffers, so nothing of these need travel.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program = program
        self.position = {op: position for position, op in enumerate(program.ops)}
        # For each form of a weight, the parameter's name.
        self.weights = weight_forms(program)
        self.on_one_stage: set[Value] = set()
        self.forward = [op for op in program.forward if self._is_placed(op)]
        self.backward = [op for op in program.backward if self._is_placed(op)]

    def _is_placed(self, op: Op) -> bool:
        if op.output in self.weights:
            return False
        if self.on_one_stage.isdisjoint(op.inputs) and self.weights.keys().isdisjoint(op.inputs):
            return False
        self.on_one_stage.update(op.outputs)
        return True

    def parameters(self, op: Op) -> list[str]:
        return [self.weights[value] for value in op.inputs if value in self.weights]
