"""The one-device LoRA script in examples/ and its parallel twin."""

import contextlib
import difflib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(name, model, out, steps):
    """Each step's length and loss."""
    args = [name, model, str(EXAMPLES / "chats.jsonl"), str(out), str(steps)]
    with mock.patch.object(sys, "argv", args), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [(int(words[3]), float(words[5])) for words in map(str.split, printed.getvalue().splitlines())]


def assert_twins_agree(ranks, model, folder, steps):
    lengths, losses = zip(*run_script("lora.py", model, folder / "single", steps))
    assert len(losses) == steps and len(set(lengths)) > 2
    for parallel in ranks.run(run_script, "lora_parallel.py", model, folder / "parallel", steps):
        assert parallel == [(n, pytest.approx(loss, rel=1e-4)) for n, loss in zip(lengths, losses)]
    return losses, [loss for _, loss in parallel]


def adapters_in(folder):
    tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def test_the_twins_are_a_few_lines_apart():
    single, parallel = ((EXAMPLES / name).read_text().split("\n") for name in ("lora.py", "lora_parallel.py"))
    assert sum(line.startswith("+ ") and line != "+ " for line in difflib.ndiff(single, parallel)) <= 5


def test_the_twins_agree(two_ranks, tmp_path):
    from meshwright.cli.hub import byte_tokenizer
    from tests.models import llama

    llama(vocabulary=256, layers=1).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert_twins_agree(two_ranks, str(tmp_path), tmp_path, 7)
    ours, theirs = (adapters_in(tmp_path / name) for name in ("parallel", "single"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.full
@pytest.mark.timeout(3000)
def test_the_twins_agree_on_a_pretrained_model(two_ranks, tmp_path):
    with mock.patch("tests.ranks.LIMIT_SECONDS", 2000):
        single, parallel = assert_twins_agree(two_ranks, "HuggingFaceTB/SmolLM2-135M", tmp_path, 20)
    # AdamW magnifies the rounding of one device's softmax, so single elements are up to 2e-3 apart.
    ours, theirs = (adapters_in(tmp_path / name) for name in ("parallel", "single"))
    assert (ours - theirs).norm() < 5e-3 * theirs.norm()
    print(max(abs(a / b - 1) for a, b in zip(single, parallel)), (ours - theirs).norm() / theirs.norm())
