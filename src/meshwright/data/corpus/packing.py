"""Lays documents out in rows of one length."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from meshwright.data.corpus.rendering import Document

IGNORED = -100  # The label of a token that the loss leaves out.
_OPEN_ROWS = 64


def packed(documents: Iterable[Document], length: int) -> Iterator[list[Document]]:
    """Yields whole documents in groups of at most `length` tokens.

    Each goes to the fullest of a few open rows that has room for it, so little is left as padding.
    """
    rows: list[list[Document]] = []
    room: list[int] = []
    for document in documents:
        size = len(document.ids)
        if fitting := [(free, at) for at, free in enumerate(room) if free >= size]:
            at = min(fitting)[1]
            rows[at].append(document)
            room[at] -= size
            continue
        if len(rows) == _OPEN_ROWS:
            at = room.index(min(room))
            del room[at]
            yield rows.pop(at)
        rows.append([document])
        room.append(length - size)
    yield from rows


def row_of(documents: Sequence[Document], length: int, padding: int) -> np.ndarray:
    """Returns the tokens, the labels and the positions of documents end to end, as `[3, length]`.

    Positions start again at each document, and at the padding. No document's first token has a label, so the
    last token of one never learns to predict the next.
    """
    row = np.empty((3, length), np.int32)
    ids, labels, positions = row
    at = 0
    for document in documents:
        span = slice(at, at := at + len(document.ids))
        ids[span], positions[span] = document.ids, np.arange(len(document.ids))
        labels[span] = np.where(document.counts, document.ids, IGNORED)
    ids[at:], labels[at:], positions[at:] = padding, IGNORED, np.arange(length - at)
    labels[positions == 0] = IGNORED
    return row
