"""Recognises the usual kinds of record by their columns, and brings each to one form."""

import ast
import contextlib
import enum
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

Messages: TypeAlias = list[dict[str, Any]]

# A long text is cut up, so that a short run need not tokenise all of it.
PASSAGE_CHARACTERS = 2**16
# The standard name of each role. "human" and "gpt" are ShareGPT's.
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
}


class Kind(enum.Enum):
    TEXT = "texts"
    CHAT = "chats"
    COMPLETION = "prompts with completions"
    INSTRUCTION = "instructions with outputs"
    PAIR = "preference pairs"


# The usual names of each field of a record. `--column` gives another.
FIELDS = {
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "instruction": ("instruction", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
# `--task text` renders a chat with neither of these, so that its batches stay the same in every release.
_TEXT_TASK_FIELDS = {"system": ("system",), "chat_template_kwargs": ()}
_Shape: TypeAlias = tuple[Kind, tuple[str, ...]]
_TEXT, _PAIR = (Kind.TEXT, ("text",)), (Kind.PAIR, ("chosen", "rejected"))
_ANSWERED: list[_Shape] = [
    (Kind.CHAT, ("messages",)),
    (Kind.COMPLETION, ("prompt", "completion")),
    *((Kind.INSTRUCTION, (request, "output")) for request in ("instruction", "prompt", "input")),
]
# For each task, the fields that make a record of each kind. A row is of the first kind that it suits.
_SHAPES: dict[str, list[_Shape]] = {
    "text": [_TEXT, *_ANSWERED, _PAIR],
    "sft": [*_ANSWERED, _PAIR, _TEXT],
    "dpo": [_PAIR],
}
_NAMES_SHOWN = 8
_MESSAGE_KEYS = ("role", "content", "from", "value")
# The names that the first release read. Under `--task text` they come first, for the same reason.
RELEASED_COLUMNS = ("text", "messages", "conversations", "prompt", "completion", "system", "tools")
_SPELLED_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value|tool_calls)["']\s*:)""",
    re.DOTALL | re.IGNORECASE,
)
# A string, or else the gap that NumPy prints between two objects in place of a comma.
_NUMPY_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\}\s+\{""")


class Cell(str):
    """A cell of a CSV file. It can hold a list of messages only by spelling it out."""


class Passage(NamedTuple):
    """A piece of text, and whether it needs the special tokens that start and end a document."""

    text: str
    needs_start: bool
    needs_end: bool


def passages_of(stream: IO[str]) -> Iterator[Passage]:
    """Splits a document into passages of at most `PASSAGE_CHARACTERS`."""
    text, is_first = stream.read(PASSAGE_CHARACTERS), True
    while text:
        following = stream.read(PASSAGE_CHARACTERS)
        yield Passage(text, is_first, not following)
        text, is_first = following, False


class Record(NamedTuple):
    """A prompt and its completion, both strings or both messages. A text or a chat has no prompt."""

    kind: Kind
    prompt: Any
    completion: Any
    rejected: Any = None  # Of a pair, whose `completion` is the chosen one.
    template_args: Mapping[str, Any] = {}
    may_be_plain: bool = False  # Whether strings were made messages, so that it needs no chat template.


class Columns:
    """Reads rows as the records of a task. `named` has the columns that `--column` gives, by field."""

    def __init__(self, task: str, named: Mapping[str, str]) -> None:
        self._task, self._named = task, named
        usual = FIELDS | _TEXT_TASK_FIELDS if task == "text" else FIELDS
        self._names = {field: (named[field], *x) if field in named else x for field, x in usual.items()}
        self._known = {_folded(name) for names in self._names.values() for name in names}
        self._shapes = sorted(_SHAPES[task], key=lambda shape: -len(named.keys() & shape[1]))
        self._keys = functools.lru_cache(maxsize=256)(self._find_keys)
        self.unseen = dict(named)  # The named columns that no row has had so far.
        self.unread: dict[str, None] = {}  # In order, the columns with a value that a record did without.
        self.offered: set[Kind] = set()  # The kinds that rows have had the columns for, under any task.

    def uses(self, name: str) -> bool:
        return _folded(name) in self._known

    def suit(self, names: Iterable[str]) -> bool:
        """Whether these columns make a record of some kind."""
        fields = self._keys(tuple(names)).keys()
        return any(fields >= set(needed) for _, needed in self._shapes)

    def complaint(self, names: Iterable[str]) -> str:
        """Returns the cause and the fix, for columns that make no record."""
        found = f"among the fields {[name[:40] for name in names][:_NAMES_SHOWN]}"
        if self._task == "dpo":
            return (
                f'no "chosen" and "rejected" {found}, for --task dpo. Name them, as in --column chosen=good.'
            )
        return (
            'no "text" or "messages", "prompt" with "completion", "instruction" with "output", or "chosen" '
            f'with "rejected" {found}. Name the column to read, as in --column text=body.'
        )

    def rows_in(self, row: Any) -> list[Any] | None:
        """Returns the rows inside a wrapper such as `{"data": [...]}`, or None if this is no wrapper."""
        if not isinstance(row, dict) or self.suit(row):
            return None
        lists = [
            x
            for x in row.values()
            if isinstance(x, list) and x and isinstance(x[0], dict) and self.suit(x[0])
        ]
        return lists[0] if len(lists) == 1 else None

    def record_of(self, row: Any) -> Record | None:
        """Returns a row's record, or None if a field that it needs is null or empty. Raises `ValueError`."""
        if row is None:
            return None
        if not isinstance(row, dict):
            raise ValueError('not a JSON object. Write one object a line, as in {"text": "..."}.')
        keys = self._keys(tuple(row))
        if not (shapes := [shape for shape in self._shapes if all(field in keys for field in shape[1])]):
            raise ValueError(self.complaint(row))
        fields = _Fields(row, keys, keeps_empty_tools=self._task == "text")
        if any(self._named.keys() & needed for _, needed in shapes):
            shapes = [shape for shape in shapes if self._named.keys() & shape[1]]
        elif self._task == "text" and len(shapes) > 1:
            shapes.sort(key=lambda shape: not _is_released(shape, row))
        if (shape := self._first_filled(shapes, fields)) is None:
            return None
        fields.read.clear()
        record = _BUILDERS[shape[0]](fields, shape[1][0])
        if len(fields.read) < len(row) and len(self.unread) < _NAMES_SHOWN:
            self.unread |= {key: None for key in row if key not in fields.read and row[key] is not None}
        return record

    def _first_filled(self, shapes: list[_Shape], fields: "_Fields") -> _Shape | None:
        """Returns the first shape whose fields all have a value, or None if the row is to be skipped."""
        is_half_filled = False
        for kind, needed in shapes:
            values = [fields[field] for field in needed]
            is_filled = [value not in (None, "", []) for value in values]
            if kind is Kind.TEXT and is_half_filled and self._task == "sft":
                return None  # Its text would be a prompt that has no answer, and all of it would count.
            if all(is_filled):
                return kind, needed
            if self._task == "text" and None not in values:
                # As text, a prompt or a completion is something to learn even without the other.
                return (kind, needed) if kind is Kind.COMPLETION and any(is_filled) else None
            is_half_filled |= any(is_filled)
        return None

    def _find_keys(self, names: tuple[str, ...]) -> dict[str, list[list[str]]]:
        """Returns the columns that may hold each field, the likeliest first, in groups of equal claim."""
        keys: dict[str, list[list[str]]] = {}
        taken = {_folded(name) for name in self._named.values()}
        for field, candidates in self._names.items():
            for candidate in candidates:
                is_named = self._named.get(field) == candidate
                found = [name for name in names if _folded(name) == _folded(candidate)]
                if found and (is_named or _folded(candidate) not in taken):
                    groups = [x for x in found if x == candidate], [x for x in found if x != candidate]
                    keys.setdefault(field, []).extend(filter(None, groups))
                    if is_named:
                        self.unseen.pop(field, None)
                        break
        self.offered |= {kind for kind, needed in _SHAPES["text"] if keys.keys() >= set(needed)}
        return keys


def _is_released(shape: _Shape, row: dict[str, Any]) -> bool:
    """Whether a row has a shape's fields under the names, and in the types, that the first release took."""
    if shape[0] is Kind.CHAT:
        return isinstance(row.get("messages", row.get("conversations")), list | Cell)
    types = str if shape[0] is Kind.TEXT else str | list
    return all(name in RELEASED_COLUMNS and isinstance(row.get(name), types) for name in shape[1])


def _folded(name: str) -> str:
    return name.strip().casefold()


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


class _Fields:
    """A row's values by field, with None for one that is absent, null or NaN."""

    def __init__(
        self, row: dict[str, Any], keys: dict[str, list[list[str]]], keeps_empty_tools: bool
    ) -> None:
        self._row, self._keys, self._keeps_empty_tools = row, keys, keeps_empty_tools
        self.read: set[str] = set()  # The columns whose values have been asked for.

    def __getitem__(self, field: str) -> Any:
        if (key := self._key_of(field)) is None:
            return None
        self.read.add(key)
        return self._row[key]

    def _key_of(self, field: str) -> str | None:
        """Returns the first of a field's columns that has a value. A table gives a row those of all rows."""
        for group in self._keys.get(field, ()):
            found = [key for key in group if not _is_null(self._row[key])]
            if len(found) > 1:
                raise ValueError(
                    f"either of {found} may be the {field}. Choose one, with --column {field}=NAME."
                )
            if found:
                return found[0]
        return None

    def string(self, field: str) -> str:
        if not isinstance(value := self[field], str):
            raise ValueError(f'"{self._key_of(field)}" is not a string, but {value!r:.40}. Put it in quotes.')
        return str(value)

    def string_or_messages(self, field: str) -> str | Messages:
        value = self[field]
        if isinstance(value, Cell) and _SPELLED_MESSAGES.match(value):
            value = _parsed(value, field)
        if isinstance(value, list | dict):
            return _messages(value if isinstance(value, list) else [value], field)
        return self.string(field)

    def template_args(self) -> dict[str, Any]:
        """Returns what the chat template gets beside the messages."""
        values = {field: self[field] for field in ("tools", "chat_template_kwargs")}
        tools, others = (_parsed(x, field) if x and isinstance(x, str) else x for field, x in values.items())
        # Some templates would announce an empty list.
        has_tools = tools is not None if self._keeps_empty_tools else tools
        return ({"tools": tools} if has_tools else {}) | (others if isinstance(others, dict) else {})

    def with_system(self, messages: Messages) -> Messages:
        """Returns the messages after that of the `system` column, as ShareGPT's files have it."""
        system = self["system"]
        if isinstance(system, str) and system and messages[0]["role"] != "system":
            return [{"role": "system", "content": str(system)}, *messages]
        return messages


def _parsed(text: str, field: str) -> Any:
    """Returns the value that a string spells in JSON or, as pandas writes one to CSV, in Python."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(_NUMPY_GAP.sub(lambda found: found[1] or "}, {", text.strip()))
    raise ValueError(f'"{field}" is a string that does not spell a list. Write it as JSON.')


def _messages(value: Any, field: str) -> Messages:
    messages = list(map(_normalised, value)) if isinstance(value, list) else []
    bad = next((f", and item {at} is not one" for at, x in enumerate(messages, 1) if not _is_message(x)), "")
    if bad or not messages:
        raise ValueError(f'"{field}" must list objects such as {{"role": "user", "content": "..."}}{bad}.')
    return messages


def _normalised(message: Any) -> Any:
    """Returns a message with a standard `role` and a string as `content`, where its form is known."""
    if not isinstance(message, dict):
        return message
    for key in [key for key in message if key not in _MESSAGE_KEYS and _folded(str(key)) in _MESSAGE_KEYS]:
        if message.get(_folded(key)) is None:
            message = {
                (_folded(key) if name == key else name): x
                for name, x in message.items()
                if name != _folded(key)
            }
    if "from" in message and "role" not in message:
        message = {"role": message["from"], "content": message.get("value")}
    if isinstance(parts := message.get("content"), list):
        # A template for text would print the list as Python spells it.
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('a message has parts that are not text. Give each as {"text": "..."}.')
        message = message | {"content": "".join(texts)}
    if not _is_message(message):
        return message
    return message | {"role": ROLES.get(message["role"].strip().lower(), message["role"])}


def _is_message(message: Any) -> bool:
    """Whether a message has a role, and either text or tool calls."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(
        message.get("tool_calls") and not message.get("content")
    )


