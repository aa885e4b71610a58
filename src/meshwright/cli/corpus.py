"""Training text: from a text or JSON Lines file to batches of tokens."""

import itertools
import json
import math
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright.cli.output import note
from meshwright.errors import DataError

MAX_BYTES = 256 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
# A long text is cut up, so that a short run need not tokenise all of it.
_PASSAGE_CHARACTERS = 2**16
_SHUFFLED_TOKENS = 2**18  # Rows are shuffled within windows of this many tokens.
_SPACE = re.compile(r"\s*")
# The standard name of each role. "human" and "gpt" are ShareGPT's.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
}
_RECORD = 'Write one object a line, as in {"text": "..."} or {"messages": [...]}.'


class Passage(NamedTuple):
    """A piece of text, and whether it needs the special tokens that start and end a document."""

    text: str
    needs_start: bool
    needs_end: bool


def read_text(path: Path, flag: str = "--data") -> str:
    """Returns a data file's text. Raises, naming `flag`, if it is too large, empty or not UTF-8."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Train on a part of it.")
        if not path.is_file():
            raise DataError(f"{path} is not a file. Give {flag} one text or JSON Lines file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: a NUL character, which is not text. Save the file as UTF-8.")
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Give {flag} a file with some text.")
    return text


def passages_of(text: str, path: Path, tokenizer: Any) -> list[Passage]:
    """Returns the passages of a file's text, which the suffix marks as plain or JSON.

    Every record is checked, also those that a short run would never reach.
    """
    if path.suffix.lower() not in _JSON_SUFFIXES:
        if re.match(r'\s*(\[\s*)?\{\s*"', text):
            note(f"{path} looks like JSON, and is read as plain text. To read its records, name it *.jsonl.")
        return _split_text(text)
    passages = []
    for start, record in _json_records(text, path):
        try:
            passages += _record_passages(record, tokenizer)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {_line_of(text, start)}: {error}") from None
    return passages


def _json_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each record's offset in the text, and the record.

    Records may follow one another or be in one array, and may span lines.
    """
    decoder, at = json.JSONDecoder(), _skip_space(text, 0)
    in_array = re.match(r"\[\s*\{", text[at : at + 1024]) and text.rstrip().endswith("]")
    at, end = (_skip_space(text, at + 1), text.rindex("]")) if in_array else (at, len(text))
    while at < end:
        try:
            record, after = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A record that is cut short shows only on the next line.
            line = _line_of(text, at)
            place = f"column {error.colno}" if error.lineno == line else f"or up to line {error.lineno}"
            raise DataError(f"{path}, line {line}, {place}: {error.msg}. {_RECORD}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {_line_of(text, at)}: {error}") from None
        yield at, record
        at = _skip_space(text, after)
        at = _skip_space(text, at + 1) if text.startswith(",", at) else at


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _line_of(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def _split_text(text: str) -> list[Passage]:
    """Splits a document into passages of at most `_PASSAGE_CHARACTERS`."""
    step = _PASSAGE_CHARACTERS
    return [
        Passage(text[at : at + step], at == 0, at + step >= len(text)) for at in range(0, len(text), step)
    ]


def _record_passages(record: Any, tokenizer: Any) -> list[Passage]:
    """Returns the passages of one JSON record: a text, a chat, or a prompt with its completion."""
    if not isinstance(record, dict):
        raise ValueError(f"not a JSON object. {_RECORD}")
    if isinstance(record.get("text"), str):
        passages = _split_text(record["text"])
    elif "messages" in record or "conversations" in record:
        messages = record["messages"] if "messages" in record else record["conversations"]
        passages = [_chat(messages, record, tokenizer)]
    elif {type(record.get("prompt")), type(record.get("completion"))} == {str}:
        passages = _split_text(record["prompt"] + record["completion"])
    elif {type(record.get("prompt")), type(record.get("completion"))} == {list}:
        passages = [_chat(record["prompt"] + record["completion"], record, tokenizer)]
    elif "text" in record:
        raise ValueError(f'"text" is not a string. {_RECORD}')
    else:
        raise ValueError(f'no "text" or "messages" among the fields {list(record)[:8]}. {_RECORD}')
    for passage in passages:
        passage.text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return passages


def _chat(messages: Any, record: dict[str, Any], tokenizer: Any) -> Passage:
    """Returns a chat as one passage, rendered by the tokenizer's chat template."""
    if not tokenizer.chat_template:
        raise ValueError(
            'this model has no chat template for "messages". Use an instruction-tuned model, or give "text".'
        )
    messages = list(map(_normalised, messages)) if isinstance(messages, list) else []
    if not messages or not all(map(_is_message, messages)):
        raise ValueError('"messages" must list objects such as {"role": "user", "content": "..."}.')
    if isinstance(system := record.get("system"), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})  # As ShareGPT's files have it.
    try:
        text = tokenizer.apply_chat_template(messages, tools=record.get("tools"), tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"the chat template refuses these messages: {error}") from None
    for message in messages:
        # A template may drop a role that it does not know. Standard roles it may rightly trim or escape.
        if message["role"] not in _ROLES and (message.get("content") or "").strip() not in text:
            raise ValueError(
                f"the chat template leaves out the message of {message['role']!r}. Give it a role that the "
                "template knows, such as user or assistant."
            )
    return Passage(text, needs_start=False, needs_end=False)


def _normalised(message: Any) -> Any:
    """Returns a message with a standard `role` and a string as `content`, where its form is known."""
    if isinstance(message, dict) and "from" in message and "role" not in message:
        message = {"role": message["from"], "content": message.get("value")}
    if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
        # A template for text would print the list as Python spells it.
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('a message has parts that are not text. Give each as {"text": "..."}.')
        message = message | {"content": "".join(texts)}
    if not _is_message(message):
        return message
    return message | {"role": _ROLES.get(message["role"].strip().lower(), message["role"])}


def _is_message(message: Any) -> bool:
    """Whether a message has a role, and either text or tool calls."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(
        message.get("tool_calls") and not message.get("content")
    )


def tokenise(passages: list[Passage], tokenizer: Any, wanted: int, seed: int) -> np.ndarray:
    """Returns the tokens of the shuffled passages, end to end. It stops once it has at least `wanted`."""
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


def tokens_for(rows: int, length: int) -> int:
    """Returns how many tokens a run of `rows` sequences needs.

    That is rounded up to full shuffle windows, so that a longer run starts with the same batches.
    """
    return math.ceil(rows / _rows_per_window(length)) * _rows_per_window(length) * length


def _rows_per_window(length: int) -> int:
    return max(1, _SHUFFLED_TOKENS // length)


def batches(
    tokens: np.ndarray, batch_size: int, length: int, seed: int, skipped: int = 0
) -> Iterator[np.ndarray]:
    """Yields `[batch_size, length]` batches without end, the same on every rank, after `skipped` of them.

    Rows are shuffled within windows. The last row of the data is filled up from its start.
    """
    generator, count, window = (
        np.random.default_rng(seed),
        math.ceil(len(tokens) / length),
        _rows_per_window(length),
    )
    windows = itertools.cycle(range(0, count, window))
    shuffled = (first + generator.permutation(min(window, count - first)) for first in windows)
    order = itertools.islice(itertools.chain.from_iterable(shuffled), skipped * batch_size, None)
    while True:
        starts = np.fromiter(order, np.int64, batch_size) * length
        yield tokens.take(starts[:, None] + np.arange(length), mode="wrap").astype(np.int64)
