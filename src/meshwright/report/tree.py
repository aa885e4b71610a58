"""Builds the report's tree of modules, in which numbered siblings that are alike show once."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from meshwright.formatting import ranges
from meshwright.ir.layout import Spec, axes_of
from meshwright.plans.details import ModuleFigures, total
from meshwright.plans.record import PlanRecord


@dataclass(frozen=True)
class Tensor:
    """A weight or a module's output, with its layout and the explanation of it."""

    name: str
    layout: str
    why: list[str]  # Of the first of the modules that are folded.


@dataclass(frozen=True)
class Branch:
    """A module, or several that are alike. Its figures are sums over all its copies and their children."""

    label: str
    copies: int
    parameters: int
    figures: ModuleFigures
    tensors: list[Tensor]
    children: list["Branch"]


@dataclass
class _Module:
    """A module of the model, before those that are alike are merged."""

    path: str
    children: dict[str, "_Module"] = field(default_factory=dict)
    weights: list[str] = field(default_factory=list)
    figures: list[ModuleFigures] = field(default_factory=list)

    def at(self, path: str) -> "_Module":
        """Returns the submodule at a dotted path, and adds it if it is missing."""
        module = self
        for part in path.split(".") if path else ():
            module = module.children.setdefault(part, _Module(f"{module.path}.{part}".removeprefix(".")))
        return module


def module_tree(plan: PlanRecord) -> Branch:
    """Returns the root of a plan's tree of modules."""
    root, details = _Module(""), plan.details
    for name in plan.subject.parameters:
        root.at(name.rpartition(".")[0]).weights.append(name)
    for track in details.tracks if details else ():
        for path, figures in track.modules.items():
            root.at(path).figures.append(figures)
    reasons = {name: reason.lines for reason in (details.reasons if details else ()) for name in reason.names}
    return _TreeBuilder(plan, reasons).branch(plan.subject.name, [root])


class _TreeBuilder:
    """Merges modules that are alike into branches."""

    def __init__(self, plan: PlanRecord, reasons: dict[str, list[str]]) -> None:
        self._layouts, self._shapes, self._reasons = plan.layouts, plan.subject.parameters, reasons

    def branch(self, label: str, alike: list[_Module]) -> Branch:
        """Returns one branch for all these modules, with their children merged in turn."""
        groups: dict[Hashable, list[tuple[str, _Module]]] = defaultdict(list)
        for name, child in (entry for module in alike for entry in module.children.items()):
            groups[(self._form(child),) if name.isdecimal() else name].append((name, child))
        children = []
        for members in groups.values():
            names = {name for name, _ in members}
            own = ranges(map(int, names)) if len(names) > 1 else members[0][0]
            children.append(self.branch(own, [child for _, child in members]))
        first = alike[0]
        parameters = sum(math.prod(self._shapes[name]) for module in alike for name in module.weights)
        figures = [each for module in alike for each in module.figures]
        tensors = [self._tensor(name.rpartition(".")[2], name) for name in first.weights]
        tensors += [self._tensor("output", first.path)] if first.path in self._layouts else []
        return Branch(
            label,
            len(alike),
            parameters + sum(child.parameters for child in children),
            total([*figures, *(child.figures for child in children)]),
            tensors,
            children,
        )

    def _form(self, module: _Module) -> Hashable:
        """Returns a key that is equal for modules whose weights have the same names, shapes and layouts."""
        own = [(n.rpartition(".")[2], self._shapes[n], self._layouts.get(n)) for n in module.weights]
        inner = ((name, self._form(child)) for name, child in module.children.items())
        return (*own, *(entry for entry in inner if entry[1]))

    def _tensor(self, label: str, name: str) -> Tensor:
        layout = _described(self._layouts.get(name, ()), self._shapes.get(name))
        return Tensor(label, layout, [name, *self._reasons.get(name, [])])


def _described(spec: Spec, shape: tuple[int, ...] | None) -> str:
    """Returns a layout as `[4096, 16384@tp]`, or as `[:, tp]` if the shape is not known."""
    if shape is None:
        return f"[{', '.join('+'.join(axes_of(entry)) or ':' for entry in spec)}]"
    dims = ("@".join([str(size), *axes_of(entry)]) for size, entry in zip(shape, spec))
    return f"[{', '.join(dims)}]"
