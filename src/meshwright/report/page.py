"""One HTML file that holds its own styles, scripts and data."""

import functools
import html
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from meshwright.files import write_whole
from meshwright.formatting import seconds, size


@dataclass(frozen=True)
class Page:
    html: str = field(repr=False)

    def written(self, path: str | os.PathLike[str] | None) -> "Page":
        if path is not None:
            write_whole(self.html, Path(path), "the report")
        return self

    def _repr_html_(self) -> str:
        """In a frame of its own, so that it and the notebook cannot restyle each other."""
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("meshwright.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(seconds=seconds, size=size, grouped="{:,.0f}".format, share="{:.0%}".format)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def render(template: str, **values: Any) -> Page:
    return Page(_templates().get_template(template).render(plotly=get_plotlyjs(), **values))
