"""Validates the user's sharding hints, and matches their patterns to names."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from meshwright.errors import HintError
from meshwright.ir.layout import Spec, axes_of
from meshwright.ir.mesh import Mesh


def parse_spec(spec: Any, where: str) -> Spec:
    """Returns a user's spec in canonical form, or raises a `HintError` that names `where` it was given.

    Each entry becomes None, one axis name, or a tuple of two or more.
    """

    def is_entry(entry: Any) -> bool:
        names = entry if isinstance(entry, tuple | list) else [entry]
        return entry is None or all(isinstance(name, str) for name in names)

    if not isinstance(spec, tuple | list) or not all(map(is_entry, spec)):
        raise HintError(
            f"The hint for {where} is {spec!r}. Give a tuple with None, an axis name or a tuple of "
            "axis names for each dim, such as ('tp', None)."
        )
    entries = [axes_of(entry) for entry in spec]
    axes = [axis for entry in entries for axis in entry]
    for axis in axes:
        if axes.count(axis) > 1:
            raise HintError(f"The hint {spec!r} for {where} uses axis {axis!r} twice. Keep it on one dim.")
    return tuple(entry if len(entry) > 1 else next(iter(entry), None) for entry in entries)


def check_axes(spec: Spec, mesh: Mesh, where: str) -> None:
    """Raises `HintError` if the spec names `pp`, or an axis that the mesh lacks."""
    for axis in (axis for entry in spec for axis in axes_of(entry)):
        if axis == "pp":
            raise HintError(
                f"The hint {spec!r} for {where} names axis 'pp', which splits the model, not a tensor. "
                "Use the option `stages`, or mw.shard(x, mesh=mesh.submesh(pp=...))."
            )
        if axis not in mesh:
            raise HintError(
                f"The hint {spec!r} for {where} names axis {axis!r}, which {mesh} lacks. "
                "Add the axis to the mesh, or name one that it has."
            )


def check_ndim(spec: Spec, shape: Iterable[Any], where: str) -> None:
    """Raises `HintError` unless the spec has one entry for each dim."""
    shape = list(shape)
    if len(spec) != len(shape):
        raise HintError(
            f"The hint {spec!r} for {where} has {len(spec)} entries, and the tensor has {len(shape)} dims "
            f"(shape {shape}). Give one entry for each dim, or narrow the pattern."
        )


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def spec_for(names: Iterable[str], hints: Mapping[str, Spec]) -> Spec | None:
    """Returns the hint that matches any of a tensor's names, or None. A tied weight has several names.

    Raises `HintError` if the hints that match disagree.
    """
    found = {
        spec: (pattern, name) for name in names for pattern, spec in hints.items() if matches(name, pattern)
    }
    if len(found) > 1:
        claims = " and ".join(f"{pattern!r} gives {name} {spec}" for spec, (pattern, name) in found.items())
        raise HintError(f"Two hints disagree on one tensor: {claims}. Drop one, or narrow its pattern.")
    return next(iter(found), None)


def check_patterns(patterns: Iterable[str], names: list[str]) -> None:
    """Raises `HintError`, with the nearest names, if a pattern matches no name."""
    for pattern in patterns:
        if any(matches(name, pattern) for name in names):
            continue
        raise HintError(
            f"The hint pattern {pattern!r} matches no parameter, input or module. A pattern must match a "
            "whole name; `*` stands for any text. "
            f"The nearest names are {', '.join(_nearest(pattern, names))}."
        )


def _nearest(pattern: str, names: list[str]) -> list[str]:
    core = pattern.strip("*.")

    def likeness(name: str) -> float:
        tail = ".".join(name.split(".")[-core.count(".") - 1 :])
        return max(difflib.SequenceMatcher(None, core, text).ratio() for text in (name, tail))

    return sorted(filter(None, names), key=likeness, reverse=True)[:3]
