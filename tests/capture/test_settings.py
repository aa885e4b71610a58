"""A changed setting takes effect, state that stands still is reported, and a new trace finds the rest."""

import argparse
import copy
import ctypes
import functools
import logging
import numbers
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.errors import CaptureError
from meshwright.training import step_cache
from tests.capture.setting_cases import CASES, Box, change_what_is_unread
from tests.capture.test_guards import alone, assert_same_call, rows
from tests.models import Lambda, llama, plain_plan, tokens
from tests.training.decoder import assert_equal, counting_captures, twins

pytestmark = pytest.mark.filterwarnings("error:.*(no longer computes|could not be|stands still)")
CALLS, TABLES = 0, {}


def scaled_by(read):
    return Lambda(lambda m, x: x * m.w * read(), w=torch.randn(4))


def in_a_forward_hook(read):
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(lambda module, args, result: result * read())
    return model


def in_a_custom_backward(read):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * read()

    return Lambda(lambda m, x: Scaled.apply(x * m.w), w=torch.randn(4))


def in_a_tensor_hook(read):
    def forward(m, x):
        h = x * m.w
        h.register_hook(lambda grad: grad * read())
        return h

    return Lambda(forward, w=torch.randn(4))


def in_a_backward_hook(read):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model[1].register_full_backward_hook(lambda module, grads, _: (grads[0] * read(),))
    return model


def under_checkpointing(read):
    return Lambda(
        lambda m, x: checkpoint(lambda h: (h * read()).sin(), x * m.w, use_reentrant=False), w=torch.randn(4)
    )


def assert_changes_take_effect(model_of, name):
    read, change = CASES[name]()
    parallel, single = alone(model_of(read))
    try:
        assert_same_call(parallel, single, rows(3, 5))
        change(2.0)
        assert_same_call(parallel, single, rows(3, 5))
    finally:
        change(1.0)


@pytest.mark.parametrize("name", CASES)
def test_each_way_to_read_a_setting(name):
    assert_changes_take_effect(scaled_by, name)


@pytest.mark.parametrize("name", ["a_closure", "a_class_attribute", "a_chain_of_attributes"])
@pytest.mark.parametrize(
    "model_of",
    [in_a_forward_hook, in_a_custom_backward, in_a_tensor_hook, in_a_backward_hook, under_checkpointing],
)
def test_each_place_that_reads_one(model_of, name):
    assert_changes_take_effect(model_of, name)


def hooks_of_equal_layers(mesh):
    class Hook(Box):
        def __call__(self, module, args, result):
            return result * self.options.gain

    def closure():
        gain = 1.0

        def change(value):
            nonlocal gain
            gain = value

        return lambda module, args, result: result * gain, change

    torch.manual_seed(0)
    model, (hooks, changes) = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), zip(closure(), closure())
    options = argparse.Namespace(gain=1.0)
    given = functools.partial(lambda module, args, result, table: result * table["gain"], table={"gain": 1.0})
    parallel, single = twins(mesh, model, (rows(4),))
    for each in (model, single):
        for layer, hook in zip(each, (*hooks, Hook(options=options), given)):
            layer.register_forward_hook(hook)
    for change in (
        lambda value: None,
        *changes[::-1],
        functools.partial(setattr, options, "gain"),
        lambda value: given.keywords["table"].update(gain=value),
    ):
        change(0.5)
        assert_same_call(parallel, single, rows(4))


def test_each_layer_has_a_hook_of_its_own(two_ranks):
    two_ranks.run(hooks_of_equal_layers, {"fsdp": 2})


def test_a_setting_deep_inside_a_module_or_in_a_child_s_class():
    class Layer(nn.Linear):
        gain = 1.0

    model = Lambda(
        lambda m, x: m.layers[0](x) * m.layers[0].gain * m.a.b.c.d.e * m.table[5000],
        layers=nn.ModuleList([Layer(4, 4)]),
    )
    model.a, model.table = Box(b=Box(c=Box(d=Box(e=1.0)))), [1.0] * 6000
    parallel, single = alone(model)
    for change in (
        lambda m: setattr(m.a.b.c.d, "e", 2.0),
        lambda m: m.table.__setitem__(5000, 3.0),
        lambda m: setattr(Layer, "gain", 0.5),
    ):
        change(parallel)
        change(single)
        assert_same_call(parallel, single, rows(3, 5))


def test_the_rate_of_a_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    parallel, single = alone(scaled_by(lambda: scheduler.get_last_lr()[0]))
    optimizer.step()
    scheduler.step()
    assert_same_call(parallel, single, rows(3, 5))


def test_what_is_not_read_costs_no_capture():
    parallel, single = alone(scaled_by(CASES["a_chain_through_locals"]()[0]))
    with counting_captures() as captures:
        for _ in range(3):
            change_what_is_unread()
            assert_same_call(parallel, single, rows(3, 5))
    assert captures.call_count == 0


