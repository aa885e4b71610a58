"""Packed sequences are captured, split by batch, in one program for all lengths."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import meshwright as mw
from meshwright.errors import CaptureError
from tests.models import Lambda, plain_plan, verified_plan
from tests.training.decoder import counting_captures


class Tagger(nn.Module):
    """`use` takes the model, the packed inputs and the padded ones, and returns what the head reads."""

    def __init__(self, rnn, use, is_sorted=False):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 4), rnn, nn.LazyLinear(2)
        self.use, self.is_sorted = use, is_sorted
        self(*batch(5, 3, 2, 1))

    def forward(self, ids, lengths):
        x = self.embed(ids)
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=self.is_sorted)
        return self.head(self.use(self, packed, x)).square().mean()


def batch(*lengths, steps=5):
    return torch.randint(9, (len(lengths), steps)), torch.tensor(lengths)


def padded(m, packed, x):
    outputs, lengths = pad_packed_sequence(m.rnn(packed)[0], batch_first=True, padding_value=0.5)
    return outputs / lengths[:, None, None]


def as_long_as_the_input(m, packed, x):
    return torch.cat([pad_packed_sequence(m.rnn(packed)[0], True, total_length=x.shape[1])[0], x], -1)


def last_states(m, packed, x):
    first = x[:, 0].expand(2, -1, -1).contiguous()
    return torch.cat(m.rnn(packed, (first[..., :3].contiguous(), first))[1], -1).transpose(0, 1)


def rebuilt(m, packed, x):
    packed = PackedSequence(packed.data.cumsum(0).tanh(), *packed[1:])
    return padded(m, packed, x)


def in_sorted_order(m, packed, x):
    outputs = m.rnn(PackedSequence(packed.data, packed.batch_sizes))[0]
    outputs.data.mul_(2)
    return pad_packed_sequence(outputs, True, total_length=7)[0] * x[:, :1]


# The first three keep each row to itself.
MODELS = {
    "lstm": lambda: Tagger(nn.LSTM(4, 3, 2, bidirectional=True), padded),
    "sorted gru": lambda: Tagger(nn.GRU(4, 3, bias=False), as_long_as_the_input, is_sorted=True),
    "states": lambda: Tagger(nn.LSTM(4, 4, bidirectional=True, proj_size=3), last_states),
    "data": lambda: Tagger(nn.RNN(4, 3), lambda m, packed, x: m.rnn(packed)[0].data.cumsum(0)),
    "rebuilt": lambda: Tagger(nn.GRU(4, 3), rebuilt),
    "sorted order": lambda: Tagger(nn.GRU(4, 4), in_sorted_order),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def lengths_for(model, *lengths, **options):
    return batch(*(sorted(lengths, reverse=True) if model.is_sorted else lengths), **options)


@pytest.mark.parametrize(
    "name", [name if name == "lstm" else pytest.param(name, marks=pytest.mark.full) for name in MODELS]
)
def test_shards_give_the_results_of_one_device(name):
    model = MODELS[name]()
    example = lengths_for(model, 2, 4, 1, 4, 3)
    plan = mw.plan(model, example, mesh=mw.Mesh(fsdp=2, tp=2), eager=False)
    assert plan.layout("embed")[0] == "fsdp"
    mw.verify(model, example, plan)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("lstm", marks=pytest.mark.full),
        "sorted gru",
        pytest.param("states", marks=pytest.mark.full),
    ],
)
def test_rows_run_in_microbatches(name):
    model = MODELS[name]()
    example = lengths_for(model, 2, 5, 1, 4)
    mw.verify(model, example, mw.plan(model, example, mesh=mw.Mesh(pp=2), microbatches=2, eager=False))


@pytest.mark.parametrize(
    "name",
    [name if name in ("lstm", "rebuilt") else pytest.param(name, marks=pytest.mark.full) for name in MODELS],
)
def test_new_lengths_take_no_capture(name):
    single = MODELS[name]()
    parallel = mw.parallelize(copy.deepcopy(single), lengths_for(single, 2, 5, 1, 4), eager=False)
    for given in (lengths_for(single, 3, 1, 2, 3), lengths_for(single, 6, 6, 6, steps=6)):
        with counting_captures() as compile_step:
            losses = parallel(*given), single(*given)
        assert compile_step.call_count == 0
        torch.testing.assert_close(*losses)
        sum(losses).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (parallel, single)))


@pytest.mark.full
def test_outputs_may_be_taken_to_be_as_long_as_the_input():
    single = Tagger(nn.GRU(4, 4), lambda m, packed, x: padded(m, packed, x) + x)
    parallel = mw.parallelize(copy.deepcopy(single), batch(2, 5, 1, 4), eager=False)
    given = batch(7, 1, 3, steps=7)
    with counting_captures() as compile_step:
        torch.testing.assert_close(parallel(*given), single(*given))
    assert compile_step.call_count == 0


@pytest.mark.full
def test_dropout_between_layers_draws_as_on_one_device():
    model, example = Tagger(nn.LSTM(4, 3, 2, dropout=0.5), padded), batch(2, 5, 1, 4)
    mw.verify(model, example, mw.plan(model, example, mesh=mw.Mesh(fsdp=2), eager=False))


def test_lengths_may_pass_through_numpy_but_not_be_read_there():
    def model_of(convert):
        def loss(m, x, lengths):
            return m.rnn(pack_padded_sequence(x, convert(lengths.numpy()), True, False))[1].square().mean()

        return Lambda(loss, rnn=nn.GRU(2, 3))

    example = torch.randn(3, 4, 2), torch.tensor([2, 4, 1])
    verified_plan(model_of(lambda lengths: lengths), example, {"dp": 2})
    with pytest.raises(CaptureError, match="reads them into Python"):
        plain_plan(model_of(lambda lengths: lengths.clip(1, 3)), example, {"dp": 2})


def test_unsorted_lengths_are_refused_where_pytorch_refuses_them():
    with pytest.raises(Exception, match="enforce_sorted=False"):
        mw.plan(MODELS["sorted gru"](), batch(2, 5, 1), eager=False)
