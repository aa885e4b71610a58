"""In bf16, verification allows what one device's own rounding explains, and little more."""

from dataclasses import replace

import pytest
import torch

import meshwright as mw
from meshwright.ir.program import Role
from meshwright.ir.rewrite import scaled_op, with_outputs
from tests.passes.test_compile import llama, tokens


class Miscaled(mw.passes.Pass):
    name, kind = "miscaled", mw.passes.Kind.FUSION

    parameter: str
    factor: float

    def run(self, programs, context):
        step = programs.step
        (port,) = [port for port in step.ports(Role.GRADIENT) if port.name == self.parameter]
        op = scaled_op(torch.ops.aten.mul.Tensor, port.value, self.factor, "")
        step = with_outputs(replace(step, backward=(*step.backward, op)), {port.value: op.output})
        return replace(programs, step=step)


@pytest.mark.parametrize("parameter", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
@pytest.mark.parametrize("how", ["precision", "dtype", "autocast"])
def test_a_gradient_that_is_a_few_percent_off_fails(parameter, how):
    model, batch = llama(layers=2).to(torch.bfloat16 if how == "dtype" else torch.float32), tokens()

    def verify(factor):
        passes = [*mw.passes.STANDARD, Miscaled(parameter=parameter, factor=factor)]
        precision = "bf16" if how == "precision" else None
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            return mw.verify(
                model, batch, mw.plan(model, batch, mesh=mw.Mesh(fsdp=2), precision=precision, passes=passes)
            )

    assert verify(1.0)
    with pytest.raises(mw.MeshwrightError, match=f"{parameter}.* one device's own error allows"):
        verify(1.03)