def _said_by(role: str, value: str | Messages) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _text(fields: _Fields, field: str) -> Record:
    return Record(Kind.TEXT, "", fields.string(field))


def _chat(fields: _Fields, field: str) -> Record:
    value = fields[field]
    messages = _messages(_parsed(value, field) if isinstance(value, str) else value, field)
    return Record(Kind.CHAT, [], fields.with_system(messages), template_args=fields.template_args())


def _completion(fields: _Fields, field: str) -> Record:
    prompt, completion = (fields[x] and fields.string_or_messages(x) for x in (field, "completion"))
    if isinstance(prompt, str) and isinstance(completion, str):
        return Record(Kind.COMPLETION, prompt, completion)
    prompt, completion = _said_by("user", prompt), _said_by("assistant", completion)
    messages = fields.with_system(_messages(prompt + completion, field))
    cut = len(messages) - len(completion)
    return Record(Kind.COMPLETION, messages[:cut], messages[cut:], template_args=fields.template_args())


def _request(fields: _Fields, field: str) -> Messages:
    """Returns the messages that ask for an answer: an instruction, with any input after a blank line."""
    request = fields.string_or_messages(field)
    if isinstance(request, str) and field != "input" and fields["input"] not in (None, ""):
        request = f"{request}\n\n{fields.string('input')}"
    return fields.with_system(_said_by("user", request))


