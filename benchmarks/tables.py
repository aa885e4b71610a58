"""Results as Markdown."""

from collections.abc import Iterable, Mapping


def markdown(rows: Iterable[Mapping[str, str]]) -> str:
    """The first row's keys are the headings."""
    rows = list(rows)
    if not rows:
        return ""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def by_cause(seconds: Mapping[str, float]) -> str:
    """A predicted time's parts, in milliseconds."""
    return ", ".join(f"{cause} {part * 1e3:.0f}" for cause, part in seconds.items() if part)
