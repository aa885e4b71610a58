import itertools
import json

import numpy as np
import pytest

from meshwright.cli import corpus, hub
from meshwright.errors import DataError

CHAT = json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]})


def read(path, content, template=None, wanted=10**6):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    tokenizer = hub.byte_tokenizer()
    tokenizer.chat_template = template
    passages = corpus.passages_of(corpus.read_text(path), path, tokenizer)
    return bytes(corpus.tokenise(passages, tokenizer, wanted, seed=0).tolist())


def test_text_is_its_utf8_bytes_however_it_was_saved(tmp_path):
    assert read(tmp_path / "a.txt", "\ufeff[red]é\r\n<0x41> 語") == "[red]é\n<0x41> 語\n".encode()


def test_json_lines_give_each_document_once(tmp_path):
    content = '{"text": "one\u2028line", "id": 1}\r\n\r\n{"text": ""}\n{"text": "two"}'
    assert sorted(read(tmp_path / "a.JSONL", content).split(b"\n")) == [b"", "one\u2028line".encode(), b"two"]


def test_chats_go_through_the_template(tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    assert read(tmp_path / "a.jsonl", CHAT, template) == b"<user>Hi<assistant>Yes"
    with pytest.raises(DataError, match=r"line 1: .*no turns"):
        read(tmp_path / "a.jsonl", CHAT, "{{ raise_exception('no turns') }}")
    with pytest.raises(DataError, match=r"line 1: .*must list objects"):
        read(tmp_path / "a.jsonl", '{"messages": ["Hi"]}', template)


def test_other_spellings_of_the_same_records(tmp_path):
    template, chat = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}", json.loads(CHAT)
    for content in (
        json.dumps([chat], indent=2),
        json.dumps(chat, indent=2),
        CHAT.replace("user", " User"),
        CHAT.replace('"Hi"', '[{"type": "text", "text": "Hi"}]'),
        json.dumps({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}),
        json.dumps({"prompt": chat["messages"][:1], "completion": chat["messages"][1:]}),
    ):
        assert read(tmp_path / "a.json", content, template) == b"<user>Hi<assistant>Yes"
    assert read(tmp_path / "a.jsonl", '{"prompt": "Hi", "completion": " you"}') == b"Hi you\n"
    with pytest.raises(DataError, match="line 5: no"):
        read(tmp_path / "a.json", json.dumps([{"text": "fine"}, {"body": "x"}], indent=1))


def test_no_part_of_a_chat_is_dropped_in_silence(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    template = "{% for m in messages if m.role != 'bot' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    assert read(path, json.dumps(json.loads(CHAT) | {"system": "Be"}), template).startswith(
        b"<system>Be<user>"
    )
    assert read(path, CHAT.replace("assistant", "model"), template) == b"<user>Hi<model>Yes"
    for old, new, cause in [
        ("assistant", "bot", "leaves out the message of 'bot'"),
        ('"Hi"', '[{"type": "image"}]', "not text"),
        ('"Yes"', 'null, "tool_calls": null', "must list objects"),
    ]:
        with pytest.raises(DataError, match=f"line 1: .*{cause}"):
            read(path, CHAT.replace(old, new), template)
    read(tmp_path / "a.jsonl.txt", CHAT)
    assert "looks like JSON" in capsys.readouterr().err


def test_a_longer_run_starts_with_the_same_batches():
    short, long = (np.arange(corpus.tokens_for(rows, 2**16)) for rows in (3, 30))
    assert len(short) < len(long)
    third = [next(corpus.batches(tokens, 1, 2**16, seed=0, skipped=2)) for tokens in (short, long)]
    assert third[0].tolist() == third[1].tolist()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "column 10"),
        (b'["text"]', "not a JSON object"),
        (b'{"text": null}', "not a string"),
        (b'{"body": "x"}', "among the fields ..body.."),
        (b'{"text": "\\ud800"}', "surrogates"),
        (b'{"text": "caf\xe9"}', "Save the file as UTF-8"),
        ('{"text": "x"}'.encode("utf-16-le"), "Save the file as UTF-8"),
        (CHAT.encode(), "no chat template"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(DataError, match=f"a.jsonl, line 3.*{cause}"):
        read(tmp_path / "a.jsonl", b'{"text": "fine"}\n\n' + line)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(corpus.MAX_BYTES + 1)
    with pytest.raises(DataError, match="256 MiB"):
        corpus.read_text(tmp_path / "big.txt")


def test_a_short_run_tokenises_only_what_it_needs(tmp_path):
    assert 10 <= len(read(tmp_path / "a.jsonl", '{"text": "abc"}\n' * 100, wanted=10)) < 20


def test_a_small_file_is_cycled_and_each_pass_covers_it():
    first, second = itertools.islice(corpus.batches(np.arange(10), batch_size=3, length=4, seed=0), 2)
    assert sorted(first.tolist()) == sorted(second.tolist()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]