def test_a_setting_that_keeps_changing_is_named_once_and_compiled_only_if_it_matters():
    state = Box(step=0)
    parallel, single = alone(scaled_by(lambda: 1.0 if state.step < 4 else 0.5))
    with (
        mock.patch.object(step_cache, "shard_step", wraps=step_cache.shard_step) as compilations,
        pytest.warns(UserWarning, match=r"the setting state\.step costs a capture") as caught,
    ):
        for state.step in range(6):
            assert_same_call(parallel, single, rows(3, 5))
    assert (len(caught), compilations.call_count) == (1, 1)


def test_planning_watches_nothing():
    with mock.patch("meshwright.capture.trace.Watch", side_effect=AssertionError):
        assert plain_plan(scaled_by(lambda: 2.0), (rows(4, 5),), {"dp": 2}).mesh == mw.Mesh(dp=2)


def count():
    global CALLS
    CALLS += 1
    return CALLS


def test_a_counter_that_the_results_may_not_depend_on_is_reported_and_left_alone():
    line = count.__code__.co_firstlineno + 2
    with pytest.warns(UserWarning, match=rf"changes CALLS \(.*test_settings.py:{line}\) on each") as caught:
        parallel, _ = alone(scaled_by(lambda: 1.0 if count() < 100 else 2.0), eager=False)
        for _ in range(5):
            parallel(rows(3, 5))
    assert (len(caught), CALLS) == (1, 0)


def test_a_counter_that_the_results_depend_on_is_refused_and_left_alone():
    with pytest.raises(CaptureError, match=r"carries state.* CALLS \(.*test_settings.py:\d+\)"):
        alone(scaled_by(count), eager=False)
    assert CALLS == 0


def test_a_counter_in_backward_is_reported():
    class Statistics:
        calls = 0

    def read():
        Statistics.calls += 1
        return 1.0

    with pytest.warns(UserWarning, match=r"changes Statistics\.calls"):
        alone(in_a_custom_backward(read), eager=False)
    assert Statistics.calls == 0


def test_an_activation_left_in_a_list_is_reported_and_cannot_be_used():
    left = []

    def forward(m, x):
        left.append(x * m.w)
        return x + m.w

    with pytest.warns(UserWarning, match="changes left"):
        parallel, _ = alone(Lambda(forward, w=torch.randn(4)), eager=False)
    count = len(left)
    for _ in range(4):
        parallel(rows(3, 5))
    assert len(left) == count
    with pytest.raises(CaptureError, match="kept from a capture"):
        sum(left)


def ramp_in_a_dict():
    if "ramp" not in TABLES:
        TABLES["ramp"] = torch.arange(4.0)
    return TABLES["ramp"]


@functools.lru_cache(maxsize=4)
def ramp(length):
    return torch.arange(float(length))


class Ramps:
    @functools.cached_property
    def ramp(self):
        return torch.arange(4.0)


RAMPS = Ramps()


@pytest.mark.parametrize("table", [ramp_in_a_dict, lambda: ramp(4), lambda: RAMPS.ramp])
def test_a_global_cache_of_tensors_serves_later_captures(table):
    parallel, single = alone(scaled_by(table))
    for length in (5, 5, 1, 5):
        x = rows(3, length)
        assert_equal(parallel(x), x * single.w * torch.arange(4.0))


def hidden_setting():
    """A number in memory that only C reads, so that no guard can see it."""
    return ctypes.c_double(1.0)


def an_unseen_change(mesh, as_tensor):
    gain = hidden_setting()

    class Scale(nn.Module):
        def forward(self, x):
            return x * (torch.tensor([gain.value], dtype=x.dtype) if as_tensor else gain.value)

    torch.manual_seed(0)
    parallel, single = twins(mesh, nn.Sequential(nn.Linear(4, 4), Scale()), (rows(4),))
    for _ in range(3):
        assert_same_call(parallel, single, rows(4))
    gain.value = 2.5
    with pytest.warns(UserWarning, match=r"no longer computes.*aten\.mul\.Tensor in 1 .*number 4") as caught:
        for _ in range(6):
            assert_same_call(parallel, single, rows(4))
    assert len(caught) == 1


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_new_trace_finds_what_no_guard_saw(two_ranks, as_tensor):
    two_ranks.run(an_unseen_change, {"fsdp": 2}, as_tensor)


def test_a_step_that_is_seldom_used_is_checked_too():
    gain = hidden_setting()
    parallel, single = alone(scaled_by(lambda: gain.value))
    x = rows(3, 5)
    with torch.no_grad():
        parallel(x)
    gain.value = 2.0
    with pytest.warns(UserWarning, match="no longer computes"):
        assert_same_call(parallel, single, x)
    with pytest.warns(UserWarning, match="no longer computes"), torch.no_grad():
        assert_equal(parallel(x), single(x))


