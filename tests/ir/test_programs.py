"""Folding and printing."""

import pytest
import torch

from meshwright.ir.folding import fold, inline
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.printing import format_program, format_type
from meshwright.ir.program import Op, Port, Program, Role, Value, without_dead_ops
from meshwright.ir.sizes import symbol

aten = torch.ops.aten
B = symbol("B")


def chain(*constants):
    """A layer for each constant: times a weight, plus the constant, and a random draw."""
    x = Value((B, 4), torch.float32)
    inputs, ops = [Port(Role.BATCH, "x", x)], []
    for layer, constant in enumerate(constants):
        path, weight = f"layers.{layer}", Value((4,), torch.float32)
        inputs.append(Port(Role.PARAMETER, f"{path}.weight", weight))
        scaled, shifted, drawn = x.twin(), x.twin(), x.twin()
        ops.append(Op(aten.mul.Tensor, {"self": x, "other": weight}, (scaled,), f"{path}.scale"))
        ops.append(Op(aten.add.Tensor, {"self": scaled, "other": constant, "alpha": 1}, (shifted,), path))
        ops.append(Op(aten.bernoulli.default, {"self": shifted}, (drawn,), path, draws=(layer,)))
        x = drawn
    return Program(tuple(inputs), tuple(ops), (), (Port(Role.OUTPUT, "y", x),), {B: 5})


def folded(program, traits=None):
    return fold(program, lambda op: op.module.removesuffix(".scale"), traits or {})


def test_layers_that_are_alike_are_held_once():
    program = folded(chain(2, 2, 2))
    assert (len(program.functions), len(program.forward)) == (1, 3)


@pytest.mark.parametrize("constants", [(2, 3), (1, 1.0), (1, True), (0.0, -0.0)], ids=str)
def test_layers_whose_constants_differ_are_kept_apart(constants):
    assert len(folded(chain(*constants)).functions) == 2


def test_layers_whose_weights_have_other_traits_are_kept_apart():
    program = chain(2, 2, 2)
    first, second, third = (call.target for call in folded(program, {program.inputs[2].value: "hint"}).ops)
    assert first is third is not second


def test_inlining_restores_ops_module_paths_and_draws():
    program = chain(2, 2, 3, 2)
    restored = inline(folded(program))
    assert format_program(restored) == format_program(program)
    assert [op.draws for op in restored.ops] == [op.draws for op in program.ops]


def test_ops_that_no_output_needs_are_dropped():
    program = chain(2, 2)
    early = (Port(Role.OUTPUT, "y", program.forward[1].output),)
    pruned = without_dead_ops(Program(program.inputs, program.forward, (), early, program.sizes))
    assert pruned.ops == program.forward[:2]


def test_a_program_prints_its_functions_and_leaves_defaults_out():
    assert format_program(folded(chain(2))).splitlines() == [
        "forward0(%0: f32[B, 4], %1: f32[4]):",
        "  %2: f32[B, 4] = aten.mul.Tensor(%0, %1)  # *.scale",
        "  %3: f32[B, 4] = aten.add.Tensor(%2, other=2)  # *",
        "  %4: f32[B, 4] = aten.bernoulli.default(%3)  # *",
        "  return [%4]",
        "batch x %5: f32[B, 4]",
        "parameter layers.0.weight %6: f32[4]",
        "forward:",
        "  %7: f32[B, 4] = forward0([%5, %6])  # layers.0",
        "backward:",
        "output y = %7",
    ]


def test_a_type_prints_its_layout():
    layout = Layout.of(("dp", None, "tp"), (8, 512, 1024), Mesh(dp=2, tp=2))
    assert format_type(Value((8, 512, 1024), torch.bfloat16, layout)) == "bf16[8@dp, 512, 1024@tp]"
