"""Turns a record into text and tokens, and finds the tokens of its answers, as TRL's trainers do."""

import contextlib
import functools
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshwright.data.corpus.records import ROLES, Messages, Passage, Record, passages_of, shared_length

_MARK = "\ue000answer\ue000"  # Stands in for an answer, to show where a template puts it.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Document(NamedTuple):
    """Tokens that attend to one another, and for each whether the loss covers it."""

    ids: np.ndarray
    counts: np.ndarray

    def cut(self, start: int, stop: int) -> "Document":
        """Returns a part as a document of its own. Nothing predicts its first token, so that cannot count."""
        counts = self.counts[start:stop].copy()
        counts[:1] = False
        return Document(self.ids[start:stop], counts)


class Renderer:
    """Applies a tokenizer and its chat template to records. A record that they refuse is a `ValueError`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end = tokenizer.eos_token or "\n"
        self._tried: set[str] = set()
        end_id = tokenizer.eos_token_id
        self._ending = tokenizer.encode("\n", add_special_tokens=False) if end_id is None else [end_id]

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """Matches a token that was added to the vocabulary, such as one that ends a turn."""
        return re.compile("|".join(map(re.escape, sorted(self._tokenizer.get_added_vocab(), reverse=True))))

    def passages(self, record: Record) -> list[Passage]:
        """Returns all of a record's text. Of a pair, that is the prompt and the chosen answer."""
        record = self._renderable(record)
        if isinstance(record.prompt, str):
            passages = list(passages_of(io.StringIO(record.prompt + record.completion, newline="")))
        else:
            passages = [Passage(self._chat(record.prompt + record.completion, record), False, False)]
        for passage in passages:
            passage.text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return passages

    def left_out(self, record: Record) -> list[str]:
        """Names the kinds of message in a record that the chat template does not write.

        Each kind is tried once, in the first record that has it, so it is named once.
        """
        if isinstance(record.prompt, str) or not self._tokenizer.chat_template:
            return []
        messages, missing = record.prompt + record.completion, []
        for at, message in enumerate(messages):
            changes: dict[str, dict[str, Any]] = {
                f"messages of the role {message['role']}": {"content": _MARK}
            }
            if message.get("tool_calls"):
                changes = {"tool calls": {"tool_calls": None}}
            for kind in changes.keys() - self._tried:
                self._tried.add(kind)
                changed = {key: x for key, x in (message | changes[kind]).items() if x is not None}
                with contextlib.suppress(ValueError):  # If it refuses the change, it has looked at that part.
                    other = self._apply([*messages[:at], changed, *messages[at + 1 :]], record)
                    missing += [kind] if other == self._apply(messages, record) else []
        return missing

    def tokens(self, passages: Sequence[Passage]) -> list[list[int]]:
        """Returns the tokens of each passage. They are encoded together, which uses every core."""
        encoded = {
            needs_start: iter(
                self._encode([x.text for x in passages if x.needs_start == needs_start], needs_start)
            )
            for needs_start in (False, True)
        }
        pieces = [next(encoded[passage.needs_start]) for passage in passages]
        for passage, ids in zip(passages, pieces):
            if passage.needs_end and ids[-len(self._ending) :] != self._ending:
                ids += self._ending
        return pieces

    def document(self, record: Record | Passage) -> Document:
        """Returns the tokens, of which a completion counts, or the assistant's turns, or all of a text."""
        if isinstance(record, Passage):
            return _counting_from(self.tokens([record])[0], 0)
        record = self._renderable(record)
        if record.prompt or isinstance(record.prompt, str):
            return self.answers(record, [record.completion])[0]
        messages = record.completion
        if _GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=record.template_args.get("tools"))):
            found = self._apply(
                messages, record, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
            )
            return Document(np.array(found["input_ids"], np.int32), np.array(found["assistant_masks"], bool))
        text = self._chat(messages, record)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        borders = [border for turn in turns for border in self._span(record, turn, text)]
        ids, *prefixes = self._encode(
            [text, *(text[:border] for border in borders if border < len(text))], False
        )
        edges = [shared_length(prefix, ids) for prefix in prefixes] + [len(ids)]
        counts = np.zeros(len(ids), bool)
        for start, stop in zip(edges[::2], edges[1::2]):
            counts[start:stop] = True
        return Document(np.array(ids, np.int32), counts)

    def answers(self, record: Record, completions: Sequence[Any] = ()) -> list[Document]:
        """Returns the prompt with each completion: by default, a pair's chosen one and its rejected one.

        Tokens may merge across the prompt's end, so they count from where any differ from the prompt's own.
        """
        record = self._renderable(record)
        completions = completions or [record.completion, record.rejected]
        if is_plain := isinstance(record.prompt, str):
            texts = [record.prompt + x + ("" if x.endswith(self._end) else self._end) for x in completions]
            prompt = record.prompt
        else:
            texts = [self._chat(record.prompt + completion, record) for completion in completions]
            prompt = self._apply(record.prompt, record, add_generation_prompt=True)
        prompt_ids, *sequences = self._encode([prompt, *texts], is_plain)
        start = min(shared_length(prompt_ids, ids) for ids in sequences)
        return [_counting_from(ids, start) for ids in sequences]

    def _encode(self, texts: list[str], with_special_tokens: bool) -> list[list[int]]:
        settings = {
            "add_special_tokens": with_special_tokens,
            "return_attention_mask": False,
            "verbose": False,
        }
        return self._tokenizer(texts, **settings)["input_ids"] if texts else []

    def _renderable(self, record: Record) -> Record:
        """Returns the record, in plain text if the model has no chat template and the record needs none."""
        if isinstance(record.prompt, str) or self._tokenizer.chat_template:
            return record
        if not record.may_be_plain:
            raise ValueError(
                'this model has no chat template for "messages". Use an instruction-tuned model, or give '
                '"text".'
            )
        prompt, chosen, rejected = (
            "\n\n".join(message.get("content") or "" for message in part or ())
            for part in (record.prompt, record.completion, record.rejected)
        )
        return Record(record.kind, prompt + "\n\n", chosen, rejected)

    def _apply(self, messages: Messages, record: Record, **settings: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages, **{**record.template_args, "tokenize": False} | settings
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses these messages: {error}") from None

    def _chat(self, messages: Messages, record: Record) -> str:
        """Returns a chat's text. Raises if the template drops a role that it does not know."""
        text = self._apply(messages, record)
        for message in messages:
            # Standard roles it may rightly trim or escape.
            if message["role"] not in ROLES and (message.get("content") or "").strip() not in text:
                raise ValueError(
                    f"the chat template leaves out the message of {message['role']!r}. Give it a role that "
                    "the template knows, such as user or assistant."
                )
        return text

    def _span(self, record: Record, turn: int, text: str) -> tuple[int, int]:
        """Returns where in a chat's `text` the model would begin and end generating a turn."""
        messages = record.completion
        before = self._apply(messages[:turn], record, add_generation_prompt=True) if turn else _MARK
        through = self._apply(messages[: turn + 1], record) if turn + 1 < len(messages) else text
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # Some templates write a turn differently once others follow, as when they drop its reasoning.
        marked = [*messages[:turn], messages[turn] | {"content": _MARK}, *messages[turn + 1 :]]
        head, mark, tail = self._apply(marked, record).partition(_MARK)
        closing = self._apply(marked[: turn + 1], record).partition(_MARK)[2]
        closed = shared_length(tail, closing)
        # The token that ends a turn may differ in the last one. It follows any tool calls.
        plain = [*messages[:turn], {"role": "assistant", "content": _MARK}, *messages[turn + 1 :]]
        after = tail
        if marked[turn].get("tool_calls"):
            with contextlib.suppress(ValueError):  # A template may refuse a tool's result that has no call.
                after = self._apply(plain, record).partition(_MARK)[2]
        if (stop := self._special.match(after.lstrip())) and (at := tail.find(stop[0])) >= 0:
            closed = closed if tail[closed:at].strip() else max(closed, at + len(stop[0]))
        rest = tail[closed:]
        if not mark or not text.endswith(rest):
            raise ValueError(
                f"the chat template does not show where message {turn + 1} begins and ends. Give the chat as "
                '"prompt" and "completion", or mark answers in the template with {% generation %}.'
            )
        return len(before) if text.startswith(before) else shared_length(head, text), len(text) - len(rest)


def _counting_from(ids: list[int], start: int) -> Document:
    return Document(np.array(ids, np.int32), np.arange(len(ids)) >= start)
