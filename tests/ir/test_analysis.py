"""What backward saves, which values are weights, and which ops finish a gradient."""

import torch

from meshwright.ir import analysis
from meshwright.ir.primitives import cast, over_microbatches
from meshwright.ir.program import Op, Port, Program, Reshard, Role, Value

aten = torch.ops.aten
w, x, dy = (Value((4, 4), torch.float32) for _ in range(3))


def op(target, *operands):
    return Op(target, {f"x{i}": operand for i, operand in enumerate(operands)}, (w.twin(),))


# The step of y = sin(x) @ w, with w stored in shards and used in low precision.
lower = op(cast, w)
gather = op(Reshard.ALL_GATHER, lower.output)
sine = op(aten.sin.default, x)
matmul = op(aten.mm.default, sine.output, gather.output)
transpose = op(aten.permute.default, sine.output)
dw = op(aten.mm.default, transpose.output, dy)
scale = op(aten.mul.Tensor, dw.output, 0.5)
scatter = op(Reshard.REDUCE_SCATTER, scale.output)
total = op(over_microbatches, scatter.output)
STEP = Program(
    (Port(Role.PARAMETER, "w", w), Port(Role.BATCH, "x", x), Port(Role.COTANGENT, "y", dy)),
    (lower, gather, sine, matmul),
    (transpose, dw, scale, scatter, total),
    (Port(Role.OUTPUT, "y", matmul.output), Port(Role.GRADIENT, "w", total.output)),
    {},
)


def test_backward_saves_what_it_reads_of_forward_and_no_cotangent():
    assert analysis.saved_values(STEP) == [sine.output]
    assert analysis.external_inputs(STEP.backward) == [sine.output, dy]


def test_a_weight_is_followed_through_casts_and_gathers_up_to_its_matmul():
    assert analysis.weight_ops(STEP) == {lower, gather}
    assert analysis.weight_forms(STEP) == dict.fromkeys([w, lower.output, gather.output], "w")


def test_a_gradient_is_finished_by_the_ops_after_its_matmul():
    assert analysis.gradient_tails(STEP) == {scale, scatter, total}
    assert analysis.gradient_forms(STEP) == dict.fromkeys([scale.output, scatter.output, total.output], "w")
