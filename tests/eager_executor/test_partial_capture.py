"""The rest of a model runs compiled around the modules that cannot be captured."""

import contextvars
import copy
import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.errors import EagerWarning, UsageError
from meshwright.runtime.eager_executor.executor import EagerExecutor
from tests.eager_executor.test_training import assert_trains_alike, seed
from tests.eager_executor.uncapturable import WIDTH, Net, batch
from tests.training.decoder import assert_equal, assert_same_gradients, twins

DP, FSDP, TP = {"dp": 2}, {"fsdp": 2}, {"tp": 2}


class Routed(nn.Module):
    """Sends the whole batch to one of two experts, by its values, with some noise from Python."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(3)

    def forward(self, h):
        return self.norm(self.experts[int(h.sum() > 0)](h)) * random.random()


class Wrapper(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(WIDTH))

    def forward(self, h):
        return self.function(self, h * self.scale)


def with_last(*modules):
    model = Net()
    for block, module in zip(model.blocks, modules):
        block.append(module)
    return model


def eager_calls(parallel, action):
    """The paths of the outermost modules that the executor runs."""
    paths = {module: path for path, module in parallel.named_modules()}
    with mock.patch.object(
        EagerExecutor, "running", autospec=True, side_effect=EagerExecutor.running
    ) as calls:
        action()
    return [paths.get(call.args[1], "") for call in calls.call_args_list]


def quiet_twins(mesh, model, **options):
    with warnings.catch_warnings(action="ignore", category=EagerWarning):
        return twins(mesh, model, batch(), **options)


def routed(mesh, count, options):
    parallel, single = quiet_twins(mesh, with_last(*(Routed() for _ in range(count))), **options)
    with warnings.catch_warnings(action="error", category=EagerWarning):
        calls = eager_calls(parallel, lambda: assert_trains_alike(parallel, single))
    assert parallel.blocks[0][4].experts[2].weight.grad is None
    return calls


@pytest.mark.parametrize(
    ("mesh", "count", "options"),
    [(FSDP, 1, {}), (DP, 3, {"zero": 1}), (TP, 2, {}), (FSDP, 2, {"recompute": "full"})],
    ids=str,
)
def test_only_the_modules_that_need_it_run_eagerly(two_ranks, mesh, count, options):
    modules = [f"blocks.{layer}.4" for layer in range(count)]
    # The first call of each kind, in training and in evaluation, runs wholly op by op.
    assert two_ranks.run(routed, mesh, count, options) == [["", *modules, *modules, ""]] * 2


def assert_same_steps(parallel, single, count):
    for number in range(count):
        example = batch(4)
        for model in (parallel, single):
            seed(number)
            model(**example)["loss"].backward()
        assert_same_gradients(parallel, single)
    assert_equal(mw.full_state_dict(parallel), dict(single.state_dict()))


class Varying(nn.Module):
    """Returns as many features as it has been called times."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, h):
        self.calls += 1
        return h[..., : int(self.calls)]


def surprised():
    model = with_last(nn.Sequential(Varying(), nn.AdaptiveAvgPool1d(WIDTH)))
    parallel, single = quiet_twins(FSDP, model)
    with pytest.warns(EagerWarning, match=r"blocks\.0\.4\.0 has returned other shapes"):
        return eager_calls(parallel, lambda: assert_same_steps(parallel, single, 3))


def test_a_result_of_another_shape_makes_the_whole_call_eager(two_ranks):
    assert two_ranks.run(surprised) == [["", "blocks.0.4.0", "", ""]] * 2


def borrowing():
    model = with_last(Wrapper(lambda module, h: h * module.lender[0].bias.sum() * float(h.detach().max())))
    model.head = nn.Sequential(nn.Linear(WIDTH, 20000), nn.Linear(20000, 5))
    model.blocks[0][4].lender = [model.head[1]]
    parallel, single = quiet_twins(DP, model)
    with pytest.warns(EagerWarning, match="tensors that are not its own"):
        assert_same_steps(parallel, single, 3)


