"""A model that is only planned has its repeated blocks copied. It must get the program that trains."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright.capture import trace as tracing
from meshwright.capture.batch import Batch
from meshwright.capture.repeats import blocks as repeats
from meshwright.capture.trace import Request, capture
from meshwright.errors import CaptureError
from meshwright.ir.printing import format_program
from meshwright.ir.program import Role
from tests import models

LAYERS = 6


def described(trace):
    """Without the constants that nothing reads, of which a cache makes one in each traced layer."""
    program = trace.program
    used = {value for op in program.ops for value in op.inputs} | {port.value for port in program.outputs}
    inputs = tuple(port for port in program.inputs if port.role is not Role.CONSTANT or port.value in used)
    places = {value: place for place, op in enumerate(program.ops) for value in op.outputs}
    return (
        re.sub(r"0x\w+", "", format_program(replace(program, inputs=inputs))).splitlines(),
        [op.draws for op in program.ops],
        {path: places.get(value) for path, value in trace.marks.items()},
        set(trace.guards),
    )


def copied_blocks(model, batch, **request):
    """How many there are in the planned program, once that is known to be the traced one."""
    model, batch = model.to("meta"), Batch.of_example(model, batch)
    with (
        mock.patch.object(repeats._Repeat, "apply", wraps=repeats._Repeat.apply) as copies,
        mock.patch.object(tracing, "Repeats", wraps=repeats.Repeats) as attempts,
    ):
        traced = capture(model, batch, Request(**request))
        assert not copies.called
        planned = capture(model, batch, Request(only_planned=True, **request))
    assert described(planned) == described(traced)
    return sum(call.args[0].recorder is attempts.call_args.args[0] for call in copies.call_args_list)


def decoder(kind, **config):
    sizes = {"hidden_size": 24, "intermediate_size": 38, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model(kind, vocab_size=53, num_hidden_layers=LAYERS, **sizes, **config)
    return hf.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda: models.gpt2(LAYERS), 1),
        (lambda: decoder("gemma2", head_dim=4, sliding_window=4), 2),
        (lambda: decoder("mixtral", num_local_experts=4), 1),
    ],
    ids=["dropout", "two kinds of layer", "experts"],
)
def test_each_kind_of_layer_is_traced_once(make, kinds):
    assert copied_blocks(make(), models.tokens()) == LAYERS - kinds


class Layer(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.index, self.body, self.linear, self.norm = index, body, nn.Linear(6, 6), nn.BatchNorm1d(6)

    def forward(self, x, notes):
        return self.body(self, x, notes)


class Stack(nn.Module):
    def __init__(self, body, between):
        super().__init__()
        self.first, self.between = nn.Linear(6, 6), between
        self.layers = nn.ModuleList(Layer(index, body) for index in range(LAYERS))

    def forward(self, x):
        x, notes = self.first(x), []
        for layer in self.layers:
            x = self.between(layer, x, notes)
        return sum((note.sum() for note in notes[3:]), x.square().sum())


def stack(body=lambda m, x, notes: x + m.linear(x).tanh(), between=lambda layer, x, notes: layer(x, notes)):
    return Stack(body, between), (torch.randn(5, 6),)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.scale, None


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        return x * layer.index

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if not hasattr(ctx, "weights"):
            ctx.weights = torch.arange(6)
        return grad * ctx.weights


def inside(context):
    def body(m, x, notes):
        with context(m.index == 4):
            change = m.linear(x)
        return x + change

    return body


def noting(m, x, notes):
    notes.append(change := m.linear(x))
    return x + change


def hooking(layer, x, notes):
    x.register_hook(lambda grad: grad * 2)
    return layer(x, notes)


def hooking_a_node(m, x, notes):
    (result := m.linear(x)).grad_fn.register_prehook(lambda grads: (grads[0] * 2,))
    return result


def forgiving(m, x, notes):
    try:
        x = x * (1 + (m.index == 4))
    except Exception:
        return x
    return m.linear(x)


ALIKE = {
    "its own function": stack(lambda m, x, notes: Reversed.apply(m.linear(x), 0.5)),
    "writes inside": stack(lambda m, x, notes: m.linear(x).add_(x).relu_()),
    "several results": stack(
        lambda m, x, notes: {"x": m.linear(x), "spare": x.cos(), "none": None},
        lambda layer, x, notes: layer(x, notes)["x"],
    ),
    "a write between layers": stack(between=lambda layer, x, notes: layer(x, notes).mul_(2)),
}
UNLIKE = {
    "a number": stack(lambda m, x, notes: m.linear(x) / (1 + m.index // 4)),
    "a number that only backward reads": stack(lambda m, x, notes: Reversed.apply(m.linear(x), m.index // 4)),
    "one more op": stack(lambda m, x, notes: m.linear(x).relu() if m.index == 4 else m.linear(x)),
    "one op less": stack(lambda m, x, notes: m.linear(x) if m.index == 4 else m.linear(x).relu()),
    "another operand": stack(lambda m, x, notes: m.linear(x) + (m.norm.bias, m.norm.weight)[m.index == 4]),
    "another result": stack(lambda m, x, notes: m.linear(x).repeat(1, 2).chunk(2, 1)[m.index == 4]),
    "no gradient": stack(inside(lambda odd: torch.set_grad_enabled(not odd))),
    "autocast": stack(inside(lambda odd: torch.autocast("cpu", enabled=odd))),
    "a caught exception": stack(forgiving),
    "a side result": stack(noting),
    "a checkpoint around most": stack(
        between=lambda layer, x, notes: (
            checkpoint(layer, x, notes, use_reentrant=False) if layer.index else layer(x, notes)
        )
    ),
    "a checkpoint inside": stack(
        lambda m, x, notes: checkpoint(m.linear, x, use_reentrant=False) if m.index == 4 else m.linear(x)
    ),
    "a function that reads the layer": stack(lambda m, x, notes: Scaled.apply(m.linear(x), m)),
    "a function that keeps a tensor": stack(lambda m, x, notes: Keeping.apply(m.linear(x))),
    "a hook on a node": stack(hooking_a_node),
    "a write to a view between layers": stack(
        lambda m, x, notes: m.linear(x).repeat(1, 2)[:, :6], lambda layer, x, notes: layer(x, notes).mul_(2)
    ),
    "a hook": stack(between=hooking),
    "a write to its buffers": stack(lambda m, x, notes: m.norm(m.linear(x))),
    "a write to its input": stack(lambda m, x, notes: x.add_(m.linear.bias).cos()),
}


@pytest.mark.parametrize("case", ALIKE)
def test_layers_that_do_the_same_are_copied(case):
    assert copied_blocks(*ALIKE[case]) == LAYERS - 1


@pytest.mark.parametrize("case", UNLIKE)
def test_layers_that_a_copy_would_misrepresent_are_traced(case):
    assert copied_blocks(*UNLIKE[case]) == 0


def test_a_hint_inside_a_layer_sets_it_apart():
    hints = {"layers.3.linear": (None, "tp"), "layers.4": (None, "tp")}
    assert copied_blocks(*stack(), hints=hints) == LAYERS - 2


def test_an_error_in_a_late_layer_is_the_models_own():
    model, batch = stack(lambda m, x, notes: m.linear(x[:, : 6 - m.index // 4]))
    with pytest.raises(CaptureError, match=r"same reduction dim|cannot be multiplied"):
        capture(model.to("meta"), Batch.of_example(model, batch), Request(only_planned=True))
    assert not any("forward" in vars(layer) for layer in model.layers)
