"""`--task sft` and `--task dpo`: which tokens count, and that the loss is that of each record run alone."""

import copy
import json
import math
import os
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshwright as mw
from meshwright.cli import hub
from meshwright.cli.lora import Lora
from meshwright.cli.models import Configured
from meshwright.cli.objective import Objective
from meshwright.cli.packing_check import why_not_packed
from meshwright.data.corpus.packing import packed, row_of
from meshwright.data.corpus.records import Columns
from meshwright.data.corpus.rendering import Document, Renderer
from tests.cli.conftest import Command
from tests.released.subjects import llama

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}|{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [{"messages": chat(f"{n}+{n}?", str(2 * n), *["Sure?", "Yes"][: n % 2 * 2])} for n in range(9)]
PAIRS = [{"prompt": chat(f"{n}+{n}?"), "chosen": str(2 * n), "rejected": "No" * n + "."} for n in range(4)]


def tokenizer_with(template):
    tokenizer = hub.byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def documents_of(row, tokenizer, task="sft"):
    record, renderer = Columns(task, {}).record_of(row), Renderer(tokenizer)
    return renderer.answers(record) if task == "dpo" else [renderer.document(record)]


def counted(row, template=TEMPLATE, task="sft"):
    documents = documents_of(row, tokenizer_with(template), task)
    return [bytes(each.ids[each.counts].tolist()).decode() for each in documents]


def log_likelihood(model, document):
    """Of one document, alone and with no padding."""
    ids = torch.tensor(document.ids).long()
    return (
        model(ids[None])
        .logits[0, :-1]
        .log_softmax(-1)[range(len(ids) - 1), ids[1:]][document.counts[1:]]
        .sum()
    )


def mean_loss(model, documents):
    return -sum(log_likelihood(model, x) for x in documents) / sum(x.counts[1:].sum() for x in documents)


def dpo_loss(policy, reference, pairs, beta):
    ratios = [[log_likelihood(policy, x) - log_likelihood(reference, x) for x in pair] for pair in pairs]
    return -sum(torch.nn.functional.logsigmoid(beta * (good - bad)) for good, bad in ratios) / len(pairs)


@pytest.fixture
def model(cli):
    """A model in the folder `model`, beside `chats.jsonl` and `pairs.jsonl`."""
    built = llama(num_hidden_layers=1, initializer_range=0.3)
    built.save_pretrained("model")
    tokenizer_with(TEMPLATE).save_pretrained("model")
    for name, rows in (("chats", CHATS), ("pairs", PAIRS)):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return built


def test_only_answers_count():
    assert counted(CHATS[1]) == ["2|Yes|"]
    assert counted({"prompt": chat("a", "b", "c"), "completion": "d"}) == ["d|"]
    assert counted({"prompt": "a", "completion": " b"}) == [" b\n"]
    assert counted({"instruction": "a", "input": "b", "output": "c", "text": "all"}) == ["c|"]
    assert counted({"instruction": "a", "output": "c"}, template=None) == ["c\n"]
    marked = "{% for m in messages %}<{% generation %}{{ m.content[0] }}{% endgeneration %}>{% endfor %}"
    assert counted({"messages": chat("ab", "cd")}, marked) == ["ac"]


def test_a_template_that_rewrites_earlier_turns():
    drops_reasoning = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('#')[-1]")
    assert counted({"messages": chat("a", "hm#b", "c", "so#d")}, drops_reasoning) == ["b|so#d|"]
    tokenizer = tokenizer_with(TEMPLATE.replace("|", "{{ '<end>' if loop.last else '<turn>' }}"))
    tokenizer.add_tokens(["<end>", "<turn>"])
    (document,) = documents_of({"messages": chat("a", "b", "c", "d")}, tokenizer)
    assert tokenizer.decode(document.ids[document.counts]) == "b<turn>d<end>"
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content ~ m.tool_calls")
    calling = chat("a", "b", "c", "d")
    calling[1]["tool_calls"] = "()"
    (document,) = documents_of({"messages": calling}, tokenizer)
    assert tokenizer.decode(document.ids[document.counts]) == "b()<turn>d<end>"


def test_pairs_in_each_form():
    whole = {"chosen": chat("q", "good"), "rejected": chat("q", "bad")}
    split = {"prompt": chat("q"), "chosen": whole["chosen"][1:], "rejected": whole["rejected"][1:]}
    for row in (
        whole,
        whole | {"prompt": "q"},
        whole | {"prompt": chat("q")},
        whole | {"messages": whole["chosen"]},
        split,
        split | {"chosen": whole["chosen"]},
        {"question": "q", "chosen": "good", "rejected": "bad"},
    ):
        assert counted(row, task="dpo") == ["good|", "bad|"]
        assert bytes(documents_of(row, tokenizer_with(TEMPLATE), "dpo")[1].ids.tolist()) == b"<u>q|<a>bad|"
    assert counted({"chosen": "It is good", "rejected": "It is bad"}, task="dpo") == [" good\n", " bad\n"]


def test_a_pair_keeps_a_prompt_that_its_answers_do_not_repeat():
    system = [{"role": "system", "content": "s"}]
    good, bad = (system + chat("q", "a", "r", answer) for answer in ("good", "bad"))
    for end, start in ((1, 1), (2, 2), (3, 3), (4, 4), (4, 1), (4, 0)):
        row = {"prompt": good[:end], "chosen": good[start:], "rejected": bad[start:]}
        ids = documents_of(row, tokenizer_with(TEMPLATE), "dpo")[1].ids
        assert bytes(ids.tolist()) == b"<s>s|<u>q|<a>a|<u>r|<a>bad|"
        assert counted(row, task="dpo") == ["good|", "bad|"]


@pytest.mark.full
def test_the_tokens_that_count_are_those_of_trl(tmp_path):
    import datasets
    import trl

    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    except OSError:
        pytest.skip(f"{SMOL} cannot be downloaded")
    texts = ["Hello", " spaced ", "\nnew line\n\n", "  code()", "é語👩", "assistant", "<|im_end|>", "ing"]
    pairs = [(first, second) for first in texts for second in texts]
    system = [{"role": "system", "content": "Be brief."}]
    small = llama(vocab_size=len(tokenizer))

    def prepared(trainer, config, rows, **settings):
        args = config(tmp_path, use_cpu=True, bf16=False, report_to=[], **settings)
        reference = {"ref_model": copy.deepcopy(small)} if trainer is trl.DPOTrainer else {}
        data = datasets.Dataset.from_list(rows)
        return trainer(
            small, args=args, train_dataset=data, processing_class=tokenizer, **reference
        ).train_dataset

    for rows in (
        [{"messages": system[: len(a) % 2] + chat(a, b, b, a)} for a, b in pairs],
        [{"prompt": chat(a, b, a), "completion": chat(a, b)[1:]} for a, b in pairs],
        [{"prompt": a, "completion": b} for a, b in pairs],
    ):
        theirs = prepared(trl.SFTTrainer, trl.SFTConfig, rows, assistant_only_loss="messages" in rows[0])
        for row, expected in zip(rows, theirs, strict=True):
            (ours,) = documents_of(row, tokenizer)
            assert ours.ids.tolist() == expected["input_ids"]
            assert np.where(ours.counts, ours.ids, -100).tolist() == expected["labels"], row
    for rows in (
        [{"prompt": a, "chosen": b, "rejected": a} for a, b in pairs],
        [{"chosen": chat(a, b), "rejected": chat(a, a + "!")} for a, b in pairs],
    ):
        for row, expected in zip(rows, prepared(trl.DPOTrainer, trl.DPOConfig, rows), strict=True):
            for ours, name in zip(documents_of(row, tokenizer, "dpo"), ("chosen_ids", "rejected_ids")):
                assert ours.ids[~ours.counts].tolist() == expected["prompt_ids"]
                assert ours.ids[ours.counts].tolist() == expected[name]


def test_packing_keeps_each_document_whole_and_wastes_little():
    sizes = np.random.default_rng(0).integers(1, 60, 2000)
    rows = list(
        packed((Document(np.full(size, at), np.ones(size, bool)) for at, size in enumerate(sizes)), 100)
    )
    assert sorted(document.ids[0] for row in rows for document in row) == list(range(len(sizes)))
    assert max(sum(len(document.ids) for document in row) for row in rows) <= 100
    assert sizes.sum() / (100 * len(rows)) > 0.98


@pytest.mark.parametrize(
    "mesh", [{"fsdp": 2}, *(pytest.param({axis: 2}, marks=pytest.mark.full) for axis in ("tp", "cp", "pp"))]
)
def test_packed_rows_give_the_loss_and_gradients_of_their_documents_one_by_one(mesh):
    documents = [x for row in CHATS for x in documents_of(row, tokenizer_with(TEMPLATE))]
    documents.append(Document(np.arange(5), np.ones(5, bool)))  # A text, which follows another document.
    rows = np.stack([row_of(group, 64, 0) for group in packed(documents, 64)]).astype(np.int64)
    objective, alone = Objective("sft", None, 0, True, True), llama(initializer_range=0.3)
    together, batch = objective.module_of(copy.deepcopy(alone)), objective.batch(rows)
    assert len(rows) < len(documents) / 2
    mw.verify(together, batch, mw.plan(together, batch, mesh=mw.Mesh(**mesh), search=False))
    losses = together(**batch), mean_loss(alone, documents)
    gradients = [torch.autograd.grad(x, list(m.parameters())) for x, m in zip(losses, (together, alone))]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("family", "sizes", "reason"),
    [
        ("llama", {}, None),
        ("gpt2", {}, None),
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, "would see one another"),
        ("bloom", {}, "takes no position_ids"),
    ],
)
def test_documents_are_packed_only_if_the_model_keeps_them_apart(family, sizes, reason):
    source = Configured(hf.AutoConfig.for_model(family, num_hidden_layers=2, **sizes), torch.float32)
    found = why_not_packed(source, source.outline()[0])
    assert found is None if reason is None else reason in found


