"""`meshwright show` and `meshwright compare`: look at saved plans."""

from pathlib import Path

import click

from meshwright.cli import flags, output
from meshwright.cli.views import FILE, Views, figures, view_flags


@click.command()
@click.argument("path", metavar="PLAN", type=FILE)
@view_flags
def show(path: Path, views: Views) -> None:
    """Print, explain or report a saved PLAN.

    \b
    Examples:
      meshwright show plan.json --report plan.html --trace trace.json
      meshwright show plan.json --explain model.layers.0.mlp.down_proj.weight
    """
    from meshwright.report.plan import Plan

    views.show(Plan.load(path))


@click.command()
@click.argument("first", type=FILE)
@click.argument("second", type=FILE)
@flags.json_flag
def compare(first: Path, second: Path, as_json: bool) -> None:
    """Put two saved plans side by side.

    \b
    Examples:
      meshwright compare mine.json searched.json
    """
    from meshwright.report.plan import Plan

    ours, theirs = Plan.load(first), Plan.load(second)
    output.show(ours.compare(theirs), {"first": figures(ours), "second": figures(theirs)}, as_json)
