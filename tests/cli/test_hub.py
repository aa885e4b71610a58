"""Models from a hub that is a mock: its downloads fill a real cache, and the client itself stays offline."""

import os
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants, errors
from safetensors.torch import save_file
from torch import nn

import meshwright as mw
from meshwright.checkpoint.huggingface.revisions import HubModel
from meshwright.cli import hub, training_recipe
from meshwright.cli.models import find_model
from meshwright.errors import DataError

REPO, OLD, NEW = "someone/model", "a" * 40, "b" * 40
MODEL = HubModel(REPO, OLD)


class Hub:
    def __init__(self, cache):
        self._snapshots, self.latest = cache / "models--someone--model" / "snapshots", OLD

    def folder(self, commit):
        (self._snapshots / commit).mkdir(parents=True, exist_ok=True)
        return self._snapshots / commit

    def snapshot_download(self, repo, revision=None, allow_patterns=None):
        return str(self.folder(revision or self.latest))

    def hf_hub_download(self, repo, name, revision):
        raise errors.EntryNotFoundError(name)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fake = Hub(tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    return fake


def failing(monkeypatch, error, cause=None):
    error.__cause__ = cause
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))


def test_files_that_the_hub_lacks_are_absent(remote):
    assert hub.load_tokenizer(MODEL) is None and not hub.has_safetensors(MODEL)


@pytest.mark.parametrize(
    ("error", "cause", "words"),
    [
        (errors.LocalEntryNotFoundError("Cannot find the file"), TimeoutError("timed out"), "timed out"),
        (OSError("429 Too Many Requests"), None, "429"),
        (OSError(28, "No space left on device"), None, "No space left"),
    ],
)
@pytest.mark.parametrize(
    "ask", [hub.load_tokenizer, hub.has_safetensors, lambda home: hub.add_generation_config(None, home)]
)
def test_any_other_failure_is_an_error_with_its_cause(remote, monkeypatch, ask, error, cause, words):
    failing(monkeypatch, error, cause)
    with pytest.raises(DataError, match=f"{REPO}.*{words}") as caught:
        ask(MODEL)
    assert caught.value.__cause__ is error


def test_offline_the_cache_is_enough_but_bytes_do_not_replace_a_tokenizer(remote, monkeypatch):
    failing(monkeypatch, errors.LocalEntryNotFoundError("Outgoing traffic has been disabled"))
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    (remote.folder(OLD) / "model.safetensors.index.json").touch()
    assert hub.has_safetensors(MODEL)
    hub.add_generation_config(None, MODEL)
    with pytest.raises(DataError, match=r"tokenizer.*Outgoing traffic"):
        hub.load_tokenizer(MODEL)


def test_a_resumed_run_reads_the_commit_that_it_began_with(remote, cli, notes):
    find_model("tiny-llama", layers=1).build()[0].save_pretrained(remote.folder(OLD))
    command = "train", REPO, "--data", notes, "--checkpoint", "run", "--seq", 16
    cli.json(*command, "--steps", 1)
    remote.latest = NEW
    shutil.copytree(remote.folder(OLD), remote.folder(NEW), dirs_exist_ok=True)
    (remote.folder(NEW) / "config.json").write_text("{")
    assert cli.json(*command, "--steps", 2)["resumed_from"] == 1
    assert "Cannot read the config" in cli.error("train", REPO, "--data", notes)


def with_a_push_between_the_ranks(cache):
    remote = Hub(cache)
    remote.latest = (OLD, NEW)[dist.get_rank()]
    launched = mock.patch.dict(os.environ, RANK=str(dist.get_rank()), WORLD_SIZE="2")
    with mock.patch("huggingface_hub.snapshot_download", remote.snapshot_download):
        model = nn.Linear(2, 2, bias=False, device="meta")
        model = mw.parallelize(model, (torch.ones(2, 2),), weights=REPO, mesh=mw.Mesh(dp=2), search=False)
        with launched:
            return model.weight.sum().item(), training_recipe._hub_model(REPO, None)


def test_all_ranks_read_the_commit_that_rank_0_finds(two_ranks, tmp_path):
    for commit, value in ((OLD, 1.0), (NEW, 2.0)):
        save_file({"weight": torch.full((2, 2), value)}, Hub(tmp_path).folder(commit) / "model.safetensors")
    assert two_ranks.run(with_a_push_between_the_ranks, tmp_path) == [(4.0, MODEL)] * 2