def test_a_model_that_ignores_position_ids_gets_a_row_for_each_document(cli, model):
    Path("net.py").write_text(
        "import torch, transformers\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.inner = transformers.AutoModelForCausalLM.from_pretrained('model')\n"
        "    def forward(self, input_ids, labels, position_ids=None):\n"
        "        return self.inner(input_ids, labels=labels).loss\n"
    )
    rows = [{"prompt": "a" * n, "completion": "b" * n} for n in (1, 2, 3, 4)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = ("train", "net.py:Net", "--data", "a.jsonl", "--task", "sft", "--steps", 1, "--no-search")
    result = cli(*run, "--json")
    assert "a row of its own" in result.stderr and "Drop --packing" in cli.error(*run, "--packing")
    expected = mean_loss(model, [x for row in rows for x in documents_of(row, hub.byte_tokenizer())])
    assert json.loads(result.stdout)["losses"] == pytest.approx([expected.item()], rel=1e-5)


def test_sft_by_epochs_with_samples_and_tensorboard(cli, model):
    run = ("train", "model", "--data", "chats.jsonl", "--eval-data", "chats.jsonl", "--task", "sft")
    result = cli(*run, "--epochs", 2, "--batch", 2, "--out", "tuned", "--tensorboard", "logs", "--json")
    assert "context  '<u>0+0?|<a>'\n  counts   '0|'" in result.stderr
    assert "An epoch has 4 rows" in result.stderr
    report, tuned = json.loads(result.stdout), hf.AutoModelForCausalLM.from_pretrained("tuned")
    assert len(report["losses"]) == 4
    documents = [x for row in CHATS for x in documents_of(row, tokenizer_with(TEMPLATE))]
    expected = [mean_loss(each, documents).item() for each in (model, tuned)]
    assert [each["loss"] for each in report["evaluations"]] == pytest.approx(expected, rel=1e-5)

    assert [sample["step"] for sample in report["samples"]] == [0, 0, 4, 4]
    sample = report["samples"][-1]
    ids = torch.tensor([list(sample["prompt"].encode())])
    new = tuned.generate(ids, max_new_tokens=32)[0, ids.shape[1] :]
    assert sample["prompt"].endswith("?|<a>") and sample["completion"] == hub.byte_tokenizer().decode(new)

    events = EventAccumulator("logs").Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(report["losses"])
    assert [event.step for event in events.Scalars("eval/loss")] == [0, 4] and events.Tags()["tensors"]


@pytest.mark.parametrize("flags", [(), pytest.param(("--lora", 2), marks=pytest.mark.full)])
def test_dpo_exports_a_policy_with_the_loss_that_it_reports(cli, model, flags):
    run = ("train", "model", "--data", "pairs.jsonl", "--eval-data", "pairs.jsonl", "--task", "dpo", *flags)
    with warnings.catch_warnings(action="error", category=mw.errors.EagerWarning):
        report = cli.json(*run, "--beta", 0.5, "--lr", 0.003, "--steps", 3, "--samples", 0, "--out", "tuned")
    if flags:
        policy = peft.PeftModel.from_pretrained(copy.deepcopy(model), "tuned")
    else:
        policy = hf.AutoModelForCausalLM.from_pretrained("tuned")
    pairs = [documents_of(row, tokenizer_with(TEMPLATE), "dpo") for row in PAIRS]
    last = report["evaluations"][-1]
    assert report["losses"][0] == pytest.approx(math.log(2)) and last["loss"] < 0.6 and last["accuracy"] == 1
    assert last["loss"] == pytest.approx(dpo_loss(policy, model, pairs, 0.5).item(), rel=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("lora", [None, Lora(2, 4, ())])
@pytest.mark.parametrize("axis", ["fsdp", "tp", "pp"])
def test_the_dpo_step_equals_one_device(axis, lora):
    objective = Objective("dpo", lora, 0.5)
    module = objective.module_of(llama(attention_dropout=0.5))
    for parameter in module.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    pairs = [documents_of(row, tokenizer_with(TEMPLATE), "dpo") for row in PAIRS]
    batch = objective.batch(np.array([[row_of([x], 24, 0) for x in pair] for pair in pairs], np.int64))
    plan = mw.plan(module, batch, mesh=mw.Mesh(**{axis: 2}))
    assert not plan.eager and not plan.fallbacks and mw.verify(module, batch, plan)


def train_as_a_rank(folder, args):
    """Runs the command as torchrun's ranks do, and returns what rank 0 prints."""
    before = os.getcwd()
    place = {"RANK": str(torch.distributed.get_rank()), "WORLD_SIZE": "2"}
    try:
        os.chdir(folder)
        with mock.patch.dict(os.environ, place):
            result = Command()(*args, "--json")
    finally:
        os.chdir(before)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("data", "evaluation"),
    [
        (("chats.jsonl", "--task", "sft"), ()),
        pytest.param(
            ("pairs.jsonl", "--task", "dpo"), ("--eval-data", "pairs.jsonl"), marks=pytest.mark.full
        ),
    ],
)
def test_a_run_resumes_with_the_same_batches_on_another_number_of_ranks(
    cli, model, two_ranks, data, evaluation
):
    run, kept = (
        ("train", "model", "--data", *data, "--batch", 2, "--lr", 0.003, "--no-search"),
        ("--checkpoint", "run"),
    )
    begin = (*run, *kept, *evaluation, "--mesh", "fsdp=2", "--steps", 3)
    begun = json.loads(two_ranks.run(train_as_a_rank, Path.cwd(), begin)[0])
    assert [sample["step"] for sample in begun["samples"]] == ([0, 0, 3, 3] if evaluation else [])
    resumed = cli.json(*run, *kept, "--steps", 6)
    assert resumed["resumed_from"] == 3
    assert resumed["losses"] == pytest.approx(cli.json(*run, "--steps", 6)["losses"], rel=1e-4)
    assert f"--task was {data[-1]}, and is now text" in cli.error(*run, *kept, "--task", "text")


def test_plan_size_and_verify_take_the_lora_flags(cli):
    small = ("tiny-llama", "--layers", 1, "--seq", 8, "--no-search")
    lora = ("--lora", 2, "--lora-targets", "q_proj")
    errors = cli.json("verify", *small, *lora)["errors"]
    assert {name.split(".")[-4] for name in errors if name.endswith(".grad")} == {"lora_A", "lora_B"}
    full, adapted = (cli.json("plan", *small, *flags)["memory"] for flags in ((), lora))
    assert sum(adapted.values()) < sum(full.values()) / 2
    assert "Peft" in cli.json("size", *small, *lora, "--machine", "1xH100", "--nodes", 1)["model"]
