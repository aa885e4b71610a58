"""Finds the largest subset of items, such as passes, that has an order in which every pair is allowed.

Draw an arrow from `a` to `b` when `b` may not precede `a`. A subset has a valid order exactly when its arrows
form no cycle. So the items to drop are a minimum feedback vertex set, which we find by branch and reduce.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache

# For each undecided item, a bit mask of the undecided items that must come after it if both are kept.
Arrows = dict[int, int]


def best_order(count: int, may_precede: Callable[[int, int], bool], pinned: Iterable[int] = ()) -> list[int]:
    """Returns the largest subset of `range(count)` in an order where each item may precede all later ones.

    Of equally large subsets, it takes the one that keeps earlier items, and of that subset's orders, the
    lexicographically smallest. Items in `pinned` are kept first, as far as they agree with one another.
    """
    items = range(count)
    masks = tuple(sum(1 << b for b in items if b != a and not may_precede(b, a)) for a in items)
    return list(_best_order(masks, tuple(pinned)))


@lru_cache(maxsize=1 << 8)
def _best_order(masks: tuple[int, ...], pinned: tuple[int, ...]) -> list[int]:
    """Does the work of `best_order`, given each item's arrows. Planning asks for the same few many times."""
    arrows = dict(enumerate(masks))
    kept, rest = [], arrows
    for item in pinned:
        if item in rest:
            kept.append(item)
            rest = _keep(rest, item)
    return _smallest_order(sorted(kept + _largest_subset(rest)), arrows)


def _largest_subset(arrows: Arrows) -> list[int]:
    """Returns the largest set of items whose arrows form no cycle, preferring earlier items."""

    @cache
    def can_keep(wanted: int, frozen: tuple[tuple[int, int], ...]) -> bool:
        """Whether `wanted` more items can be kept. `frozen` is the arrows in hashable form."""
        rest, harmless = _keep_harmless(dict(frozen))
        wanted -= harmless
        if wanted <= 0 or _upper_bound(rest) < wanted:
            return wanted <= 0
        busiest = max(rest, key=lambda item: rest[item].bit_count())
        return can_keep(wanted - 1, tuple(_keep(rest, busiest).items())) or can_keep(
            wanted, tuple(_drop(rest, 1 << busiest).items())
        )

    size = 0
    while can_keep(size + 1, tuple(arrows.items())):
        size += 1
    kept: list[int] = []
    while arrows:
        item = min(arrows)
        rest = _keep(arrows, item)
        if can_keep(size - len(kept) - 1, tuple(rest.items())):
            kept.append(item)
            arrows = rest
        else:
            arrows = _drop(arrows, 1 << item)
    return kept


def _drop(arrows: Arrows, dropped: int) -> Arrows:
    """Returns the arrows without the items in the bit mask `dropped`."""
    return {item: later & ~dropped for item, later in arrows.items() if not dropped >> item & 1}


def _keep(arrows: Arrows, kept: int) -> Arrows:
    """Returns the arrows among the items that are still undecided once the item `kept` is kept.

    Paths through it become arrows, and the items that would close a cycle with it are dropped.
    """
    after = arrows[kept]
    joined = {item: later | after if later >> kept & 1 else later for item, later in arrows.items()}
    cyclic = sum(later & 1 << item for item, later in joined.items())
    return _drop(joined, cyclic | 1 << kept)


def _keep_harmless(arrows: Arrows) -> tuple[Arrows, int]:
    """Keeps each item with at most one arrow in or at most one out. Returns the rest, and how many it kept.

    Any cycle through such an item also passes its one neighbour, so dropping the neighbour is never worse.
    """
    kept = 0
    while True:
        entered = entered_twice = 0
        for later in arrows.values():
            entered_twice |= entered & later
            entered |= later
        for item, later in arrows.items():
            if later.bit_count() <= 1 or not entered_twice >> item & 1:
                break
        else:
            return arrows, kept
        arrows = _keep(arrows, item)
        kept += 1


def _upper_bound(arrows: Arrows) -> int:
    """Returns an upper bound on how many items can be kept.

    It splits the items into groups that conflict pairwise. At most one of each group can be kept.
    """
    left, groups = sum(1 << item for item in arrows), 0
    while left:
        group = 0
        for item in _members(left & (arrows[next(_members(left))] | left & -left)):
            if arrows[item] & group == group and all(arrows[other] >> item & 1 for other in _members(group)):
                group |= 1 << item
        left &= ~group
        groups += 1
    return groups


def _members(mask: int) -> Iterator[int]:
    """Yields the positions of the set bits, lowest first."""
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _smallest_order(items: list[int], arrows: Arrows) -> list[int]:
    """Returns the lexicographically smallest order of `items` in which every arrow points forward."""
    order, left = [], list(items)
    while left:
        first = next(item for item in left if not any(arrows[other] >> item & 1 for other in left))
        order.append(first)
        left.remove(first)
    return order