def test_a_module_that_uses_another_modules_weight_gives_it_a_gradient(two_ranks):
    two_ranks.run(borrowing)


KEPT = []


def keep(module, h):
    KEPT.append(h)
    return h * float(h.detach().max())


def test_a_gradient_that_cannot_reach_the_compiled_layers_is_an_error():
    parallel, _ = quiet_twins({"dp": 1}, with_last(Wrapper(keep)))
    parallel(**batch()), parallel(**batch())
    with pytest.raises(UsageError, match="eager=True"):
        KEPT[-1].sum().backward()
    KEPT.clear()


def scaled(precision):
    single, example = (
        with_last(Routed()),
        {key: x.float() if key == "x" else x for key, x in batch(4).items()},
    )
    single.blocks[0][4].norm = nn.Identity()
    parallel = copy.deepcopy(single)
    with warnings.catch_warnings(action="ignore", category=EagerWarning):
        parallel = mw.parallelize(parallel, example, mesh=mw.Mesh(fsdp=2), precision=precision, time_budget=0)
    for model in (parallel, parallel, single):
        seed(0)
        model.zero_grad()
        model(**example)["loss"].backward()
    pairs = [
        (p.grad.full_tensor(), q.grad)
        for p, q in zip(parallel.parameters(), single.parameters())
        if q.grad is not None
    ]
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


def test_the_loss_scale_is_removed_from_the_modules_gradients_too(two_ranks):
    assert max(two_ranks.run(scaled, "fp16")) < 0.05


SETTINGS, FACTOR = {"factor": 1.0}, contextvars.ContextVar("factor", default=1.0)


class Signed(nn.Linear):
    """Cannot be captured, and has every kind of state."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.factor = 1.0
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, h, extras=None, skips=False):
        self.calls += 1
        factor = self.factor * SETTINGS["factor"] * FACTOR.get() * (1 if h.sum() > 0 else -1)
        if extras is not None and self.calls > 1:
            extras.append(h.mean())
        return h if skips else super().forward(h) * factor * torch.rand(WIDTH)


def with_attribute(caller, h):
    with mock.patch.object(caller.inner, "factor", 0.5):
        return caller.inner(h)


def with_global(caller, h):
    SETTINGS["factor"] = 0.5
    try:
        return caller.inner(h)
    finally:
        SETTINGS["factor"] = 1.0


def with_context_variable(caller, h):
    token = FACTOR.set(0.5)
    try:
        return caller.inner(h)
    finally:
        FACTOR.reset(token)


def with_other_weight(caller, h):
    return torch.func.functional_call(caller.inner, {"weight": caller.inner.weight * 2}, (h,))


def with_list(caller, h):
    extras = []
    return caller.inner(h, extras) + sum(extras)


def checkpointed(caller, h, use_reentrant=False):
    return checkpoint(lambda h: (h + caller.inner(h)).sin(), h, use_reentrant=use_reentrant)


CALLERS = {
    "attribute": with_attribute,
    "global": with_global,
    "context variable": with_context_variable,
    "functional_call": with_other_weight,
    "list": with_list,
    "checkpoint": checkpointed,
    "reentrant checkpoint": lambda caller, h: checkpointed(caller, h, use_reentrant=True),
    "write to an alias": lambda caller, h: caller.inner(h, skips=True).mul_(2) + h,
    "unused result": lambda caller, h: (caller.inner(h), h)[1],
}


class Small(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.caller = Wrapper(function)
        self.caller.inner = Signed()

    def forward(self, x, y):
        return {"loss": self.caller(x).square().mean()}


@pytest.mark.filterwarnings("ignore::meshwright.errors.EagerWarning")
@pytest.mark.parametrize("name", CALLERS)
def test_all_that_passes_between_a_module_and_its_caller_counts(name):
    assert_same_steps(*quiet_twins({"dp": 1}, Small(CALLERS[name]), compile=False), 2)
