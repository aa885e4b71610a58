"""Command-line flags that the benchmarks share."""

from collections.abc import Callable, Collection
from typing import Any

import click

from benchmarks.workload import SHAPES, Shape

as_json = click.option("--json", "as_json", is_flag=True, help="Print for programs.")
quick = click.option("--quick", is_flag=True, help="A smoke test at a tiny size, whose figures mean nothing.")


def rounds(default: int) -> Callable[..., Any]:
    return click.option("--rounds", type=click.IntRange(1), default=default, show_default=True)


def steps(default: int) -> Callable[..., Any]:
    return click.option(
        "--steps", type=click.IntRange(1), default=default, show_default=True, help="Timed in each round."
    )


def some_of(flag: str, names: Collection[str]) -> Callable[..., Any]:
    """A comma-separated choice, all by default."""

    def parse(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[str]:
        chosen = list(names) if text is None else text.split(",")
        if unknown := [name for name in chosen if name not in names]:
            raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(names)}.")
        return chosen

    return click.option(flag, callback=parse, help=f"Some of {', '.join(names)}, with commas.")


def shapes(*default: str) -> Callable[..., Any]:
    return click.option(
        "--shape",
        "shapes",
        type=_parse_shape,
        metavar="SHAPE",
        multiple=True,
        default=default,
        show_default=True,
        help=f"{', '.join(SHAPES)} or HIDDENxLENGTHxBATCH. May be repeated.",
    )


def _parse_shape(text: str) -> Shape:
    sizes = text.split("x")
    if len(sizes) == 3 and all(size.isdecimal() for size in sizes):
        return Shape(*map(int, sizes))
    if text not in SHAPES:
        raise ValueError(f"{text!r} is none of {', '.join(SHAPES)}, nor sizes such as 512x128x8.")
    return SHAPES[text]
