"""Functionalization: turns in-place writes, including those through views, into new values."""

import functools
from typing import Any

import torch

from meshwright.decompositions.graph import Graph
from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import normal, product
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten


class Alias:
    """Tracks which IR value one of the model's tensors holds now, as it or its views are written to.

    A view's alias has its base as `parent`, and the op that made it as `view`. A write goes up to the `root`.
    Other views of that root are then stale, and replay their view op when they are next read.
    """

    __slots__ = ("parent", "root", "slot", "value", "view", "writes")

    def __init__(self, value: Value, parent: "Alias | None" = None, view: Op | None = None) -> None:
        self.value = value
        self.parent = parent
        self.view = view  # None where the view changes nothing.
        self.slot = view.outputs.index(value) if view else 0
        self.root: Alias = parent.root if parent else self
        # How many of the writes to the root are reflected in `value`.
        self.writes: int = parent.root.writes if parent else 0

    def read(self, graph: Graph) -> Value:
        """Returns the current value. A stale view is first made again from its base."""
        if self.parent is not None and self.writes != self.root.writes:
            self.value = self.parent.read(graph)
            if view := self.view:
                args = view.with_inputs([self.value]).args
                self.value = graph.add(
                    view.target, args, [v.twin() for v in view.outputs], view.slots
                ).outputs[self.slot]
            self.writes = self.root.writes
        return self.value

    def write(self, graph: Graph, value: Value) -> None:
        """Sets the value. For a view, it also adds the ops that write the value into its base."""
        if self.parent is None:
            self.writes += 1
        else:
            base = value
            if self.view:
                base = _put_back(graph, self.view, self.slot, self.parent.read(graph), value)
            self.parent.write(graph, base)
            self.writes = self.root.writes
        self.value = value


_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.as_strided.default: aten.as_strided_scatter.default,
}


def _put_back(graph: Graph, view: Op, slot: int, base: Value, part: Value) -> Value:
    """Returns `base` with the elements that output `slot` of `view` shows replaced by `part`."""
    if view.target in _SCATTERS:
        rest = {name: argument for name, argument in view.args.items() if name != "self"}
        return graph.emit(_SCATTERS[view.target], base, self=base, src=part, **rest)
    if view.target is aten.permute.default:
        dims = tuple(view["dims"].index(dim) for dim in range(part.ndim))
        return graph.emit(view.target, base, self=part, dims=dims)
    if view.target is aten.unbind.int:
        return graph.emit(aten.select_scatter.default, base, self=base, src=part, dim=view["dim"], index=slot)
    if view.target is aten.split_with_sizes.default:
        start, end = (normal(sum(view["split_sizes"][:count])) for count in (slot, slot + 1))
        bounds = {"dim": view["dim"], "start": start, "end": end, "step": 1}
        return graph.emit(aten.slice_scatter.default, base, self=base, src=part, **bounds)
    if view.target is aten.reshape.default or (
        view.target is aten.expand.default and product(part.shape) == product(base.shape)
    ):
        return graph.reshape(part, base.shape)
    raise CaptureError(f"The model writes to a view made by {view.name}. Write to a clone of it instead.")


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload:
    """Returns the functional form of an in-place or `out=` op, such as `add` for `add_`."""
    written = schema(op).written
    namespace, name = op.name().split(".")[0].split("::")
    wanted = [pair for pair in schema(op).types.items() if pair[0] != "out"]
    candidates: list[Any] = []
    for packet_name in (name.removesuffix("_"), name.removesuffix("_") + "_functional"):
        packet = getattr(getattr(torch.ops, namespace), packet_name, None)
        candidates += [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    if written in (("self",), ("out",)):
        for candidate in candidates:
            if not schema(candidate).written and list(schema(candidate).types.items()) == wanted:
                return candidate
    raise CaptureError(f"{op} writes to its arguments {written}. Use a form that returns its result instead.")
