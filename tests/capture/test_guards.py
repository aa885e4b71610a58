"""What a program takes as fixed is checked on each call: sizes, attributes and the model's own state."""

import argparse
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.errors import UsageError
from tests.models import Lambda
from tests.training.decoder import assert_equal, assert_same_gradients, counting_captures, twins

SHAPES = [(3, 5), (4, 9), (2, 2), (1, 5), (3, 1), (5, 5), (2, 3), (3, 4)]


def rows(*shape):
    return torch.randn(*shape, 4, dtype=torch.float64)


def alone(model, *shape, **options):
    return twins({"dp": 1}, model, (rows(*shape or SHAPES[0]),), **options)


def assert_same_call(parallel, single, x):
    results = [model(x) for model in (parallel, single)]
    assert_equal(*results)
    for result in results:
        result.sin().sum().backward()
    assert_same_gradients(parallel, single)


def sliding_window(h):
    length, x = h.shape[1], h[:, None]
    if length <= 6:
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return F.scaled_dot_product_attention(x, x, x, torch.ones(length, length).tril().triu(-5).bool())


def by_table(h):
    return h * {5: 2.0, 9: 3.0}.get(h.shape[1], 4.0)


SIZED = {
    "sliding_window": sliding_window,
    "one_row": lambda h: h * 2 if h.shape[0] == 1 else h,
    "square": lambda h: h * 2 if h.shape[0] == h.shape[1] else h,
    "parity": lambda h: F.pad(h, (0, 0, 0, -h.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2),
    "squeeze": lambda h: h[:, 1:].squeeze(),
    "clipped_slices": lambda h: torch.cat([h[:, -4:], h[:, :6], h[:, ::2], h[:, 3:]], 1),
    "chunks": lambda h: torch.stack([part.sum(1) for part in (*h.split(4, 1), *h.chunk(2, 1))]),
    "loop": lambda h: sum(h[:, i] * i for i in range(h.shape[1])),
    "arithmetic": lambda h: h * min(h.shape[1], 4) / h.shape[0] ** 0.5 + round(h.shape[1] / 2),
    "numpy": lambda h: h * float(np.log(h.shape[1] + 1)),
    "table": by_table,
}


@pytest.mark.parametrize("name", SIZED)
def test_code_that_depends_on_sizes(name):
    parallel, single = alone(Lambda(lambda m, x: SIZED[name](x * m.w), w=torch.randn(4)))
    for shape in SHAPES:
        assert_same_call(parallel, single, rows(*shape))


def test_each_side_of_a_guard_is_captured_once():
    parallel, single = alone(Lambda(lambda m, x: sliding_window(x * m.w), w=torch.randn(4)))
    with counting_captures() as compile_step:
        for length in (4, 9, 6, 12, 3, 7):
            assert_same_call(parallel, single, rows(2, length))
    assert compile_step.call_count == 1


def test_sizes_that_were_equal_in_the_example_may_differ():
    model = Lambda(lambda m, x, y: (x * m.w) @ y.mT / y.shape[1], w=torch.randn(4))
    parallel, single = twins({"dp": 1}, model, (rows(3, 3), rows(3, 3)))
    for x, y in ((rows(2, 5), rows(2, 5)), (rows(2, 5), rows(2, 3)), (rows(2, 5), rows(1, 3))):
        assert_equal(parallel(x, y), single(x, y))


class Configured(nn.Module):
    scale = 2.0

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4))
        self.options, self.tags, self.table = {"shift": 1.0}, {"a"}, np.ones(4)
        self.plain, self.activation = torch.ones(4), torch.tanh
        self.register_buffer("offset", torch.zeros(4))

    def forward(self, x):
        h = x * self.w * self.scale * len(self.tags) + self.options.get("shift", 0)
        return self.activation(h * self.plain + self.offset) * torch.tensor(self.table) * float(self.table[0])


