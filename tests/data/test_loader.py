"""`model.loader` gives the one-device loop's results, and reads each rank only a part of the data."""

import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import meshwright as mw
from meshwright.checkpoint.values import packed, unpacked
from meshwright.data import dataset_reader as fetching
from meshwright.errors import BatchError, CheckpointError
from tests.training.decoder import HINTS, VOCABULARY, Decoder, assert_equal, text, twins


class Sentences(Dataset):
    def __init__(self, count=17, ragged=False):
        self.count, self.ragged, self.read = count, ragged, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        generator, length = torch.Generator().manual_seed(index), 2 + index % 7 if self.ragged else 6
        ids, labels = torch.randint(VOCABULARY, (2, length), generator=generator)
        return {"ids": ids, "labels": labels}


def padded(items):
    ids = pad_sequence([item["ids"] for item in items], batch_first=True, padding_side="left")
    labels = pad_sequence([item["labels"] for item in items], True, -100, "left")
    return {"ids": ids, "labels": labels}


def all_tensors_are_large():
    return mock.patch.object(fetching, "SHARED_BYTES", 0)


def two_epochs(mesh, options, count=19, **settings):
    """Returns the indices that this rank read."""
    parallel, single = twins(mesh, Decoder(layers=2), text(8), search=False, **options)
    results = []
    for model in (single, parallel):
        torch.manual_seed(3)
        data = Sentences(count, ragged="collate_fn" in settings)
        loader = DataLoader(data, 8, shuffle=True, **settings)
        loader = parallel.loader(loader) if model is parallel else loader
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
        with all_tensors_are_large(), warnings.catch_warnings(action="error"):
            for batch in (batch for _ in range(2) for batch in loader):
                losses.append(model(**{name: x.to("cpu", copy=True) for name, x in batch.items()}).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
        assert len(losses) == 2 * len(loader)
        results.append(losses)
    assert_equal(*results)
    assert_equal(mw.full_state_dict(parallel), dict(single.state_dict()))
    return data.read


def run_two_epochs(mesh, options, settings):
    return two_epochs(mesh, options, **settings)


@pytest.mark.parametrize(
    ("mesh", "options", "settings", "readers"),
    [
        ({"dp": 2, "tp": 2}, {"hints": HINTS, "microbatches": 3}, {}, 2),
        ({"pp": 2, "dp": 2}, {"microbatches": 3}, {}, None),
        ({"x": 4}, {"hints": {"ids": ("x", None), "labels": ("x", None)}}, {}, 1),
        ({"pp": 2, "dp": 2}, {"microbatches": 3}, {"collate_fn": padded, "count": 17}, 1),
    ],
    ids=["dp-tp", "pp-dp", "free axis", "collator"],
)
def test_results_equal_one_device_and_no_row_is_read_in_vain(four_ranks, mesh, options, settings, readers):
    reads, count = four_ranks.run(run_two_epochs, mesh, options, settings), settings.get("count", 19)
    if readers:
        assert sorted(index for read in reads for index in read) == sorted([*range(count)] * 2 * readers)
    assert max(map(len, reads)) <= count + 3


def with_workers():
    # The ranks of these tests are daemons, which may otherwise have no children.
    with mock.patch.dict(torch.multiprocessing.current_process()._config, daemon=False):
        settings = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        return two_epochs({"dp": 2}, {}, count=17, **settings)


def test_workers_and_a_last_batch_of_one_row(two_ranks):
    # The workers read all else. The program for one row, which was captured after they had, runs it twice.
    assert sum(map(len, two_ranks.run(with_workers))) <= 1


def other_uses():
    parallel, single = twins({"dp": 2}, Decoder(), text(8), search=False, microbatches=2)
    data, wholes = Sentences(16), list(DataLoader(Sentences(16), 8))
    with all_tensors_are_large():
        for batch, whole in zip(parallel.loader(DataLoader(data, 8)), wholes):
            with torch.no_grad():  # Another program, which needs other rows.
                assert_equal(parallel(**batch).logits, single(**whole).logits)
            with pytest.warns(UserWarning, match="reads every row"):
                assert batch["ids"].tolist() == whole["ids"].tolist()
                for each in (batch, whole):
                    each["labels"][:, :2] = -100
            assert_equal(parallel(**batch).loss, single(**whole).loss)
    data.read.clear()
    assert_equal(list(parallel.loader(DataLoader(data, 8))), list(DataLoader(Sentences(16), 8)))
    assert len(data.read) == 8
    named = [{"name": str(n), "value": n / 3} for n in range(5)]
    for batch, whole in zip(parallel.loader(DataLoader(named, 4)), DataLoader(named, 4), strict=True):
        assert batch["name"] == whole["name"] and torch.equal(batch["value"], whole["value"])


def test_a_batch_may_be_used_outside_the_model(two_ranks):
    two_ranks.run(other_uses)


class Augmented(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random()])


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, 0.0, 0.0]) for index in torch.randperm(11))


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 3, True, generator=torch.Generator().manual_seed(5)),
    "stream": lambda: DataLoader(Stream(), 3),
}