def _instruction(fields: _Fields, field: str) -> Record:
    answer = _said_by("assistant", fields.string_or_messages("output"))
    return Record(Kind.INSTRUCTION, _request(fields, field), answer, None, fields.template_args(), True)


def _pair(fields: _Fields, _: str) -> Record:
    chosen, rejected = fields.string_or_messages("chosen"), fields.string_or_messages("rejected")
    field = next((x for x in ("prompt", "instruction", "input", "messages") if fields[x]), None)
    are_strings = isinstance(chosen, str) and isinstance(rejected, str)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if field is None:
            cut = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))
            return _checked(Record(Kind.PAIR, chosen[:cut], chosen[cut:], rejected[cut:]))
        if field == "prompt" and isinstance(prompt := fields.string_or_messages(field), str):
            return Record(Kind.PAIR, prompt, chosen, rejected)
    good, bad = (_whole_chat(fields, field, answer) for answer in (chosen, rejected))
    shared = shared_length(good[:-1], bad[:-1])
    return _checked(
        Record(Kind.PAIR, good[:shared], good[shared:], bad[shared:], fields.template_args(), are_strings)
    )


def _whole_chat(fields: _Fields, field: str | None, answer: str | Messages) -> Messages:
    """Returns one side of a pair after the prompt in `field`, less any of that which it repeats."""
    side = _said_by("assistant", answer)
    if field is None:
        return fields.with_system(side)
    request = _request(fields, field)
    asked, said = ([x for x in chat if not _is_system(x)] for chat in (request, side))
    if isinstance(fields.string_or_messages(field), str):  # It may be any one turn, or a summary of them.
        repeats = len(said) > 1 and said[0]["role"] == "user"
    else:
        repeats = not asked or (
            len(said) > 1 and all(asked[0].get(x) == said[0].get(x) for x in ("role", "content"))
        )
    if not repeats:
        return request + side
    return side if _is_system(side[0]) else [*itertools.takewhile(_is_system, request), *side]


def _is_system(message: dict[str, Any]) -> bool:
    return message["role"] == "system"


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix of two strings or lists."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(at for at, (x, y) in enumerate(zip(first, second)) if x != y)


def _checked(pair: Record) -> Record:
    if not pair.prompt:
        raise ValueError(
            'no "prompt", and "chosen" and "rejected" do not start with one. Use --column prompt=NAME.'
        )
    return pair


_BUILDERS = {
    Kind.TEXT: _text,
    Kind.CHAT: _chat,
    Kind.COMPLETION: _completion,
    Kind.INSTRUCTION: _instruction,
    Kind.PAIR: _pair,
}