def test_a_model_that_can_no_longer_be_traced_keeps_running():
    gain = hidden_setting()
    parallel, single = alone(scaled_by(lambda: 1 / gain.value))
    x = rows(3, 5)
    gain.value = 0.0
    with pytest.warns(UserWarning, match="could not be traced again.*ZeroDivisionError") as caught:
        for _ in range(4):
            assert_equal(parallel(x), x * single.w)
    assert len(caught) == 1


def test_tracing_again_goes_unnoticed(capsys, caplog):
    def forward(m, x):
        print("from forward")
        logging.getLogger(__name__).warning("from forward")
        warnings.warn("from forward", stacklevel=1)
        return F.dropout(m.norm(x), 0.5)

    def run(model, steps=8):
        torch.manual_seed(0)
        results = []
        for _ in range(steps):
            results.append(model(rows(6)).detach())
            warnings.warn("from the loop", stacklevel=1)
        return results, torch.get_rng_state(), model.norm.running_mean, model.norm.num_batches_tracked

    model = Lambda(forward, norm=nn.BatchNorm1d(4))
    with pytest.warns(UserWarning, match="from forward"):
        checked, unchecked = (twins({"dp": 1}, copy.deepcopy(model), (rows(6),))[0] for _ in range(2))
    with mock.patch.object(step_cache.StepCache, "_traces_alike"), pytest.warns(UserWarning, match="loop"):
        expected = run(unchecked)
    capsys.readouterr()
    caplog.clear()
    with (
        mock.patch.object(step_cache, "retrace", wraps=step_cache.retrace) as traces,
        warnings.catch_warnings(record=True, action="default") as caught,
    ):
        found = run(checked)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert traces.call_count == 3
    assert [str(each.message) for each in caught] == ["from the loop"]
    assert (capsys.readouterr().out, caplog.text) == ("", "")


def test_a_profile_times_no_trace():
    parallel, _ = alone(scaled_by(lambda: 2.0))
    with mock.patch.object(step_cache, "retrace", wraps=step_cache.retrace) as traces:
        mw.profile(parallel, lambda: parallel(rows(3, 5)).sum().backward())
        assert traces.call_count == 0
        parallel(rows(3, 5))
    assert traces.call_count == 1


def test_a_model_of_transformers_trains_with_no_warning_and_no_capture():
    parallel, single = twins({"dp": 1}, llama(), tokens(4, 6, padded=True))
    with counting_captures() as captures:
        for length in (6, 9, 7, 5):
            batch = tokens(4, length, padded=True)
            parallel(**batch).loss.backward()
            single(**batch).loss.backward()
    assert captures.call_count == 0
    torch.testing.assert_close(parallel.lm_head.weight.grad, single.lm_head.weight.grad)


@functools.singledispatch
def by_type(size):
    return False


@by_type.register
def _(size: int):
    return True


def by_pattern(size):
    match size:
        case int():
            return True
    return False


STAY_SYMBOLIC = {
    "int": lambda shape: isinstance(shape[1], int),
    "int or tuple": lambda shape: isinstance(shape[0] * 2, int | tuple),
    "not float": lambda shape: isinstance(shape[1], float),
    "Integral": lambda shape: isinstance(shape[1], numbers.Integral),
    "Real": lambda shape: isinstance(shape[1] / 2, numbers.Real),
    "Size": lambda shape: isinstance(shape, torch.Size) and isinstance(shape[1:], torch.Size),
    "float": lambda shape: isinstance(shape[1] / 2, float),
    "bool": lambda shape: isinstance(shape[1] > 1, bool),
    "class": lambda shape: shape[1].__class__ is int,
    "isscalar": lambda shape: np.isscalar(shape[1]),
    "dispatch": lambda shape: by_type(shape[1]),
    "pattern": lambda shape: by_pattern(shape[1]),
}
NEED_NUMBERS = {
    "type": lambda shape: type(shape[1]) is int,
    "type of a ratio": lambda shape: type(shape[0] / 2) in (int, float),
    "all types": lambda shape: set(map(type, shape)) == {int},
}


@pytest.mark.parametrize("name", STAY_SYMBOLIC | NEED_NUMBERS)
def test_a_size_has_the_type_that_it_has_on_one_device(name):
    test = (STAY_SYMBOLIC | NEED_NUMBERS)[name]
    model = Lambda(lambda m, x: x * m.w * (2.0 if test(x.shape) else 3.0), w=torch.randn(4))
    assert mw.verify(model, (rows(4, 5).float(),), plain_plan(model, (rows(4, 5).float(),), {"dp": 2}))
    parallel, single = alone(model)
    with counting_captures() as captures:
        for shape in ((3, 5), (4, 9)):
            assert_same_call(parallel, single, rows(*shape))
    assert captures.call_count == (name in NEED_NUMBERS)
