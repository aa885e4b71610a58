"""The built-in schedules.

Each lists a rank's turns, which are pairs of a phase and a stage. `_numbered` then gives each turn its
microbatch.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count

from meshwright.errors import PlanError

Turn = tuple[str, int]
Order = list[tuple[str, int, int]]


def gpipe(ranks: int, chunks: int, microbatches: int) -> list[Order]:
    """Returns GPipe: every forward, and then every backward. Several chunks loop around the ranks."""
    orders = []
    for rank in range(ranks):
        stages = range(rank, ranks * chunks, ranks)
        turns = _rounds("F", stages, [microbatches]) + _rounds("B", stages[::-1], [microbatches])
        orders.append(_numbered(turns, microbatches))
    return orders


def one_forward_one_backward(ranks: int, chunks: int, microbatches: int) -> list[Order]:
    """Returns 1F1B: each rank runs one forward ahead for each later stage, and then alternates."""
    _require_chunks("1f1b", chunks, 1)
    return [
        _numbered(
            [("F", rank)] * (ranks - 1 - rank) + [("F", rank), ("B", rank)] * microbatches, microbatches
        )
        for rank in range(ranks)
    ]


def interleaved(ranks: int, chunks: int, microbatches: int) -> list[Order]:
    """Returns interleaved 1F1B, whose chunks loop around the ranks.

    Microbatches go in rounds, and a round passes through one chunk after another.
    """
    if microbatches < ranks:
        raise PlanError(
            f"schedule='interleaved' needs a microbatch for each of its {ranks} pipeline ranks, and has "
            f"{microbatches}. Set microbatches={ranks} or more, or use schedule='1f1b'."
        )
    # A round shorter than the loop would leave ranks idle, so the remainder is spread over the others.
    rounds = microbatches // ranks
    sizes = [len(range(index, microbatches, rounds)) for index in range(rounds)]
    orders = []
    for rank in range(ranks):
        stages = range(rank, ranks * chunks, ranks)
        forwards, backwards = _rounds("F", stages, sizes), _rounds("B", stages[::-1], sizes)
        # One forward for each later rank would fill the pipeline. The second gives transfers time to arrive.
        lead = min((chunks - 1) * sizes[0] + 2 * (ranks - 1 - rank), len(forwards))
        steady = chain.from_iterable(zip(forwards[lead:], backwards))
        turns = [*forwards[:lead], *steady, *backwards[len(forwards) - lead :]]
        orders.append(_numbered(turns, microbatches))
    return orders


def zero_bubble(ranks: int, chunks: int, microbatches: int) -> list[Order]:
    """Returns ZB-H1: 1F1B in which rank r puts off r weight gradients, to fill its wait at the end."""
    _require_chunks("zero-bubble", chunks, 1)
    orders = []
    for rank in range(ranks):
        forward, inputs, weights = ((phase, rank) for phase in "FIW")
        turns = [forward] * (ranks - 1 - rank) + [forward, inputs] * rank
        orders.append(_numbered(turns + [forward, inputs, weights] * microbatches, microbatches))
    return orders


def zero_bubble_v(ranks: int, chunks: int, microbatches: int) -> list[Order]:
    """Returns ZB-V, whose stages go down the ranks and back up.

    So each rank holds one stage whose activations live long and one whose activations do not.
    """
    _require_chunks("zero-bubble-v", chunks, 2)
    orders = []
    for rank in range(ranks):
        forward_down, inputs_down, weights_down = ((phase, rank) for phase in "FIW")
        forward_up, inputs_up, weights_up = ((phase, 2 * ranks - 1 - rank) for phase in "FIW")
        down, up = [forward_down, inputs_down, weights_down], [forward_up, inputs_up, weights_up]
        to_bottom = ranks - rank
        turns = (
            [forward_down] * (2 * to_bottom - 1)  # Until the first microbatch is back.
            + [forward_up, forward_down] * rank  # Until its gradient is.
            + up * to_bottom  # Until that gradient has been round the bottom.
            + (down + up) * max(microbatches - ranks, 0)
            + [inputs_down, inputs_up] * rank  # Other ranks wait for these, and for no weight gradient.
            + [inputs_down, weights_down] * to_bottom
            + [weights_up, weights_down] * rank
        )
        orders.append(_numbered(turns, microbatches))
    return orders


def _rounds(phase: str, stages: range, sizes: list[int]) -> list[Turn]:
    """Returns the turns of one phase, for rounds of these sizes that each pass through all `stages`."""
    return list(chain.from_iterable([(phase, stage)] * size for size in sizes for stage in stages))


def _numbered(turns: list[Turn], microbatches: int) -> Order:
    """Gives each turn the next microbatch of its phase and stage, and drops those that find none left."""
    counters: dict[Turn, Iterator[int]] = defaultdict(count)
    return [(*turn, microbatch) for turn in turns if (microbatch := next(counters[turn])) < microbatches]


def _require_chunks(name: str, chunks: int, needed: int) -> None:
    if chunks != needed:
        raise PlanError(
            f"schedule={name!r} cannot take chunks={chunks}. Set chunks={needed}, "
            "or use schedule='interleaved', which takes any number."
        )
