"""`meshwright train` finds the same records however they were saved, and names what is broken."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import re
import types
import zipfile
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from meshwright.cli import hub
from meshwright.cli.corpus import Corpus, Reading
from meshwright.data.corpus import scratch, storage
from meshwright.errors import DataError

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
CHAT = json.dumps({"messages": MESSAGES})
TEXTS = ["NA", "null", "007", "2024-01-02", "text", 'a "quote", a;\ttab', "two\nlines", " é\u2028語 ", "1e3"]
ROWS = [{"id": number, "text": text} for number, text in enumerate([*TEXTS, None])]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def rows_of(*names, template=None, length=8, rows=None, flag="--data", **reading):
    tokenizer = hub.byte_tokenizer()
    tokenizer.chat_template = template
    with Corpus(names, flag, Reading(**reading), tokenizer) as corpus:
        corpus.describe(length)
        return corpus.write(Path(".rows"), length, rows, 0, True, 256)


def read(*names, **settings):
    """The text that is trained on."""
    return bytes(np.fromfile(rows_of(*names, **settings).path, np.int32).tolist()).decode()


def shuffled(texts):
    return "".join(text + "\n" for text in random.Random(0).sample(texts, len(texts)))


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, **dialect):
    writer = csv.DictWriter(stream := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), stream := io.BytesIO(), row_group_size=4)
    return stream.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
        archive.writestr(f"__MACOSX/._{name}", b"\0")
    return stream.getvalue()


def zstd(content):
    with fsspec.open("packed.zst", "wb", compression="zstd") as stream:
        stream.write(content.encode())
    return Path("packed.zst").read_bytes()


SAVED = {
    "a.jsonl": lambda: lines(ROWS),
    "windows.JSONL": lambda: "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n").replace('"text":', '"Text":'),
    "commas.jsonl": lambda: lines(ROWS).replace("\n", ",\n"),
    "joined.jsonl": lambda: lines(ROWS).replace("\n", "", 3),
    "jq.json": lambda: "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.json": lambda: ",\n".join(json.dumps(row | {"n": [np.nan] * 99}, indent=2) for row in ROWS),
    "a::b.jsonl": lambda: lines(ROWS).replace("\n", ", "),
    "no-commas.json": lambda: f"[\n{lines(ROWS)}]",
    "array.json": lambda: json.dumps(ROWS),
    "nan.json": lambda: json.dumps([*ROWS[:-1], {"text": float("nan")}], indent=1)[:-2] + ",\n]",
    "strings.json": lambda: json.dumps([*TEXTS, None]),
    "wrapped.json": lambda: json.dumps({"version": 1, "data": ROWS}, indent=1),
    "a[1].csv": lambda: table(ROWS),
    "excel.csv": lambda: (
        "\ufeffsep=;\r\nMy data\r\n" + table(ROWS, delimiter=";").replace(";text", ";TEXT", 1)
    ),
    "twice.csv": lambda: table(ROWS[:3]) + table(ROWS[3:]),
    "column.csv": lambda: table([{"text": row["text"]} for row in ROWS]),
    "ended.csv": lambda: table(ROWS, lineterminator=",\r\n").replace(",\r\n", "\r\n", 1),
    "a.tsv": lambda: table(ROWS, delimiter="\t"),
    "a.parquet": lambda: parquet(ROWS),
    "a.parquet.gzip": lambda: parquet(ROWS),
    "a.jsonl.gz": lambda: gzip.compress(lines(ROWS).encode()),
    "a.json.xz": lambda: lzma.compress(json.dumps(ROWS).encode()),
    "a.csv.bz2": lambda: bz2.compress(table(ROWS).encode()),
    "a.jsonl.zst": lambda: zstd(lines(ROWS)),
    "a.zip": lambda: zipped("a.csv", table(ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_tokens_and_counts_the_null(name, capsys):
    assert read(write(name, SAVED[name]())) == shuffled(TEXTS)
    assert (
        f"has texts: {len(TEXTS)}. Skipped as null or empty: 1, the first at {name}"
        in capsys.readouterr().err
    )


def test_text_is_its_utf8_bytes_however_it_was_saved(capsys):
    assert read(write("a.txt", "\ufeff[red]é\r\n<0x41> 語")) == "[red]é\n<0x41> 語\n"
    assert read(write("a.txt.gz", gzip.compress(b"one\r\n"))) == "one\n"
    read(write("a.jsonl.txt", CHAT))
    assert "looks like JSON" in capsys.readouterr().err


def test_a_long_text_is_shuffled_in_passages_from_a_file_or_a_record():
    text = "a" * 2**16 + "b" * 2**16 + "c"
    expected = "".join(random.Random(0).sample(["a" * 2**16, "b" * 2**16, "c\n"], 3))
    assert read(write("a.txt", text)) == read(write("a.jsonl", lines([{"text": text}]))) == expected


def test_several_values_folders_globs_and_splits(capsys):
    write("d/a.txt", "one"), write("d/e/b.jsonl", '{"text": "two"}'), write("d/README.md", "no")
    write("d/.git/c.txt", "no"), write("d/c.png", b"\0")
    assert read("d/a.txt", "d/e/b.jsonl") == read("d") == read("d/**/[ab].*") == shuffled(["one", "two"])
    assert "left out README.md, c.png" in capsys.readouterr().err
    write("s/data/train-0.csv", "text\none\n"), write("s/data/test-0.csv", "text\ntwo\n")
    assert (read("s"), read("s", flag="--eval-data"), read("s:test")) == ("one\n", "two\n", "two\n")
    with pytest.raises(DataError, match="no split 'dev'"):
        read("s:dev")
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    assert read("saved") == shuffled(TEXTS)


def test_only_data_is_read_and_each_file_once(capsys):
    write("d/a.txt", "one"), write("elsewhere/b.txt", "two")
    for name in ("readme.txt", "README_zh.md", "LICENSE.txt", "LICENSE"):
        write(f"d/{name}", "no")
    Path("d/link").symlink_to("../elsewhere"), Path("d/same").symlink_to("../elsewhere")
    assert read("d") == read("d/**/*") == shuffled(["one", "two"])
    assert "left out LICENSE, LICENSE.txt" in capsys.readouterr().err
    assert read("d/*.md") == "no\n"
    write("d/a.txt.gz", gzip.compress(b"one")), read("d")
    assert "a.txt and a.txt.gz, and both are read" in capsys.readouterr().err


def test_a_test_split_is_never_mixed_into_training():
    for folder, name in (("a", "Train.txt"), ("b", "data.txt")):
        write(f"{folder}/{name}", "one"), write(f"{folder}/Test.txt", "two")
        with zipfile.ZipFile("a.zip", "w") as archive:
            archive.writestr(name, "one"), archive.writestr("Test.txt", "two")
        for source in (folder, "a.zip"):
            assert (read(source), read(source, flag="--eval-data")) == ("one\n", "two\n")
    for split in ("train_sft", "test_sft"):
        write(f"c/data/{split}-00000-of-00001.txt", split)
    assert read("c:train_sft") == "train_sft\n"
    with pytest.raises(DataError, match="It has test_sft, train_sft"):
        read("c")


def test_what_is_not_trained_on_is_named(capsys):
    row = {"instruction": "a", "output": "b", "history": [["c", "d"]], "text": "a b"}
    rows = [row, row | {"output": ""}]
    for name, content in (("a.jsonl", lines(rows)), ("a.parquet", parquet(rows))):
        assert len(rows_of(write(name, content), task="sft")) == 1
        said = capsys.readouterr().err
        assert "outputs: 1. Skipped as null or empty: 1" in said and "not used: ['history', 'text']" in said
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    write("a.jsonl", lines([{"messages": [*MESSAGES, call, {"role": "tool", "content": "4"}]}]))
    read("a.jsonl", template=TEMPLATE.replace("messages", "messages if m.role != 'tool'"))
    left_out = re.findall("leaves out (.*), as at a.jsonl, line 1", capsys.readouterr().err)
    assert left_out == ["tool calls", "messages of the role tool"]


def test_a_cell_of_json_that_is_no_chat_stays_text():
    answer = '[{"name": "Ann", "role": "cook"}]'
    assert read(write("a.csv", table([{"prompt": "Who?", "completion": answer}]))) == f"Who?{answer}\n"


def test_the_default_length_suits_a_long_record_that_comes_late():
    write("a.jsonl", lines({"prompt": "a", "completion": "b" * n} for n in [1] * 1001 + [70, 1]))
    with Corpus(["a.jsonl"], "--data", Reading("sft"), hub.byte_tokenizer()) as corpus:
        assert (corpus.longest(1024), corpus.longest(64)) == (72, 64)


def test_large_files_avoid_a_tmp_that_is_memory(monkeypatch):
    mounts = [("/", "ext4"), (str(Path.cwd()), "tmpfs")]
    partitions = [types.SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts]
    monkeypatch.setattr(scratch.psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(scratch.tempfile, "tempdir", str(Path.cwd()))
    monkeypatch.delenv("TMPDIR", raising=False)
    assert scratch.scratch_folder() == "/var/tmp"
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    assert scratch.scratch_folder() == str(Path.cwd())


def test_a_hub_id_is_streamed_no_further_than_asked(monkeypatch):
    def load_dataset(repo, config, split, streaming):
        if (repo, config, split, streaming) != ("someone/set", "en", "dev", True):
            raise FileNotFoundError(f"Dataset {repo} doesn't exist on the Hub")
        return datasets.IterableDataset.from_generator(lambda: ({"text": str(n)} for n in itertools.count()))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("someone/set:en:dev", max_records=3) == shuffled(["0", "1", "2"])
    with pytest.raises(DataError, match=r"other/set:train: .*on the Hub. There is no file or folder"):
        read("other/set")


def test_other_spellings_of_a_chat():
    for name, content in [
        ("a.json", json.dumps([{"messages": MESSAGES}], indent=2)),
        ("a.jsonl", CHAT.replace("user", " User").replace("role", "Role").replace("messages", "MESSAGES")),
        ("a.jsonl", CHAT.replace('"Hi"', '[{"type": "text", "text": "Hi"}]')),
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}'),
        ("a.jsonl", json.dumps({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]})),
        ("a.jsonl", '{"Instruction": "Hi", "input": "", "output": "Yes"}'),
        ("a.jsonl", '{"question": "Hi", "chosen": "Yes", "rejected": "No"}'),
        ("a.csv", table([{"messages": json.dumps(MESSAGES)}])),
        ("a.csv", table([{"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}])),
        ("a.csv", table([{"messages": np.array(MESSAGES)}])),
        ("a.csv", table([{"prompt": "Hi", "completion": MESSAGES[1]}])),
        ("a.parquet", parquet([{"messages": None, "Conversations": MESSAGES}])),
        ("a.jsonl", json.dumps({"text": ["tokens"], "Text": "no", "messages": MESSAGES})),
        ("a.jsonl", json.dumps({"conversation": 7, "prompt": MESSAGES[:1], "completion": MESSAGES[1:]})),
        ("a.parquet", parquet([{"messages": MESSAGES, "image": b"\0"}])),
    ]:
        assert read(write(name, content), template=TEMPLATE) == "<user>Hi<assistant>Yes", content


def test_empty_tools_reach_the_template_only_as_text():
    template = "{% if tools is not none %}T{% endif %}" + TEMPLATE
    for tools in ("", []):
        write("a.jsonl", json.dumps({"messages": MESSAGES, "tools": tools}))
        assert read("a.jsonl", template=template).startswith("T<user>")
        assert rows_of("a.jsonl", template=template, task="sft", length=32).path.read_bytes()[:1] == b"<"


def test_arrow_adds_no_fields_to_tool_calls():
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": 2}}]
    rows = [{"messages": [*MESSAGES, {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    template = "{% for m in messages if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endfor %}"
    from_json = read(write("a.jsonl", lines(rows)), template=template)
    assert read(write("a.parquet", parquet(rows)), template=template) == from_json and '{"a": 1}' in from_json
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(rows, features).to_parquet("b.parquet")
    assert read("b.parquet", template=template) == from_json


def test_records_that_need_no_template_and_named_columns(capsys):
    assert read(write("a.jsonl", '{"prompt": "Hi", "completion": " you"}')) == "Hi you\n"
    assert "add --task sft" in capsys.readouterr().err
    assert read(write("a.jsonl", '{"chosen": "Hi you", "rejected": "Hi me"}')) == "Hi you\n"
    assert "add --task dpo" in capsys.readouterr().err
    assert (
        read(write("a.jsonl", '{"instruction": "Add", "input": "1 1", "output": "2"}')) == "Add\n\n1 1\n\n2\n"
    )
    write("a.csv", "text,q,a\nno,Hi, you\n")
    assert read("a.csv", columns={"prompt": "Q", "completion": "a"}) == "Hi you\n"


def test_no_part_of_a_chat_is_dropped_in_silence():
    template = "{% for m in messages if m.role != 'bot' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    with_system = write("a.jsonl", json.dumps({"messages": MESSAGES, "system": "Be"}))
    assert read(with_system, template=template).startswith("<system>Be<user>")
    assert (
        read(write("a.jsonl", CHAT.replace("assistant", "model")), template=template) == "<user>Hi<model>Yes"
    )
    for old, new, cause in [
        ("assistant", "bot", "leaves out the message of 'bot'"),
        ('"Hi"', '[{"type": "image"}]', "not text"),
        ('"Yes"', 'null, "tool_calls": null', "item 2 is not one"),
    ]:
        with pytest.raises(DataError, match=f"line 1: .*{cause}"):
            read(write("a.jsonl", CHAT.replace(old, new)), template=template)
    with pytest.raises(DataError, match=r"line 1: .*no turns"):
        read(write("a.jsonl", CHAT), template="{{ raise_exception('no turns') }}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "column 10"),
        (b'{"text": "cut"\n{"text": "next"}', "or up to line 4"),
        (b'["text"]', "not a JSON object"),
        (b'{"text": 7}', "not a string"),
        (b'{"body": "x"}', "among the fields ..body.*--column"),
        (b'{"Text": "x", "TEXT": "y"}', "either of"),
        (b'{"text": "\\ud800"}', "surrogates"),
        (b'{"text": "caf\xe9"}', "Save the file as UTF-8"),
        ('{"text": "x"}'.encode("utf-16-le"), "Save the file as UTF-8"),
        (CHAT.encode(), "no chat template"),
    ],
)
def test_a_bad_line_is_named_even_if_the_run_would_not_reach_it(line, cause):
    with pytest.raises(DataError, match=f"a.jsonl, line 3.*{cause}"):
        read(write("a.jsonl", b'{"text": "fine"}\n\n' + line), rows=1)


BROKEN = {
    "pointer.parquet": (
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "git-LFS pointer",
    ),
    "cut.parquet": (parquet(ROWS)[:-20], "magic bytes"),
    "cut.jsonl.gz": (gzip.compress(lines(ROWS).encode())[:-20], "ended before"),
    "cut.json": (json.dumps(ROWS, indent=1)[:40], "line 6"),
    "unclosed.json": (json.dumps(ROWS)[:-1], "after record 10"),
    "appended.json": ('[{"text": "a"}]\n{"text": "lost"}', "line 1, column 15"),
    "lists.jsonl": ('["q", "a"]\n["q", "b"]', "line 1, column 10"),
    "turns.jsonl": ('{"question": "q", "answers": [{"text": "a"}]}\n' * 2, "line 1: no"),
    "comma.csv": ("text\nHello,\n", "line 2: more cells"),
    "field.json": ('[{"text": "fine"}, {"body": "x"}]', "record 2: no"),
    "ragged.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: more cells"),
    "late.csv": ("id,text\n" + "1,a\n" * 255 + "2,c,,d\n", "line 257: more cells"),
    "short.csv": ("id,text\n1,a\n2\n", "line 3: only 1"),
    "quote.csv": ('id,text\n1,a\n2,"open\n3,b\n', "line 3: a quoted cell"),
    "nameless.csv": ("1,hello,note\n2,there,text\n", "line 1: no .*must name the columns"),
    "double.csv": ("text,text\na,b\n", "two columns"),
    "nulls.jsonl": ('{"text": null}', "all of its 1 rows are null"),
    "a.xlsx": ("PK", "Save it as CSV"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_place_and_the_cause(name):
    content, cause = BROKEN[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read(write(name, content))


def test_a_short_run_tokenises_only_what_it_needs():
    assert 16 <= len(read(write("a.jsonl", '{"text": "abc"}\n' * 100), rows=2)) < 20


@pytest.mark.parametrize("task", ["text", "sft"])
def test_a_longer_run_starts_with_the_same_batches(task, monkeypatch):
    monkeypatch.setattr(storage, "_SHUFFLED_TOKENS", 32)
    write("a.jsonl", lines({"prompt": str(n), "completion": "a" * (1 + n % 4)} for n in range(300)))
    sizes, thirds = set(), []
    for rows in (3, 30):
        file = rows_of("a.jsonl", rows=storage.whole_windows(rows, 8), task=task)
        with file.open():
            sizes.add(len(file))
            thirds.append(next(file.batches(1, seed=0, skipped=2)).tolist())
    assert len(sizes) == 2 and thirds[0] == thirds[1]


def test_a_small_file_is_cycled_and_each_pass_covers_it():
    file = rows_of(write("a.txt", bytes(range(1, 10))), length=4)
    with file.open():
        first, second = itertools.islice(file.batches(3, seed=0), 2)
    assert sorted(first.tolist()) == sorted(second.tolist()) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 1, 2]]
