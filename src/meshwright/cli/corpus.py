"""Training text: from a text or JSON Lines file to batches of tokens."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright.errors import DataError

MAX_BYTES = 256 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
# A long text is cut up, so that a short run need not tokenise all of it.
_PASSAGE_CHARACTERS = 2**16
_RECORD = 'Write one object a line, as in {"text": "..."} or {"messages": [...]}.'


class Passage(NamedTuple):
    """Text, and whether the marks for a document's start and end are still to be added."""

    text: str
    needs_start: bool
    needs_end: bool


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Train on a part of it.")
        if not path.is_file():
            raise DataError(f"{path} is not a file. Give --data one text or JSON Lines file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check --data.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: a NUL character, which is not text. Save the file as UTF-8.")
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Give --data a file with some text.")
    return text


def passages_of(text: str, path: Path, tokenizer: Any) -> list[Passage]:
    """Checks every line, also those that a short run would never reach."""
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return _cut(text)
    passages = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            passages += _record(line, tokenizer) if line.strip() else []
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {number}, column {error.colno}: {error.msg}. {_RECORD}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {number}: {error}") from None
    return passages


def _cut(text: str) -> list[Passage]:
    step = _PASSAGE_CHARACTERS
    return [
        Passage(text[at : at + step], at == 0, at + step >= len(text)) for at in range(0, len(text), step)
    ]


def _record(line: str, tokenizer: Any) -> list[Passage]:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError(f"not a JSON object. {_RECORD}")
    if isinstance(record.get("text"), str):
        passages = _cut(record["text"])
    elif "messages" in record:
        passages = [Passage(_chat(record["messages"], tokenizer), needs_start=False, needs_end=False)]
    elif "text" in record:
        raise ValueError(f'"text" is not a string. {_RECORD}')
    else:
        raise ValueError(f'no "text" or "messages" among the fields {list(record)[:8]}. {_RECORD}')
    for passage in passages:
        passage.text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return passages


def _chat(messages: Any, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise ValueError(
            'this model has no chat template for "messages". Use an instruction-tuned model, or give "text".'
        )
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise ValueError('"messages" must list objects such as {"role": "user", "content": "..."}.')
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"the chat template refuses these messages: {error}") from None


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message


def tokenise(passages: list[Passage], tokenizer: Any, wanted: int, seed: int) -> np.ndarray:
    """Passages in a random order, end to end, until there are `wanted` tokens or no more."""
    end = tokenizer.eos_token_id
    ending = tokenizer.encode("\n", add_special_tokens=False) if end is None else [end]
    pieces, count = [np.zeros(0, np.int32)], 0
    for passage in random.Random(seed).sample(passages, len(passages)):
        ids = tokenizer.encode(passage.text, add_special_tokens=passage.needs_start, verbose=False)
        if passage.needs_end and ids[-len(ending) :] != ending:
            ids += ending
        pieces.append(np.array(ids, np.int32))
        count += len(ids)
        if count >= wanted:
            break
    return np.concatenate(pieces)


def batches(tokens: np.ndarray, rows: int, length: int, seed: int) -> Iterator[np.ndarray]:
    """Endless, and the same on every rank. Each pass shuffles the rows; the last row wraps around."""
    generator, count = np.random.default_rng(seed), math.ceil(len(tokens) / length)
    order = itertools.chain.from_iterable(generator.permutation(count) for _ in itertools.count())
    while True:
        starts = np.fromiter(order, np.int64, rows) * length
        yield tokens.take(starts[:, None] + np.arange(length), mode="wrap").astype(np.int64)
