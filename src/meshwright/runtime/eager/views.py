"""Views of sharded tensors, which read and write their base as views of a plain tensor do.

Most views are views of the shard. One that crosses shards, such as `w[0]` where rows are split, is a view of
a gathered copy. That copy is gathered again once the base has changed, and a write to it is copied back.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.distributed.slices import Region, region, select
from meshwright.errors import UsageError
from meshwright.ir.layout import Layout
from meshwright.runtime.eager.by_rule import as_view, run_kernel
from meshwright.runtime.eager.distribution import Distribution, dense_strides, distribution_of
from meshwright.runtime.eager.operand_checks import check_replicated
from meshwright.runtime.eager.planning import plan_for
from meshwright.runtime.eager.reshard import to_stages
from meshwright.runtime.eager.shard import LocalShard, Memory, OpCall, absent_local, local_of, map_tensors
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_LAZY_SIGNS = {aten._conj.default: torch.conj_physical, aten._neg_view.default: torch.neg}


def is_view(func: OpOverload) -> bool:
    return schema(func).is_view or func is aten._unsafe_view.default


def run_view(call: OpCall) -> Any:
    """Returns a view of the first operand, or a list of views."""
    base = call.operands[0]
    if call.func in _IDENTITIES:
        return replace(base)
    if not base.memory.pending:  # A view of a partial sum is a partial sum.
        base.memory.before_use()
    if call.func in _LAZY_SIGNS:
        memory = _FlippedCopy(base, _LAZY_SIGNS[call.func])
        return replace(base, local=memory.root, memory=memory)
    if call.func is aten._reshape_alias.default:
        call = OpCall.of(aten.view.default, call.args[:2], {})
    metas = call.run_on(LocalShard.on_meta)
    listed = [metas] if isinstance(metas, Tensor) else metas
    if call.func is aten.as_strided.default:
        views = [_as_strided(base, metas, call.description)]
    else:
        views = _views_of_shard(call, listed) or _views_of_copy(call)
    shards: Iterator[LocalShard] = (
        LocalShard(distribution, local, meta.stride(), int(meta.storage_offset()), memory, base.name)
        for (distribution, local, memory), meta in zip(views, listed)
    )
    return map_tensors(lambda _: next(shards), metas)


View = tuple[Distribution, Tensor, Memory]


def _views_of_shard(call: OpCall, metas: list[Tensor]) -> list[View]:
    """Returns the views as views of this rank's shard, or nothing if they need other ranks' elements."""
    base = call.operands[0]
    own, local = base.distribution, base.local
    if base.memory.pending and call.func is aten.view.dtype:
        base.memory.before_use()
    if not own.layout.cut_axes:
        if own.is_held:
            made = call.run_on(local_of)
        else:
            made = [absent_local(meta.ndim, meta.dtype, local.device) for meta in metas]
        return [
            (
                distribution_of(own.context, tuple(meta.shape), Layout.replicated(meta.ndim), own.holders),
                x,
                base.memory,
            )
            for meta, x in zip(metas, [made] if isinstance(made, Tensor) else made)
        ]
    plan = plan_for(call)
    if plan is None or len(plan.steps) > 1 or any(step.operands != (own,) for step in plan.steps):
        return []
    if not plan.steps:
        return [(own, local, base.memory)]
    step = plan.steps[0]
    if any(layout.partial for layout in step.made):
        return []
    results = run_kernel(as_view(step), [local], local.device)
    return [(distribution, x, base.memory) for distribution, x in zip(step.results, results)]


def _views_of_copy(call: OpCall) -> list[View]:
    """Returns the views as views of a gathered copy. For a slice or an index, only that part is gathered."""
    base, part = call.operands[0], list(map(range, call.operands[0].shape))
    if call.func in (aten.slice.Tensor, aten.select.int):
        named = call.named()
        dim = named["dim"]
        if call.func is aten.select.int:
            picked = part[dim][named["index"] :][:1]
            call = OpCall.of(call.func, [base, dim, 0], {})
        else:
            picked = part[dim][named["start"] : named["end"]]
            call = OpCall.of(call.func, [base, dim, None, None, named["step"]], {})
        part[dim] = range(picked.start, picked.start + len(picked))
    memory = _GatheredCopy(base, tuple(part), call.description)
    made = call.run_on(lambda _: memory.root)
    listed = [made] if isinstance(made, Tensor) else made
    return [(call.context.replicated(x.shape), x, memory) for x in listed]


def _as_strided(base: LocalShard, meta: Tensor, call: str) -> View:
    """Returns a view by strides, which count the elements of the full tensor."""
    start = int(meta.storage_offset()) - base.offset
    end = start + sum((size - 1) * stride for size, stride in zip(meta.shape, meta.stride()))
    dense = dense_strides(base.shape, base.strides)
    has_gaps = any(size > 1 and own != other for size, own, other in zip(base.shape, base.strides, dense))
    if has_gaps or start < 0 or (meta.numel() and end >= base.distribution.numel):
        raise UsageError("as_strided cannot reach around a view of a sharded tensor. Call it on the base.")
    memory = _GatheredCopy(base, tuple(map(range, base.shape)), call)
    local = memory.root.as_strided(meta.shape, meta.stride(), start)
    return base.distribution.context.replicated(meta.shape), local, memory


class _Copy(Memory):
    """Memory that stands for another tensor's, and is kept equal to it."""

    __slots__ = ("base", "seen")
    is_copy = True

    def __init__(self, base: LocalShard, root: Tensor) -> None:
        super().__init__(root)
        base.memory.before_use()
        self.base, self.seen = base, base.memory.version()
        self.read()

    def before_use(self) -> None:
        self.base.memory.before_use()
        if self.seen != self.base.memory.version():
            self.read()
            self.writes += 1
            self.seen = self.base.memory.version()

    def after_write(self) -> None:
        self.writes += 1
        self.write()
        self.base.memory.after_write()
        self.seen = self.base.memory.version()

    def read(self) -> None:
        """Fills `root` from the base."""
        raise NotImplementedError

    def write(self) -> None:
        """Copies `root` to the base."""
        raise NotImplementedError