def linear():
    size = dist.get_world_size() if dist.is_initialized() else 1
    return mw.parallelize(nn.Linear(3, 2), (torch.zeros(3, 3),), mesh=mw.Mesh(dp=size), search=False)


def unbroken(kind):
    """Two epochs' batches, and the state at each point: after each batch, and after each epoch."""
    loader, batches, states = linear().loader(LOADERS[kind]()), [], []
    torch.manual_seed(dist.get_rank())
    for epoch in range(2):
        for batch in loader:
            batches.append(batch.tolist())
            states.append((epoch, len(batches), packed((loader.state_dict(), torch.get_rng_state()), "")))
        states.append((epoch + 1, len(batches), packed((loader.state_dict(), torch.get_rng_state()), "")))
    return batches, states


@pytest.mark.parametrize("kind", LOADERS)
def test_resuming_at_any_point_on_another_number_of_ranks(two_ranks, kind):
    (batches, states), (others, _) = two_ranks.run(unbroken, kind)
    rows = [tuple(row) for batch in batches for row in batch]
    assert batches == others and rows[:11] != rows[11:]
    assert sorted(row[0] for row in rows[:11]) == sorted(row[0] for row in rows[11:]) == [*range(11)]
    assert kind == "stream" or len({noise for row in rows for noise in row[1:]}) == 44
    model = linear()
    for epoch, done, contents in states:
        loader, (state, generator) = model.loader(LOADERS[kind]()), unpacked(contents)
        loader.load_state_dict(state)
        torch.set_rng_state(generator)
        assert [batch.tolist() for _ in range(epoch, 2) for batch in loader] == batches[done:]
    loader = model.loader(DataLoader(Stream() if kind == "stream" else Augmented(), 2))
    with pytest.raises(CheckpointError, match="other batches"):
        loader.load_state_dict(unpacked(states[1][2])[0])
        next(iter(loader))


def mistakes():
    model, own = linear(), dist.get_rank()
    for loader, cause in (
        (DataLoader(Augmented(), 3, sampler=DistributedSampler(Augmented())), "DistributedSampler"),
        (DataLoader([torch.zeros(3)] * (2 + 2 * own), 2), "different batches"),
        (DataLoader([torch.zeros(3), torch.zeros(4)], 2), "do not stack"),
    ):
        with pytest.raises(BatchError, match=cause):
            list(model.loader(loader))
    model = mw.parallelize(nn.Linear(3, 2), (torch.zeros(3, 3),), mesh=mw.Mesh(copies=2), search=False)
    with pytest.raises(BatchError, match="got different values"):
        list(model.loader(DataLoader([torch.full((3,), own)] * 2, 2)))


def test_loaders_that_disagree_are_refused_on_every_rank(two_ranks):
    two_ranks.run(mistakes)