def test_every_change_to_an_attribute_takes_effect():
    parallel, single = alone(Configured())
    for change in (
        lambda m: setattr(m, "scale", 0.5),
        lambda m: m.options.update(shift=0.25),
        lambda m: m.options.update(other=m.options.pop("shift")),
        lambda m: m.tags.add("b"),
        lambda m: m.table.fill(3),
        lambda m: m.plain.mul_(2),
        lambda m: setattr(m, "plain", torch.arange(4.0)),
        lambda m: setattr(m, "offset", torch.arange(4.0)),
        lambda m: setattr(m, "activation", torch.sin),
    ):
        change(parallel)
        change(single)
        assert_same_call(parallel, single, rows(3, 5))


GAIN, SETTINGS = 1.0, {"shift": 0.0}


def test_a_change_to_a_global_a_closure_or_a_class_takes_effect(monkeypatch):
    arguments, power = argparse.Namespace(slope=1.0, unread=0), 1

    class Annealed(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return self.scaled(super().forward(x)) ** power * arguments.slope + SETTINGS["shift"]

        def scaled(self, h):
            return h * GAIN * self.scale

    parallel, single = alone(Annealed(4, 3))
    power = 2
    assert_same_call(parallel, single, rows(3, 5))
    for change in (
        lambda: monkeypatch.setitem(globals(), "GAIN", 0.5),
        lambda: monkeypatch.setitem(SETTINGS, "shift", 1.0),
        lambda: setattr(arguments, "slope", 3.0),
        lambda: setattr(Annealed, "scale", 0.3),
    ):
        change()
        assert_same_call(parallel, single, rows(3, 5))
    arguments.unread += 1
    with counting_captures() as compile_step:
        assert_same_call(parallel, single, rows(3, 5))
    assert compile_step.call_count == 0


class LazyTable(nn.Module):
    """Builds a table on first use, and again when a longer input comes."""

    def __init__(self, is_buffer):
        super().__init__()
        self.w, self.length = nn.Parameter(torch.randn(4)), 0
        if is_buffer:
            self.register_buffer("table", torch.zeros(0, 1), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.table = torch.arange(self.length)[:, None].double().cos()
        return x * self.w * self.table[: x.shape[1]]


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_table_that_forward_caches(is_buffer):
    parallel, single = alone(LazyTable(is_buffer))
    for length in (5, 9, 3):
        assert_same_call(parallel, single, rows(3, length))


def test_a_tensor_that_forward_leaves_behind_raises_when_used():
    def remember(m, x):
        m.hidden = x * m.w
        return m.hidden.sin()

    parallel, single = alone(Lambda(remember, w=torch.randn(4)), eager=False)
    with counting_captures() as compile_step:
        assert_same_call(parallel, single, rows(2, 6))
    assert compile_step.call_count == 0
    with pytest.raises(UsageError, match="leaves in 'hidden'"):
        parallel.hidden.sum()


def test_a_write_to_the_batch_reaches_the_caller():
    parallel, single = alone(Lambda(lambda m, x: x.clamp_(min=0) * m.w, w=torch.randn(4)))
    x = rows(3, 5)
    expected = single(x.clone())
    assert_equal(parallel(x), expected)
    assert x.min() == 0


def test_autocast_around_the_call():
    single, x = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)), torch.randn(3, 4)
    parallel = mw.parallelize(copy.deepcopy(single), (x,))
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            ours, theirs = parallel(x), single(x)
        assert ours.dtype == theirs.dtype == (torch.bfloat16 if enabled else torch.float32)


@pytest.mark.parametrize("padded", [False, True])
def test_evaluating_an_encoder_that_has_a_fused_path(padded):
    def encode(m, x):
        mask = torch.arange(x.shape[1]) > torch.arange(x.shape[0])[:, None] if padded else None
        return m.encoder(x, src_key_padding_mask=mask)[:, 0]

    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    parallel, single = alone(Lambda(encode, encoder=nn.TransformerEncoder(layer, 1)).eval())
    x = rows(4, 6)
    expected = single(x)
    with torch.no_grad():
        assert_equal(parallel(x), expected)