class _FlippedCopy(_Copy):
    """The conjugate or the negative of a tensor, which on one device is a view with a flag."""

    __slots__ = ("flip",)

    def __init__(self, base: LocalShard, flip: Any) -> None:
        self.flip, local = flip, base.local
        super().__init__(base, local.new_empty_strided(local.shape, dense_strides(local.shape, base.strides)))

    def read(self) -> None:
        self.root.copy_(self.flip(self.base.local))

    def write(self) -> None:
        self.base.local.copy_(self.flip(self.root))


class _GatheredCopy(_Copy):
    """A copy, on every rank, of a box of a sharded tensor."""

    __slots__ = ("call", "part")

    def __init__(self, base: LocalShard, part: Region, call: str) -> None:
        self.part, self.call, shape = part, call, tuple(map(len, part))
        super().__init__(base, base.local.new_empty_strided(shape, dense_strides(shape, base.strides)))

    def read(self) -> None:
        source = self.base.distribution
        if not source.is_replicated:
            part = ", ".join(
                ":" if len(own) == size else f"{own[0]}:{own[-1] + 1}" if len(own) else ":0"
                for own, size in zip(self.part, source.shape)
            )
            meet(f"{self.call} [{part}]")
        if source.is_held:
            self._gather_in_stage()
        if source.holders != source.context.all_stages:
            box = source.context.replicated(self.root.shape).with_holders(source.holders)
            self.root.copy_(to_stages(self.root, box, source.context.all_stages))

    def _gather_in_stage(self) -> None:
        source, root = self.base.distribution, self.root
        own = self.base.local[select(self.part, source.region, root.device).index]
        if not source.layout.cut_axes or not root.numel():
            root.copy_(own.reshape(root.shape))
            return
        rank = source.context.connected().rank
        axes = tuple(axis for axis in rank.mesh.axes if axis in source.layout.axes)
        held = [
            region(source.shape, source.layout, rank.mesh, rank.mesh.coordinates(peer), {})
            for peer in rank.mesh.group(rank.number, axes)
        ]
        places = [select(each, self.part, root.device) for each in held]
        counts = [place.elements for place in places]
        pieces = rank.transport.all_gather(own.to(rank.device).contiguous().view(-1), counts, axes)()
        for place, piece in zip(places, pieces.to(root.device).split(counts)):
            root[place.index] = piece.view(place.shape)

    def write(self) -> None:
        source, device = self.base.distribution, self.root.device
        check_replicated(self.root, self.call)
        if source.is_held:
            own = self.root[select(source.region, self.part, device).index]
            self.base.local[select(self.part, source.region, device).index] = own
