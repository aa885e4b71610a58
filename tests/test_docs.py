"""Runs the Python examples of the README and the manual, and checks their links.

A page's examples run in order and share their names. A `text` block straight after one is what it prints. One
that cannot run in a single process goes under the line `<!-- not run -->`.
"""

import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from meshwright.passes.base import _REGISTERED
from meshwright.rules.registry import temporary_overrides
from meshwright.schedules import SCHEDULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r"(?P<is_marked><!-- not run -->\n+)?"
    r"^```python\n(?P<code>.*?)^```$"
    r"(?:\n+```text\n(?P<output>.*?)^```$)?",
    re.DOTALL | re.MULTILINE,
)


def examples_of(page):
    return [found for found in EXAMPLE.finditer(page.read_text(encoding="utf-8")) if not found["is_marked"]]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_and_the_manual_have_examples():
    assert examples_of(PAGES[0])
    assert any(map(examples_of, PAGES[1:]))


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    with temporary_overrides(), mock.patch.dict(_REGISTERED), mock.patch.dict(SCHEDULES):
        for example in examples_of(page):
            # Blank lines in front, so that a traceback points into the page.
            source = "\n" * example.string.count("\n", 0, example.start("code")) + example["code"]
            exec(compile(source, str(page), "exec"), vars(script))
            printed = capsys.readouterr().out
            if example["output"] is not None:
                assert printed == example["output"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
